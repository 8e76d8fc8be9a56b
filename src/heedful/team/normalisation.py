"""Running means and variances: of the critic's returns, and of each value that an agent sees."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from heedful.env.base import AnyArray

MOST_DEVIATIONS = 8.0
#: A reading is left out of the statistics if it is this far out, and its like are this rare.
WILD_SPREADS, RARE_SHARE = 100, 0.05
LARGEST_COUNTED = 1e15  # beyond which a sum of squares would overflow
SAMPLED = 7


def masked_mean(values: Array, mask: Array, axis: int | None = None) -> Array:
    return jnp.where(mask, values, 0).sum(axis) / jnp.maximum(mask.sum(axis), 1)


def row_of(table: AnyArray, name: Int[Array, ""]) -> Array:
    """An agent's row, in a table that has one for each or one for all."""
    return jnp.asarray(table)[name if len(table) > 1 else 0]


class Moments(NamedTuple):
    mean: AnyArray
    variance: AnyArray

    @classmethod
    def of(cls, values: Array, mask: Array, axis: Any = None) -> "Moments":
        """Over everything or, with `axis=0`, over the first axis."""
        mean = masked_mean(values, mask, axis)
        apart = values - jnp.broadcast_to(mean, values.shape)
        return cls(mean, masked_mean(jnp.square(apart), mask, axis))

    @property
    def deviation(self) -> Array:
        return jnp.sqrt(self.variance) + 1e-4 * jnp.abs(self.mean) + 1e-8

    def towards(self, other: "Moments", rate: Array) -> "Moments":
        shift = other.mean - self.mean
        variance = (1 - rate) * (self.variance + rate * shift**2) + rate * other.variance
        return Moments(self.mean + rate * shift, variance)

    def standardise(self, values: Array) -> Array:
        return (values - self.mean) / self.deviation

    def restore(self, standard: Array) -> Array:
        return standard * self.deviation + self.mean


class Normaliser(NamedTuple):
    """Standardises observations, with a row for each agent or one for all. It is never trained."""

    scale: Moments  # [rows, values]
    count: Float[AnyArray, "rows 1"]

    @classmethod
    def blank(cls, rows: int, values: int) -> "Normaliser":
        mean, variance = np.zeros((2, rows, values), np.float32)
        return cls(Moments(mean, variance), np.zeros((rows, 1), np.float32))

    def __call__(self, observation: Float[Array, " values"], name: Int[Array, ""]) -> Array:
        mean, variance = jax.lax.stop_gradient(self.scale)
        # A value that has never varied is left at its size, in case it does.
        gain = jnp.where(variance > 0, 1 / (jnp.sqrt(variance) + 1e-8), 1)
        standard = (observation - row_of(mean, name)) * row_of(gain, name)
        return standard.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)

    def including(
        self, observations: Float[Array, "... agents values"], alive: Bool[Array, "... agents"]
    ) -> "Normaliser":
        """For a whole team's scaling, so perhaps with an axis of agents in front of the rows."""
        seen = observations.reshape(-1, *self.scale.mean.shape)
        counted = alive.reshape(-1, *self.count.shape)
        count = self.count + counted.sum(0)
        centre, is_kept = self._usual(seen, counted & (jnp.abs(seen) < LARGEST_COUNTED))
        # About a centre, since float32 cannot add up values that are far from 0.
        mean, variance = Moments.of(seen - centre[None], is_kept, axis=0)
        rate = jnp.where(is_kept.any(0), counted.sum(0) / jnp.maximum(count, 1), 0)
        return Normaliser(self.scale.towards(Moments(centre + mean, variance), rate), count)

    def _usual(self, seen: Array, is_counted: Array) -> tuple[Array, Array]:
        """Each value's rough median, and which readings are not rare and wild.

        One wild reading would swell a variance so far that the agent stayed blind to that value.
        """
        places = np.unique((np.arange(SAMPLED) * 0.6180339887 % 1 * len(seen)).astype(int))
        sample, is_sampled = seen[places], is_counted[places]
        centre = _median(sample, is_sampled, self.scale.mean)
        spread = _median(jnp.abs(sample - centre[None]), is_sampled, jnp.inf)
        spread = jnp.maximum(jnp.maximum(spread, jnp.sqrt(self.scale.variance)), 1)
        is_wild = is_counted & (jnp.abs(seen - centre[None]) > WILD_SPREADS * spread[None])
        wild = is_wild.sum(0)
        is_rare = wild <= 1 + RARE_SHARE * is_counted.sum(0)
        # Where nothing else varies they are the signal, such as a place that is 0 until it is seen.
        varies = (self.scale.variance > 0) | (is_counted & ~is_wild & (seen != centre[None])).any(0)
        is_fault = is_rare & (varies | (wild == 1))
        return centre, is_counted & ~(is_wild & is_fault[None])


def _median(values: Array, mask: Array, otherwise: Any) -> Array:
    """The lower median over a short first axis, found by counting, since XLA sorts slowly."""
    values = jnp.where(mask, values, jnp.inf)
    reaches_half = 2 * (values[None] <= values[:, None]).sum(1) >= mask.sum(0)[None]
    return jnp.where(mask.any(0), jnp.where(reaches_half, values, jnp.inf).min(0), otherwise)
