"""Two agents on a grid under the five pressures of Corcoll et al. (2019), with optional gaze."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field

from heedful.env.arrays import make_key
from heedful.env.base import World
from heedful.env.spec import Spec
from heedful.env.timestep import TimeStep
from heedful.limits import EpisodeSteps
from heedful.scene import Scene, Shapes
from heedful.worlds import grids
from heedful.worlds.grids import MOVES, Cells

Size = Annotated[int, Field(ge=4, le=64)]
ViewWidth = Annotated[int, Field(ge=1, le=15)]
ACTIONS, DIRECTIONS = 6, 4


class State(NamedTuple):
    """The state of a `PairWorld`."""

    at: Cells
    gaze: Int[Array, " agents"]  # the direction in which each looks
    time: Int[Array, ""]
    things: Any  # all that is particular to one world


class Layer(NamedTuple):
    """Things of one kind, which have one channel in the view and one set of shapes in the scene."""

    cells: Any  # [things, 2]
    present: Array | None = None  # [things], or None if all are


class Events(NamedTuple):
    """What a game's rules report of one step."""

    reward: Float[Array, " agents"]
    lost: Any  # whether the game is lost, which ends the episode
    goals: Bool[Array, "goals agents"]  # which goals each agent reached
    metrics: dict[str, Any]


@dataclass(frozen=True)
class PairWorld(World):
    """The base of the two-agent grid games. It moves the agents and makes their views.

    A subclass adds the game's own things and rules. The five pressures, from `signalling` to
    `collective_goals`, can each be turned off to see which of them make communication pay.

    With `gaze`, an action is `move + 6 * direction`, and the view lies ahead in that direction.
    """

    size: Size = 7
    view: ViewWidth = 3
    max_steps: EpisodeSteps = 100
    signalling: bool = True
    specialization: bool = True
    limited_vision: bool = True
    time_pressure: bool = True
    collective_goals: bool = True
    gaze: bool = False

    goals: ClassVar[tuple[str, ...]]
    styles: ClassVar[Mapping[str, tuple[Any, str, float]]]  # each layer's form, colour and size

    @abstractmethod
    def initial_things(self, key: PRNGKeyArray) -> Any:
        """Make the game's own part of the state at the start of an episode."""

    @abstractmethod
    def step_things(
        self, things: Any, at: Cells, attacks: Array, key: PRNGKeyArray
    ) -> tuple[Any, Events]:
        """Apply the game's rules for one step, once the agents have moved.

        Args:
            things: The game's own part of the state.
            at: Each agent's new cell, [agents, 2].
            attacks: Which agents chose to attack, [agents].
            key: The step's randomness.

        Returns:
            The new things, and what happened.
        """

    @abstractmethod
    def layers(self, things: Any) -> dict[str, Layer]:
        """Say where each kind of thing is, under the names in `styles`."""

    @abstractmethod
    def attributes(self, things: Any) -> Float[Array, "agents values"]:
        """Give the values that each agent observes besides its view and its position."""

    @abstractmethod
    def signals(self, things: Any, sees: dict[str, Array]) -> Bool[Array, " agents"]:
        """Say whose signal is raised.

        Args:
            things: The game's own part of the state.
            sees: For each layer, whether each agent has one of its things in view.
        """

    @cached_property
    def spec(self) -> Spec:
        state, now = jax.eval_shape(lambda: self.reset(make_key(0, 0)))
        attributes = jax.eval_shape(self._attributes, state).shape[1]
        actions = ACTIONS * (DIRECTIONS if self.gaze else 1)
        return Spec(2, now.observation.shape[1], actions, self.max_steps, attributes, self.goals)

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        place_key, things_key = jax.random.split(key)
        at = jax.random.randint(place_key, (2, 2), 0, self.size)
        state = State(at, jnp.zeros(2, int), jnp.int32(0), self.initial_things(things_key))
        _, shapes = jax.eval_shape(self.step_things, state.things, at, jnp.zeros(2, bool), key)
        return state, self._time_step(state, jax.tree.map(jnp.zeros_like, shapes))

    def step(
        self, state: State, actions: Int[Array, " agents"], key: PRNGKeyArray
    ) -> tuple[State, TimeStep]:
        gaze, moves = jnp.divmod(actions, ACTIONS)
        at = grids.move(state.at, moves, self.size)
        things, events = self.step_things(state.things, at, moves == grids.ATTACK, key)
        state = State(at, gaze, state.time + 1, things)
        return state, self._time_step(state, events)

    def seen(self, state: State) -> Int[Array, "agents cells 2"]:
        """List the cells in each agent's view."""
        centres = state.at
        if self.gaze:
            centres = centres + jnp.asarray(MOVES)[state.gaze] * (self.view // 2)
        return grids.window(centres, self.view)

    def scene(self, state: State, now: TimeStep) -> Scene:
        things = []
        for name, (cells, present) in self.layers(state.things).items():
            form, colour, size = self.styles[name]
            shown = True if present is None else present
            things.append(Shapes(name, form, colour, grids.centres(cells), size, shown))
        seen = self.seen(state) if self.limited_vision else np.stack([grids.square(self.size)] * 2)
        gazes = [f", look {way}" for way in grids.ACTIONS[:DIRECTIONS]] if self.gaze else [""]
        actions = tuple(move + gaze for gaze in gazes for move in grids.ACTIONS)
        return grids.scene(self.size, "agent", state.at, jnp.asarray(seen), things, actions)

    def _attributes(self, state: State) -> Float[Array, "agents values"]:
        own = [self.attributes(state.things), grids.one_hot_positions(state.at, self.size)]
        if self.gaze:
            own.append(jax.nn.one_hot(state.gaze, DIRECTIONS))
        return jnp.concatenate(own, axis=1)

    def _time_step(self, state: State, events: Events) -> TimeStep:
        seen = self.seen(state)
        walls = grids.outside(seen, self.size)
        if not self.limited_vision:
            whole_grid = jnp.stack([grids.square(self.size)] * 2)
            seen = jnp.concatenate([seen, whole_grid], axis=1)
        channels = {
            name: grids.count(seen, *layer) for name, layer in self.layers(state.things).items()
        }
        teammate = jax.vmap(grids.count)(seen, state.at[::-1, None])
        sees = {name: channel.any(1) for name, channel in channels.items()}
        signals = self.signals(state.things, sees) & self.signalling
        view = [*channels.values(), teammate, walls]
        return TimeStep(
            observation=jnp.concatenate([*view, self._attributes(state)], axis=1),
            reward=events.reward,
            terminated=events.lost,
            truncated=(state.time >= self.max_steps) & ~events.lost,
            distances=grids.distances(state.at),
            positions=state.at.astype(float),
            signals=signals,
            goals=jnp.where(events.goals.any(0), events.goals.argmax(0), -1),
            targets={"signalling": jnp.stack([signals] * 2)},
            metrics=events.metrics,
        )
