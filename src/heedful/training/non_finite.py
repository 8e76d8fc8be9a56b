"""Finds the first number in an update that is not finite, so that training can name it and stop."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from heedful.team.encoding import PackedObservation
from heedful.team.step import Team
from heedful.training.transitions import Rollout
from heedful.xla import devices

#: What `find` gives first. The world and the agent follow.
NOTHING, REWARD, OBSERVATION, GRADIENT = range(4)


def count(team: Team, rollout: Rollout) -> Int[Array, ""]:
    """Count the kinds of number from the world that are not all finite, on this device."""
    rewards, seen, last_seen = _numbers(team, rollout)
    # Without scaling, a bad observation spoils the gradient.
    numbers = [rewards, last_seen, seen] if team.model.scaling else [rewards, last_seen]
    return jnp.stack([~jnp.isfinite(each).all() for each in numbers]).sum()


def find(team: Team, rollout: Rollout, counted: Array, gradient_norm: Array) -> Int[Array, "3"]:
    """Give the earliest bad number that the world gave, or else the gradient, or else zeros.

    `counted` is the sum of every device's `count`.
    """
    rewards, seen, last_seen = _numbers(team, rollout)

    def earliest() -> Array:
        observations = jnp.concatenate([seen, last_seen[None]])
        paid = jnp.concatenate([jnp.zeros_like(rewards[:1]), rewards])
        bad = jnp.stack([~jnp.isfinite(paid), ~jnp.isfinite(observations).all(-1)], axis=1)
        bad = devices.joined(bad, axis=2)
        _, kind, world, agent = jnp.unravel_index(bad.argmax(), bad.shape)
        return jnp.stack([jnp.where(bad.any(), REWARD + kind, GRADIENT), world, agent])

    is_sound = (counted == 0) & jnp.isfinite(gradient_norm)
    return jax.lax.cond(is_sound, lambda: jnp.zeros(3, int), earliest)


def described(found: Sequence[int], agent_names: Sequence[str]) -> str:
    """Put what `find` gave into words."""
    kind, world, agent = found
    if kind == GRADIENT:
        return "the gradient"
    what = "a reward" if kind == REWARD else "an observation"
    return f"{what} for {agent_names[agent]} in world {world}"


def _numbers(team: Team, rollout: Rollout) -> tuple[Array, Array, Array]:
    """The rewards, the observations, and the observation that comes after them."""
    transitions, last = rollout.transitions, team.encoding.packed(rollout.episodes.now.observation)
    return transitions.reward, _reals(transitions.inputs.observation), _reals(last)


def _reals(observations: Any) -> Array:
    return observations.reals if isinstance(observations, PackedObservation) else observations
