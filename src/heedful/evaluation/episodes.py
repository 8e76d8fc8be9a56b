"""Whole episodes, one to a world, so that short ones count no more than long ones.

An episode's randomness depends on its number alone. So the same numbers played under two
channels give paired episodes.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from heedful.env.arrays import make_key
from heedful.limits import TrainingError, UsageError
from heedful.methods import Message
from heedful.play.game import EpisodeState, Game
from heedful.play.stepper import Acted, PlayedStep, Stepper
from heedful.team.channels import Chain, Channel, Mute, Replace
from heedful.team.network import Params
from heedful.team.types import Mode
from heedful.xla.devices import cores, unqueued
from heedful.xla.options import SELDOM_RUN, in_background

EVALUATION_KEYS = np.uint32(2**32 - 1)  # an index for `make_key`; training's count up from 0
#: Python's own part of each step would leave more threads waiting for each other.
MOST_THREADS = 4
#: Takes a function that plays, and gives one that waits for its result.
Start = Callable[[Callable[[], np.ndarray]], Callable[[], np.ndarray]]


class EpisodeBatch(NamedTuple):
    """Some episodes that are about to take a step."""

    keys: PRNGKeyArray
    time: int
    states: EpisodeState
    running: Bool[np.ndarray, " episodes"]


class Intervention(NamedTuple):
    """What an audit does to the messages of one step, in each of a batch's episodes."""

    muted: Bool[np.ndarray, "episodes senders"]
    replaced: Bool[np.ndarray, "episodes senders"]  # to all their receivers
    replaced_links: Bool[np.ndarray, "episodes receivers places"] | None
    messages: Message  # [episodes, rounds, senders], which take the place of the real ones

    def channel(self) -> Channel:
        """Give one episode's intervention as a channel."""
        wheres = [where for where in (self.replaced, self.replaced_links) if where is not None]
        return Chain((*(Replace(where, self.messages) for where in wheres), Mute(self.muted)))


