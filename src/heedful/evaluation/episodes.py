"""Whole episodes, one to a world, so that short ones count no more than long ones.

An episode's randomness depends on its number alone. So the same numbers played under two
channels give paired episodes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from heedful.adapters.process_pool import PooledWorld
from heedful.env.base import TimeStep, make_key, seeds_of
from heedful.limits import TrainingError, UsageError
from heedful.methods import Message
from heedful.play.game import EpisodeState, Game
from heedful.team.channels import Chain, Mute, Replace
from heedful.team.network import AgentNetwork
from heedful.team.types import Mode, TeamInput, TeamOutput, TeamState
from heedful.xla.options import compiled

EVALUATION_STREAM = np.uint32(2**32 - 1)  # training counts its own up from 0


class PlayedStep(NamedTuple):
    """One step of one episode."""

    before: EpisodeState
    key: PRNGKeyArray  # the team's
    outcome: TeamOutput
    after: EpisodeState


class EpisodeBatch(NamedTuple):
    """A batch of episodes about to take a step."""

    keys: PRNGKeyArray
    time: int
    play: EpisodeState
    running: Bool[np.ndarray, " episodes"]


class Intervention(NamedTuple):
    muted: Bool[np.ndarray, "episodes receivers senders"]
    replaced: Bool[np.ndarray, "episodes *receivers senders"]
    messages: Message  # [episodes, rounds, senders]


@dataclass(frozen=True)
class EpisodeSource:
    game: Game
    greedy: bool

    @property
    def mode(self) -> Mode:
        return "greedy" if self.greedy else "sample"

    @property
    def can_fork(self) -> bool:
        return not isinstance(self.game.world, PooledWorld)

    @property
    def batch_size(self) -> int:
        return int(np.clip(2560 // self.game.team.spec.agents, 4, 128 if self.can_fork else 32))

    def keys(self, seed: Any, numbers: Any) -> PRNGKeyArray:
        return jax.vmap(jax.random.fold_in, (None, 0))(make_key(seed, EVALUATION_STREAM), numbers)

    def step_keys(self, key: PRNGKeyArray, time: Any) -> PRNGKeyArray:
        """The team's, then the world's."""
        return jax.random.split(jax.random.fold_in(key, time + 1))


class Player:
    """Plays batches of episodes a step at a time, and gives what `watch` makes of each step.

    It compiles once for any weights and tampering: compiling a world takes longer than playing it.
    If it `is_strict`, an observation or a reward that is not finite stops it.
    """

    def __init__(
        self,
        episodes: EpisodeSource,
        watch: Callable[[AgentNetwork, PlayedStep], Any],
        size: int | None = None,
        rendering: bool = False,
        is_strict: bool = True,
    ):
        self._is_strict = is_strict
        self.episodes, self.team, self._watch = episodes, episodes.game.team, watch
        self.size, game = size or episodes.batch_size, episodes.game
        is_hosted = isinstance(game.world, PooledWorld)
        self.pool = game.world.pool(self.size, rendering) if is_hosted else None  # type: ignore[attr-defined]
        self._start, self._open = compiled(self._starts), compiled(jax.vmap(game.opened))
        self._whole = compiled(jax.vmap(self._step, (None, 0, 0, None, 0)))
        self._first_half = compiled(jax.vmap(self._decide, (None, 0, 0, None, 0)))
        self._second_half = compiled(jax.vmap(self._settle, (None, 0, 0, 0)))

    def positions(self, seed: int, count: int, first: int = 0) -> Iterator[EpisodeBatch]:
        """The starts of `count` episodes. The last batch is filled up with ones that do not run."""
        for start in range(first, first + count, self.size):
            numbers = np.arange(start, start + self.size, dtype=np.uint32)
            running = numbers < first + count
            keys, begun = self._start(np.uint32(seed), numbers)
            play = self._open(None, self.pool.reset(begun, running)) if self.pool else begun
            yield EpisodeBatch(keys, 0, play, running)

    def step(
        self, brain: AgentNetwork, position: EpisodeBatch, intervention: Intervention | None = None
    ) -> tuple[EpisodeBatch, Any]:
        keys, time, play, running = position
        arguments = brain, play, keys, np.int32(time), intervention
        if self.pool:
            decided = self._first_half(*arguments)
            shown = self.pool.step(decided[-1].decision.action, running)
            play, watched = self._second_half(brain, play, decided, (None, shown))
        else:
            play, watched = self._whole(*arguments)
        status, watched = jax.tree.map(np.asarray, watched)
        if self._is_strict and (faults := status[running] >> 1).any():
            is_reward, agent = divmod(int(faults[faults > 0][0]) - 1, self.team.spec.agents)
            raise TrainingError(
                f"{self.episodes.game.world.agent_names[agent]}'s"
                f" {'reward' if is_reward else 'observation'} was not finite, at step {time + 1:,}"
                " of an episode."
            )
        return EpisodeBatch(keys, time + 1, play, running & (status & 1 == 0)), watched

    def play(
        self,
        brain: AgentNetwork,
        position: EpisodeBatch,
        intervene: Callable[[int], Intervention] | None = None,
    ) -> Iterator[tuple[EpisodeBatch, Any]]:
        """Each step, with the position before it, until every episode has ended."""
        brain = jax.device_put(brain)
        while position.running.any():
            if position.time >= (limit := self.team.spec.max_steps):
                raise UsageError(f"An episode did not end within the world's max_steps, {limit:,}.")
            after, watched = self.step(
                brain, position, intervene(position.time) if intervene else None
            )
            yield position, watched
            position = after

    def _starts(self, seed: Array, numbers: Array) -> tuple[PRNGKeyArray, Any]:
        keys = self.episodes.keys(seed, numbers)
        firsts = jax.vmap(jax.random.fold_in, (0, None))(keys, 0)
        return keys, seeds_of(firsts) if self.pool else jax.vmap(self.episodes.game.begin)(firsts)

    def _decide(
        self,
        brain: AgentNetwork,
        play: EpisodeState,
        key: PRNGKeyArray,
        time: Array,
        intervention: Intervention | None,
    ) -> tuple[PRNGKeyArray, TeamState, TeamOutput]:
        keys = self.episodes.step_keys(key, time)
        channel = None
        if intervention is not None:
            channel = Chain(
                (Replace(intervention.replaced, intervention.messages), Mute(intervention.muted))
            )
        view, mode = TeamInput.of(play.now), self.episodes.mode
        return keys, *self.team.step(brain, play.carry, view, keys[0], mode, intervention=channel)

    def _settle(
        self,
        brain: AgentNetwork,
        play: EpisodeState,
        decided: tuple[Any, ...],
        shown: tuple[Any, TimeStep],
    ) -> tuple[EpisodeState, Any]:
        keys, carry, outcome = decided
        game = self.episodes.game
        after = game.moved(play, carry, *shown)
        is_bad = ~jnp.concatenate(
            [jnp.isfinite(play.now.observation).all(1), jnp.isfinite(game.earned(play, after.now))]
        )
        # One number holds both, since each array that leaves compiled code costs time.
        status = 2 * jnp.where(is_bad.any(), 1 + is_bad.argmax(), 0) + after.now.done
        return after, (status, self._watch(brain, PlayedStep(play, keys[0], outcome, after)))

    def _step(
        self, brain: AgentNetwork, play: EpisodeState, *rest: Any
    ) -> tuple[EpisodeState, Any]:
        keys, _, outcome = decided = self._decide(brain, play, *rest)
        return self._settle(
            brain, play, decided, self.episodes.game.respond(play, outcome, keys[1])
        )
