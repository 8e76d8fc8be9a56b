"""All that decides a run: its world, method, seed and fully resolved settings."""

import inspect
import shlex
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import PurePath
from typing import Any, get_args

from pydantic import BaseModel

from heedful.config import registry
from heedful.config.literals import NULLS, Null, as_text, is_literal
from heedful.config.parsing import SECTIONS, Flat, WorldDefaults
from heedful.config.registry import BUILT_IN, Factory, Kind
from heedful.config.settings import ChannelSettings, Encoder, ModelSettings, Settings, TrainSettings
from heedful.config.validation import arguments, schema_of, validated
from heedful.env.targets import TargetFunction, is_given
from heedful.limits import MAX_SEED, UsageError, blaming, unknown

KINDS: tuple[Kind, ...] = ("world", "method")
#: The settings that can name a user's code, and the key of each in `Recipe.allowed`.
CODE_SETTINGS = {"method.target": "target", "model.encoder": "encoder"}
FIXED_SCHEMAS: dict[str, type[BaseModel]] = {
    "model": ModelSettings,
    "channel": ChannelSettings,
    "train": TrainSettings,
}


@dataclass(frozen=True)
class Recipe:
    """What to train. It makes the world and the method, if it is allowed to run their code."""

    world: str
    method: str
    seed: int
    settings: Settings = field(default_factory=Settings)
    #: Outside code that may be run: what the user named or passed, and never what a file names.
    allowed: dict[str, str | Factory] = field(default_factory=dict)
    preset: str | None = None
    given: tuple[str, ...] = ()  # the settings that the user chose; the rest are defaults

    @classmethod
    def named(cls, world: str | Factory, method: str | Factory | None, seed: int) -> Recipe:
        """Make a recipe whose settings are still to be resolved."""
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
    ) -> Recipe:
        """Fill in every setting.

        Later wins: the world's defaults for these `facts`, the preset, `inherited`, then `given`.
        """
        own = (inherited or {}) | given
        if hasattr(target := own.get("method.target"), "tolist"):
            own["method.target"] = target.tolist()  # type: ignore[union-attr]
        flat = WorldDefaults(self.world).settings(self.method, preset, own | (facts or {})) | own
        for key in CODE_SETTINGS:
            if _names_code(flat.get(key)):
                flat[key] = registry.name_of("method", flat[key])
        _require_known_encoder(flat.get("model.encoder"))
        self._refuse_other_methods_settings(flat)
        sections = {
            section: validated(section, self.schema(section), _section(flat, section))
            for section in SECTIONS
        }
        settings, preset = Settings.model_validate(sections), preset and preset.lower()
        return replace(self.with_code(given), settings=settings, preset=preset, given=tuple(given))

    def _refuse_other_methods_settings(self, flat: Flat) -> None:
        own = self.schema("method").model_fields
        for name in [name for name in _section(flat, "method") if name not in own]:
            others = (replace(self, method=method) for method in BUILT_IN["method"])
            if having := [o.method for o in others if name in o.schema("method").model_fields]:
                raise UsageError(
                    f"There is no setting 'method.{name}' in {self.method}. Choose a method that"
                    f" has it: {', '.join(having)}."
                )

    def with_code(self, given: Flat) -> Recipe:
        """Allow it to run the target function and the encoder that `given` names, if any."""
        code = {
            kind: given[key] for key, kind in CODE_SETTINGS.items() if _names_code(given.get(key))
        }
        return replace(self, allowed=self.allowed | code)

    def changed(self, given: Flat, is_chosen: bool = True) -> Recipe:
        """Give it some other settings, which the user chose or else heedful did."""
        sections = self.settings.model_dump()
        for section in {key.partition(".")[0] for key in given}:
            values = sections[section] | _section(given, section)
            sections[section] = validated(section, self.schema(section), values)
        chosen = tuple(dict.fromkeys([*self.given, *given])) if is_chosen else self.given
        return replace(self, settings=Settings.model_validate(sections), given=chosen)

    def holding(self, stored: Flat) -> Recipe:
        """Give it the settings that an earlier run stored, exactly as they were."""
        flat = self.flat() | stored
        sections = {section: _section(flat, section) for section in SECTIONS}
        return replace(self, settings=Settings.model_validate(sections))

    def schema(self, section: Any) -> type[BaseModel]:
        """Give the keys, types and defaults of a section of settings."""
        return FIXED_SCHEMAS.get(section) or schema_of(self.factory(section))

    def factory(self, kind: Kind) -> Factory:
        """Load what makes the world or the method, or refuse if its code may not be run."""
        name = getattr(self, kind)
        source = name if name in BUILT_IN[kind] else self.allowed.get(kind)
        if source is None:
            raise UsageError(
                f"This run's {kind} is outside code, {name!r}, which heedful runs only if you ask."
                f" Name it again with --{kind}, or pass --trust."
            )
        return registry.load(kind, source) if isinstance(source, str) else source

    def make(self, kind: Kind) -> Any:
        """Make a new world or method, with its settings."""
        factory, stored = self.factory(kind), getattr(self.settings, kind)
        passed = arguments(kind, schema_of(factory), stored, self.given)
        with blaming(
            f"{getattr(self, kind)} could not be made" + (f" with {passed}" if passed else "")
        ):
            return factory(**passed)

    def make_env(self, rendering: bool) -> Any:
        """Make a PettingZoo environment, which draws frames if it is asked to and can be."""
        source = self.allowed["world"]
        pinned = _loaded_once(source) if isinstance(source, str) else source
        recipe = replace(self, allowed=self.allowed | {"world": pinned})
        if rendering and recipe.takes("world.render_mode"):
            recipe = recipe.changed({"world.render_mode": "rgb_array"})
        return recipe.make("world")

    def takes(self, key: str) -> bool:
        """Whether it has a setting with this key."""
        section, _, name = key.partition(".")
        schema = self.schema(section)
        return name in schema.model_fields or schema.model_config.get("extra") == "allow"

    def target_function(self) -> TargetFunction | None:
        """Load the function for `method.target`: one that was given, or the method's default."""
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

    def encoder(self) -> Factory | None:
        """Load the user's code that `model.encoder` names, or refuse if it may not be run."""
        source, name = self.allowed.get("encoder"), self.settings.model.encoder
        if source is None and _names_code(name):
            raise UsageError(
                f"This run's encoder is outside code, {name!r}, which heedful runs only if you ask."
                " Name it again with --encoder, or pass --trust. With --start-from, set"
                " model.encoder."
            )
        return registry.load("method", source) if isinstance(source, str) else source

    def outside_code(self) -> dict[str, Factory]:
        """Load all of its code that is not heedful's own and may be run, by kind."""
        code: dict[str, Any] = {
            kind: self.factory(kind)
            for kind in KINDS
            if kind in self.allowed and getattr(self, kind) not in BUILT_IN[kind]
        }
        if "target" in self.allowed:
            code["target"] = self.target_function()
        if "encoder" in self.allowed:
            code["encoder"] = self.encoder()
        return code

    def command_name(self, kind: Kind) -> str | None:
        """Say what a command would call its world or method, if a command can name it."""
        return registry.command_name(kind, self.allowed.get(kind, getattr(self, kind)))

    @property
    def command(self) -> str | None:
        """The command that makes this run. None if there is none, as for a lambda."""
        options = [("--method=", self.command_name("method")), ("--seed=", str(self.seed))]
        options += [("--preset=", self.preset)] if self.preset else []
        values = self.flat()
        for key, kind in CODE_SETTINGS.items():
            if callable(code := self.allowed.get(kind)):
                values[key] = code
        options += [(f"--set={key}=", typed(values[key])) for key in self.given]
        return command_of("train", [("", self.command_name("world")), *options])

    @property
    def is_built_in(self) -> bool:
        """Whether it runs none of a user's code."""
        is_named = self.world in BUILT_IN["world"] and self.method in BUILT_IN["method"]
        return is_named and self.allowed.keys().isdisjoint(CODE_SETTINGS.values())

    @property
    def may_have_sides(self) -> bool:
        """Whether nobody has said that all the agents are one team, or which of them are."""
        return self.settings.train.team is None and self.world not in BUILT_IN["world"]

    def flat(self) -> Flat:
        """Give everything by its key, in a form that shows how two recipes differ."""
        settings = {
            f"{section}.{name}": value
            for section, values in self.settings.model_dump().items()
            for name, value in values.items()
        }
        return {"world": self.world, "method": self.method, "seed": self.seed} | settings


