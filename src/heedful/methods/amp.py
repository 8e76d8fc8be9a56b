"""Attentional message processing (Peng, Zhang and Luo, 2018), equations 5 to 7:

c_i = sum_j sigmoid(v . tanh(W m_i + U m_j)) m_j

For m_i a receiver uses its whole thought, which is its message when there is no `width`.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Array

from heedful.layers import RELU_GAIN, Linear, Vector, relu, sigmoid, tanh
from heedful.limits import Width
from heedful.methods import Broadcast, Heard, Inbox, Sizes, Weights
from heedful.methods.base import built_in


@built_in
@dataclass(frozen=True)
class AMP(Broadcast):
    """Weighs each message by sigmoid attention, which is learnt from reward."""

    attention_width: Width = 32
    # Weigh relu(P m_i + Q m_j) in place of m_j, to read a message in the receiver's context.
    context: bool = True

    def build(self, sizes: Sizes, rng: np.random.Generator) -> Weights:
        width = self.width or sizes.thought
        inputs = {"W": sizes.thought, "U": width, "P": sizes.thought, "Q": width}
        weights = {name: Linear(inputs[name], self.attention_width, rng) for name in "WU"}
        weights["v"] = Linear(self.attention_width, 1, rng)
        if self.context:
            weights |= {name: Linear(inputs[name], width, rng, RELU_GAIN) for name in "PQ"}
        return super().build(sizes, rng) | weights

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        def pairs(mine: str, theirs: str) -> Array:
            return weights[mine](thought)[None] + weights[theirs](inbox.unmasked)

        scores = weights["v"](tanh(pairs("W", "U")))[:, 0]
        attention = self.weigh(scores) * inbox.arrived
        values = relu(pairs("P", "Q")) if self.context else None
        return Heard(inbox.total(attention, values), attention, scores)

    def weigh(self, scores: Array) -> Array:
        """Turn each sender's score into its attention weight."""
        return sigmoid(scores)
