"""DIAL (Foerster et al., 2016): bits, heard on the next step, learnt through a noisy sigmoid."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from heedful.layers import Linear, Vector, sigmoid
from heedful.limits import Weight, Width
from heedful.methods import Cues, Heard, Inbox, Message, Method, Sizes, Weights
from heedful.methods.base import built_in


@built_in
@dataclass(frozen=True)
class DIAL(Method):
    """Sends bits, which are soft and noisy in training so that gradients pass."""

    bits: Width = 8
    noise: Weight = 2.0
    by_sender: bool = True  # false sums the messages, which hides who spoke

    listens_first = True

    @property
    def discrete_bits(self) -> float:
        return self.bits

    def build(self, sizes: Sizes, rng: np.random.Generator) -> Weights:
        return {"say": Linear(sizes.thought, self.bits, rng)}

    def send(self, weights: Weights, thought: Vector, cues: Cues) -> Message:
        logits = weights["say"](thought)
        if cues.training:
            return Message(sigmoid(logits + self.noise * jax.random.normal(cues.key, logits.shape)))
        return Message(jnp.where(logits > 0, 1.0, 0.0))

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        return Heard(inbox.payloads.ravel() if self.by_sender else inbox.payloads.sum(0))
