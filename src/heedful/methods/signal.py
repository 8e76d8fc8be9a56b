"""The world raises each agent's signal, and the others hear it at once (Corcoll et al., 2019)."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from heedful.layers import Vector
from heedful.methods import Cues, Heard, Inbox, Message, Method, Weights
from heedful.methods.base import built_in


@built_in
@dataclass(frozen=True)
class Signal(Method):
    """Passes on the signal that the world raises, as one bit."""

    needs_signals = True

    @property
    def vocabulary(self) -> np.ndarray:
        return np.array([[0], [1]], np.float32)

    def send(self, weights: Weights, thought: Vector, cues: Cues) -> Message:
        return Message(jnp.asarray(cues.signal, float)[None])

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        return Heard(inbox.payloads.ravel())