@dataclass(frozen=True)
class EpisodeSource:
    """A game as it is played outside training, with numbered episodes."""

    game: Game
    greedy: bool

    @property
    def mode(self) -> Mode:
        """How the team chooses its actions."""
        return "greedy" if self.greedy else "sample"

    @property
    def can_fork(self) -> bool:
        """Whether an episode can be played on twice from the same step."""
        return self.game.world.in_jax

    @property
    def batch_size(self) -> int:
        """How many episodes to play side by side."""
        return int(np.clip(2560 // self.game.team.spec.agents, 4, 128 if self.can_fork else 32))

    def keys(self, seed: Any, numbers: Any) -> PRNGKeyArray:
        """Make the key of each numbered episode."""
        return jax.vmap(jax.random.fold_in, (None, 0))(make_key(seed, EVALUATION_KEYS), numbers)

    def step_keys(self, key: PRNGKeyArray, time: Any) -> PRNGKeyArray:
        """Make an episode's two keys for a step: the team's, then the environment's."""
        return jax.random.split(jax.random.fold_in(key, time + 1))


class Player:
    """Plays batches of episodes a step at a time, and gives what `watch` makes of each step.

    It compiles once for any weights and intervention, since that takes longer than playing.

    Args:
        source: The game.
        watch: Gets the weights and one episode's step. JAX traces it.
        size: The episodes in a batch, if not the source's usual number.
        renders: Whether the environment should draw itself, if it can.
        is_strict: Whether an observation or a reward that is not finite stops it.
        is_brief: Whether it will play so little that its code is not worth optimising.
    """

    def __init__(
        self,
        source: EpisodeSource,
        watch: Callable[[Params, PlayedStep], Any],
        size: int | None = None,
        renders: bool = False,
        is_strict: bool = True,
        is_brief: bool = False,
    ):
        self.source, self.team, self.size = source, source.game.team, size or source.batch_size
        self._watch, self._is_strict, self._is_cancelled = watch, is_strict, False
        stepper = Stepper(source.game, self.size, self._act, self._watched, renders=renders)
        self.envs, self._stepper = stepper.envs, stepper
        self._begin = stepper.from_python(self._begun, SELDOM_RUN)
        self._step = stepper.from_python(stepper.step, SELDOM_RUN if is_brief else None)

    def compile_ahead(
        self, params: Params, intervention: Intervention | None = None
    ) -> list[Future[Any]]:
        """Begin to compile in the background, for steps with such arguments in a world in JAX."""
        if not self.source.can_fork:
            return []
        running = np.ones(self.size, bool)
        begin = self._begin.trace(np.uint32(0), np.zeros(self.size, np.uint32), running)
        compiling, (keys, states) = in_background(begin), begin.out_info
        step = self._step.trace(params, states, running, keys, np.int32(0), intervention)
        return [compiling, in_background(step)]

    @contextmanager
    def side_by_side(self) -> Iterator[Start]:
        """Give what starts some play, which must have compiled, in a thread for each core.

        It is played in this thread instead, when it is wanted, if the environments are outside JAX
        or the thread has settings of its own, as under `with jax.numpy_rank_promotion(...)`.
        """
        threads = ThreadPoolExecutor(min(cores(), MOST_THREADS))
        settings = unqueued()(lambda: dict(jax.config.values))
        if not self.source.can_fork or threads.submit(settings).result() != settings():
            threads.shutdown()
            yield unqueued()
            return
        try:
            yield lambda play: threads.submit(unqueued()(play)).result
        finally:
            self._is_cancelled = True
            threads.shutdown(cancel_futures=True)
            self._is_cancelled = False

    def batches(self, seed: int, count: int, first: int = 0) -> Iterator[EpisodeBatch]:
        """Begin `count` episodes. The last batch is filled up with ones that do not run."""
        for start in range(first, first + count, self.size):
            numbers = np.arange(start, start + self.size, dtype=np.uint32)
            running = numbers < first + count
            keys, states = self._begin(np.uint32(seed), numbers, running)
            yield EpisodeBatch(keys, 0, states, running)

    def step(
        self, params: Params, batch: EpisodeBatch, intervention: Intervention | None = None
    ) -> tuple[EpisodeBatch, Any]:
        """Take one step, and give the batch after it with what was watched, in NumPy."""
        if self._is_cancelled:
            raise CancelledError
        keys, time, states, running = batch
        states, watched = self._step(params, states, running, keys, np.int32(time), intervention)
        status, watched = jax.tree.map(np.asarray, watched)
        bad, is_done = np.divmod(status, 2)
        if self._is_strict and (found := bad[running & (bad > 0)]).size:
            is_reward, agent = divmod(int(found[0]) - 1, self.team.spec.agents)
            raise TrainingError(
                f"{self.source.game.world.agent_names[agent]}'s"
                f" {'reward' if is_reward else 'observation'} was not finite, at step {time + 1:,}"
                " of an episode."
            )
        return EpisodeBatch(keys, time + 1, states, running & (is_done == 0)), watched

    def play(
        self,
        params: Params,
        batch: EpisodeBatch,
        intervene: Callable[[int], Intervention] | None = None,
    ) -> Iterator[tuple[EpisodeBatch, Any]]:
        """Give the batch before each step with what was watched, until every episode has ended."""
        params = jax.device_put(params)
        while batch.running.any():
            if batch.time >= (limit := self.team.spec.max_steps):
                raise UsageError(f"An episode did not end within the world's max_steps, {limit:,}.")
            after, watched = self.step(params, batch, intervene(batch.time) if intervene else None)
            yield batch, watched
            batch = after

    def _begun(
        self, seed: Array, numbers: Array, wanted: Array
    ) -> tuple[PRNGKeyArray, EpisodeState]:
        keys = self.source.keys(seed, numbers)
        return keys, self._stepper.begin(jax.vmap(jax.random.fold_in, (0, None))(keys, 0), wanted)

    def _act(
        self,
        params: Params,
        states: EpisodeState,
        keys: PRNGKeyArray,
        time: Array,
        intervention: Any,
    ) -> Acted:
        def in_one(state: EpisodeState, key: PRNGKeyArray, own: Intervention | None) -> Acted:
            team_key, env_key = self.source.step_keys(key, time)
            inputs, channel = self.team.inputs(state.now), None if own is None else own.channel()
            team_state, output = self.team.step(
                params, state.team_state, inputs, team_key, self.source.mode, intervention=channel
            )
            return Acted(team_key, env_key, team_state, output._replace(observation=None))

        return jax.vmap(in_one)(states, keys, intervention)

    def _watched(self, params: Params, played: PlayedStep) -> tuple[Array, Any]:
        before, after = played.before, played.after.now
        earned = self.source.game.earned(before, after)
        is_bad = ~jnp.concatenate(
            [jnp.isfinite(before.now.observation).all(1), jnp.isfinite(earned)]
        )
        # One number holds both, since each array that leaves compiled code costs time.
        status = 2 * jnp.where(is_bad.any(), 1 + is_bad.argmax(), 0) + after.done
        return status, self._watch(params, played)
