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
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from heedful.brain import Brain
from heedful.channels import Channel
from heedful.core import select, stream
from heedful.limits import UsageError
from heedful.rollout import Game, Play
from heedful.team import Mode, Outcome, View

EVALUATION_STREAM = np.uint32(2**32 - 1)  # training counts its own up from 0


class Moment(NamedTuple):
    """One step of one episode."""

    time: Int[Array, ""]
    key: PRNGKeyArray  # the episode's
    before: Play
    outcome: Outcome
    after: Play


@dataclass(frozen=True)
class Episodes:
    game: Game
    mode: Mode

    @property
    def batch_size(self) -> int:
        return int(np.clip(2560 // self.game.team.spec.agents, 4, 128))

    def batches(self, count: int, first: int = 0) -> Iterator[np.ndarray]:
        """Episode numbers. The last batch is filled up, so that nothing compiles twice."""
        for start in range(first, first + count, self.batch_size):
            yield np.arange(start, start + self.batch_size, dtype=np.uint32)

    def keys(self, seed: Any, numbers: Any) -> PRNGKeyArray:
        return jax.vmap(jax.random.fold_in, (None, 0))(stream(seed, EVALUATION_STREAM), numbers)

    def begin(self, key: PRNGKeyArray) -> Play:
        return self.game.begin(jax.random.fold_in(key, 0))

    def step(
        self, brain: Brain, play: Play, key: PRNGKeyArray, time: Any, channel: Channel | None = None
    ) -> Moment:
        team_key, world_key = jax.random.split(jax.random.fold_in(key, time + 1))
        carry, outcome = self.game.team.step(
            brain, play.carry, View.of(play.now), team_key, self.mode, intervention=channel
        )
        return Moment(time, key, play, outcome, self.game.advance(play, carry, outcome, world_key))

    def play(
        self,
        brain: Brain,
        keys: PRNGKeyArray,
        gather: Callable[[Any, Moment], Any],
        empty: Any,
        intervene: Callable[[PRNGKeyArray, Array], Channel | None] = lambda key, time: None,
    ) -> tuple[Any, Bool[Array, " episodes"]]:
        """Fold `gather` over each episode's moments. Also gives which episodes overran."""

        def step(time: Array, key: PRNGKeyArray, play: Play, gathered: Any, running: Array) -> Any:
            moment = self.step(brain, play, key, time, intervene(key, time))
            gathered = select(running, gather(gathered, moment), gathered)
            return moment.after, gathered, running & ~moment.after.now.done

        def step_all(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            time, *rest = carry
            return time + 1, *jax.vmap(step, (None, 0, 0, 0, 0))(time, keys, *rest)

        def unfinished(carry: tuple[Any, ...]) -> Array:
            return carry[-1].any() & (carry[0] < self.game.team.spec.max_steps)

        start = jax.vmap(lambda key: (self.begin(key), empty, True))(keys)
        *_, gathered, overran = jax.lax.while_loop(unfinished, step_all, (jnp.int32(0), *start))
        return gathered, overran

    def total(
        self,
        brain: Brain,
        keys: PRNGKeyArray,
        count: Callable[[Moment], Any],
        intervene: Callable[[PRNGKeyArray, Array], Channel | None] = lambda key, time: None,
    ) -> tuple[Any, Bool[Array, " episodes"]]:
        """Sum `count` over each episode's moments."""
        shapes = jax.eval_shape(lambda k: count(self.step(brain, self.begin(k), k, 0)), keys[0])
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), shapes)

        def add(sums: Any, moment: Moment) -> Any:
            return jax.tree.map(jnp.add, sums, count(moment))

        return self.play(brain, keys, add, zeros, intervene)

    def joined(self, results: list[tuple[Any, Any]], count: int) -> Any:
        """The results of some batches as one, for exactly `count` episodes."""
        gathered, overran = jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
        if overran.any():
            limit = self.game.team.spec.max_steps
            raise UsageError(f"An episode did not end within the world's max_steps, {limit:,}.")
        return gathered
