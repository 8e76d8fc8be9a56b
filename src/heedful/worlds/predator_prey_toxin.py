"""Predators catch prey in pairs and dodge toxins (Peng, Zhang and Luo, 2018)."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32
from pydantic import Field

from heedful.env.base import World
from heedful.env.spec import Spec
from heedful.env.timestep import TimeStep
from heedful.limits import Agents, EpisodeSteps, Fraction, Positive, UsageError
from heedful.scene import BLUE, GLOW, GREEN, ORANGE, VERMILION, Scene, Shapes
from heedful.worlds.batch_last import cosine, random_words, worlds_last
from heedful.worlds.ray_sensors import RaySensors, squared_distances

PUSHES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1]], np.float32)  # left, right, up, down


class Discs(NamedTuple):
    """The positions and velocities of some moving discs."""

    position: Float[Array, "discs 2"]
    velocity: Float[Array, "discs 2"]


class State(NamedTuple):
    """All the discs in the arena, and the steps taken so far."""

    predators: Discs
    drifters: Discs  # the prey, then the toxins
    time: Int[Array, ""]


class Events(NamedTuple):
    """What happened in a step: each predator's catches and toxin collisions, and the prey lost."""

    catches: Float[Array, " agents"]
    collisions: Float[Array, " agents"]
    prey_caught: Float[Array, ""]


AllDiscs = tuple[Discs, Discs]  # the predators and the drifters


