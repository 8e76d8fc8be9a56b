"""Distributions over actions, on the last axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

# Finite, so that an illegal action adds 0 x ILLEGAL = 0 to an entropy or a divergence.
ILLEGAL = -1e9


class Categorical(NamedTuple):
    log_probs: Float[Array, "... options"]

    @classmethod
    def of(cls, logits: Array, legal: Bool[Array, "... options"] | None = None) -> "Categorical":
        return cls(
            jax.nn.log_softmax(logits if legal is None else jnp.where(legal, logits, ILLEGAL))
        )

    @property
    def probs(self) -> Float[Array, "... options"]:
        return jnp.exp(self.log_probs)

    def sample(self, key: PRNGKeyArray) -> Int[Array, "..."]:
        """By the inverse CDF, which takes one random number and not one for each option."""
        cumulative = self.probs.cumsum(-1)
        draw = jax.random.uniform(key, (*cumulative.shape[:-1], 1)) * cumulative[..., -1:]
        return ((cumulative > draw) & (self.probs > 0)).argmax(-1)

    def mode(self) -> Int[Array, "..."]:
        return self.log_probs.argmax(-1)

    def log_prob(self, option: Int[Array, "..."]) -> Float[Array, "..."]:
        return (jax.nn.one_hot(option, self.log_probs.shape[-1]) * self.log_probs).sum(-1)

    def entropy(self) -> Float[Array, "..."]:
        return -(self.probs * self.log_probs).sum(-1)

    def kl(self, other: "Categorical") -> Float[Array, "..."]:
        return (self.probs * (self.log_probs - other.log_probs)).sum(-1)
