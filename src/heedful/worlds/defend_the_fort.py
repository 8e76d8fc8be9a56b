"""A guard and a forager keep a fort standing and fed (Corcoll et al., 2019)."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from heedful.limits import Count, EpisodeSteps, Fraction, Weight
from heedful.scene import GREEN, VERMILION
from heedful.worlds import grids
from heedful.worlds.grids import MOVES, Cells
from heedful.worlds.two_agent_grid import Events, Layer, PairWorld, Size, ViewWidth

GUARD, FORAGER = range(2)


class Things(NamedTuple):
    """The enemy and the food supply."""

    enemy: Cells
    strength: Int[Array, ""]  # the hits that the enemy can still take; 0 when there is none
    siege: Int[Array, ""]  # steps since it appeared
    food: Int[Array, ""]  # in steps of supply


@dataclass(frozen=True)
class DefendTheFort(PairWorld):
    """Two agents must keep a fort fed, and beat off enemies that one alone is too slow to kill.

    The forager collects food in the corners, out of sight of the fort, so the guard must call it
    back. An agent's signal is raised while it sees an enemy. The game is lost when the food runs
    out or a siege lasts `siege_steps`.
    """

    size: Size = 10
    view: ViewWidth = 4
    max_steps: EpisodeSteps = 300
    enemy_chance: Fraction = 0.015
    siege_steps: Count = 20
    damage_steps: Count = 5
    hits: Count = 28
    food_steps: Count = 60
    harvest: Count = 3
    step_reward: Weight = 0.1
    work_reward: Weight = 0.05

    goals = ("collect", "defend")
    styles = MappingProxyType(
        {
            "fort": ("square", "#57606A", 0.46),
            "food": ("square", GREEN, 0.4),
            "enemy": ("diamond", VERMILION, 0.46),
        }
    )

    @property
    def fort(self) -> np.ndarray:
        """The fort's cell, in the middle of the grid, with shape [1, 2]."""
        return np.full((1, 2), self.size // 2)

    @property
    def food_points(self) -> np.ndarray:
        """The cells where food is collected: the four corners."""
        return grids.square(2) * (self.size - 1)

    def initial_things(self, key: PRNGKeyArray) -> Things:
        zero = jnp.int32(0)
        return Things(jnp.asarray(self.fort), zero, zero, jnp.int32(self.food_steps))

    def step_things(
        self, things: Things, at: Cells, attacks: Array, key: PRNGKeyArray
    ) -> tuple[Things, Events]:
        enemy, strength, siege, food = things
        skilled = np.arange(2) == FORAGER if self.specialization else np.ones(2, bool)
        collects = attacks & skilled & grids.same(at, self.food_points).any(1)
        left = food - 1 if self.time_pressure else food
        food = jnp.minimum(left + self.harvest * collects.sum(), self.food_steps)
        collected = (food - left) / self.harvest

        strikes = attacks & (strength > 0) & (jnp.abs(at - enemy).max(1) <= 1)
        weakened = jnp.maximum(strength - strikes.sum(), 0)
        siege = jnp.where(weakened > 0, siege + 1, 0)
        lost = (siege >= self.siege_steps) | (food <= 0)

        chance, side = jax.random.uniform(key, (2,))
        appears = (strength == 0) & (chance < self.enemy_chance)
        enemy = jnp.where(
            appears, self.fort + jnp.asarray(MOVES)[None, (side * 4).astype(int)], enemy
        )
        hits = self.hits if self.collective_goals else (self.hits + 1) // 2
        work = strikes + collects * collected / jnp.maximum(collects.sum(), 1)
        return Things(enemy, jnp.where(appears, hits, weakened), siege, food), Events(
            reward=self.step_reward * ~lost + self.work_reward * work,
            lost=lost,
            goals=jnp.stack([collects, strikes]),
            metrics={
                "steps_alive": 1,
                "enemies_defeated": (strength > 0) & (weakened == 0),
                "food_collected": collected,
            },
        )

    def layers(self, things: Things) -> dict[str, Layer]:
        return {
            "fort": Layer(self.fort),
            "food": Layer(self.food_points),
            "enemy": Layer(things.enemy, things.strength[None] > 0),
        }

    def attributes(self, things: Things) -> Float[Array, "agents values"]:
        health = jnp.minimum((self.siege_steps - things.siege) / self.damage_steps, 1)
        return jnp.stack([jnp.stack([health, things.food / self.food_steps])] * 2)

    def signals(self, things: Things, sees: dict[str, Array]) -> Array:
        return sees["enemy"]
