"""A JaxMARL environment, or a wrapper of one, as a native world."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from heedful.adapters.jaxmarl_traits import is_jaxmarl
from heedful.env.agent_layout import EVERYONE, MASK, AgentLayout, mask_in
from heedful.env.base import Spec, TimeStep, World
from heedful.env.spaces import Space
from heedful.limits import LONGEST_OUTSIDE_EPISODE, UsageError

__all__ = ["JaxMARLWorld", "State", "is_jaxmarl"]

#: The ways in which environments take a team's actions. JaxMARL's own is the first.
FORMS = ("dict", "tuple", "array")


class State(NamedTuple):
    inner: Any
    time: Int[Array, ""]


class CallingConvention(NamedTuple):
    """How an environment must be called."""

    form: str
    raw_keys: bool


class JaxMARLWorld(World):
    """Plays an environment as its own `step` would, but keeps the last observation of an episode.

    Agents stay until the episode ends, since in JaxMARL a fallen one goes on earning. If `order`
    holds exactly the agents' names, as text, then rows follow it.
    """

    kind = "JaxMARL"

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
        spaces, (seen, inner) = self._spaces, self._start
        offered = jax.eval_shape(self._masks, inner)
        is_told = any(
            mask is not None and mask_in(view, None) is None and role.each("discrete", "low")
            for view, mask, role in zip(
                self._by_row(seen, "observations"),
                offered,
                map(spaces.role, range(len(self._rows))),
                strict=True,
            )
        )
        return replace(spaces, info_keys=(MASK,) * is_told)

    @cached_property
    def spec(self) -> Spec:
        return Spec.of(self._spaces, LONGEST_OUTSIDE_EPISODE)

    @cached_property
    def opponents(self) -> tuple[tuple[str, ...], ...]:
        """The groups of agents that the environment declares to be opponents, or () if none."""
        return traits.sides(self._env)

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        seen, inner = self._env.reset(_raw(key) if self._convention.raw_keys else key)
        return State(inner, jnp.int32(0)), self._show(
            self._by_row(seen, "observations"), inner, 0.0
        )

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
            return traits.lengths(self._env)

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
        by_agent = dict(zip(self._rows, actions, strict=True))
        chosen: Any = {agent: by_agent[agent] for agent in self._agents}
        if convention.form != "dict":
            chosen = tuple(chosen.values())
            chosen = jnp.stack(chosen) if convention.form == "array" else chosen
        # The stock `step` only adds a restart to `step_env`, but its `jit` sorts a dict's keys.
        step = self._env.step if self._has_own_step else self._env.step_env
        chosen = chosen if self._has_own_step else jax.tree.map(lambda x: x, chosen)
        results = step(_raw(key) if convention.raw_keys else key, inner, chosen)
        if not isinstance(results, (tuple, list)) or len(results) != 5:
            raise UsageError("A step must return (observations, state, rewards, dones, infos).")
        seen, after, rewards, dones, _ = results
        if _shapes(after) != _shapes(inner):
            raise UsageError("The state that a step gives has other shapes than that of a reset.")
        if not isinstance(dones, Mapping) or EVERYONE not in dones:
            raise UsageError(f"A step's dones lack {EVERYONE!r}, which says that an episode ended.")
        done = _scalar(dones[EVERYONE], f"dones[{EVERYONE!r}]").astype(bool)
        paid = self._paid(rewards, convention)
        return StepResult(self._by_row(seen, "observations"), after, paid, done)

    def _paid(self, rewards: Any, convention: CallingConvention) -> Array:
        if isinstance(rewards, Mapping):
            if strays := [key for key in rewards if key != EVERYONE and key not in self._agents]:
                raise UsageError(f"A step pays a reward to {strays[0]!r}, which is not an agent.")
        elif convention.form == "dict" and self._agents != list(range(len(self._agents))):
            # Nothing says that its values are by agent rather than, say, by objective.
            raise UsageError("A step's rewards must be a dict with a number for each agent.")
        each = zip(self._rows, self._by_row(rewards, "rewards"), strict=True)
        return jnp.stack([_scalar(reward, f"{agent}'s reward") for agent, reward in each])

    def _by_row(self, values: Any, what: str) -> list[Any]:
        """From a dict by agent, or from a sequence in the order of the environment's agents."""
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
            row = spaces.encode(index, seen, jnp).astype(float)
            rows.append(jnp.pad(row, (0, spaces.observation_size - len(row))))
            masks.append(mask_in(seen, {MASK: offered}))
        if not spaces.is_padded and all(mask is None for mask in masks):
            return TimeStep(jnp.stack(rows), reward)
        legal = jnp.stack([spaces.legal(index, mask, jnp) for index, mask in enumerate(masks)])
        return TimeStep(jnp.stack(rows), reward, action_mask=legal)

    def _masks(self, inner: Any) -> list[Any]:
        """Each row's mask from outside its observation, or None."""
        masks = self._mask_source(inner)
        if masks is None:
            return [None] * len(self._rows)
        if isinstance(masks, Mapping) and all(key in self._agents for key in masks):
            return [masks.get(agent) for agent in self._rows]  # any that is left out is free
        return self._by_row(masks, "action masks")

    @cached_property
    def _mask_source(self) -> Callable[[Any], Any]:
        for name in ("get_avail_actions", "get_legal_moves"):
            method = getattr(self._env, name, None)
            # JaxNav gives two ones whatever its actions are.
            is_dummy = getattr(method, "__qualname__", "") == "JaxNav.get_avail_actions"
            if method is None or (is_dummy and self._spaces.picks):
                continue
            if not self._is_stub(name):
                return partial(_ask, method, self._way_to(traits.owner(self._env, name)))
        return lambda inner: None

    def _is_stub(self, name: str) -> bool:
        """Whether a method for masks does nothing but say that it is not implemented."""
        owner = traits.owner(self._env, name)
        try:
            jax.eval_shape(lambda state: getattr(owner, name)(state), self._state_of(owner))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            if isinstance(error, NotImplementedError) and frames[-1].name == name:
                return True
            raise UsageError(f"The environment's {name} failed: {_brief(error)}") from error
        return False

    def _state_of(self, layer: Any) -> Any:
        if layer is self._env:
            return self._start[1]
        return jax.eval_shape(lambda key: layer.reset(key)[1], self._key(self._needs_raw_start))

    def _way_to(self, layer: Any) -> tuple[int, ...]:
        """Where a wrapped environment's state lies in that of its wrappers."""
        ways = list(_places(self._start[1], _outline(self._state_of(layer))))
        if len(ways) > 1:  # JaxMARL's wrappers call it `env_state`
            ways = [way for way in ways if all("env_state" in name for _, name in way)]
        if len(ways) != 1:
            raise UsageError(
                f"{type(layer).__name__} has action masks, but its state cannot be told apart in"
                f" {type(self._env).__name__}'s. Give the wrapper its own get_avail_actions."
            )
        return tuple(index for index, _ in ways[0])

    @cached_property
    def _spaces(self) -> AgentLayout:
        with jax.ensure_compile_time_eval():  # spaces hold JAX arrays, and a trace may ask first
            declared = AgentLayout.of(self._env, self._rows)
        if not traits.is_a(self._env, "SimpleFacmacMPE"):
            return declared
        # It declares 16 values for a team of any size, and its users cannot mend that.
        seen = self._by_row(self._start[0], "observations")
        each = [
            replace(declared.role(row), observation=Space("real", view.shape))
            for row, view in enumerate(seen)
        ]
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
        """The first way of calling the environment in which it heeds every agent."""
        failures: list[Exception] = []
        for raw_keys in (False, True):
            for form in FORMS:
                try:
                    self._try(CallingConvention(form, raw_keys))
                except Exception as error:
                    failures.append(error)
                else:
                    return CallingConvention(form, raw_keys)
        # A fault found in what a step gave says more than a step that could not be called.
        raise next((error for error in failures if isinstance(error, UsageError)), failures[0])

    def _try(self, convention: CallingConvention) -> None:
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


