"""Supervised AMP (Peng, Zhang and Luo, 2018): attention learns from a target, not from reward."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from heedful.layers import softplus
from heedful.limits import Weight
from heedful.methods import Heard
from heedful.methods.amp import AMP


@dataclass(frozen=True)
class SAMP(AMP):
    target: str = "joint_reward"
    target_weight: Weight = 1.0

    def weigh(self, scores: Array) -> Array:
        return jax.lax.stop_gradient(super().weigh(scores))

    def loss(self, heard: Heard, target: Array) -> Array:
        """Equation 8: the cross-entropy between a weight and its target."""
        assert heard.scores is not None
        return self.target_weight * softplus(jnp.where(target, -heard.scores, heard.scores))
