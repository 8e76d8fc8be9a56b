"""An encoder of your own: two convolutions from `equinox.nn`, for a picture with no channels.

heedful train examples/pictures.py:Lookout --set model.encoder=examples/own_encoder.py:Deeper
"""

import equinox as eqx
import jax
from jax import Array


class Deeper(eqx.Module):
    first: eqx.nn.Conv2d
    second: eqx.nn.Conv2d
    norm: eqx.nn.LayerNorm

    def __init__(self, shape: tuple[int, ...], width: int, key: Array):
        first_key, second_key = jax.random.split(key)
        self.first = eqx.nn.Conv2d(1, 16, kernel_size=3, key=first_key)
        self.second = eqx.nn.Conv2d(16, width, kernel_size=2, stride=2, key=second_key)
        self.norm = eqx.nn.LayerNorm(width)

    def __call__(self, picture: Array) -> Array:
        """One agent's observation, in the world's own shape."""
        responses = self.second(jax.nn.relu(self.first(picture[None])))
        return self.norm(responses.max((1, 2)))