def _raw(key: PRNGKeyArray) -> Array:
    """A key as the two numbers that `jax.random.PRNGKey` gives."""
    data = jax.random.key_data(key)
    return data if data.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def _scalar(value: Any, what: str) -> Array:
    if value is None or isinstance(value, (Mapping, str)):
        raise UsageError(f"{what} must be one number, but is {type(value).__name__}.")
    array = jnp.asarray(value)
    if array.size != 1:
        raise UsageError(f"{what} must be one number, but its shape is {array.shape}.")
    return array.reshape(())


def _ask(method: Callable[[Any], Any], way: Sequence[int], state: Any) -> Any:
    for index in way:
        state = _children(state)[index][1]
    return method(state)


def _children(tree: Any) -> list[tuple[Any, Any]]:
    """The parts one level down, each with its path. A leaf has none."""
    parts = jax.tree.leaves_with_path(tree, is_leaf=lambda part: part is not tree)
    return [(path, part) for path, part in parts if path]


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _outline(tree: Any) -> Any:
    return jax.tree.structure(tree), _shapes(tree)


def _places(tree: Any, outline: Any) -> Iterator[tuple[tuple[int, str], ...]]:
    """Each way to a part with this outline, as the index and the name of every turn."""
    if _outline(tree) == outline:
        yield ()
        return
    for index, (path, part) in enumerate(_children(tree)):
        for rest in _places(part, outline):
            yield (index, jax.tree_util.keystr(path)), *rest


def _brief(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    words = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {words} ({place.filename}, line {place.lineno})"
