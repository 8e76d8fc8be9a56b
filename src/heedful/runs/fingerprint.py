"""What a result came from besides its settings: heedful, the user's code, and a parent run."""

import hashlib
import logging
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from heedful.config.recipe import Recipe
from heedful.runs.own_code import ARGUMENTS, READING, OwnCode, digest, digest_of_source

log = logging.getLogger(__name__)
PACKAGES = ("heedful", "jax", "jaxlib", "equinox", "optax", "numpy")
#: The parts of heedful that only show a result.
PRESENTATION = ("cli.py", "report", "deployment")
#: For a variable that a world or method changed while heedful ran it: its digest from before.
_before: dict[tuple[str, str], str] = {}
#: For each import of a user's module, by its `__spec__`: its text when heedful first saw it.
_first_seen: dict[int, tuple[Any, str]] = {}


class Fingerprint(BaseModel):
    """Digests. Two runs with the same settings and the same fingerprint are the same run."""

    libraries: str
    reading: str = READING
    #: For a user's "world", "method", "target" and "encoder": a digest of each part, by name.
    code: dict[str, dict[str, str]] = {}
    #: Of the files that settings name, such as a map.
    files: dict[str, str] = {}
    parent: str | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> Fingerprint:
        """Digest the code alone. Do so before anything is made, which may change its variables."""
        return cls.of_each([recipe])[0]

    @classmethod
    def of_each(cls, recipes: Sequence[Recipe]) -> list[Fingerprint]:
        """As `of`, but code that they share is read once."""
        known: dict[tuple[int, ...], Fingerprint] = {}
        keys = [tuple(map(id, recipe.allowed.values())) for recipe in recipes]
        for key, recipe in zip(keys, recipes, strict=True):
            if key not in known:
                code = {kind: _parts(factory) for kind, factory in recipe.outside_code().items()}
                known[key] = cls(libraries=libraries(), code=code)
        return [known[key] for key in keys]

    def of_kinds(self, kinds: Collection[str]) -> Fingerprint:
        """Keep only the code of these kinds, such as "world"."""
        return self.model_copy(update={"code": {k: v for k, v in self.code.items() if k in kinds}})

    def completed(self, recipe: Recipe, parent: str | None = None) -> Fingerprint:
        """Add the files that a resolved recipe names, and the digest of its parent's weights."""
        named = {k: v for k, v in recipe.flat().items() if k.startswith(("world.", "method."))}
        files = {}
        for key, value in named.items():
            with suppress(OSError, ValueError, RuntimeError):  # it names no file
                if isinstance(value, str) and (file := Path(value).expanduser()).is_file():
                    files[key] = _digest_of_files([file])
        return self.model_copy(update={"files": files, "parent": parent})

    def changes(self, other: Fingerprint, kinds: Iterable[str] | None = None) -> list[str]:
        """Name what differs in the user's code, files and parent, as far as both know.

        With `kinds`, such as ["world"], only what belongs to those.
        """
        known = self.code.keys() & other.code.keys() if self.reading == other.reading else set()
        found = [
            name if name != ARGUMENTS else f"the {kind}'s arguments"
            for kind in known & {*(kinds or self.code)}
            for name in self.code[kind] | other.code[kind]
            if self.code[kind].get(name) != other.code[kind].get(name)
        ]
        found += [
            f"the file in {key}"
            for key in self.files.keys() & other.files.keys()
            if self.files[key] != other.files[key] and key.startswith((*(kinds or [""]),))
        ]
        if not kinds and self.parent and other.parent and self.parent != other.parent:
            found.append("the weights of train.start_from")
        return sorted(set(found))


@cache
def libraries() -> str:
    """Digest all that decides heedful's own results: its source, and the packages under it."""
    home = Path(__file__).parents[1]
    files = [
        file
        for file in sorted([*home.rglob("*.py"), *home.rglob("*.toml")])
        if file.relative_to(home).parts[0] not in PRESENTATION
    ]
    return digest(_digest_of_files(files), packages(), sys.version_info[:2])


@cache
def packages() -> dict[str, str]:
    """Give the version of each package that decides results."""
    return {name: version(name) for name in PACKAGES}


@contextmanager
def running(*recipes: Recipe) -> Iterator[None]:
    """Wrap any use of a user's code, since what that does to its own variables is not an edit."""
    code = [factory for recipe in recipes for factory in recipe.outside_code().values()]
    before = [OwnCode(factory).digests for factory in code]
    try:
        yield
    finally:
        for factory, old in zip(code, before, strict=True):
            for name, new in OwnCode(factory).digests.items():
                if old.get(name, new) != new:
                    _before[name, new] = _before.get((name, old[name]), old[name])


def sources_of(recipe: Recipe) -> dict[str, str]:
    """Digest each of the user's files that another process would read anew, by its path."""
    modules = {m for factory in recipe.outside_code().values() for m in OwnCode(factory).modules}
    files = [getattr(m, "__file__", None) for m in modules if m.__name__ != "__main__"]
    return {file: digest_of_source(Path(file)) for file in files if file}


def _parts(factory: Any) -> dict[str, str]:
    own = OwnCode(factory)
    parts = {name: _before.get((name, part), part) for name, part in own.digests.items()}
    for module in own.modules:
        file, spec = getattr(module, "__file__", None), module.__spec__
        if file and spec and module.__name__ != "__main__":
            text = digest_of_source(Path(file))
            if _first_seen.setdefault(id(spec), (spec, text))[1] != text:
                _warn_of_edit(file, text)
                parts[f"{Path(file).name} (edited since it was imported)"] = text
    for package in sorted(own.packages - {*PACKAGES}):
        if package in sys.modules:
            parts[f"the package {package}"] = _digest_of_package(package)
    return parts


@cache  # once
def _warn_of_edit(file: str, text: str) -> None:
    log.warning("%s was edited after Python imported it. Restart Python to use the edit.", file)


@cache
def _digest_of_package(name: str) -> str:
    """By its files, since a user's own package is often installed again with the same version."""
    module = sys.modules[name]
    files = [file for home in getattr(module, "__path__", ()) for file in Path(home).rglob("*.py")]
    own_file = getattr(module, "__file__", None)
    return _digest_of_files(sorted(files) or ([Path(own_file)] if own_file else []))


def _digest_of_files(files: list[Path]) -> str:
    each = []
    for file in files:
        with file.open("rb") as stream:
            each.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digest(*each)
