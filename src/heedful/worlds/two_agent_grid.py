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

from heedful.env.base import Spec, TimeStep, World, make_key
from heedful.limits import EpisodeSteps
from heedful.scene import Scene, Shapes
from heedful.worlds import grids
from heedful.worlds.grids import MOVES, Cells

Size = Annotated[int, Field(ge=4, le=64)]
ViewWidth = Annotated[int, Field(ge=1, le=15)]
ACTIONS, DIRECTIONS = 6, 4


class State(NamedTuple):
    at: Cells
    gaze: Int[Array, " agents"]
    time: Int[Array, ""]
    things: Any  # all that is particular to one world


class Layer(NamedTuple):
    """Things of one kind, which show in one channel of the view."""

    cells: Any
    present: Array | None = None


class Events(NamedTuple):
    reward: Float[Array, " agents"]
    lost: Any
    goals: Bool[Array, "goals agents"]
    metrics: dict[str, Any]


@dataclass(frozen=True)
class PairWorld(World):
    """With gaze, an action is `move + 6 * direction`, and the view lies ahead in that direction."""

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
    looks: ClassVar[Mapping[str, tuple[Any, str, float]]]  # each layer's form, colour and size

    @abstractmethod
    def lay_out(self, key: PRNGKeyArray) -> Any:
        """The things at the start."""

    @abstractmethod
    def play(self, things: Any, at: Cells, attacks: Array, key: PRNGKeyArray) -> tuple[Any, Events]:
        """The rules of a step, once the agents have moved."""

    @abstractmethod
    def layers(self, things: Any) -> dict[str, Layer]: ...

    @abstractmethod
    def attributes(self, things: Any) -> Float[Array, "agents values"]: ...

    @abstractmethod
    def signals(self, things: Any, sees: dict[str, Array]) -> Bool[Array, " agents"]:
        """`sees` says, for each layer, whether each agent has one of its things in view."""

    @cached_property
    def spec(self) -> Spec:
        state, now = jax.eval_shape(lambda: self.reset(make_key(0, 0)))
        attributes = jax.eval_shape(self._attributes, state).shape[1]
        actions = ACTIONS * (DIRECTIONS if self.gaze else 1)
        return Spec(2, now.observation.shape[1], actions, self.max_steps, attributes, self.goals)

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        place_key, things_key = jax.random.split(key)
        at = jax.random.randint(place_key, (2, 2), 0, self.size)
        state = State(at, jnp.zeros(2, int), jnp.int32(0), self.lay_out(things_key))
        _, shapes = jax.eval_shape(self.play, state.things, at, jnp.zeros(2, bool), key)
        return state, self._show(state, jax.tree.map(jnp.zeros_like, shapes))

    def step(
        self, state: State, actions: Int[Array, " agents"], key: PRNGKeyArray
    ) -> tuple[State, TimeStep]:
        gaze, deed = jnp.divmod(actions, ACTIONS)
        at = grids.move(state.at, deed, self.size)
        things, events = self.play(state.things, at, deed == grids.ATTACK, key)
        state = State(at, gaze, state.time + 1, things)
        return state, self._show(state, events)

    def seen(self, state: State) -> Int[Array, "agents cells 2"]:
        ahead = jnp.asarray(MOVES)[state.gaze] * (self.view // 2) * self.gaze
        return grids.window(state.at + ahead, self.view)

    def scene(self, state: State, now: TimeStep) -> Scene:
        things = [
            Shapes(
                name,
                *self.looks[name][:2],
                grids.centres(cells),
                self.looks[name][2],
                True if present is None else present,
            )
            for name, (cells, present) in self.layers(state.things).items()
        ]
        seen = self.seen(state) if self.limited_vision else np.stack([grids.square(self.size)] * 2)
        gazes = [f", look {way}" for way in grids.ACTIONS[:DIRECTIONS]] if self.gaze else [""]
        actions = tuple(deed + gaze for gaze in gazes for deed in grids.ACTIONS)
        return grids.scene(self.size, "agent", state.at, jnp.asarray(seen), things, actions)

    def _attributes(self, state: State) -> Float[Array, "agents values"]:
        own = [self.attributes(state.things), grids.whereabouts(state.at, self.size)]
        return jnp.concatenate(own + [jax.nn.one_hot(state.gaze, DIRECTIONS)] * self.gaze, axis=1)

    def _show(self, state: State, events: Events) -> TimeStep:
        seen = self.seen(state)
        walls = grids.outside(seen, self.size)
        if not self.limited_vision:
            everywhere = jnp.stack([grids.square(self.size)] * 2)
            seen = jnp.concatenate([seen, everywhere], axis=1)
        channels = {
            name: grids.count(seen, *layer) for name, layer in self.layers(state.things).items()
        }
        fellow = jax.vmap(grids.count)(seen, state.at[::-1, None])
        sees = {name: channel.any(1) for name, channel in channels.items()}
        signals = self.signals(state.things, sees) & self.signalling
        view = [*channels.values(), fellow, walls]
        return TimeStep(
            observation=jnp.concatenate([*view, self._attributes(state)], axis=1),
            reward=events.reward,
            terminated=events.lost,
            truncated=(state.time >= self.max_steps) & ~events.lost,
            distances=grids.distances(state.at),
            signals=signals,
            goals=jnp.where(events.goals.any(0), events.goals.argmax(0), -1),
            targets={"signalling": jnp.stack([signals] * 2)},
            metrics=events.metrics,
        )
