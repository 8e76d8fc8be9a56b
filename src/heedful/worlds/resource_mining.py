"""One agent mines coal and the other gold; unloading together pays more (Corcoll et al., 2019)."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from heedful.limits import Count, EpisodeSteps, Fraction, Weight
from heedful.scene import PINK, SKY, YELLOW
from heedful.worlds import grids
from heedful.worlds.grids import Cells
from heedful.worlds.two_agent_grid import Events, Layer, PairWorld, Size

KIND_OF_MINE = np.array([[1, 0], [1, 0], [0, 1], [0, 1]], bool)  # [mine, coal or gold]


class Things(NamedTuple):
    """The ore at the mines, in the agents' baskets and in the storage."""

    ore: Int[Array, " mines"]  # steps until what a mine has released is lost
    load: Int[Array, "agents kinds"]
    stock: Int[Array, " kinds"]  # in steps of supply


@dataclass(frozen=True)
class ResourceMining(PairWorld):
    """Two agents carry ore from the corners to a storage, and earn most by being there together.

    One mines coal and the other gold. An agent's signal is raised while its basket is full. Both
    stocks fall with time, and the game is lost when either runs out.
    """

    size: Size = 6
    max_steps: EpisodeSteps = 2000
    release_chance: Fraction = 0.01
    ore_steps: Count = 8
    basket: Count = 1
    stock_steps: Count = 200
    unit_steps: Count = 120
    step_reward: Weight = 0.1
    unit_reward: Weight = 0.1
    joint_reward: Weight = 10.0

    goals = ("mine", "unload")
    styles = MappingProxyType(
        {
            "storage": ("square", f"{SKY}66", 0.5),
            "coal mine": ("square", "#57606A", 0.46),
            "gold mine": ("square", YELLOW, 0.46),
            "ore": ("diamond", PINK, 0.42),
        }
    )

    @property
    def mines(self) -> np.ndarray:
        """The cells of the two coal mines and then the two gold mines, one in each corner."""
        return np.array([[0, 0], [1, 1], [0, 1], [1, 0]]) * (self.size - 1)

    @property
    def storage(self) -> np.ndarray:
        """The four middle cells, where ore is unloaded."""
        return grids.square(2) + self.size // 2 - 1

    def initial_things(self, key: PRNGKeyArray) -> Things:
        return Things(jnp.zeros(4, int), jnp.zeros((2, 2), int), jnp.full(2, self.stock_steps, int))

    def step_things(
        self, things: Things, at: Cells, attacks: Array, key: PRNGKeyArray
    ) -> tuple[Things, Events]:
        ore, load, stock = things
        decay = 1 if self.time_pressure else 0
        skilled = KIND_OF_MINE.T if self.specialization else np.ones((2, 4), bool)
        digs = grids.same(at, self.mines) & skilled & (attacks & ~self._full(load))[:, None]
        takes = digs & (ore > 0)[None]
        takes = jnp.stack([takes[0], takes[1] & ~takes[0]])  # agent 0 wins a tie
        load += takes.astype(int) @ KIND_OF_MINE.astype(np.int32)
        ore = jnp.where(takes.any(0), 0, jnp.maximum(ore - decay, 0))
        ore = jnp.where(jax.random.uniform(key, (4,)) < self.release_chance, self.ore_steps, ore)

        in_storage = grids.same(at, self.storage).any(1)
        unloaded = load * in_storage[:, None]
        joint = unloaded.any() & in_storage.all()
        stock = stock - decay + self.unit_steps * unloaded.sum(0)
        stocked = (stock > 0).all()
        joint_reward = self.joint_reward if self.collective_goals else 0.0
        shared = self.step_reward * stocked + joint_reward * joint
        return Things(ore, load - unloaded, stock), Events(
            reward=shared + self.unit_reward * unloaded.sum(1),
            lost=~stocked,
            goals=jnp.stack([digs.any(1), in_storage & unloaded.any()]),
            metrics={"joint_unloads": joint, "units": unloaded.sum(), "steps_alive": 1},
        )

    def layers(self, things: Things) -> dict[str, Layer]:
        return {
            "storage": Layer(self.storage),
            "coal mine": Layer(self.mines[:2]),
            "gold mine": Layer(self.mines[2:]),
            "ore": Layer(self.mines, things.ore > 0),
        }

    def attributes(self, things: Things) -> Float[Array, "agents values"]:
        stock = things.stock / (things.stock + self.stock_steps)  # below 1, however large
        return jnp.concatenate([jnp.stack([stock] * 2), things.load / self.basket], axis=1)

    def signals(self, things: Things, sees: dict[str, Array]) -> Array:
        return self._full(things.load)

    def _full(self, load: Array) -> Array:
        return load.sum(1) >= self.basket
