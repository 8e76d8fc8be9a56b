"""What a rollout's rewards are worth. Time is the first axis throughout."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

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
    """Generalised advantage estimation (Schulman et al., 2016):

        A_t = r_t + discount (V_t+1 + lambda A_t+1) - V_t

    A row on which the agent does not act lends its value to the row before and has A = 0.
    """

    def earlier(future: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        reward, value, act, goes_on = row
        advantage = jnp.where(act, reward + discount * jnp.where(goes_on, future, 0) - value, 0)
        return value + gae_lambda * advantage, advantage

    return jax.lax.scan(earlier, last_value, (rewards, values, acts, continues), reverse=True)[1]


def next_goals(reached: Int[Array, "time ..."], acts: Flags, continues: Flags) -> Array:
    """The goal that each agent reaches next, or -1 if the rollout does not show it."""

    def earlier(future: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        goal, act, goes_on = row
        goal = jnp.where(act & (goal >= 0), goal, jnp.where(goes_on, future, -1))
        return goal, goal

    unknown = jnp.full_like(reached[0], -1)
    return jax.lax.scan(earlier, unknown, (reached, acts, continues), reverse=True)[1]


def rarity(reached: Int[Array, "time worlds agents"], acts: Flags, goals: int) -> Array:
    """For a goal reached, 1 / sqrt(how often this agent reaches it): a count-based bonus."""
    hits = jax.nn.one_hot(reached, goals) * acts[..., None]
    rate = (
        hits.sum((0, 1), keepdims=True) / jnp.maximum(acts.sum((0, 1), keepdims=True), 1)[..., None]
    )
    return (hits * jax.lax.rsqrt(rate + 1e-3)).sum(-1)


def share(rewards: Array, acts: Bool[Array, "... agents"], fraction: float) -> Array:
    """Mix each agent's own reward with the mean of those that acted."""
    mean = rewards.sum(-1, keepdims=True) / jnp.maximum(acts.sum(-1, keepdims=True), 1)
    return (1 - fraction) * rewards + fraction * mean


def masked_mean(values: Array, mask: Array) -> Float[Array, ""]:
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


class Scale(NamedTuple):
    """A running mean and variance. The critic predicts returns in these units."""

    mean: Array
    variance: Array

    @classmethod
    def of(cls, values: Array, mask: Array) -> "Scale":
        mean = masked_mean(values, mask)
        return cls(mean, masked_mean(jnp.square(values - mean), mask))

    @property
    def deviation(self) -> Array:
        return jnp.sqrt(self.variance) + 1e-4 * jnp.abs(self.mean) + 1e-8

    def towards(self, other: "Scale", rate: Array) -> "Scale":
        shift = other.mean - self.mean
        variance = (1 - rate) * (self.variance + rate * shift**2) + rate * other.variance
        return Scale(self.mean + rate * shift, variance)

    def standardise(self, values: Array) -> Array:
        return (values - self.mean) / self.deviation

    def restore(self, standard: Array) -> Array:
        return standard * self.deviation + self.mean
