"""Prisoners share one light switch, and must tell when all have seen it (Foerster et al., 2016)."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray
from pydantic import Field

from heedful.env.base import World
from heedful.env.spec import Spec
from heedful.env.timestep import TimeStep
from heedful.scene import GREEN, GREY, SKY, Scene, Shapes, ring

WAIT, ANNOUNCE = range(2)


class State(NamedTuple):
    """Who is in the room today, and who has been in it so far."""

    in_room: Bool[Array, " agents"]
    visited: Bool[Array, " agents"]
    day: Int[Array, ""]


@dataclass(frozen=True)
class SwitchRiddle(World):
    """Each day one random prisoner enters a room, and may announce that all have now been in it.

    That ends the game, with +1 for everyone if it is true and -1 if not. The room's light switch is
    the only link: from yesterday's visitor to today's.
    """

    agents: Annotated[int, Field(ge=2, le=100)] = 3

    @property
    def spec(self) -> Spec:
        return Spec(self.agents, self.agents + 1, actions=2, max_steps=4 * self.agents - 6)

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        nobody = jnp.zeros(self.agents, bool)
        return self._next_day(State(nobody, nobody, jnp.int32(0)), jnp.bool_(False), key)

    def step(
        self, state: State, actions: Int[Array, " agents"], key: PRNGKeyArray
    ) -> tuple[State, TimeStep]:
        return self._next_day(state, (state.in_room & (actions == ANNOUNCE)).any(), key)

    def scene(self, state: State, now: TimeStep) -> Scene:
        cells = ring(self.agents).agents
        things = (
            Shapes("room", "square", f"{SKY}66", jnp.full((1, 2), 0.5), 0.13),
            Shapes("cell", "square", GREY, cells.at, 1.4 * cells.size, ~state.visited),
            Shapes(
                "cell of one who has been",
                "square",
                GREEN,
                cells.at,
                1.4 * cells.size,
                state.visited,
            ),
        )
        at = jnp.where(state.in_room[:, None], 0.5, cells.at)
        return Scene(1, 1, cells._replace(name="prisoner", at=at), things, ("wait", "announce"))

    def _next_day(
        self, state: State, announced: Array, key: PRNGKeyArray
    ) -> tuple[State, TimeStep]:
        reward = announced * jnp.where(state.visited.all(), 1.0, -1.0)
        in_room = jnp.arange(self.agents) == jax.random.randint(key, (), 0, self.agents)
        switch = jnp.outer(in_room, state.in_room)
        return State(in_room, state.visited | in_room, state.day + 1), TimeStep(
            observation=jnp.concatenate([jnp.eye(self.agents), in_room[:, None]], axis=1),
            reward=jnp.full(self.agents, reward),
            terminated=announced | (state.day >= self.spec.max_steps),
            action_mask=jnp.stack([jnp.ones_like(in_room), in_room], axis=1),
            links=switch,
            targets={"switch": switch},
            metrics={"reward_per_agent": reward},
        )
