"""TarMAC (Das et al., 2019): c_i = sum_j softmax_j(q_i . k_j / sqrt(d)) v_j, over all j."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from heedful.layers import Linear, Vector, tanh
from heedful.limits import Width
from heedful.methods import Cues, Heard, Inbox, Message, Method, Sizes, Weights
from heedful.methods.base import Rounds, built_in


@built_in
@dataclass(frozen=True)
class TarMAC(Method):
    """Attends to messages whose keys match the receiver's query."""

    width: Width = 32
    key_width: Width = 16
    rounds: Rounds = 1

    listens_first = True

    @property
    def exchanges(self) -> int:
        return self.rounds

    def build(self, sizes: Sizes, rng: np.random.Generator) -> Weights:
        return {
            "say": Linear(sizes.thought, self.key_width + self.width, rng),
            "query": Linear(sizes.thought, self.key_width, rng),
        }

    def send(self, weights: Weights, thought: Vector, cues: Cues) -> Message:
        return Message(tanh(weights["say"](thought)))

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        keys, values = jnp.split(inbox.unmasked, [self.key_width], axis=1)
        own_key, own_value = jnp.split(inbox.own, [self.key_width])
        query = weights["query"](thought) / self.key_width**0.5
        attention = inbox.softmax(keys @ query, own_score=own_key @ query)
        to_self = jnp.where(inbox.arrived.any(), 1 - attention.sum(), 0)
        return Heard(inbox.total(attention, values) + to_self * own_value, attention)
