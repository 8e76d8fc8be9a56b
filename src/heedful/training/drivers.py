"""What runs a learner from Python: compiled whole, or around environments in other processes."""

from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from heedful.adapters.process_pool import PooledWorld
from heedful.env.base import TimeStep, seeds_of
from heedful.play.game import EpisodeState, Finished, Transition, restarted
from heedful.runs.checkpoints import Checkpoint
from heedful.team.network import AgentNetwork
from heedful.team.types import TeamOutput, TeamState
from heedful.training.learner import Learner, Summary, TrainState
from heedful.training.programs import remembered
from heedful.xla.options import compiled

Results = list[tuple[TrainState, Summary]]


class CompiledDriver:
    """For a world in JAX. Several seeds train together, under `vmap`."""

    def __init__(self, learner: Learner):
        self._learner, self._start = learner, compiled(learner.start)

    def begin(self, brain: AgentNetwork, seed: int, checkpoint: Checkpoint | None) -> TrainState:
        if checkpoint:
            return checkpoint.restore(self._start.eval_shape(brain, np.uint32(seed)))
        return self._start(brain, np.uint32(seed))

    def compile(self, states: list[TrainState]) -> None:
        learner, count = self._learner, len(states)
        self._shape = shape = jax.tree.structure(states)

        # The states are flat, because a kept program cannot hold the structure of Equinox's trees.
        def run(
            leaves: list[Any], stops: Any, dynamic_settings: Any
        ) -> tuple[list[Any], tuple[Summary, ...]]:
            states = jax.tree.unflatten(shape, leaves)
            if count == 1:  # under `vmap`, a reset would be computed on every step
                results = [learner.run_until(states[0], stops[0], dynamic_settings)]
            else:
                stacked = jax.tree.map(lambda *each: jnp.stack(each), *states)
                whole = jax.vmap(learner.run_until, (0, 0, None))(stacked, stops, dynamic_settings)
                results = [jax.tree.map(itemgetter(index), whole) for index in range(count)]
            states, summaries = zip(*results, strict=True)
            return jax.tree.leaves(states), summaries

        identity = learner.identity and f"{count} of {learner.identity}"
        arguments = self._arguments(states, [0] * count)
        whole = compiled(
            remembered(run, identity, *arguments), out_shardings=learner.replicated_sharding
        )
        self.program = whole.lower(*arguments).compile()

    def run_until(self, states: list[TrainState], stops: list[int]) -> Results:
        leaves, summaries = self.program(*self._arguments(states, stops))
        return list(zip(jax.tree.unflatten(self._shape, leaves), summaries, strict=True))

    def _arguments(self, states: list[TrainState], stops: list[int]) -> tuple[Any, ...]:
        leaves = jax.device_put(jax.tree.leaves(states), self._learner.replicated_sharding)
        return leaves, np.array(stops, np.uint32), self._learner.dynamic_settings


