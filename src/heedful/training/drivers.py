"""What runs a learner from Python: compiled whole, or around environments in other processes."""

import logging
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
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
from heedful.training.stored_state import restored_state
from heedful.training.transitions import Tally, Transition
from heedful.xla.devices import Devices, unqueued
from heedful.xla.interpreter import calls_python
from heedful.xla.options import SELDOM_RUN, compiled, in_background

log = logging.getLogger(__name__)
#: Of a rollout outside JAX, the part that is played while the last one is learnt from.
EARLY_SHARE = 0.25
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
    """Compiles whole stretches, for a world in JAX. Several seeds train together, under `vmap`.

    It begins to compile at once, in the background, for so many `runs` with weights like `params`.
    """

    def __init__(self, learner: Learner, params: Params, runs: int):
        start = compiled(learner.start, SELDOM_RUN).trace(params, np.uint32(0))
        self._like, self._starting = start.out_info, in_background(start)
        self._learner, self._devices = learner, learner.devices
        traced = self._traced(runs)
        if self._devices.count > 1 and calls_python(traced.jaxpr):
            # It would be called from several threads, and an error in one would hang the rest.
            log.warning("This run keeps to one device, since its code calls back into Python.")
            self._devices = Devices(1)
            traced = self._traced(runs)
        self._compiling = in_background(traced)

    def begin(self, params: Params, seed: int, checkpoint: Checkpoint | None) -> TrainState:
        if checkpoint:
            return restored_state(checkpoint, self._like)
        return self._starting.result()(params, np.uint32(seed))

    def compile(self, states: list[TrainState]) -> None:
        self.program = self._compiling.result()

    def run_until(self, states: list[TrainState], stops: list[int]) -> Results:
        settings = self._learner.dynamic_settings
        return self.program(self._devices.placed(states), np.array(stops, np.uint32), settings)

    def _traced(self, runs: int) -> Any:
        arguments = [self._like] * runs, np.zeros(runs, np.uint32), self._learner.dynamic_settings
        return self._devices.compiled(self._stretch).trace(*arguments)

    def _stretch(self, states: list[TrainState], stops: Array, settings: Any) -> Results:
        run_until = self._learner.run_until
        if len(states) == 1:  # under `vmap`, a reset would be computed on every step
            return [run_until(states[0], stops[0], settings)]
        whole = jax.vmap(run_until, (0, 0, None))(stacked(states), stops, settings)
        return [jax.tree.map(itemgetter(index), whole) for index in range(len(states))]


class PoolDriver(Driver):
    """Loops in Python, for environments outside JAX. It takes one run at a time.

    So that they need not wait for an update, they begin the next rollout with the weights from
    before it. They do so for a fixed number of steps, so a run does not depend on timing.
    """

    def __init__(self, learner: Learner):
        self._learner, self._stepper = learner, learner.collector.stepper(learner.settings.worlds)
        self._start = compiled(learner.start, SELDOM_RUN)
        self._plan = compiled(self._planned, SELDOM_RUN)
        self._background = ThreadPoolExecutor(1)

    @unqueued()
    def begin(self, params: Params, seed: int, checkpoint: Checkpoint | None) -> TrainState:
        # An environment cannot be stored, so a resumed run begins new episodes.
        rng = np.random.default_rng([seed, checkpoint.updates if checkpoint else 0])
        shown = self._stepper.envs.reset(rng.integers(2**31, size=self._learner.settings.worlds))
        state = self._start(params, np.uint32(seed), self._stepper.opened(*shown))
        self._episodes, self._steps = state.episodes, list[Any]()  # the rollout under way
        return jax.device_get(with_new_episodes(checkpoint, state) if checkpoint else state)

    @unqueued()
    def compile(self, states: list[TrainState]) -> None:
        (state,) = states
        keys, progress = self._plan(state.seed, state.updates, state.steps)
        step = self._stepper.warm_up(
            jax.device_put(state.params), self._episodes, keys[0], progress
        )
        arguments = self._arguments(state, stacked([step] * len(keys), np), 0)
        self._learn = compiled(self._learned).lower(*arguments).compile()

    def run_until(self, states: list[TrainState], stops: list[int]) -> Results:
        (state,), (stop,), total, settings = states, stops, None, self._learner.settings
        while total is None or (state.steps < stop and not total.non_finite[0]):
            rollout = self.collect(state)
            learning = self._background.submit(self._learn, *self._arguments(state, rollout, stop))
            steps = state.steps + rollout[1].steps.sum(dtype=np.uint32)
            if steps < settings.steps:
                ahead = state._replace(updates=state.updates + np.uint32(1), steps=steps)
                self._play(ahead, int(EARLY_SHARE * settings.rollout))
            state, summary = jax.device_get(learning.result())
            total = summary if total is None else jax.tree.map(np.add, total, summary)
        return [(state, total)]

    def collect(self, state: TrainState) -> tuple[Transition, Tally]:
        """Play the rest of a rollout, and give all its steps, stacked."""
        self._play(state, self._learner.settings.rollout)
        steps, self._steps = self._steps, []
        return stacked(steps, np)

    @unqueued()
    def _play(self, state: TrainState, length: int) -> None:
        keys, progress = self._plan(state.seed, state.updates, state.steps)
        params = jax.device_put(state.params)
        for key in keys[len(self._steps) : length]:
            running = ~np.asarray(self._episodes.now.truncated)  # a pool never says `terminated`
            self._episodes, step = self._stepper.step(
                params, self._episodes, running, key, progress
            )
            self._steps.append(step)

    def _arguments(self, state: TrainState, steps: Any, pause: int) -> tuple[Any, ...]:
        return state, self._episodes, steps, np.uint32(pause), self._learner.dynamic_settings

    def _planned(
        self, seed: Array, updates: Array, steps: Array
    ) -> tuple[list[PRNGKeyArray], Array]:
        return list(self._learner.keys(seed, updates)[0][:-1]), self._learner.progress(steps)

    def _learned(
        self, state: TrainState, episodes: EpisodeState, steps: Any, pause: Any, settings: Any
    ) -> tuple[TrainState, Summary]:
        learner = self._learner.with_settings(settings)
        keys, progress = learner.keys(state.seed, state.updates)[0], learner.progress(state.steps)
        rollout = learner.collector.closed(state.params, episodes, keys, progress, *steps)
        return learner.learn(state, rollout, pause)


def driver_of(learner: Learner, params: Params, runs: int = 1) -> Driver:
    """Make the driver that suits a learner's environment, for runs with weights like `params`."""
    return (
        CompiledDriver(learner, params, runs) if learner.game.world.in_jax else PoolDriver(learner)
    )


def with_new_episodes(checkpoint: Checkpoint, new: TrainState) -> TrainState:
    """Give a checkpoint's state, but with the episodes that `new` has just begun."""
    stored = restored_state(checkpoint, new._replace(episodes=None, firsts=None))  # type: ignore[arg-type]
    return stored._replace(episodes=new.episodes, firsts=new.firsts)
