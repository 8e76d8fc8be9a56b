"""Cars that cannot see must cross a junction without a crash (Singh, Jain and Sukhbaatar, 2019)."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray
from pydantic import Field

from heedful.env.base import World
from heedful.env.spec import Spec
from heedful.env.timestep import TimeStep
from heedful.limits import Agents, EpisodeSteps, Fraction, Weight
from heedful.scene import ORANGE, VERMILION, Scene, Shapes
from heedful.worlds import grids
from heedful.worlds.roads import LEVELS

ADVANCE, STAY = range(2)


class Map(NamedTuple):
    """A level's road cells and routes, as arrays that compiled code can index."""

    cells: Int[np.ndarray, "road 2"]
    #: Indices into `cells`, and -1 past a route's end. Each entry has as many routes as the others.
    routes: Int[np.ndarray, "routes longest"]


class State(NamedTuple):
    """The traffic, with a slot for each car that may be on the road at once."""

    alive: Bool[Array, " cars"]
    route: Int[Array, " cars"]  # an index into `Map.routes`
    progress: Int[Array, " cars"]  # cells driven along the route
    age: Int[Array, " cars"]  # steps since it arrived
    stayed: Bool[Array, " cars"]  # whether its last action was to stay
    crashed: Bool[Array, ""]  # whether any cars have crashed in this episode
    time: Int[Array, ""]


@dataclass(frozen=True)
class TrafficJunction(World):
    """Cars arrive at random on fixed routes, and each step either advance or stay.

    A car pays for its time on the road, and far more for sharing a cell. By default it sees only
    its own cell, so cars must talk to take turns. A setting that is None takes the level's value.
    """

    level: Literal["easy", "medium", "hard"] = "easy"
    cars: Agents | None = None
    arrival_chance: Fraction | None = None
    max_steps: EpisodeSteps | None = None
    vision: Annotated[int, Field(ge=0, le=8)] = 0
    lookahead: Annotated[int, Field(ge=0, le=30)] = 2
    age_cost: Weight = 0.01
    crash_cost: Weight = 10.0

    @cached_property
    def map(self) -> Map:
        """The level's roads, with routes padded so that `lookahead` stays within them."""
        level = LEVELS[self.level]
        routes = [route for entry in level.entries for route in level.routes(entry)]
        cells = sorted({cell for route in routes for cell in route})
        width = max(map(len, routes)) + self.lookahead + 1
        indices = [[*map(cells.index, route), *[-1] * (width - len(route))] for route in routes]
        return Map(np.array(cells, np.int32), np.array(indices, np.int32))

    @property
    def spec(self) -> Spec:
        level = LEVELS[self.level]
        values = 1 + len(self.map.routes) + len(self.map.cells) + (2 * self.vision + 1) ** 2
        return Spec(self.cars or level.cars, values, 2, self.max_steps or level.steps)

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        no, zero = jnp.zeros(self.spec.agents, bool), jnp.zeros(self.spec.agents, int)
        return self._observe(
            State(no, zero, zero, zero, no, jnp.bool_(False), jnp.int32(0)), no, no
        )

    def step(
        self, state: State, actions: Int[Array, " cars"], key: PRNGKeyArray
    ) -> tuple[State, TimeStep]:
        progress = state.progress + (state.alive & (actions == ADVANCE))
        exits = state.alive & (jnp.asarray(self.map.routes)[state.route, progress] < 0)
        joined, route = self._arrivals(~state.alive | exits, key)
        stays_on = state.alive & ~exits
        state = State(
            alive=stays_on | joined,
            route=jnp.where(joined, route, state.route),
            progress=progress * stays_on,
            age=(state.age + 1) * stays_on,
            stayed=(actions == STAY) & stays_on,
            crashed=state.crashed,
            time=state.time + 1,
        )
        return self._observe(state, joined, exits)

    def scene(self, state: State, now: TimeStep) -> Scene:
        routes = jnp.asarray(self.map.routes)[state.route]
        cells = jnp.asarray(self.map.cells)[routes]
        cars = np.arange(len(routes))
        # Free slots are parked off the map, each apart, so that they crowd no car.
        at = jnp.where(state.alive[:, None], cells[cars, state.progress], -9 - cars[:, None])
        is_ahead = (np.arange(routes.shape[1])[None] > state.progress[:, None]) & (routes >= 0)
        is_ahead &= state.alive[:, None]
        things = [
            Shapes("road", "square", "#E8EBEE", grids.centres(self.map.cells)),
            Shapes(
                "its route",
                "disc",
                ORANGE,
                grids.centres(cells),
                0.1,
                is_ahead.ravel(),
                cars.repeat(routes.shape[1]),
            ),
            Shapes(
                "crash", "square", VERMILION, grids.centres(at), 0.5, grids.same(at, at).sum(1) > 1
            ),
        ]
        seen = grids.window(at, 2 * self.vision + 1)
        return grids.scene(LEVELS[self.level].size, "car", at, seen, things, ("advance", "stay"))

    def _arrivals(self, free: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        """Draw which of the `free` slots get a new car, and the route of each."""
        level, joined, route = LEVELS[self.level], jnp.zeros_like(free), jnp.zeros(len(free), int)
        chance = level.arrival_chance if self.arrival_chance is None else self.arrival_chance
        entries, slots = len(level.entries), jnp.arange(len(free))
        per_entry = len(self.map.routes) // entries
        draws = jax.random.uniform(key, (2 * entries + len(free),))
        comes, picks, order = jnp.split(draws, [entries, 2 * entries])
        # The k-th car to come takes the k-th free slot of a random order.
        is_before = (order[None] < order[:, None]) | (
            (order[None] == order[:, None]) & (slots[None] < slots[:, None])
        )
        rank, arrived = (is_before & free[None]).sum(1), jnp.int32(0)
        for entry in range(entries):
            takes = free & (rank == arrived) & (comes[entry] < chance)
            route = jnp.where(
                takes, per_entry * entry + (picks[entry] * per_entry).astype(int), route
            )
            joined, arrived = joined | takes, arrived + (comes[entry] < chance)
        return joined, route

    def _observe(self, state: State, joined: Array, exits: Array) -> tuple[State, TimeStep]:
        """Make the time step, and note in the state whether cars have crashed."""
        moves = state.progress[:, None] + np.arange(self.lookahead + 1)[None]
        ahead = jnp.asarray(self.map.routes)[state.route[:, None], moves]
        at = jnp.asarray(self.map.cells)[ahead[:, 0]]
        cars = grids.count(grids.window(at, 2 * self.vision + 1), at, state.alive)
        crashes = state.alive & (cars[:, cars.shape[1] // 2] > 1)
        state = state._replace(crashed=state.crashed | crashes.any())
        is_over = state.time >= self.spec.max_steps
        meet = jnp.zeros((len(at),) * 2, bool)
        for mine, theirs in product(ahead.T, repeat=2):
            meet |= (mine[:, None] == theirs[None]) & (mine[:, None] >= 0)
        route = jax.nn.one_hot(state.route, len(self.map.routes))
        cell = jax.nn.one_hot(ahead[:, 0], len(self.map.cells))
        return state, TimeStep(
            observation=jnp.concatenate([state.stayed[:, None], route, cell, cars], axis=1),
            reward=-self.age_cost * state.age - self.crash_cost * crashes,
            truncated=is_over,
            alive=state.alive,
            joined=joined,
            distances=grids.distances(at),
            positions=at.astype(float),
            targets={"routes_meet": meet & state.alive[:, None] & state.alive[None]},
            metrics={"success": is_over & ~state.crashed, "exits": exits.sum()},
        )
