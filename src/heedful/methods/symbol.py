"""Each agent samples a symbol along with its action, and the others hear it on the next step."""

from dataclasses import dataclass
from typing import Annotated

import jax
import numpy as np
from pydantic import Field

from heedful.layers import Vector
from heedful.limits import Weight
from heedful.methods import Cues, Heard, Inbox, Message, Method, Weights
from heedful.methods.base import built_in


@built_in
@dataclass(frozen=True)
class Symbol(Method):
    """Sends one sampled symbol, which is learnt from its listeners' gradient and from reward."""

    symbols: Annotated[int, Field(ge=2, le=256)] = 2
    gradient: bool = True  # false lets nothing but the symbol cross the link, even in training
    manipulation_reward: Weight = 0.0  # to the speaker, for each nat of attention manipulation
    manipulation_loss: Weight = 0.0  # on the listener, for each nat that it lacks

    listens_first = True

    @property
    def straight_through(self) -> bool:
        return self.gradient

    @property
    def intrinsic_weight(self) -> float:
        return self.manipulation_reward

    @property
    def listening_weight(self) -> float:
        return self.manipulation_loss

    @property
    def choices(self) -> int:
        return self.symbols

    @property
    def vocabulary(self) -> np.ndarray:
        return np.eye(self.symbols, dtype=np.float32)

    def send(self, weights: Weights, thought: Vector, cues: Cues) -> Message:
        return Message(jax.nn.one_hot(cues.choice, self.symbols))

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        return Heard(inbox.payloads.ravel())
