"""Finds the first number in an update that is not finite, so that training can name it and stop."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from heedful.team.encoding import PackedObservation
from heedful.team.step import Team
from heedful.training.transitions import Rollout

#: What `find` gives first. The world and the agent follow.
NOTHING, REWARD, OBSERVATION, GRADIENT = range(4)


def find(team: Team, rollout: Rollout, gradient_norm: Array) -> Int[Array, "3"]:
    """Give the earliest bad number that the world gave, or else the gradient, or else zeros."""
    rewards, seen = rollout.transitions.reward, _reals(rollout.transitions.inputs.observation)
    last_seen = _reals(team.encoding.packed(rollout.episodes.now.observation))

    def earliest() -> Array:
        observations = jnp.concatenate([seen, last_seen[None]])
        paid = jnp.concatenate([jnp.zeros_like(rewards[:1]), rewards])
        bad = jnp.stack([~jnp.isfinite(paid), ~jnp.isfinite(observations).all(-1)], axis=1)
        _, kind, world, agent = jnp.unravel_index(bad.argmax(), bad.shape)
        return jnp.stack([jnp.where(bad.any(), REWARD + kind, GRADIENT), world, agent])

    numbers = [gradient_norm, rewards, last_seen]
    if team.model.scaling:  # otherwise a bad observation spoils the gradient
        numbers.append(seen)
    is_sound = jnp.stack([jnp.isfinite(each).all() for each in numbers]).all()
    return jax.lax.cond(is_sound, lambda: jnp.zeros(3, int), earliest)


def described(found: Sequence[int], agent_names: Sequence[str]) -> str:
    """Put what `find` gave into words."""
    kind, world, agent = found
    if kind == GRADIENT:
        return "the gradient"
    what = "a reward" if kind == REWARD else "an observation"
    return f"{what} for {agent_names[agent]} in world {world}"


def _reals(observations: Any) -> Array:
    return observations.reals if isinstance(observations, PackedObservation) else observations
