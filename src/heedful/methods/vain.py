"""VAIN (Hoshen, 2017): c_i = sum_j softmax_j(-|a_i - a_j|^2) m_j."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np

from heedful.layers import Linear, Vector, tanh
from heedful.limits import Width
from heedful.methods import Broadcast, Cues, Heard, Inbox, Message, Sizes, Weights
from heedful.methods.base import built_in


@built_in
@dataclass(frozen=True)
class VAIN(Broadcast):
    """Attends to messages by the distance between their keys and its own."""

    key_width: Width = 8
    # Equation 2 of the SAMP paper lacks the minus sign, and so favours the farthest key.
    kernel: Literal["nearest", "farthest"] = "nearest"

    def build(self, sizes: Sizes, rng: np.random.Generator) -> Weights:
        return super().build(sizes, rng) | {"key": Linear(sizes.thought, self.key_width, rng)}

    def send(self, weights: Weights, thought: Vector, cues: Cues) -> Message:
        value = super().send(weights, thought, cues).payload
        return Message(jnp.concatenate([tanh(weights["key"](thought)), value]))

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        keys, values = jnp.split(inbox.unmasked, [self.key_width], axis=1)
        apart = jnp.square(keys - inbox.own[None, : self.key_width]).sum(1)
        attention = inbox.softmax(-apart if self.kernel == "nearest" else apart)
        return Heard(inbox.total(attention, values), attention)
