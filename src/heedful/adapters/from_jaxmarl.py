"""Plays a JaxMARL environment, or a wrapper of one, as a native world."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, Int, PRNGKeyArray

from heedful.adapters import jaxmarl_traits as traits
from heedful.adapters.endings import StepResult, last_step
from heedful.adapters.jaxmarl_masks import leaf_shapes, mask_reader
from heedful.adapters.jaxmarl_traits import is_jaxmarl
from heedful.env.agent_layout import EVERYONE, MASK, AgentLayout, mask_in
from heedful.env.base import World
from heedful.env.spaces import Space
from heedful.env.spec import Spec, spec_of
from heedful.env.timestep import TimeStep
from heedful.limits import LONGEST_OUTSIDE_EPISODE, UsageError

__all__ = ["JaxMARLWorld", "State", "is_jaxmarl"]

#: The ways in which environments take a team's actions. JaxMARL's own is the first.
FORMS = ("dict", "tuple", "array")


class State(NamedTuple):
    """A JaxMARL environment's state, with the number of steps taken in the episode."""

    inner: Any  # the environment's own
    time: Int[Array, ""]


class CallingConvention(NamedTuple):
    """How an environment takes its actions and its keys."""

    form: str  # one of `FORMS`
    raw_keys: bool  # whether it needs keys as `jax.random.PRNGKey` makes them


