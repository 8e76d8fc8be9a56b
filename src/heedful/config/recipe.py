"""All that decides a run: its world, method, seed and fully resolved settings."""

import inspect
import shlex
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel

from heedful.config import registry
from heedful.config.literals import Null, as_text, is_literal
from heedful.config.parsing import SECTIONS, Flat, WorldDefaults
from heedful.config.registry import BUILT_IN, Factory, Kind
from heedful.config.settings import ChannelSettings, ModelSettings, Settings, TrainSettings
from heedful.config.validation import arguments, schema_of, validated
from heedful.env.targets import TargetFunction, is_given
from heedful.limits import MAX_SEED, UsageError, blaming

KINDS: tuple[Kind, ...] = ("world", "method")
FIXED_SCHEMAS: dict[str, type[BaseModel]] = {
    "model": ModelSettings,
    "channel": ChannelSettings,
    "train": TrainSettings,
}


@dataclass(frozen=True)
class Recipe:
    world: str
    method: str
    seed: int
    settings: Settings = field(default_factory=Settings)
    #: Outside code that may be run: what the user named or passed, and never what a file names.
    allowed: dict[str, str | Factory] = field(default_factory=dict)
    preset: str | None = None
    given: tuple[str, ...] = ()  # the settings that the user chose; the rest are defaults

    @classmethod
    def named(cls, world: str | Factory, method: str | Factory | None, seed: int) -> "Recipe":
        """A recipe whose settings are still to be resolved."""
        world_name = registry.name_of("world", world)
        method = method or WorldDefaults(world_name).method
        method_name = registry.name_of("method", method)
        return cls(
            world_name, method_name, checked_seed(seed), allowed={"world": world, "method": method}
        )

    def resolved(
        self,
        preset: str | None,
        given: Flat,
        facts: Flat | None = None,
        inherited: Flat | None = None,
    ) -> "Recipe":
        """Later wins: the tuned defaults for these `facts`; the preset; `inherited`; `given`."""
        own = (inherited or {}) | given
        flat = WorldDefaults(self.world).settings(self.method, preset, own | (facts or {})) | own
        allowed, target = self.with_target(own).allowed, flat.get("method.target", "")
        if callable(target) or is_given(target):
            flat["method.target"] = registry.name_of("method", target)
        elif hasattr(target, "tolist"):
            flat["method.target"] = target.tolist()
        sections = {
            section: validated(section, self.schema(section), _section(flat, section))
            for section in SECTIONS
        }
        settings, preset = Settings.model_validate(sections), preset and preset.lower()
        return replace(self, settings=settings, allowed=allowed, preset=preset, given=tuple(given))

    def with_target(self, given: Flat) -> "Recipe":
        """Allowed to run the function for `method.target`, if `given` has one."""
        target: Any = given.get("method.target")
        if callable(target) or is_given(target):
            return replace(self, allowed=self.allowed | {"target": target})
        return self

    def changed(self, given: Flat, is_chosen: bool = True) -> "Recipe":
        """With some other settings, which the user chose or else heedful did."""
        sections = self.settings.model_dump()
        for section in {key.partition(".")[0] for key in given}:
            values = sections[section] | _section(given, section)
            sections[section] = validated(section, self.schema(section), values)
        chosen = tuple(dict.fromkeys([*self.given, *given])) if is_chosen else self.given
        return replace(self, settings=Settings.model_validate(sections), given=chosen)

    def holding(self, stored: Flat) -> "Recipe":
        """With the settings that an earlier run stored, exactly as they were."""
        flat = self.flat() | stored
        sections = {section: _section(flat, section) for section in SECTIONS}
        return replace(self, settings=Settings.model_validate(sections))

    def schema(self, section: Any) -> type[BaseModel]:
        return FIXED_SCHEMAS.get(section) or schema_of(self.factory(section))

    def factory(self, kind: Kind) -> Factory:
        name = getattr(self, kind)
        source = name if name in BUILT_IN[kind] else self.allowed.get(kind)
        if source is None:
            raise UsageError(
                f"This run's {kind} is outside code, {name!r}, which heedful runs only if you ask."
                f" Name it again with --{kind}, or pass --trust."
            )
        return registry.load(kind, source) if isinstance(source, str) else source

    def make(self, kind: Kind) -> Any:
        factory, stored = self.factory(kind), getattr(self.settings, kind)
        passed = arguments(kind, schema_of(factory), stored, self.given)
        with blaming(f"{getattr(self, kind)} could not be made" + f" with {passed}" * bool(passed)):
            return factory(**passed)

    def make_env(self, rendering: bool) -> Any:
        """A PettingZoo environment, which draws frames if it is asked to and can be."""
        source = self.allowed["world"]
        pinned = _loaded_once(source) if isinstance(source, str) else source
        recipe = replace(self, allowed=self.allowed | {"world": pinned})
        if rendering and recipe.takes("world.render_mode"):
            recipe = recipe.changed({"world.render_mode": "rgb_array"})
        return recipe.make("world")

    def takes(self, key: str) -> bool:
        section, _, name = key.partition(".")
        schema = self.schema(section)
        return name in schema.model_fields or schema.model_config.get("extra") == "allow"

    def target_function(self) -> TargetFunction | None:
        """The user's function for `method.target`: one that was given, or the method's default."""
        source = self.allowed.get("target")
        if source is None and self.method not in BUILT_IN["method"]:
            default = getattr(self.make("method"), "loss_target", None)
            # A name is run only if the method's code holds it, and not just the run's record.
            field = self.schema("method").model_fields.get("target")
            is_in_code = is_given(default) and (field is None or field.default == default)
            source = default if callable(default) or is_in_code else None
        function = registry.load("method", source) if isinstance(source, str) else source
        try:
            if function is not None:
                inspect.signature(function).bind("observations", "state")
        except TypeError:
            raise UsageError(
                "A target function takes two arguments: observations, state."
            ) from None
        return function

    def outside_code(self) -> dict[str, Factory]:
        """The world, method and target function that are not heedful's own, if they may be run."""
        code: dict[str, Any] = {
            kind: self.factory(kind)
            for kind in KINDS
            if kind in self.allowed and getattr(self, kind) not in BUILT_IN[kind]
        }
        if "target" in self.allowed:
            code["target"] = self.target_function()
        return code

    def command_name(self, kind: Kind) -> str | None:
        return registry.command_name(kind, self.allowed.get(kind, getattr(self, kind)))

    @property
    def command(self) -> str | None:
        """The command that makes this run. None if there is none, as for a lambda."""
        options = [("--method=", self.command_name("method")), ("--seed=", str(self.seed))]
        options += [("--preset=", self.preset)] if self.preset else []
        values = self.flat()
        if callable(target := self.allowed.get("target")):
            values["method.target"] = target
        options += [(f"--set={key}=", typed(values[key])) for key in self.given]
        return command_of("train", [("", self.command_name("world")), *options])

    @property
    def is_built_in(self) -> bool:
        is_named = self.world in BUILT_IN["world"] and self.method in BUILT_IN["method"]
        return is_named and "target" not in self.allowed

    @property
    def may_have_sides(self) -> bool:
        """Whether nobody has said that all the agents are one team, or which of them are."""
        return self.settings.train.team is None and self.world not in BUILT_IN["world"]

    def flat(self) -> Flat:
        """Everything, in a form that shows how two recipes differ."""
        settings = {
            f"{section}.{name}": value
            for section, values in self.settings.model_dump().items()
            for name, value in values.items()
        }
        return {"world": self.world, "method": self.method, "seed": self.seed} | settings


def command_of(verb: str, options: list[tuple[str, str | None]]) -> str | None:
    """A command, from each option's start and its value. None if a value cannot be typed."""
    if any(value is None for _, value in options):
        return None
    return shlex.join(["heedful", verb, *(f"{start}{value}" for start, value in options)])


def typed(value: Any) -> str | None:
    """A value as a command would give it, if one can."""
    if isinstance(value, Null):
        return str(value)
    if callable(value):
        value = registry.command_name("method", value) or value
    value = str(value) if isinstance(value, PurePath) else value
    value = value.tolist() if hasattr(value, "tolist") else value
    return as_text(value) if is_literal(value) else None


def checked_seed(seed: int) -> int:
    if isinstance(seed, str) or not 0 <= seed <= MAX_SEED or seed != int(seed):
        raise UsageError(f"A seed is a whole number from 0 to {MAX_SEED:,}, not {seed}.")
    return int(seed)


@cache
def _loaded_once(world: str) -> Factory:
    """For a process that steps environments: an edit during training must not reach evaluation."""
    return registry.load("world", world)


def _section(flat: Flat, section: str) -> dict[str, Any]:
    prefix = f"{section}."
    return {key.removeprefix(prefix): v for key, v in flat.items() if key.startswith(prefix)}
