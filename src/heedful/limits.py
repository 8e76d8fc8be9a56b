"""What input is allowed, and the errors for input that is not."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Annotated

from pydantic import Field

MAX_SEED = 2**32 - 1
MAX_AGENTS = 1000
LONGEST_OUTSIDE_EPISODE = 100_000
Agents = Annotated[int, Field(ge=1, le=MAX_AGENTS)]
EpisodeSteps = Annotated[int, Field(ge=1, le=1_000_000)]
Episodes = Annotated[int, Field(ge=1, le=1_000_000)]
Count = Annotated[int, Field(ge=1, le=100_000)]
Width = Annotated[int, Field(ge=1, le=4096)]

Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]


class UsageError(ValueError):
    """A mistake in what was asked for. The message names the cause."""


class TrainingError(RuntimeError):
    """Training could not go on. The last good checkpoint is kept."""


def require(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise UsageError(f"{purpose} needs heedful's {extra!r} extra: pip install {module}")


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    known = list(known)
    nearest = get_close_matches(name, known, n=2, cutoff=0.8) or get_close_matches(name, known, n=1)
    hint = (
        f"Did you mean {' or '.join(nearest)}?"
        if nearest
        else f"Known: {', '.join(known) or 'none'}."
    )
    return UsageError(f"There is no {kind} {name!r}. {hint}")