class PoolDriver:
    """For PettingZoo: the same rollout and update, with Python between the halves of each step."""

    def __init__(self, learner: Learner, world: PooledWorld):
        self._learner, self._game = learner, learner.game
        self._pool = world.pool(learner.settings.worlds)
        self._open, self._plan = compiled(self._opened), compiled(self._planned)
        self._act, self._settle = compiled(self._acted), compiled(self._settled)
        self._learn = compiled(self._learned)

    def begin(self, brain: AgentNetwork, seed: int, checkpoint: Checkpoint | None) -> TrainState:
        """An environment cannot be stored, so a resumed run begins new episodes."""
        updates = int(checkpoint.arrays["updates"]) if checkpoint else 0
        seeds = np.random.default_rng([seed, updates]).integers(
            2**31, size=self._learner.settings.worlds
        )
        state = self._open(brain, np.uint32(seed), self._pool.reset(seeds))
        return with_new_episodes(checkpoint, state) if checkpoint else state

    def compile(self, states: list[TrainState]) -> None:
        """Ahead of time, so that compiling is not timed as training."""
        (state,) = states
        brain, play, time, length = (
            state.brain,
            state.play,
            np.int32(0),
            self._learner.settings.rollout,
        )
        keys, _ = self._plan(state.seed, state.updates)
        decided = self._act(brain, play, keys, time)
        shown = jax.tree.map(
            lambda x: np.stack([x] * len(play.now.reward)), self._game.world.preview
        )
        steps = _stacked([self._settle(play, keys, time, decided, shown)[1]] * length)
        self._learn(state, play, keys, steps, np.uint32(0), self._learner.dynamic_settings)

    def run_until(self, states: list[TrainState], stops: list[int]) -> Results:
        (state,), (stop,), total = states, stops, None
        while total is None or (int(state.steps) < stop and not total.fault[0]):
            collected = self.collect(state)
            state, summary = self._learn(
                state, *collected, np.uint32(stop), self._learner.dynamic_settings
            )
            summary = jax.device_get(summary)
            total = summary if total is None else jax.tree.map(np.add, total, summary)
        return [(state, total)]

    def collect(
        self, state: TrainState
    ) -> tuple[EpisodeState, PRNGKeyArray, tuple[Transition, Finished]]:
        keys, seeds = self._plan(state.seed, state.updates)
        play, steps = state.play, []
        for time, fresh_seeds in enumerate(np.asarray(seeds)):
            decided = self._act(state.brain, play, keys, np.int32(time))
            over = np.asarray(play.now.truncated)
            shown = self._pool.step(decided[1].decision.action, ~over, fresh_seeds)
            play, step = self._settle(play, keys, np.int32(time), decided, shown)
            steps.append(step)
        return play, keys, _stacked(steps)

    def _opened(self, brain: AgentNetwork, seed: Any, shown: TimeStep) -> TrainState:
        return self._learner.start(brain, seed, jax.vmap(self._game.opened)(None, shown))

    def _planned(self, seed: Any, updates: Any) -> tuple[PRNGKeyArray, Any]:
        keys = self._learner.keys(seed, updates)[0]
        return keys, seeds_of(keys[:-1, 1])

    def _acted(self, brain: AgentNetwork, play: EpisodeState, keys: PRNGKeyArray, time: Any) -> Any:
        carry, outcome = self._game.act(brain, play, keys[time, 0])
        return carry, outcome._replace(sent=None, packets=None, heard=None)

    def _settled(
        self,
        play: EpisodeState,
        keys: PRNGKeyArray,
        time: Any,
        decided: tuple[TeamState, TeamOutput],
        shown: Any,
    ) -> tuple[EpisodeState, tuple[Transition, Finished]]:
        game, (carry, outcome) = self._game, decided
        after = jax.vmap(game.moved)(play, carry, None, shown)
        row = jax.vmap(game.record)(play, keys[time, 0], outcome, after.now)
        after, finished = restarted(play, after, lambda: jax.vmap(game.opened)(None, shown))
        return after, (row._replace(key=jnp.zeros(())), finished)  # NumPy cannot stack keys

    def _learned(
        self,
        state: TrainState,
        play: EpisodeState,
        keys: PRNGKeyArray,
        steps: Any,
        pause: Any,
        dynamic_settings: Any,
    ) -> tuple[TrainState, Summary]:
        rows, finished = steps
        rows = rows._replace(key=keys[:-1, 0])
        rollout = self._game.closed(state.brain, play, keys[-1, 0], rows, finished)
        return self._learner.with_settings(dynamic_settings).learn(state, rollout, pause)


def driver_of(learner: Learner) -> CompiledDriver | PoolDriver:
    world = learner.game.world
    return PoolDriver(learner, world) if isinstance(world, PooledWorld) else CompiledDriver(learner)


def with_new_episodes(checkpoint: Checkpoint, new: TrainState) -> TrainState:
    """A checkpoint's state, but with the episodes that `new` has just begun."""
    stored = checkpoint.restore(new._replace(play=None, firsts=None))  # type: ignore[arg-type]
    return stored._replace(play=new.play, firsts=new.firsts)


def _stacked(steps: list[Any]) -> Any:
    return jax.tree.map(lambda *each: np.stack(each), *steps)
