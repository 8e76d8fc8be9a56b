"""A world of pictures. A lookout sees a small shape somewhere in noise, and a namer must name it.

heedful compare examples/pictures.py:Lookout --steps 1e5 --vary model.encoder=dense,conv
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import heedful

# Each has five bright pixels, so a picture's brightness tells nothing.
SHAPES = np.array(
    [
        [[0, 1, 0], [1, 1, 1], [0, 1, 0]],
        [[1, 0, 1], [0, 1, 0], [1, 0, 1]],
        [[1, 1, 1], [0, 1, 0], [0, 1, 0]],
        [[1, 0, 0], [1, 0, 0], [1, 1, 1]],
        [[1, 0, 1], [1, 1, 1], [0, 0, 0]],
    ],
    np.float32,
)
ROUNDS = 10


class State(NamedTuple):
    shape: Array
    time: Array


@dataclass(frozen=True)
class Lookout(heedful.World):
    side: int = 20
    noise: float = 0.15  # its deviation, as a share of a shape's brightness

    @property
    def spec(self) -> heedful.Spec:
        return heedful.Spec(2, observation_size=self.side**2, actions=len(SHAPES), max_steps=ROUNDS)

    def reset(self, key: Array) -> tuple[State, heedful.TimeStep]:
        return self.new_round(jnp.int32(0), jnp.float32(0), key)

    def step(self, state: State, actions: Array, key: Array) -> tuple[State, heedful.TimeStep]:
        return self.new_round(state.time + 1, 1.0 * (actions[1] == state.shape), key)

    def new_round(self, time: Array, reward: Array, key: Array) -> tuple[State, heedful.TimeStep]:
        shape_key, place_key, noise_key = jax.random.split(key, 3)
        shape = jax.random.randint(shape_key, (), 0, len(SHAPES))
        corner = jax.random.randint(place_key, (2,), 0, self.side - 2)
        picture = jnp.zeros((self.side, self.side))
        picture = jax.lax.dynamic_update_slice(picture, jnp.asarray(SHAPES)[shape], corner)
        picture += self.noise * jax.random.normal(noise_key, picture.shape)
        pixels = (64 + 128 * picture).clip(0, 255).astype(jnp.uint8)
        # [agents, height, width]: heedful sees that it is a picture, and convolves it.
        observation = jnp.stack([pixels, jnp.zeros_like(pixels)])
        return State(shape, time), heedful.TimeStep(observation, reward, terminated=time == ROUNDS)


if __name__ == "__main__":
    run = heedful.train(Lookout, steps=100_000)
    print(run.result["agent_scores"]["agent_1"], "of", ROUNDS, "shapes were named")
