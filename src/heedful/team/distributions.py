"""Distributions over actions. Each samples from uniform `draws`, so that an export can too."""

import math
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

# Finite, so that an illegal action adds 0 x ILLEGAL = 0 to an entropy or a divergence.
ILLEGAL = -1e9
SMALLEST_LOG_PROB = -20.0  # an action that only one side allows would make a divergence infinite
LEAST_LOG_DEVIATION = -5.0
COMPARED_SAMPLES = 32


def _total(values: Array) -> Array:
    """Over the last axis. On a CPU, a short reduction is far slower than its additions."""
    return (
        reduce(jnp.add, jnp.unstack(values, axis=-1)) if values.shape[-1] <= 8 else values.sum(-1)
    )


class Categorical(NamedTuple):
    """A distribution over one discrete choice."""

    log_probs: Float[Array, "... options"]

    @classmethod
    def of(cls, logits: Array, legal: Bool[Array, "... options"] | None = None) -> Categorical:
        """Make one from a network's outputs, with no chance for an option that is not `legal`."""
        return cls(
            jax.nn.log_softmax(logits if legal is None else jnp.where(legal, logits, ILLEGAL))
        )

    @property
    def probs(self) -> Float[Array, "... options"]:
        """The chance of each option."""
        return jnp.exp(self.log_probs)

    @property
    def parameters(self) -> Float[Array, "... values"]:
        """The chances, as a replay's bars and an export's `policy` show them."""
        return self.probs

    def sample(self, draws: Float[Array, "... 1"], uniformly: bool = False) -> Int[Array, "..."]:
        """Sample by the inverse CDF, from one uniform draw. If `uniformly`, ignore the odds."""
        probs = (self.log_probs > ILLEGAL / 2).astype(float) if uniformly else self.probs
        cumulative = probs.cumsum(-1)
        return ((cumulative > draws * cumulative[..., -1:]) & (probs > 0)).argmax(-1)

    def mode(self) -> Int[Array, "..."]:
        """Give the likeliest option."""
        return self.log_probs.argmax(-1)

    def log_prob(self, option: Int[Array, "..."]) -> Float[Array, "..."]:
        """Give the log of an option's chance."""
        return _total(
            jnp.where(
                jax.nn.one_hot(option, self.log_probs.shape[-1], dtype=bool), self.log_probs, 0
            )
        )

    def entropy(self) -> Float[Array, "..."]:
        """Give the entropy, in nats."""
        return -_total(self.probs * self.log_probs)

    def kl(self, other: Categorical) -> Float[Array, "..."]:
        """Give KL(self || other), in nats."""
        own, others = (jnp.maximum(side.log_probs, SMALLEST_LOG_PROB) for side in (self, other))
        return (self.probs * (own - others)).sum(-1)

    def on_shared_points(self, real: Any, key: PRNGKeyArray) -> Float[Array, "... points"]:
        """Give its chances on points shared with `real`, so that distributions can be mixed."""
        return self.probs


