"""A hare is a safe meal for one; the stag feeds both, but hurts a lone hunter."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from heedful.limits import Fraction, Weight
from heedful.scene import BLACK, GREEN, PINK
from heedful.worlds import grids
from heedful.worlds.grids import Cells
from heedful.worlds.two_agent_grid import Events, Layer, PairWorld


class Things(NamedTuple):
    """The cells of the two hares and of the stag."""

    hares: Cells
    stag: Cells


@dataclass(frozen=True)
class StagHunt(PairWorld):
    """Two hunters each choose between a hare of their own and a stag that takes both to catch.

    The stag pays more, but injures a hunter who is on its cell alone. An agent's signal is raised
    while it sees the stag. What is caught reappears anywhere.
    """

    wander_chance: Fraction = 0.1
    hare_reward: Weight = 1.0
    stag_reward: Weight = 5.0
    injury: Weight = 1.0

    goals = ("hare", "stag")
    styles = MappingProxyType(
        {
            "hare 0": ("square", GREEN, 0.33),
            "hare 1": ("diamond", PINK, 0.36),
            "stag": ("diamond", BLACK, 0.5),
        }
    )

    def initial_things(self, key: PRNGKeyArray) -> Things:
        cells = jax.random.randint(key, (3, 2), 0, self.size)
        return Things(cells[:2], cells[2:])

    def step_things(
        self, things: Things, at: Cells, attacks: Array, key: PRNGKeyArray
    ) -> tuple[Things, Events]:
        may_take = np.eye(2, dtype=bool) if self.specialization else np.ones((2, 2), bool)
        takes = grids.same(at, things.hares) & may_take
        takes = jnp.stack([takes[0], takes[1] & ~takes[0]])  # agent 0 wins a tie
        on_stag = grids.same(at, things.stag)[:, 0]
        caught = on_stag.all() if self.collective_goals else on_stag.any()

        place_key, wander_key = jax.random.split(key)
        respawned = self.initial_things(place_key)
        chance, side = jax.random.uniform(wander_key, (2,))
        wanders = (chance < self.wander_chance) & self.time_pressure
        stag = grids.move(
            things.stag, jnp.where(wanders, (side * 4).astype(int), grids.STAY)[None], self.size
        )
        hares = jnp.where(takes.any(0)[:, None], respawned.hares, things.hares)
        from_stag = on_stag * jnp.where(caught, self.stag_reward, -self.injury)
        return Things(hares, jnp.where(caught, respawned.stag, stag)), Events(
            reward=self.hare_reward * takes.sum(1) + from_stag,
            lost=jnp.bool_(False),
            goals=jnp.stack([takes.any(1), on_stag & caught]),
            metrics={"stags": caught, "hares": takes.sum(), "injuries": (on_stag & ~caught).sum()},
        )

    def layers(self, things: Things) -> dict[str, Layer]:
        hares = {f"hare {index}": Layer(things.hares[index, None]) for index in range(2)}
        return hares | {"stag": Layer(things.stag)}

    def attributes(self, things: Things) -> Float[Array, "agents values"]:
        return jnp.zeros((2, 0))

    def signals(self, things: Things, sees: dict[str, Array]) -> Array:
        return sees["stag"]
