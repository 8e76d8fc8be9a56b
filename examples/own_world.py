"""A world of your own, in JAX. A scout sees where the food is, and a blind walker must reach it.

heedful train examples/own_world.py:Forage --set method.target=scout
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import heedful
from heedful.scene import BLUE, GREEN


class State(NamedTuple):
    walker: Array
    food: Array
    time: Array


@dataclass(frozen=True)
class Forage(heedful.World):
    speed: float = 0.3  # each field is a setting: --set world.speed=0.1

    # No discrete actions, and two continuous ones, each between -1 and 1.
    spec = heedful.Spec(agents=2, observation_size=2, actions=0, controls=2, max_steps=10)

    def reset(self, key: Array) -> tuple[State, heedful.TimeStep]:
        state = State(jnp.zeros(2), jax.random.uniform(key, (2,), minval=-1), jnp.int32(0))
        return state, self.show(state)

    def step(self, state: State, actions: Array, key: Array) -> tuple[State, heedful.TimeStep]:
        walker = (state.walker + self.speed * actions[1]).clip(-1, 1)
        state = State(walker, state.food, state.time + 1)
        return state, self.show(state)

    def show(self, state: State) -> heedful.TimeStep:
        distance = jnp.linalg.norm(state.walker - state.food)
        return heedful.TimeStep(
            observation=jnp.stack([state.food, state.walker]),
            reward=jnp.full(2, -distance),
            truncated=state.time >= self.spec.max_steps,
            targets={"scout": jnp.array([[False, False], [True, False]])},
            metrics={"steps_at_food": distance < 0.2},
        )

    def scene(self, state: State, now: heedful.TimeStep) -> heedful.Scene:
        """Optional: what the report and the GIF draw."""
        agents = jnp.stack([jnp.full(2, 0.15), state.walker + 1.2])
        food = heedful.Shapes("food", "diamond", GREEN, state.food[None] + 1.2, size=0.1)
        return heedful.Scene(2.4, 2.4, heedful.Shapes("agent", "disc", BLUE, agents, 0.08), (food,))


if __name__ == "__main__":
    print(heedful.check(Forage)["score"], "at random")
    run = heedful.train(Forage, steps=100_000, settings={"method.target": "scout"})
    print(run.result["score"], "after training")
