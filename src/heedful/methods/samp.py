"""Supervised AMP (Peng, Zhang and Luo, 2018): attention learns from a target, not from reward."""

from dataclasses import dataclass
from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array
from pydantic import Field

from heedful.env.targets import JOINT_REWARD, Target
from heedful.layers import softplus
from heedful.limits import Weight
from heedful.methods import Heard
from heedful.methods.amp import AMP
from heedful.methods.base import built_in


@built_in
@dataclass(frozen=True)
class SAMP(AMP):
    """Weighs each message by sigmoid attention, which is learnt from who ought to listen."""

    target: Target = JOINT_REWARD
    target_weight: Weight = 1.0
    floor: Annotated[float, Field(ge=0, lt=0.5)] = 0.0  # the weight left to a sender off target

    def weigh(self, scores: Array) -> Array:
        return self.floor + (1 - self.floor) * jax.lax.stop_gradient(super().weigh(scores))

    def loss(self, heard: Heard, target: Array) -> Array:
        """Give the cross-entropy between each weight and its target, as in equation 8."""
        assert heard.scores is not None
        return self.target_weight * softplus(jnp.where(target, -heard.scores, heard.scores))
