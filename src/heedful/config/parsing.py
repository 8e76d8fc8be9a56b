"""Where settings come from. Each source gives a flat dict such as {"train.steps": 1000}."""

import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from heedful.config.literals import NULLS, parse_value, split_list
from heedful.config.registry import BUILT_IN
from heedful.limits import UsageError, unknown

SECTIONS = ("world", "method", "model", "channel", "train")
MAX_FILE_BYTES = 2**20
Flat = dict[str, Any]


def flatten(settings: Mapping[str, Any]) -> Flat:
    """Bring settings to the flat form, from either {"train": {"steps": 1}} or {"train.steps": 1}.

    Raises:
        UsageError: If a key has no known section, or a section is given a plain value.
    """
    flat = {}
    for key, value in settings.items():
        section, _, name = key.strip().partition(".")
        if section.lower() not in SECTIONS:
            if not name and not isinstance(value, Mapping):
                raise UsageError(f"{key!r} needs a section, one of: {', '.join(SECTIONS)}.")
            raise unknown("section of settings", section, SECTIONS)
        if not name and not isinstance(value, Mapping):
            raise UsageError(f"{section!r} is a section: set one of its keys, as {section}.KEY.")
        for inner, item in ({name: value} if name else value).items():
            flat[f"{section.lower()}.{inner.replace('-', '_')}"] = item
    return flat


def split_assignment(assignment: str) -> tuple[str, str]:
    """Split `KEY=VALUE` into the key and the value's text."""
    key, equals, text = assignment.partition("=")
    if not equals or not text.strip():
        raise UsageError(f"Expected KEY=VALUE, such as train.worlds=64, but got {assignment!r}.")
    return key, text


def from_assignments(assignments: Iterable[str]) -> Flat:
    """Read settings from `KEY=VALUE` texts, as given to `--set`."""
    return flatten({key: parse_value(text) for key, text in map(split_assignment, assignments)})


def from_variations(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """Read each setting's values from `KEY=A,B` texts, as given to `--vary`.

    A key that comes twice has the values of both.
    """
    varied: dict[str, list[Any]] = {}
    for key, text in map(split_assignment, assignments):
        for name, values in flatten({key: [*map(parse_value, split_list(text))]}).items():
            varied.setdefault(name, []).extend(values)
    return varied


def from_file(path: str | Path) -> Flat:
    """Read settings from a TOML file.

    Raises:
        UsageError: If the file cannot be read, or does not hold settings.
    """
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes.")
        flat = flatten(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise UsageError(f"Cannot read {path}: save it as UTF-8.") from None
    except (OSError, tomllib.TOMLDecodeError, UsageError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', error)}") from None
    # TOML has no None, so its words mean what they do in a command.
    nulls = [
        key for key, value in flat.items() if isinstance(value, str) and value.lower() in NULLS
    ]
    return flat | {key: parse_value(flat[key]) for key in nulls}


class WorldDefaults:
    """A world's default settings and presets, from its file in `defaults/`.

    Every world that is not built in shares `any-world.toml`. A file is a list of rules, each with
    settings and perhaps a `when` that limits it. Where rules disagree, the later wins.

    Attributes:
        method: The method that `train` uses if none is named.
        rivals: The methods that `compare` uses if none are named.
    """

    def __init__(self, world: str):
        contents = _defaults_file(world if world in BUILT_IN["world"] else "any-world")
        self.method: str = contents["method"]
        self.rivals: list[str] = contents["rivals"]
        self._rules: list[dict[str, Any]] = contents["rules"]

    @property
    def presets(self) -> list[str]:
        """The names of the world's presets."""
        named = (rule.get("when", {}).get("preset", []) for rule in self._rules)
        return sorted({name for names in named for name in names})

    def settings(self, method: str, preset: str | None, given: Flat) -> Flat:
        """Gather the defaults of every rule that applies.

        Args:
            method: The method's name.
            preset: One of `presets`, or None.
            given: Whatever else a rule's `when` may test, such as the user's settings. These are
                not copied into the result.
        """
        if preset is not None and preset.lower() not in self.presets:
            raise unknown("preset for this world called", preset, self.presets)
        facts = given | {"method": method, "preset": preset.lower() if preset else None}
        flat: Flat = {}
        for rule in self._rules:
            if all(facts.get(fact) in values for fact, values in rule.get("when", {}).items()):
                flat |= flatten({key: value for key, value in rule.items() if key != "when"})
        return flat


@cache
def _defaults_file(name: str) -> dict[str, Any]:
    return tomllib.loads((files("heedful.config") / "defaults" / f"{name}.toml").read_text("utf-8"))
