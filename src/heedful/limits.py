"""What input is allowed, and the errors for input that is not."""

import sysconfig
import textwrap
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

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
    """Raised for a mistake in what was asked for, or in a user's world or method.

    The message names the cause. The command line prints it and exits with status 2.
    """


class TrainingError(RuntimeError):
    """Raised when training cannot go on. The last good checkpoint is kept."""

    #: If `compare` raised it, the `Comparison` of the runs that did finish. Otherwise None.
    comparison: Any = None


def require(module: str, extra: str, purpose: str) -> None:
    """Check that an optional dependency is installed, without importing it.

    Args:
        module: The module that is needed.
        extra: The extra of heedful that installs it.
        purpose: What needs it, as the start of a sentence, such as "An export".

    Raises:
        UsageError: If it is missing.
    """
    if find_spec(module) is None:
        raise UsageError(f"{purpose} needs heedful's {extra!r} extra: pip install {module}")


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Make the error for a name that is not `known`, with the nearest names as a hint.

    `kind` says what was being named, as in "There is no setting 'x'".
    """
    known = list(known)
    nearest = get_close_matches(name, known, n=2, cutoff=0.8) or get_close_matches(name, known, n=1)
    hint = (
        f"Did you mean {' or '.join(nearest)}?"
        if nearest
        else f"Known: {', '.join(known) or 'none'}."
    )
    return UsageError(f"There is no {kind} {name!r}. {hint}")


def listed(names: list[str]) -> str:
    """Join names for a message: the first five, and how many more there are."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def is_users_file(file: str) -> bool:
    """Say whether a file is a user's own, not heedful's, Python's or an installed package's."""
    path = Path(file).resolve()
    homes = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    is_installed = any(path.is_relative_to(h.resolve()) for h in [*homes, Path(__file__).parent])
    is_packaged = {"site-packages", "dist-packages"} & set(path.parts)
    return not (is_installed or is_packaged or file.startswith("<frozen"))


def in_one_line(error: BaseException) -> str:
    """Describe an exception in one line, with the last place in the user's code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.line and is_users_file(frame.filename)]
    text = textwrap.shorten(str(error).strip().partition("\n")[0], 300, placeholder=" ...")
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {text}{place}"


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn any error in the block into a `UsageError` whose message starts with `what`.

    It goes around calls to a user's code. heedful's own two errors pass through unchanged.
    """
    try:
        yield
    except UsageError, TrainingError:
        raise
    except Exception as error:
        raise UsageError(f"{what}: {in_one_line(error)}") from error
