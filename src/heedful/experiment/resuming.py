"""Which folder a run goes to, and whether what is stored there is the same run."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from heedful.config.parsing import Flat
from heedful.config.recipe import Recipe
from heedful.config.registry import Name
from heedful.limits import UsageError, listed
from heedful.runs.files import json_text, require_same
from heedful.runs.fingerprint import Fingerprint, libraries
from heedful.runs.folder import RunFolder
from heedful.runs.own_code import digest
from heedful.runs.records import Origin

HOME = Path("runs")
NAMES_OF_CODE = ("world", "method", "method.target")


def continued(folder: Path, stored: Origin, recipe: Recipe, fingerprint: Fingerprint) -> Recipe:
    """Give `recipe` the defaults that `stored` began with, and refuse any other difference.

    Defaults change with the device and with heedful's version, and a run must keep its own.
    """
    old, new = stored.recipe.flat(), recipe.flat()
    chosen, kept = {*stored.given, *recipe.given}, {}
    if stored.preset == recipe.preset:
        kept = {key: value for key, value in old.items() if "." in key and key not in chosen}
    if stored.fingerprint is None:  # format 1 stored a tuple as a list, and no bound arguments
        alike = [k for k in old.keys() & new.keys() if _loosely(k, old[k]) == _loosely(k, new[k])]
        kept |= {key: old[key] for key in alike}
    compared = {key: value for key, value in new.items() if key in old or key in chosen}
    require_same(folder, old, compared | kept)
    if stored.fingerprint and (changes := stored.fingerprint.changes(fingerprint)):
        raise UsageError(
            f"{folder} was made before a change to {listed(changes)}. Choose another --out,"
            " or undo the change."
        )
    return recipe.holding(kept)


def is_superseded(stored: Origin, runs: list[Path]) -> bool:
    """Whether another version of heedful finished these runs, so that they are no new result."""
    is_current = stored.fingerprint is not None and stored.fingerprint.libraries == libraries()
    return not is_current and all(RunFolder(run).is_finished for run in runs)


def require_not_superseded(folder: Path, stored: Origin, runs: list[Path]) -> None:
    """Refuse to give another version's finished runs as a new result."""
    if is_superseded(stored, runs):
        raise UsageError(
            f"{folder} was finished with another version of heedful, Python or JAX. Choose another"
            " --out to train again. The other commands, and heedful.load, still open it."
        )


def own_folder(names: list[str], content: Any, holds_it: Callable[[Path], bool]) -> Path:
    """Name the default folder for built-in worlds and methods, which the same job finds again.

    Args:
        names: For the start of its name.
        content: All that decides the job.
        holds_it: Whether a folder of another name holds this job, as from before an upgrade.
    """
    stem = _stem(names)
    path = HOME / f"{stem}-{digest(content)[:8]}"
    for other in [] if path.exists() else sorted(HOME.glob(f"{stem}-{'[0-9a-f]' * 8}")):
        with suppress(UsageError, OSError):
            if holds_it(other):
                return other
    return path


def new_folder(names: list[str]) -> Path:
    """Make the default folder for outside code at once, so that no other job takes it."""
    HOME.mkdir(exist_ok=True)
    paths = (HOME / f"{_stem(names)}-{number}" for number in itertools.count(1))
    return next(filter(_made, paths))


def identity(recipe: Recipe, fingerprint: Fingerprint) -> tuple[Flat, Any]:
    """Give all that decides a run, from which its default folder is named."""
    return dict(sorted(recipe.flat().items())), fingerprint.model_dump()


def _made(path: Path) -> bool:
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


def _stem(names: list[str]) -> str:
    return "-".join(Name.of(name).attribute.rpartition(".")[2].strip("<>") for name in names)


def _loosely(key: str, value: Any) -> str:
    is_name = key in NAMES_OF_CODE and isinstance(value, str)
    return json_text(Name.of(value).bare if is_name else value)
