"""Running means and variances: of the critic's returns, and of each value that an agent sees."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from heedful.env.arrays import AnyArray, masked_mean
from heedful.team.parts import Part, is_item
from heedful.xla import devices

MOST_DEVIATIONS = 8.0
#: A pixel's deviations are compressed beyond about the first of these, and clipped at the second.
PIXEL_KNEE, LARGEST_PIXEL = 4.0, 64.0
#: A reading is left out of the statistics if it is this far out, and its like are this rare.
WILD_SPREADS, RARE_SHARE = 100, 0.05
LARGEST_COUNTED = 1e15  # beyond which a sum of squares would overflow
SAMPLED = 7


def row_of(rows: AnyArray, agent: Int[Array, ""]) -> Array:
    """Pick an agent's row from an array that has one for each agent, or one for all."""
    return jnp.asarray(rows)[agent if len(rows) > 1 else 0]


class Moments(NamedTuple):
    """A mean and a variance."""

    mean: AnyArray
    variance: AnyArray

    @classmethod
    def of(cls, values: Array, mask: Array, axis: Any = None) -> Moments:
        """Measure the values where `mask` is true: all together or, with `axis=0`, by column."""
        mean = masked_mean(values, mask, axis)
        apart = values - jnp.broadcast_to(mean, values.shape)
        return cls(mean, masked_mean(jnp.square(apart), mask, axis))

    def over_devices(self, count: Array) -> tuple[Moments, Array]:
        """Pool moments of `count` values over the devices that share a run, and count them all."""
        (moments, total), *others = devices.from_each((self, count))
        for other, more in others:
            # With nothing so far, the first mean is arbitrary, and adding to it could round.
            pooled = moments.towards(other, more / jnp.maximum(total + more, 1))
            moments = Moments._make(map(partial(jnp.where, total > 0), pooled, other, strict=True))
            total += more
        return moments, total

    @property
    def deviation(self) -> Array:
        """The standard deviation, kept far enough from 0 to divide by."""
        return jnp.sqrt(self.variance) + 1e-4 * jnp.abs(self.mean) + 1e-8

    def towards(self, other: Moments, rate: Array) -> Moments:
        """Give the moments of a mixture in which `other` has the share `rate`."""
        shift = other.mean - self.mean
        variance = (1 - rate) * (self.variance + rate * shift**2) + rate * other.variance
        return Moments(self.mean + rate * shift, variance)

    def standardise(self, values: Array) -> Array:
        """Express values as deviations from the mean."""
        return (values - self.mean) / self.deviation

    def restore(self, standard: Array) -> Array:
        """Undo `standardise`."""
        return standard * self.deviation + self.mean


class Normaliser(NamedTuple):
    """The statistics of one part of an observation, with a row for each agent or one for all."""

    moments: Moments  # [rows, columns]
    count: Float[AnyArray, "rows 1"]

    @classmethod
    def blank(cls, rows: int, columns: int) -> Normaliser:
        """Make one that has seen nothing."""
        mean, variance = np.zeros((2, rows, columns), np.float32)
        return cls(Moments(mean, variance), np.zeros((rows, 1), np.float32))

    def standardise(self, part: Part, values: Float[Array, " size"], agent: Array) -> Array:
        """Standardise one agent's values of a part. No gradient reaches the statistics."""
        mean, variance = jax.lax.stop_gradient(self.moments)
        # A value that has never varied is left at its size, in case it does.
        gain = jnp.where(variance > 0, 1 / (jnp.sqrt(variance) + 1e-8), 1)
        mean, gain = (part.to_values(row_of(each, agent)) for each in (mean, gain))
        standard = (values - mean) * gain
        if part.kind == "picture":
            # The marks in a sparse picture all lie far out, and a clip would make them alike.
            standard = standard.clip(
                -(LARGEST_PIXEL**2) / PIXEL_KNEE, LARGEST_PIXEL**2 / PIXEL_KNEE
            )
            return standard * jax.lax.rsqrt(1 + jnp.abs(standard) / PIXEL_KNEE)
        standard = standard.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        if part.kind == "set":  # a row of zeros is no item, and must stay so
            return jnp.where(is_item(part.by_column(values)), part.by_column(standard), 0).ravel()
        return standard

    def including(
        self,
        readings: Float[Array, "... agents columns"],
        is_counted: Bool[Array, "... agents"],
        may_be_wild: bool = True,
    ) -> Normaliser:
        """Add readings to a whole team's statistics, which may have an axis of agents first."""
        seen = readings.reshape(-1, *self.moments.mean.shape)
        counted = is_counted.reshape(-1, *self.count.shape)
        centre, is_kept = self.moments.mean, counted & (jnp.abs(seen) < LARGEST_COUNTED)
        if may_be_wild:
            centre, is_kept = self._usual(seen, is_kept)
        # About a centre, since float32 cannot add up values that are far from 0.
        mean, variance = Moments.of(seen - centre[None], is_kept, axis=0)
        latest, kept = Moments(centre + mean, variance).over_devices(is_kept.sum(0))
        added = devices.summed(counted.sum(0))
        count = self.count + added
        rate = jnp.where(kept > 0, added / jnp.maximum(count, 1), 0)
        return Normaliser(self.moments.towards(latest, rate), count)

    def _usual(self, seen: Array, is_counted: Array) -> tuple[Array, Array]:
        """Each value's rough median, and which readings are not rare and wild.

        One wild reading would swell a variance so far that the agent stayed blind to that value.
        """
        places = np.unique((np.arange(SAMPLED) * 0.6180339887 % 1 * len(seen)).astype(int))
        sample, is_sampled = seen[places], is_counted[places]
        centre = _median(sample, is_sampled, self.moments.mean)
        spread = _median(jnp.abs(sample - centre[None]), is_sampled, jnp.inf)
        spread = jnp.maximum(jnp.maximum(spread, jnp.sqrt(self.moments.variance)), 1)
        is_wild = is_counted & (jnp.abs(seen - centre[None]) > WILD_SPREADS * spread[None])
        is_other = is_counted & ~is_wild & (seen != centre[None])
        wild, counted, others = devices.summed((is_wild.sum(0), is_counted.sum(0), is_other.sum(0)))
        is_rare = wild <= 1 + RARE_SHARE * counted
        # Where nothing else varies they are the signal, such as a place that is 0 until it is seen.
        varies = (self.moments.variance > 0) | (others > 0)
        is_glitch = is_rare & (varies | (wild == 1))
        return centre, is_counted & ~(is_wild & is_glitch[None])


def _median(values: Array, mask: Array, otherwise: Any) -> Array:
    """The lower median over a short first axis, found by counting, since XLA sorts slowly."""
    values = jnp.where(mask, values, jnp.inf)
    reaches_half = 2 * (values[None] <= values[:, None]).sum(1) >= mask.sum(0)[None]
    return jnp.where(mask.any(0), jnp.where(reaches_half, values, jnp.inf).min(0), otherwise)
