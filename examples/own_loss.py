"""A method with a loss of its own: messages learn to describe what their sender sees.

No reward shapes what is said, as in the autoencoding agents of Lin et al. (2021).

heedful compare traffic-junction --steps 4e5 --methods il,examples/own_loss.py:Autoencoder
"""

from dataclasses import dataclass

import equinox as eqx
import jax
import numpy as np

import heedful
from heedful.layers import Vector, jax_key
from heedful.methods import Batch, Broadcast, Heard, Inbox, Sizes, Weights


@dataclass(frozen=True)
class Autoencoder(Broadcast):
    weight: float = 10.0

    def build(self, sizes: Sizes, rng: np.random.Generator) -> Weights:
        decoder = eqx.nn.MLP(self.width, sizes.observation, 64, depth=1, key=jax_key(rng))
        return super().build(sizes, rng) | {"decoder": decoder}

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        return Heard(jax.lax.stop_gradient(inbox.payloads.sum(0)))

    def losses(self, weights: Weights, batch: Batch) -> dict[str, jax.Array]:
        guess = jax.vmap(weights["decoder"])(batch.message)
        return {"reconstruction": self.weight * (guess - batch.observation) ** 2}


if __name__ == "__main__":
    run = heedful.train("traffic-junction", Autoencoder, steps=400_000)
    print(run.log[-1]["reconstruction"] / run.log[0]["reconstruction"], "of the first loss is left")
    print(run.result["metrics"]["success"], "of episodes had no crash")
