"""CommNet (Sukhbaatar, Szlam and Fergus, 2016): c_i is the mean of the others' messages."""

from dataclasses import dataclass

import jax.numpy as jnp

from heedful.layers import Vector
from heedful.methods import Broadcast, Heard, Inbox, Weights
from heedful.methods.base import built_in


@built_in
@dataclass(frozen=True)
class CommNet(Broadcast):
    """Hears the mean of the others' messages."""

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        return Heard(inbox.total(inbox.arrived / jnp.maximum(inbox.arrived.sum(), 1)))
