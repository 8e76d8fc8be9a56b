"""What a rollout's rewards are worth. Time is the first axis throughout."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from heedful.xla import devices

Series = Float[Array, "time ..."]
Flags = Bool[Array, "time ..."]


def advantages(
    rewards: Series,
    values: Series,
    last_value: Array,
    acts: Flags,
    continues: Flags,
    discount: float,
    gae_lambda: float,
) -> Series:
    """Estimate generalised advantages (Schulman et al., 2016):

        A_t = r_t + discount (V_t+1 + lambda A_t+1) - V_t

    A step on which the agent does not act lends its value to the step before and has A = 0.
    """

    def earlier(future: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, value, act, goes_on = row
        advantage = jnp.where(act, reward + discount * jnp.where(goes_on, future, 0) - value, 0)
        return value + gae_lambda * advantage, advantage

    return jax.lax.scan(earlier, last_value, (rewards, values, acts, continues), reverse=True)[1]


def with_late_rewards(rewards: Series, acts: Flags, discount: float) -> Series:
    """Move what an agent is paid after it has left to the last step on which it acted."""

    def earlier(owed: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, act = row
        total = reward + discount * owed
        return jnp.where(act, 0, total), jnp.where(act, total, 0)

    return jax.lax.scan(earlier, jnp.zeros_like(rewards[0]), (rewards, acts), reverse=True)[1]


def next_goals(reached: Int[Array, "time ..."], acts: Flags, continues: Flags) -> Array:
    """Find the goal that each agent reaches next, or -1 if the rollout does not show it."""

    def earlier(future: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        goal, act, goes_on = row
        goal = jnp.where(act & (goal >= 0), goal, jnp.where(goes_on, future, -1))
        return goal, goal

    unknown = jnp.full_like(reached[0], -1)
    return jax.lax.scan(earlier, unknown, (reached, acts, continues), reverse=True)[1]


def rarity(reached: Int[Array, "time worlds agents"], acts: Flags, goals: int) -> Array:
    """Give a count-based bonus for each goal reached: 1 / sqrt(how often this agent reaches it)."""
    hits = jax.nn.one_hot(reached, goals) * acts[..., None]
    times, steps = devices.summed((hits.sum((0, 1)), acts.sum((0, 1))))
    rate = times / jnp.maximum(steps, 1)[:, None]
    return (hits * jax.lax.rsqrt(rate + 1e-3)[None, None]).sum(-1)


def share(rewards: Array, acts: Bool[Array, "... agents"], fraction: float) -> Array:
    """Mix each agent's own reward with the mean of those that acted."""
    mean = rewards.sum(-1, keepdims=True) / jnp.maximum(acts.sum(-1, keepdims=True), 1)
    return (1 - fraction) * rewards + fraction * mean
