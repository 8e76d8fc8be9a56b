"""The one place where the step of a user's JAX world, or of JaxMARL's, is checked and completed."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from heedful.env.agent_layout import AgentLayout
from heedful.env.arrays import default_key, make_key
from heedful.env.base import World
from heedful.env.spaces import Space
from heedful.env.spec import Spec, role_of
from heedful.env.timestep import TimeStep
from heedful.limits import UsageError, blaming
from heedful.scene import Scene

#: What an optional field holds on a step that leaves it out.
FILLS = {"leaving": False, "action_mask": True, "links": True, "signals": False, "goals": -1}
#: Optional fields that no step may leave out, once one gives them.
STEADY = ("distances", "senders", "positions")
PRESENCE = ("alive", "joined")


class Trace(NamedTuple):
    """Shapes and types, from tracing a reset and a step."""

    key: Callable[[PRNGKeyArray], PRNGKeyArray]  # gives the kind of key that the world can use
    dtypes: list[Any]  # of the state's leaves, wide enough for every step
    observation: Space  # as the world gives it, before it is flattened
    first: TimeStep
    later: TimeStep
    varying: set[str]  # of `PRESENCE`


class CheckedWorld(World):
    """Another world, whose reset and step have the same fields, and flat observations."""

    def __init__(self, world: World, name: str):
        self.world, self._name = world, name
        self.version, self.is_adapter = world.version, world.is_adapter
        self.kind = world.kind if world.is_adapter else World.kind  # a setting may have that name
        self.pays_absent_agents = world.pays_absent_agents

    @cached_property
    def spec(self) -> Spec:
        with blaming(f"{self._name} has no sizes"):
            spec = self.world.spec
        if not isinstance(spec, Spec):
            raise UsageError(f"{self._name}'s spec must be a heedful.Spec, or a property.")
        if min(spec.agents, spec.max_steps, spec.actions + spec.controls) < 1:
            raise UsageError(f"{self._name}'s spec needs an agent, an action and a step.")
        return spec

    @cached_property
    def agent_layout(self) -> AgentLayout:
        if not self.is_adapter:
            layout = super().agent_layout
            role = replace(layout.roles[0], observation=self._trace.observation)
            return replace(layout, roles=(role,))
        with blaming(f"{self._name}'s reset cannot be traced by JAX"):
            return self.world.agent_layout

    @cached_property
    def preview(self) -> TimeStep:
        return jax.eval_shape(self._completed, self._trace.first)

    @property
    def opponents(self) -> tuple[tuple[str, ...], ...]:
        if not self.is_adapter:
            return ()
        with blaming(f"{self._name}'s teams cannot be read"):
            return self.world.opponents

    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]:
        state, now = self.world.reset(self._trace.key(key))
        return self._typed(state), self._completed(now)

    def step(self, state: Any, actions: Array, key: PRNGKeyArray) -> tuple[Any, TimeStep]:
        state, now = self.world.step(state, actions, self._trace.key(key))
        return self._typed(state), self._completed(now)

    def scene(self, state: Any, now: TimeStep) -> Scene:
        with blaming(f"{self._name}'s scene cannot be drawn"):
            observation = self._trace.observation.unflattened(now.observation, own_types=True)
            return self.world.scene(state, replace(now, observation=observation))

    def summarise(self, means: dict[str, float], score: float) -> dict[str, float]:
        return self.world.summarise(means, score)

    def unwrapped(self, state: Any) -> Any:
        return self.world.unwrapped(state)

    def close(self) -> None:
        self.world.close()

    @cached_property
    def _trace(self) -> Trace:
        try:
            return self._traced(lambda key: key)
        except UsageError:  # heedful's keys are faster, but not all code takes them
            return self._traced(default_key)

    def _traced(self, key: Callable[[PRNGKeyArray], PRNGKeyArray]) -> Trace:
        spec, varying, spaces = self.spec, set[str](), list[Space]()
        shape = (spec.agents,) if spec.is_plain else (spec.agents, spec.picks + spec.controls)

        def checked(call: str, *arguments: Any) -> tuple[Any, TimeStep]:
            with blaming(f"{self._name}'s {call} cannot be traced by JAX"):
                shown = getattr(self.world, call)(*arguments, key(make_key(0, 0)))
                is_pair = isinstance(shown, (tuple, list)) and len(shown) == 2
                if not is_pair or not isinstance(shown[1], TimeStep):
                    raise UsageError(f"{self._name}'s {call} must return (state, TimeStep).")
                state, now = shown
                spaces.append(self._observation_space(now.observation, call))
                self._require_shapes(now, call)
                self._require_rows(now, call)
                varying.update(f for f in PRESENCE if not isinstance(getattr(now, f), bool))
                return jax.tree.map(jnp.asarray, state), self._as_arrays(now)

        def step(state: Any) -> tuple[Any, TimeStep]:
            return checked("step", state, jnp.zeros(shape, float if spec.controls else int))

        start, first = jax.eval_shape(lambda: checked("reset"))
        state, later = jax.eval_shape(step, start)
        shapes: list[Any] = [
            (jax.tree.structure(each), [leaf.shape for leaf in jax.tree.leaves(each)])
            for each in (start, state)
        ]
        if shapes[0] != shapes[1]:
            raise UsageError(f"{self._name}'s reset and step must give states of the same shapes.")
        if _key_types(start) != _key_types(state):
            raise UsageError(f"{self._name}'s reset and step must keep keys of the same kind.")
        if spaces[0] != spaces[1]:
            raise UsageError(
                f"{self._name}'s reset and step must give observations of the same shapes, with"
                " bytes in both or in neither."
            )
        for name in STEADY:
            if len({getattr(getattr(now, name), "shape", None) for now in (first, later)}) > 1:
                raise UsageError(
                    f"{self._name} must give {name} from both reset and step, or none. Their"
                    " shapes must agree."
                )
        # A type can pass from one part of the state to another, a step at a time.
        for _ in jax.tree.leaves(start):
            before, start = start, jax.tree.map(_wider, start, state)
            if _dtypes(before) == _dtypes(start):
                break
            state = jax.eval_shape(step, start)[0]
        return Trace(key, _dtypes(start), spaces[0], first, later, varying)

    def _typed(self, state: Any) -> Any:
        """Many worlds start with other types than their steps give, which no loop takes."""
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(
            structure, map(jnp.asarray, leaves, self._trace.dtypes, strict=True)
        )

    def _arrays(self, observation: Any) -> Any:
        """A tuple with a flat observation for each agent is their rows, and not their parts."""
        arrays, spec = _as_tree(observation), self.spec
        if isinstance(arrays, tuple):
            with suppress(TypeError, ValueError):
                if (rows := jnp.asarray(arrays)).shape == (spec.agents, spec.observation_size):
                    return rows
        return arrays

    def _observation_space(self, observation: Any, call: str) -> Space:
        spec, arrays = self.spec, self._arrays(observation)
        space, shapes = Space.of_arrays(arrays), jax.tree.map(lambda x: x.shape, arrays)
        by_agent = all(array.shape[:1] == (spec.agents,) for array in jax.tree.leaves(arrays))
        is_flat = space.kind == "real" and len(space.shape) < 2
        if not by_agent or space.size != spec.observation_size or (is_flat and not space.shape):
            raise UsageError(
                f"{self._name}'s {call} gives observation of shape {shapes}. By its spec, that must"
                f" be {(spec.agents, spec.observation_size)}, or any arrays with a first axis of"
                f" {spec.agents} agents and {spec.observation_size} values in all for each."
            )
        if spec.attributes and not is_flat:
            raise UsageError(
                f"{self._name}'s spec has attributes, so its observation must be flat."
            )
        return role_of(spec).observation if is_flat else space

    def _require_shapes(self, now: TimeStep, call: str) -> None:
        spec = self.spec
        one, each, pairs = (), (spec.agents,), (spec.agents,) * 2
        allowed: dict[str, list[tuple[int, ...]]] = {
            "action_mask": [(spec.agents, spec.picks * spec.actions + spec.controls)],
            **{name: [each, one, (1,)] for name in ("reward", *PRESENCE)},
            **{name: [one] for name in ("terminated", "truncated")},
            **{name: [each] for name in ("leaving", "signals", "goals")},
            **{name: [pairs] for name in ("links", "distances")},
        }
        fields = [(name, getattr(now, name), shapes) for name, shapes in allowed.items()]
        fields += [(f"target {name!r}", value, [pairs]) for name, value in now.targets.items()]
        fields += [(f"metric {name!r}", value, [one]) for name, value in now.metrics.items()]
        for name, value, shapes in fields:
            if value is None and name not in (*FILLS, "distances"):
                raise UsageError(f"{self._name}'s {call} gives None for {name}.")
            if value is not None and (shape := jnp.asarray(value).shape) not in shapes:
                raise UsageError(
                    f"{self._name}'s {call} gives {name} of shape {shape}. By its spec, that must"
                    f" be {shapes[0] or 'one value'}."
                )
        if now.goals is not None and not spec.goals:
            raise UsageError(f"{self._name}'s {call} gives goals, but its spec names none.")

    def _require_rows(self, now: TimeStep, call: str) -> None:
        """Check the fields that have a row for each agent, as long as the world likes."""
        agents = self.spec.agents
        for name, columns in (("senders", "places"), ("positions", "dimensions")):
            if (value := getattr(now, name)) is None:
                continue
            rows = jnp.asarray(value)
            if rows.ndim != 2 or len(rows) != agents or not rows.size:
                raise UsageError(
                    f"{self._name}'s {call} gives {name} of shape {rows.shape}. That must be"
                    f" ({agents}, {columns})."
                )
            if name == "senders" and not jnp.issubdtype(rows.dtype, jnp.integer):
                raise UsageError(
                    f"{self._name}'s senders must be agents' indices. For a mask, give links."
                )

    def _as_arrays(self, now: TimeStep) -> TimeStep:
        """With truth values as such, since `~` makes nonsense of 0 and 1."""
        given = {name: value for name in FILLS if (value := getattr(now, name)) is not None}
        fields: Any = {name: jnp.asarray(value, type(FILLS[name])) for name, value in given.items()}
        for name in STEADY:
            if (value := getattr(now, name)) is not None:
                fields[name] = jnp.asarray(value, int if name == "senders" else float)
        targets = {name: jnp.asarray(value, bool) for name, value in now.targets.items()}
        arrays = self._arrays(now.observation)
        flat = jax.vmap(partial(Space.of_arrays(arrays).flattened, xp=jnp))(arrays)
        return replace(now, observation=flat, targets=targets, **fields)

    def _completed(self, now: TimeStep) -> TimeStep:
        """With every field that either the reset or a step has."""
        trace, now, agents = self._trace, self._as_arrays(now), self.spec.agents
        fields: dict[str, Any] = {
            name: jnp.broadcast_to(jnp.asarray(getattr(now, name), bool), agents)
            for name in trace.varying
        }
        targets, metrics = dict(now.targets), dict(now.metrics)
        for shown in (trace.first, trace.later):
            for name, fill in FILLS.items():
                if getattr(now, name) is None and (like := getattr(shown, name)) is not None:
                    fields[name] = jnp.full(like.shape, fill)
            targets |= {
                n: jnp.zeros((agents,) * 2, bool) for n in shown.targets if n not in targets
            }
            metrics |= {name: 0.0 for name in shown.metrics if name not in metrics}
        return replace(now, targets=targets, metrics=metrics, **fields)


def _as_tree(observation: Any) -> Any:
    """An observation's dicts and tuples, with arrays in them. A list is an array."""
    if isinstance(observation, Mapping) or hasattr(observation, "_asdict"):
        parts = observation if isinstance(observation, Mapping) else observation._asdict()
        return {key: _as_tree(part) for key, part in parts.items()}
    if isinstance(observation, tuple):
        return tuple(map(_as_tree, observation))
    return jnp.asarray(observation)


def _dtypes(state: Any) -> list[Any]:
    return [leaf.dtype for leaf in jax.tree.leaves(state)]


def _key_types(state: Any) -> list[Any]:
    return [dtype for dtype in _dtypes(state) if jnp.issubdtype(dtype, jax.dtypes.prng_key)]


def _wider(start: Any, later: Any) -> Any:
    """The type that a step gives, unless it would lose the fractions that a reset gave."""
    if jnp.issubdtype(start.dtype, jnp.floating) and not jnp.issubdtype(later.dtype, jnp.inexact):
        return start
    return later
