"""A method of your own: each agent hears the largest of each value that the others send.

heedful compare traffic-junction --methods commnet,examples/own_method.py:Loudest
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

import heedful
from heedful.layers import Linear, Vector, sigmoid
from heedful.methods import Cues, Heard, Inbox, Message, Sizes, Weights


@dataclass(frozen=True)
class Loudest(heedful.Method):
    width: int = 16  # each field is a setting: --set method.width=8

    def build(self, sizes: Sizes, rng: np.random.Generator) -> Weights:
        return {"say": Linear(sizes.thought, self.width, rng)}

    def send(self, weights: Weights, thought: Vector, cues: Cues) -> Message:
        return Message(sigmoid(weights["say"](thought)))

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        return Heard(jnp.max(inbox.payloads, axis=0))  # a payload is 0 where nothing arrived


if __name__ == "__main__":
    run = heedful.train("traffic-junction", Loudest, steps=400_000)
    print(run.result["metrics"]["success"], "of episodes had no crash")