class JaxMARLWorld(World):
    """Plays an environment as its own `step` would, but keeps the last observation of an episode.

    Agents stay until the episode ends, since in JaxMARL a fallen one goes on earning.

    Args:
        env: The environment, with any wrappers.
        order: The agents' names as text, in the order that rows should follow. It is ignored unless
            it holds exactly the environment's agents.
    """

    kind = "JaxMARL"
    is_adapter = True

    def __init__(self, env: Any, order: Sequence[str] | None = None):
        if not hasattr(env, "agents"):
            raise UsageError(f"{type(env).__name__} has no `agents`, so its team is unknown.")
        self._env, self._agents = env, list(env.agents)
        self._rows = list(self._agents)
        if order is not None and sorted(order) == sorted(map(str, self._agents)):
            self._rows.sort(key=lambda agent: list(order).index(str(agent)))
        self._has_own_step = traits.has_own_step(env)

    @cached_property
    def agent_layout(self) -> AgentLayout:
        """The agents and their spaces, noting whether masks come apart from the observations."""
        spaces, (seen, inner) = self._spaces, self._start
        offered = jax.eval_shape(self._masks, inner)
        has_separate_masks = any(
            mask is not None and mask_in(view, None) is None and role.each("discrete", "low")
            for view, mask, role in zip(
                self._by_row(seen, "observations"),
                offered,
                map(spaces.role, range(len(self._rows))),
                strict=True,
            )
        )
        return replace(spaces, info_keys=(MASK,) if has_separate_masks else ())

    @cached_property
    def spec(self) -> Spec:
        return spec_of(self._spaces, LONGEST_OUTSIDE_EPISODE)

    @cached_property
    def opponents(self) -> tuple[tuple[str, ...], ...]:
        """The groups of agents that the environment declares to be opponents, or () if none."""
        return traits.sides(self._env)

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        seen, inner = self._env.reset(_raw(key) if self._convention.raw_keys else key)
        now = self._show(self._by_row(seen, "observations"), inner, 0.0)
        return State(inner, jnp.int32(0)), now

    def step(self, state: State, actions: Array, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        time = state.time + 1
        after, is_cut = self._last_step(time, state.inner, self._decoded(actions), key)
        # A count that ends a game before any stated limit is one of its rules.
        is_cut &= time >= min(self._lengths, default=LONGEST_OUTSIDE_EPISODE)
        now = self._show(after.observations, after.state, after.rewards)
        now = replace(now, terminated=after.done & ~is_cut, truncated=is_cut)
        return State(after.state, time), now

    def unwrapped(self, state: State) -> Any:
        return state.inner

    @cached_property
    def _lengths(self) -> list[int]:
        with jax.ensure_compile_time_eval():
            return traits.episode_lengths(self._env)

    @cached_property
    def _last_step(self) -> Callable[..., tuple[StepResult, Array]]:
        step, lengths = partial(self._transition, self._convention), self._lengths
        # Under `jit`, the step is read once however many programs use it.
        return jax.jit(partial(last_step, step, lengths, self._has_own_step))

    def _decoded(self, actions: Array) -> list[Any]:
        return [self._spaces.decode(row, actions[row], jnp) for row in range(len(self._rows))]

    def _transition(
        self, convention: CallingConvention, inner: Any, actions: list[Any], key: Any
    ) -> StepResult:
        """Call the environment for one step, and check what it gives."""
        by_agent = dict(zip(self._rows, actions, strict=True))
        chosen: Any = {agent: by_agent[agent] for agent in self._agents}
        if convention.form != "dict":
            chosen = tuple(chosen.values())
            chosen = jnp.stack(chosen) if convention.form == "array" else chosen
        # The stock `step` only adds a restart to `step_env`, but its `jit` sorts a dict's keys.
        step = self._env.step if self._has_own_step else self._env.step_env
        if not self._has_own_step:
            chosen = jax.tree.map(lambda x: x, chosen)
        results = step(_raw(key) if convention.raw_keys else key, inner, chosen)
        if not isinstance(results, (tuple, list)) or len(results) != 5:
            raise UsageError("A step must return (observations, state, rewards, dones, infos).")
        seen, after, rewards, dones, _ = results
        if leaf_shapes(after) != leaf_shapes(inner):
            raise UsageError("The state that a step gives has other shapes than that of a reset.")
        if not isinstance(dones, Mapping) or EVERYONE not in dones:
            raise UsageError(f"A step's dones lack {EVERYONE!r}, which says that an episode ended.")
        done = _scalar(dones[EVERYONE], f"dones[{EVERYONE!r}]").astype(bool)
        reward = self._rewards(rewards, convention)
        return StepResult(self._by_row(seen, "observations"), after, reward, done)

    def _rewards(self, rewards: Any, convention: CallingConvention) -> Array:
        if isinstance(rewards, Mapping):
            if unknown := [key for key in rewards if key != EVERYONE and key not in self._agents]:
                raise UsageError(f"A step pays a reward to {unknown[0]!r}, which is not an agent.")
        elif convention.form == "dict" and self._agents != list(range(len(self._agents))):
            # Nothing says that its values are by agent rather than, say, by objective.
            raise UsageError("A step's rewards must be a dict with a number for each agent.")
        each = zip(self._rows, self._by_row(rewards, "rewards"), strict=True)
        return jnp.stack([_scalar(reward, f"{agent}'s reward") for agent, reward in each])

    def _by_row(self, values: Any, what: str) -> list[Any]:
        """Put values in row order, from a dict by agent or a sequence in the agents' own order."""
        if not isinstance(values, Mapping):
            is_list = isinstance(values, (tuple, list))
            shape: tuple[int, ...] = (len(values),) if is_list else getattr(values, "shape", ())
            if shape[:1] != (len(self._agents),):
                raise UsageError(f"The {what} are not by agent: their shape is {shape}.")
            if isinstance(values, jax.ShapeDtypeStruct):
                values = [jax.ShapeDtypeStruct(shape[1:], values.dtype)] * shape[0]
            values = {agent: values[index] for index, agent in enumerate(self._agents)}
        for agent in self._rows:
            if agent not in values:
                raise UsageError(f"The {what} are not by agent: {agent} is not among {[*values]}.")
        return [values[agent] for agent in self._rows]

    def _show(self, observations: list[Any], inner: Any, reward: Any) -> TimeStep:
        spaces, rows, masks = self._spaces, [], []
        for index, (seen, offered) in enumerate(zip(observations, self._masks(inner), strict=True)):
            row = spaces.flattened(index, seen, jnp).astype(float)
            rows.append(jnp.pad(row, (0, spaces.observation_size - len(row))))
            masks.append(mask_in(seen, {MASK: offered}))
        if not spaces.is_padded and all(mask is None for mask in masks):
            return TimeStep(jnp.stack(rows), reward)
        legal = jnp.stack([spaces.legal(index, mask, jnp) for index, mask in enumerate(masks)])
        return TimeStep(jnp.stack(rows), reward, action_mask=legal)

    def _masks(self, inner: Any) -> list[Any]:
        """Give each row's mask from outside its observation, or None."""
        masks = self._read_masks(inner)
        if masks is None:
            return [None] * len(self._rows)
        if isinstance(masks, Mapping) and all(key in self._agents for key in masks):
            return [masks.get(agent) for agent in self._rows]  # any that is left out is free
        return self._by_row(masks, "action masks")

    @cached_property
    def _read_masks(self) -> Callable[[Any], Any]:
        key = self._key(self._needs_raw_start)
        return mask_reader(self._env, self._start[1], key, is_discrete=self._spaces.picks > 0)

    @cached_property
    def _spaces(self) -> AgentLayout:
        with jax.ensure_compile_time_eval():  # spaces hold JAX arrays, and a trace may ask first
            declared = AgentLayout.of(self._env, self._rows)
        each = []
        for row, seen in enumerate(self._by_row(self._start[0], "observations")):
            space = _as_given(declared.role(row).observation, seen)
            # It declares 16 values for a team of any size, and its users cannot mend that.
            if traits.is_a(self._env, "SimpleFacmacMPE"):
                space = Space("real", seen.shape)
            each.append(replace(declared.role(row), observation=space))
        roles = tuple(dict.fromkeys(each))
        return replace(declared, roles=roles, role_of=tuple(map(roles.index, each)))

    @staticmethod
    def _key(is_raw: bool) -> Array:
        return jax.random.PRNGKey(0) if is_raw else jax.random.key(0)

    @cached_property
    def _needs_raw_start(self) -> bool:
        try:
            jax.eval_shape(lambda key: self._env.reset(key), self._key(False))
        except Exception:
            return True
        return False

    @cached_property
    def _start(self) -> tuple[Any, Any]:
        """The shapes of what a reset gives."""
        return jax.eval_shape(lambda key: self._env.reset(key), self._key(self._needs_raw_start))

    @cached_property
    def _convention(self) -> CallingConvention:
        """The first way of calling the environment in which every agent's action has an effect."""
        failures: list[Exception] = []
        for raw_keys in (False, True):
            for form in FORMS:
                try:
                    self._check_convention(CallingConvention(form, raw_keys))
                except Exception as error:
                    failures.append(error)
                else:
                    return CallingConvention(form, raw_keys)
        # A mistake found in what a step gave says more than a step that could not be called.
        raise next((error for error in failures if isinstance(error, UsageError)), failures[0])

    def _check_convention(self, convention: CallingConvention) -> None:
        def first_step(actions: list[Any], key: PRNGKeyArray) -> StepResult:
            inner = self._env.reset(_raw(key) if convention.raw_keys else key)[1]
            return self._transition(convention, jax.tree.map(jnp.asarray, inner), actions, key)

        units = self._spaces.units
        actions = jax.eval_shape(self._decoded, units.offset.astype(np.float32))
        jaxpr = jax.make_jaxpr(first_step)(actions, jax.random.key(0)).jaxpr
        is_used = iter(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1])
        has_choice = [row.any() for row in units.low < units.high]
        for agent, action, chooses in zip(self._rows, actions, has_choice, strict=True):
            used = [next(is_used) for _ in jax.tree.leaves(action)]
            if chooses and not any(used):
                raise UsageError(
                    f"The environment ignores {agent}'s action: nothing that a step gives depends"
                    " on it. If it is not meant to act, give it a Discrete(1) action space."
                )


def _as_given(space: Space, seen: Any) -> Space:
    """Give each picture its real shape and type. Some are declared with their sides swapped."""
    if space.parts:
        given = dict(enumerate(seen)) if isinstance(seen, (tuple, list)) else seen
        if not isinstance(given, Mapping):
            return space
        return replace(
            space, parts=tuple((k, _as_given(part, given.get(k))) for k, part in space.parts)
        )
    shape = getattr(seen, "shape", ())
    if (
        space.kind != "real"
        or max(len(space.shape), len(shape)) < 2
        or math.prod(shape) != space.values
    ):
        return space
    return replace(space, shape=shape if len(shape) > 1 else space.shape, dtype=seen.dtype.name)


def _raw(key: PRNGKeyArray) -> Array:
    """Turn a key into the two numbers that `jax.random.PRNGKey` gives."""
    data = jax.random.key_data(key)
    return data if data.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def _scalar(value: Any, what: str) -> Array:
    if value is None or isinstance(value, (Mapping, str)):
        raise UsageError(f"{what} must be one number, but is {type(value).__name__}.")
    array = jnp.asarray(value)
    if array.size != 1:
        raise UsageError(f"{what} must be one number, but its shape is {array.shape}.")
    return array.reshape(())
