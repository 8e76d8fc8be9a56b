"""Short-sighted predators must all find one still prey (Singh, Jain and Sukhbaatar, 2019)."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray
from pydantic import Field

from heedful.env.base import World
from heedful.env.spec import Spec
from heedful.env.timestep import TimeStep
from heedful.limits import Agents, EpisodeSteps, UsageError, Weight
from heedful.scene import GREEN, Scene, Shapes
from heedful.worlds import grids
from heedful.worlds.grids import Cells


class Level(NamedTuple):
    """The settings that a level of difficulty fixes."""

    size: int
    predators: int
    vision: int
    max_steps: int


LEVELS = {"easy": Level(5, 3, 0, 20), "medium": Level(10, 5, 1, 40), "hard": Level(20, 10, 1, 80)}


class State(NamedTuple):
    """Where the predators and the prey are, and which predators have seen it so far."""

    at: Cells
    prey: Cells
    has_seen: Bool[Array, " agents"]
    time: Int[Array, ""]


@dataclass(frozen=True)
class GridPredatorPrey(World):
    """Predators who see only the cells near them must all reach one prey, which does not move.

    Each pays `step_cost` a step until it arrives, and then stays there and can tell the others. The
    episode ends when all have arrived. A setting that is None takes the level's value.
    """

    level: Literal["easy", "medium", "hard"] = "easy"
    size: Annotated[int, Field(ge=2, le=200)] | None = None
    predators: Agents | None = None
    vision: Annotated[int, Field(ge=0, le=8)] | None = None
    max_steps: EpisodeSteps | None = None
    step_cost: Weight = 0.05

    def __post_init__(self) -> None:
        if self.rules.predators >= self.rules.size**2:
            raise UsageError("world.predators must be fewer than the cells, world.size squared.")

    @property
    def rules(self) -> Level:
        """The level's settings, with any that were given in their place."""
        given = {name: getattr(self, name) for name in Level._fields}
        return LEVELS[self.level]._replace(**{k: v for k, v in given.items() if v is not None})

    @property
    def spec(self) -> Spec:
        size, predators, vision, max_steps = self.rules
        return Spec(predators, 2 * (2 * vision + 1) ** 2 + 2 * size, 5, max_steps)

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        size, predators, *_ = self.rules
        draws = jax.random.uniform(key, (size**2,))
        cells = jnp.asarray(grids.square(size))[jax.lax.top_k(draws, predators + 1)[1]]
        return self._observe(State(cells[1:], cells[:1], jnp.zeros(predators, bool), jnp.int32(0)))

    def step(
        self, state: State, actions: Int[Array, " agents"], key: PRNGKeyArray
    ) -> tuple[State, TimeStep]:
        actions = jnp.where(grids.same(state.at, state.prey)[:, 0], grids.STAY, actions)
        at = grids.move(state.at, actions, self.rules.size)
        return self._observe(state._replace(at=at, time=state.time + 1))

    def scene(self, state: State, now: TimeStep) -> Scene:
        seen = grids.window(state.at, 2 * self.rules.vision + 1)
        prey = Shapes("prey", "square", GREEN, grids.centres(state.prey), 0.46)
        return grids.scene(self.rules.size, "predator", state.at, seen, [prey], grids.ACTIONS[:5])

    def _observe(self, state: State) -> tuple[State, TimeStep]:
        """Make the time step, and note in the state who sees the prey."""
        size, predators, vision, max_steps = self.rules
        seen = grids.window(state.at, 2 * vision + 1)
        prey, arrived = grids.count(seen, state.prey), grids.same(state.at, state.prey)[:, 0]
        state = state._replace(has_seen=state.has_seen | prey.any(1))
        view = [prey, grids.count(seen, state.at), grids.one_hot_positions(state.at, size)]
        return state, TimeStep(
            observation=jnp.concatenate(view, axis=1),
            reward=-self.step_cost * (~arrived & (state.time > 0)),
            terminated=arrived.all(),
            truncated=(state.time >= max_steps) & ~arrived.all(),
            distances=grids.distances(state.at),
            positions=state.at.astype(float),
            targets={"has_seen_prey": jnp.tile(state.has_seen, (predators, 1))},
            metrics={"steps": 1, "success": arrived.all()},
        )
