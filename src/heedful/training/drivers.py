"""What runs a learner from Python: compiled whole, or around environments in other processes."""

from abc import ABC, abstractmethod
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from heedful.env.arrays import stacked
from heedful.play.game import EpisodeState
from heedful.runs.checkpoints import Checkpoint
from heedful.team.network import Params
from heedful.training.learner import Learner, Summary, TrainState
from heedful.training.programs import identity_of, remembered
from heedful.training.stored_state import restored_state
from heedful.xla.options import compiled

Results = list[tuple[TrainState, Summary]]


class Driver(ABC):
    """Runs stretches of updates, for one or more runs that differ only in their seeds."""

    @abstractmethod
    def begin(self, params: Params, seed: int, checkpoint: Checkpoint | None) -> TrainState:
        """Give a run's first state, or that of its checkpoint."""

    @abstractmethod
    def compile(self, states: list[TrainState]) -> None:
        """Compile ahead of time, so that compiling is not timed as training."""

    @abstractmethod
    def run_until(self, states: list[TrainState], stops: list[int]) -> Results:
        """Update each run until it has taken its stop's steps, or a number is not finite."""


class CompiledDriver(Driver):
    """Compiles whole stretches, for a world in JAX. Several seeds train together, under `vmap`."""

    def __init__(self, learner: Learner):
        self._learner, self._start = learner, compiled(learner.start)

    def begin(self, params: Params, seed: int, checkpoint: Checkpoint | None) -> TrainState:
        if checkpoint:
            return restored_state(checkpoint, self._start.eval_shape(params, np.uint32(seed)))
        return self._start(params, np.uint32(seed))

    def compile(self, states: list[TrainState]) -> None:
        learner, count = self._learner, len(states)
        self._structure = structure = jax.tree.structure(states)

        # The states are flat, because a kept program cannot hold the structure of Equinox's trees.
        def run(
            leaves: list[Any], stops: Any, settings: Any
        ) -> tuple[list[Any], tuple[Summary, ...]]:
            states = jax.tree.unflatten(structure, leaves)
            if count == 1:  # under `vmap`, a reset would be computed on every step
                results = [learner.run_until(states[0], stops[0], settings)]
            else:
                whole = jax.vmap(learner.run_until, (0, 0, None))(stacked(states), stops, settings)
                results = [jax.tree.map(itemgetter(index), whole) for index in range(count)]
            states, summaries = zip(*results, strict=True)
            return jax.tree.leaves(states), summaries

        arguments = self._arguments(states, [0] * count)
        program = remembered(run, identity_of(learner, count), *arguments)
        whole = compiled(program, out_shardings=learner.devices.replicated_sharding)
        self.program = whole.lower(*arguments).compile()

    def run_until(self, states: list[TrainState], stops: list[int]) -> Results:
        leaves, summaries = self.program(*self._arguments(states, stops))
        return list(zip(jax.tree.unflatten(self._structure, leaves), summaries, strict=True))

    def _arguments(self, states: list[TrainState], stops: list[int]) -> tuple[Any, ...]:
        leaves = jax.device_put(jax.tree.leaves(states), self._learner.devices.replicated_sharding)
        return leaves, np.array(stops, np.uint32), self._learner.dynamic_settings


class PoolDriver(Driver):
    """Loops in Python, for environments outside JAX. It takes one run at a time."""

    def __init__(self, learner: Learner):
        self._learner, self._stepper = learner, learner.collector.stepper(learner.settings.worlds)
        self._start, self._plan = compiled(learner.start), compiled(self._planned)
        self._learn = compiled(self._learned)

    def begin(self, params: Params, seed: int, checkpoint: Checkpoint | None) -> TrainState:
        # An environment cannot be stored, so a resumed run begins new episodes.
        rng = np.random.default_rng([seed, checkpoint.updates if checkpoint else 0])
        shown = self._stepper.envs.reset(rng.integers(2**31, size=self._learner.settings.worlds))
        state = self._start(params, np.uint32(seed), self._stepper.opened(*shown))
        return with_new_episodes(checkpoint, state) if checkpoint else state

    def compile(self, states: list[TrainState]) -> None:
        (state,) = states
        keys, progress = self._plan(state)
        steps = [self._stepper.warm_up(state.params, state.episodes, keys[0], progress)] * len(keys)
        self._learn(
            state, state.episodes, stacked(steps, np), np.uint32(0), self._learner.dynamic_settings
        )

    def run_until(self, states: list[TrainState], stops: list[int]) -> Results:
        (state,), (stop,), total = states, stops, None
        while total is None or (int(state.steps) < stop and not total.non_finite[0]):
            settings = self._learner.dynamic_settings
            state, summary = self._learn(state, *self.collect(state), np.uint32(stop), settings)
            summary = jax.device_get(summary)
            total = summary if total is None else jax.tree.map(np.add, total, summary)
        return [(state, total)]

    def collect(self, state: TrainState) -> tuple[EpisodeState, Any]:
        """Play a rollout. Give the episodes after it, and its stacked transitions and tallies."""
        (keys, progress), episodes, steps = self._plan(state), state.episodes, []
        for step_keys in keys:
            running = ~np.asarray(episodes.now.truncated)  # a pool never says `terminated`
            episodes, step = self._stepper.step(
                state.params, episodes, running, step_keys, progress
            )
            steps.append(step)
        return episodes, stacked(steps, np)

    def _planned(self, state: TrainState) -> tuple[list[PRNGKeyArray], Array]:
        keys = self._learner.keys(state.seed, state.updates)[0]
        return list(keys[:-1]), self._learner.progress(state)

    def _learned(
        self, state: TrainState, episodes: EpisodeState, steps: Any, pause: Any, settings: Any
    ) -> tuple[TrainState, Summary]:
        learner = self._learner.with_settings(settings)
        keys, progress = learner.keys(state.seed, state.updates)[0], learner.progress(state)
        rollout = learner.collector.closed(state.params, episodes, keys, progress, *steps)
        return learner.learn(state, rollout, pause)


def driver_of(learner: Learner) -> Driver:
    """Make the driver that suits a learner's environment."""
    return CompiledDriver(learner) if learner.game.world.in_jax else PoolDriver(learner)


def with_new_episodes(checkpoint: Checkpoint, new: TrainState) -> TrainState:
    """Give a checkpoint's state, but with the episodes that `new` has just begun."""
    stored = restored_state(checkpoint, new._replace(episodes=None, firsts=None))  # type: ignore[arg-type]
    return stored._replace(episodes=new.episodes, firsts=new.firsts)
