"""IC3Net (Singh, Jain and Sukhbaatar, 2019): c_i is the mean of g_j m_j, for a sampled gate g."""

from dataclasses import dataclass

import jax.numpy as jnp

from heedful.layers import Vector
from heedful.methods import Broadcast, Cues, Heard, Inbox, Message, Weights
from heedful.methods.base import built_in

SHUT = 0


@built_in
@dataclass(frozen=True)
class IC3Net(Broadcast):
    """Hears the mean of the others' messages, each of which its sender can hold back."""

    @property
    def choices(self) -> int:
        return 2

    def send(self, weights: Weights, thought: Vector, cues: Cues) -> Message:
        return super().send(weights, thought, cues)._replace(sent=cues.choice != SHUT)

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        return Heard(inbox.total(inbox.linked / jnp.maximum(inbox.linked.sum(), 1)))