@dataclass(frozen=True)
class PredatorPreyToxin(World):
    """Predators push themselves around a square arena, to catch drifting prey and avoid toxins.

    A prey is caught only when `catchers` predators are close to it at once, and a predator sees
    only along short rays, so it pays to tell the others what is near. A step is `ticks` ticks of
    physics. What is caught or touched reappears anywhere.
    """

    predators: Agents = 5
    prey: Annotated[int, Field(ge=0, le=5000)] = 20
    toxins: Annotated[int, Field(ge=0, le=5000)] = 10
    size: Annotated[float, Field(gt=0, le=10_000)] = 256.0
    radius: Positive = 4.0
    predation_radius: Positive = 20.0
    catchers: Agents = 2
    push: Positive = 76.8
    top_speed: Positive = 76.8
    drift_speed: Annotated[float, Field(ge=0)] = 64.0
    friction: Fraction = 0.975
    ticks: Annotated[int, Field(ge=1, le=30)] = 3
    tick_seconds: Positive = 1 / 30
    rays: Annotated[int, Field(ge=4, le=360, multiple_of=4)] = 24
    reach: Positive = 32.0
    named: bool = True
    catch_reward: float = 1.0
    toxin_reward: float = -1.0
    max_steps: EpisodeSteps = 500

    def __post_init__(self) -> None:
        if not self.radius < min(self.size / 2, self.reach, self.predation_radius):
            raise UsageError(
                "world.radius must be less than world.reach, world.predation_radius"
                " and half of world.size."
            )

    @property
    def sensors(self) -> RaySensors:
        """The ray sensors that make the predators' observations."""
        return RaySensors(
            self.rays, self.reach, self.radius, self.size, self.named, self.predators, self.prey
        )

    @property
    def spec(self) -> Spec:
        values = self.rays * self.sensors.channels + 2
        return Spec(self.predators, values, actions=4, max_steps=self.max_steps)

    def reset(self, key: PRNGKeyArray) -> tuple[State, TimeStep]:
        n = self.predators
        noise = jax.random.bits(key, (n + self.prey + self.toxins,))
        position, velocity = self._scatter(noise)
        predators = Discs(position[:n], jnp.zeros((n, 2)))
        state = State(predators, Discs(position[n:], velocity[n:]), jnp.int32(0))
        return state, self._time_step(state, Events(jnp.zeros(n), jnp.zeros(n), jnp.zeros(())))

    def step(
        self, state: State, actions: Int[Array, " agents"], key: PRNGKeyArray
    ) -> tuple[State, TimeStep]:
        pushed = state.predators.velocity + self.push * jnp.asarray(PUSHES)[actions]
        predators = Discs(state.predators.position, pushed.clip(-self.top_speed, self.top_speed))
        seed = jax.random.key_data(key)
        (predators, drifters), events = worlds_last(self._advance)(
            (predators, state.drifters), seed
        )
        state = State(predators, drifters, state.time + 1)
        return state, self._time_step(state, events)

    def scene(self, state: State, now: TimeStep) -> Scene:
        at, drifters, sensors = state.predators.position, state.drifters.position, self.sensors
        everyone = np.arange(self.predators)
        readings = now.observation[:, :-2].reshape(self.predators, self.rays, -1).max(-1)
        lengths = self.reach - readings * (self.reach - self.radius)
        starts = jnp.repeat(at[:, None], self.rays, axis=1)
        ends = starts + lengths[..., None] * sensors.directions.T[None]
        rays = jnp.concatenate([starts, ends], axis=-1).reshape(-1, 4)
        things = (
            Shapes("catching range", "disc", f"{BLUE}1A", at, self.predation_radius),
            Shapes("in sight", "disc", GLOW, at, self.reach, seen_by=everyone),
            Shapes(
                "ray that hits",
                "line",
                ORANGE,
                rays,
                0.4,
                readings.ravel() > 0,
                everyone.repeat(self.rays),
            ),
            Shapes("prey", "disc", GREEN, drifters[: self.prey], self.radius),
            Shapes("toxin", "diamond", VERMILION, drifters[self.prey :], 1.25 * self.radius),
        )
        predators = Shapes("predator", "disc", BLUE, at, self.radius)
        return Scene(self.size, self.size, predators, things, ("left", "right", "up", "down"))

    def summarise(self, means: dict[str, float], score: float) -> dict[str, float]:
        """Add `scoring_rate`, the mean score for each collision, if there were any collisions."""
        collisions = means["collisions"]
        return means | ({"scoring_rate": score / collisions} if collisions else {})

    def _advance(
        self, discs: AllDiscs, seed: UInt32[Array, "words worlds"]
    ) -> tuple[AllDiscs, Events]:
        """Run a step's ticks. Here and in `_tick`, every array ends in an axis of worlds."""
        noise = random_words(seed, (self.ticks, self.prey + self.toxins))
        discs, events = jax.lax.scan(self._tick, discs, noise)
        return discs, jax.tree.map(lambda per_tick: per_tick.sum(0), events)

    def _tick(
        self, discs: AllDiscs, noise: UInt32[Array, "discs worlds"]
    ) -> tuple[AllDiscs, Events]:
        predators, drifters = discs
        apart = squared_distances(predators.position, drifters.position)
        covering = apart[:, : self.prey] <= (self.predation_radius - self.radius) ** 2
        touching = apart[:, self.prey :] < (2 * self.radius) ** 2
        covering, touching = covering.astype(jnp.float32), touching.astype(jnp.float32)
        caught = covering.sum(0) >= self.catchers
        gone = jnp.concatenate([caught, touching.sum(0) > 0])[:, None]
        drifters = jax.tree.map(partial(jnp.where, gone), self._scatter(noise), drifters)
        events = Events((covering * caught[None]).sum(1), touching.sum(1), caught.sum(0, float))
        return (self._slide(predators), self._bounce(drifters)), events

    def _scatter(self, noise: UInt32[Array, "discs ..."]) -> Discs:
        """Place discs anywhere, with any heading: 11 random bits for each axis, 10 for heading."""
        axis = jnp.expand_dims(jnp.arange(2, dtype=jnp.uint32), (0, *range(2, noise.ndim + 1)))
        cell = ((noise[:, None] >> (10 + 11 * axis)) & 2047).astype(int)
        heading = cosine((((noise[:, None] + 256 * axis) & 1023).astype(int) + 0.5) / 1024)
        position = self.radius + (cell + 0.5) / 2048 * (self.size - 2 * self.radius)
        return Discs(position, self.drift_speed * heading)

    def _move(self, discs: Discs) -> tuple[Array, Array]:
        """Give where discs would be after a tick, without walls and with them."""
        free = discs.position + discs.velocity * self.tick_seconds
        return free, free.clip(self.radius, self.size - self.radius)

    def _slide(self, predators: Discs) -> Discs:
        free, inside = self._move(predators)
        return Discs(inside, jnp.where(inside == free, predators.velocity * self.friction, 0))

    def _bounce(self, drifters: Discs) -> Discs:
        free, inside = self._move(drifters)
        velocity = jnp.where(inside == free, drifters.velocity, -drifters.velocity)
        return Discs(2 * inside - free, velocity)

    def _time_step(self, state: State, events: Events) -> TimeStep:
        at, velocity = state.predators
        discs = jnp.concatenate([at, state.drifters.position])
        return TimeStep(
            observation=self.sensors.read(discs, extras=velocity / self.top_speed),
            reward=events.catches * self.catch_reward + events.collisions * self.toxin_reward,
            truncated=state.time >= self.max_steps,
            targets={"in_view": squared_distances(at, at) <= self.reach**2},
            distances=jnp.sqrt(squared_distances(at, at)),
            positions=at,
            metrics={"catches": events.prey_caught, "collisions": events.collisions.sum()},
        )
