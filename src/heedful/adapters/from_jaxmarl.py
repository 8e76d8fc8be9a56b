"""A JaxMARL environment as a native world."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from heedful.core import Spec, TimeStep, World, stream
from heedful.interface import MASK, Interface, mask_in
from heedful.limits import LONGEST_OUTSIDE_EPISODE, UsageError


class State(NamedTuple):
    inner: Any
    time: Int[Array, ""]


class JaxMARLWorld(World):
    """Agents stay until the episode ends, since in JaxMARL a fallen one goes on earning."""

    kind = "JaxMARL"

    def __init__(self, env: Any):
        self._env, self._agents = env, list(env.agents)

    @cached_property
    def interface(self) -> Interface:
        cues = (MASK,) if self._offers_masks else ()
        return replace(Interface.of(self._env, self._agents), cues=cues)

    @cached_property
    def spec(self) -> Spec:
        return Spec.of(self.interface, LONGEST_OUTSIDE_EPISODE)

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        observations, inner = self._env.reset(key)
        # Many environments start with other types than their steps give, which no loop takes.
        inner = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), inner, self._stepped)
        return State(inner, jnp.int32(0)), self._show(observations, inner, 0.0)

    def step(self, state: State, actions: Array, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        observations, inner, rewards, dones, _ = self._step(state.inner, actions, key)
        reward = jnp.stack([jnp.reshape(rewards[agent], ()) for agent in self._agents])
        # It has no flag for truncation, so an end at the time limit is taken for one.
        done, time = jnp.reshape(dones["__all__"], ()).astype(bool), state.time + 1
        is_late = time >= getattr(self._env, "max_steps", LONGEST_OUTSIDE_EPISODE)
        now = self._show(observations, inner, reward)
        return State(inner, time), replace(
            now, terminated=done & ~is_late, truncated=done & is_late
        )

    def unwrapped(self, state: State) -> Any:
        return state.inner

    def _step(self, inner: Any, actions: Array, key: PRNGKeyArray) -> Any:
        chosen = {a: self.interface.decode(i, actions[i], jnp) for i, a in enumerate(self._agents)}
        return self._env.step_env(key, inner, chosen)  # `step` would reset, and drop what was seen

    @cached_property
    def _stepped(self) -> Any:
        def one_step() -> Any:
            actions = self.interface.units.offset.astype(np.float32)
            return self._step(self._env.reset(stream(0, 0))[1], jnp.asarray(actions), stream(0, 0))

        return jax.eval_shape(one_step)[1]

    @cached_property
    def _offers_masks(self) -> bool:
        try:
            jax.eval_shape(lambda: self._env.get_avail_actions(self._env.reset(stream(0, 0))[1]))
        except (NotImplementedError, AttributeError):
            return False
        return True

    def _show(self, observations: dict[str, Any], inner: Any, reward: Any) -> TimeStep:
        interface, rows, masks = self.interface, [], []
        offered = self._env.get_avail_actions(inner) if self._offers_masks else {}
        for index, agent in enumerate(self._agents):
            if isinstance(observations, dict) and agent not in observations:
                raise UsageError(
                    f"The observations are not by agent: {agent} is not among {[*observations]}."
                )
            row = interface.encode(index, observations[agent], jnp).astype(float)
            rows.append(jnp.pad(row, (0, interface.observation_size - len(row))))
            masks.append(mask_in(observations[agent], {MASK: offered.get(agent)}))
        if not interface.is_padded and all(mask is None for mask in masks):
            return TimeStep(jnp.stack(rows), reward)
        legal = jnp.stack([interface.legal(index, mask, jnp) for index, mask in enumerate(masks)])
        return TimeStep(jnp.stack(rows), reward, action_mask=legal)
