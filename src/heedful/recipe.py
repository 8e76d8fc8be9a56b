"""All that decides a run: its world, method, seed and fully resolved settings."""

import inspect
import shlex
import traceback
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel

from heedful import registry
from heedful.limits import MAX_SEED, UsageError
from heedful.registry import BUILT_IN, Factory, Kind
from heedful.settings import ChannelSettings, ModelSettings, Settings, TrainSettings
from heedful.sources import SECTIONS, Flat, Tuned, as_options
from heedful.targets import TargetFunction, is_given
from heedful.validation import schema_of, validated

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
    options: tuple[str, ...] = field(default=(), compare=False)  # that gave the settings

    @classmethod
    def named(cls, world: str | Factory, method: str | Factory | None, seed: int) -> "Recipe":
        """A recipe whose settings are still to be resolved."""
        world_name = registry.name_of("world", world)
        method = method or Tuned(world_name).method
        method_name = registry.name_of("method", method)
        return cls(
            world_name, method_name, checked_seed(seed), allowed={"world": world, "method": method}
        )

    def resolved(self, preset: str | None, given: Flat, facts: Flat | None = None) -> "Recipe":
        """Later wins: the tuned defaults, which may depend on `facts`; the preset; `given`."""
        flat = Tuned(self.world).settings(self.method, preset, given | (facts or {})) | given
        allowed, target = dict(self.allowed), given.get("method.target", "")
        if callable(target) or is_given(target):
            allowed["target"], flat["method.target"] = target, registry.name_of("method", target)
        elif hasattr(target, "tolist"):
            flat["method.target"] = target.tolist()
        sections = {
            section: validated(section, self.schema(section), _section(flat, section))
            for section in SECTIONS
        }
        settings, options = Settings.model_validate(sections), tuple(as_options(preset, given))
        return replace(self, settings=settings, allowed=allowed, options=options)

    def changed(self, given: Flat) -> "Recipe":
        sections = self.settings.model_dump()
        for section in {key.partition(".")[0] for key in given}:
            values = sections[section] | _section(given, section)
            sections[section] = validated(section, self.schema(section), values)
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
        factory, arguments = self.factory(kind), getattr(self.settings, kind)
        try:
            return factory(**arguments)
        except UsageError:
            raise
        except (TypeError, ValueError, AssertionError, ImportError) as error:
            # A factory that takes any keyword finds a wrong one only now.
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise UsageError(
                f"{getattr(self, kind)} could not be made with {arguments}:"
                f" {error} ({place.filename}, line {place.lineno})"
            ) from error

    def make_env(self, rendering: bool) -> Any:
        """A PettingZoo environment, which draws frames if it is asked to and can be."""
        if rendering and self.takes("world.render_mode"):
            return self.changed({"world.render_mode": "rgb_array"}).make("world")
        return self.make("world")

    def takes(self, key: str) -> bool:
        section, _, name = key.partition(".")
        schema = self.schema(section)
        return name in schema.model_fields or schema.model_config.get("extra") == "allow"

    def target_function(self) -> TargetFunction | None:
        source = self.allowed.get("target")
        function = registry.load("method", source) if isinstance(source, str) else source
        try:
            if function is not None:
                inspect.signature(function).bind("observations", "state")
        except TypeError:
            raise UsageError(
                "A target function takes two arguments: observations, state."
            ) from None
        return function

    @property
    def command(self) -> str:
        words = ["heedful", "train", self.world, f"--method={self.method}", f"--seed={self.seed}"]
        return shlex.join([*words, *self.options])

    @property
    def is_built_in(self) -> bool:
        is_named = self.world in BUILT_IN["world"] and self.method in BUILT_IN["method"]
        return is_named and "target" not in self.allowed

    def flat(self) -> Flat:
        """Everything, in a form that shows how two recipes differ."""
        settings = {
            f"{section}.{name}": value
            for section, values in self.settings.model_dump().items()
            for name, value in values.items()
        }
        return {"world": self.world, "method": self.method, "seed": self.seed} | settings


def checked_seed(seed: int) -> int:
    if not 0 <= seed <= MAX_SEED or seed != int(seed):
        raise UsageError(f"A seed is a whole number from 0 to {MAX_SEED:,}, not {seed}.")
    return int(seed)


def _section(flat: Flat, section: str) -> dict[str, Any]:
    prefix = f"{section}."
    return {key.removeprefix(prefix): v for key, v in flat.items() if key.startswith(prefix)}