class Compound(NamedTuple):
    """Independent picks, then Gaussian controls. The world clips a control; this does not."""

    picks: Categorical | None  # [..., picks, options]
    mean: Float[Array, "... controls"]
    log_deviation: Float[Array, "... controls"]
    used: Bool[Array, "... controls"]

    @classmethod
    def of(cls, outputs: Array, legal: Array | None, picks: int, options: int) -> Compound:
        """Make one from a network's outputs: the picks' logits, then means, then spreads."""
        count = picks * options
        mean, spread = jnp.split(outputs[..., count:], 2, axis=-1)
        if legal is None:
            legal = jnp.ones((*mean.shape[:-1], count + mean.shape[-1]), bool)
        grid = (x[..., :count].reshape(*x.shape[:-1], picks, options) for x in (outputs, legal))
        # At most 1, since beyond that an entropy bonus would only push samples against the clip.
        log_deviation = LEAST_LOG_DEVIATION * jax.nn.sigmoid(-spread - 2)
        discrete = Categorical.of(*grid) if picks else None
        return cls(discrete, mean, log_deviation, legal[..., count:])

    @property
    def parameters(self) -> Float[Array, "... values"]:
        """The chance of each option of each pick, and then the mean of each control."""
        if self.picks is None:
            return self.mean
        return jnp.concatenate([self.picks.probs.reshape(*self.mean.shape[:-1], -1), self.mean], -1)

    def sample(self, draws: Float[Array, "... draws"], uniformly: bool = False) -> Array:
        """Sample from a uniform draw for each pick, and two for each control (by Box-Muller)."""
        radius, angle = jnp.split(draws[..., self._count :], 2, axis=-1)
        normal = jnp.sqrt(-2 * jnp.log(1 - radius)) * jnp.cos(2 * math.pi * angle)
        controls = 2 * angle - 1 if uniformly else self.mean + jnp.exp(self.log_deviation) * normal
        pick_draws = draws[..., : self._count, None]
        picked = self.picks.sample(pick_draws, uniformly) if self.picks else None
        return self._joined(picked, controls)

    def mode(self) -> Array:
        """Give the likeliest action."""
        return self._joined(self.picks.mode() if self.picks else None, self.mean)

    def log_prob(self, action: Array) -> Float[Array, "..."]:
        """Give the log density of an action as it was sampled, before any clipping."""
        standard = (action[..., self._count :] - self.mean) * jnp.exp(-self.log_deviation)
        density = -(standard**2) / 2 - self.log_deviation - math.log(2 * math.pi) / 2
        picked = action[..., : self._count].astype(int)
        return self._total(self.picks.log_prob(picked) if self.picks else None, density)

    def entropy(self) -> Float[Array, "..."]:
        """Give the entropy, in nats."""
        gaussian = self.log_deviation + math.log(2 * math.pi * math.e) / 2
        return self._total(self.picks.entropy() if self.picks else None, gaussian)

    def kl(self, other: Compound) -> Float[Array, "..."]:
        """Give KL(self || other), in nats."""
        narrowing = self.log_deviation - other.log_deviation
        shift = (self.mean - other.mean) * jnp.exp(-other.log_deviation)
        gaussian = (jnp.exp(2 * narrowing) + shift**2 - 1) / 2 - narrowing
        discrete = self.picks.kl(other.picks) if self.picks and other.picks else None
        return self._total(discrete, gaussian)

    def on_shared_points(self, real: Any, key: PRNGKeyArray) -> Float[Array, "... points"]:
        """Give its weights on samples of `real`, since a mixture has no closed divergence."""

        def ratio(draws: Array) -> Array:
            point = real.sample(draws)
            return jnp.exp(jnp.minimum(self.log_prob(point) - real.log_prob(point), 30))

        shape = (*self.mean.shape[:-1], self._count + 2 * self.mean.shape[-1])
        half = jax.random.uniform(key, (COMPARED_SAMPLES // 2, *shape))
        # Each sample comes with its mirror image, which cancels most of the noise.
        is_radius = (jnp.arange(shape[-1]) - self._count) // max(self.mean.shape[-1], 1) == 0
        mirrored = jnp.where(jnp.broadcast_to(is_radius, half.shape), half, (half + 0.5) % 1)
        return jax.vmap(ratio, out_axes=-1)(jnp.concatenate([half, mirrored])) / COMPARED_SAMPLES

    @property
    def _count(self) -> int:
        return self.picks.log_probs.shape[-2] if self.picks else 0

    def _joined(self, picked: Array | None, controls: Array) -> Array:
        if picked is None:
            return controls
        return jnp.concatenate([picked.astype(float), controls], -1) if controls.size else picked

    def _total(self, of_picks: Array | None, of_controls: Array) -> Array:
        total = jnp.where(self.used, of_controls, 0).sum(-1)
        return total if of_picks is None else total + of_picks.sum(-1)


Distribution = Categorical | Compound