def command_of(verb: str, options: list[tuple[str, str | None]]) -> str | None:
    """Write a command, from each option's start and its value. None if a value cannot be typed."""
    if any(value is None for _, value in options):
        return None
    return shlex.join(["heedful", verb, *(f"{start}{value}" for start, value in options)])


def typed(value: Any) -> str | None:
    """Write a value as a command would give it, if one can."""
    if isinstance(value, Null):
        return str(value)
    if callable(value):
        value = registry.command_name("method", value) or value
    value = str(value) if isinstance(value, PurePath) else value
    value = value.tolist() if hasattr(value, "tolist") else value
    return as_text(value) if is_literal(value) else None


def checked_seed(seed: int) -> int:
    """Give a seed as a plain whole number, or refuse it."""
    if isinstance(seed, str) or not 0 <= seed <= MAX_SEED or seed != int(seed):
        raise UsageError(f"A seed is a whole number from 0 to {MAX_SEED:,}, not {seed}.")
    return int(seed)


@cache
def _loaded_once(world: str) -> Factory:
    """For a process that steps environments: an edit during training must not reach evaluation."""
    return registry.load("world", world)


def _names_code(value: Any) -> bool:
    return callable(value) or is_given(value)


def _require_known_encoder(encoder: Any) -> None:
    """Pydantic would list every form that the setting has, and not the nearest name."""
    for name in encoder.values() if isinstance(encoder, dict) else [encoder]:
        is_name = isinstance(name, str) and name.lower() not in NULLS
        if is_name and name not in get_args(Encoder) and not _names_code(encoder):
            raise unknown("encoder", name, get_args(Encoder))


def _section(flat: Flat, section: str) -> dict[str, Any]:
    prefix = f"{section}."
    return {key.removeprefix(prefix): v for key, v in flat.items() if key.startswith(prefix)}
