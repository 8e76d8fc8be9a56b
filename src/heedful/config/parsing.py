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
    """Accept both {"train": {"steps": 1}} and {"train.steps": 1}."""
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
    key, equals, text = assignment.partition("=")
    if not equals or not text.strip():
        raise UsageError(f"Expected KEY=VALUE, such as train.worlds=64, but got {assignment!r}.")
    return key, text


def from_assignments(assignments: Iterable[str]) -> Flat:
    return flatten({key: parse_value(text) for key, text in map(split_assignment, assignments)})


def from_variations(assignments: Iterable[str]) -> dict[str, list[Any]]:
    """From `KEY=A,B`. A key that comes twice has the values of both."""
    varied: dict[str, list[Any]] = {}
    for key, text in map(split_assignment, assignments):
        for name, values in flatten({key: [*map(parse_value, split_list(text))]}).items():
            varied.setdefault(name, []).extend(values)
    return varied


def from_file(path: str | Path) -> Flat:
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
    """A world's tuned defaults and presets: rules in `defaults/`, of which the later wins."""

    def __init__(self, world: str):
        table = _defaults_file(world if world in BUILT_IN["world"] else "any-world")
        self.method: str = table["method"]
        self.rivals: list[str] = table["rivals"]
        self._rules: list[dict[str, Any]] = table["rules"]

    @property
    def presets(self) -> list[str]:
        named = (rule.get("when", {}).get("preset", []) for rule in self._rules)
        return sorted({name for names in named for name in names})

    def settings(self, method: str, preset: str | None, given: Flat) -> Flat:
        if preset is not None and preset.lower() not in self.presets:
            raise unknown("preset for this world called", preset, self.presets)
        facts = given | {"method": method, "preset": preset and preset.lower()}
        flat: Flat = {}
        for rule in self._rules:
            if all(facts.get(fact) in values for fact, values in rule.get("when", {}).items()):
                flat |= flatten({key: value for key, value in rule.items() if key != "when"})
        return flat


@cache
def _defaults_file(name: str) -> dict[str, Any]:
    return tomllib.loads((files("heedful.config") / "defaults" / f"{name}.toml").read_text("utf-8"))
