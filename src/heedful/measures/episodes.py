"""Whole episodes, one to a world, so that short ones count no more than long ones.

An episode's randomness depends on its number alone. So the same numbers played under two
channels give paired episodes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from heedful.brain import Brain
from heedful.channels import Channel
from heedful.core import select, stream
from heedful.limits import UsageError
from heedful.rollout import Game, Play
from heedful.team import Mode, Outcome, View

EVALUATION_STREAM = np.uint32(2**32 - 1)  # training counts its own up from 0


class Moment(NamedTuple):
    """One step of one episode."""

    before: Play
    outcome: Outcome
    after: Play


@dataclass(frozen=True)
class Episodes:
    game: Game
    greedy: bool

    @property
    def mode(self) -> Mode:
        return "greedy" if self.greedy else "sample"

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

    def step_keys(self, key: PRNGKeyArray, time: Any) -> PRNGKeyArray:
        """The team's, then the world's."""
        return jax.random.split(jax.random.fold_in(key, time + 1))

    def step(
        self, brain: Brain, play: Play, key: PRNGKeyArray, time: Any, channel: Channel | None = None
    ) -> Moment:
        team_key, world_key = self.step_keys(key, time)
        carry, outcome = self.game.team.step(
            brain, play.carry, View.of(play.now), team_key, self.mode, intervention=channel
        )
        return Moment(play, outcome, self.game.advance(play, carry, outcome, world_key))

    def total(
        self, brain: Brain, keys: PRNGKeyArray, count: Callable[[Moment], Any]
    ) -> tuple[Any, Bool[Array, " episodes"]]:
        """Sum `count` over each episode's moments. Also gives which episodes overran."""

        @jax.jit  # traced once, though used twice
        @partial(jax.vmap, in_axes=(0, 0, None))
        def step(play: Play, key: PRNGKeyArray, time: Array) -> tuple[Play, Any]:
            moment = self.step(brain, play, key, time)
            return moment.after, count(moment)

        def add_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            time, play, sums, running = carry
            play, counts = step(play, keys, time)
            sums = select(running, jax.tree.map(jnp.add, sums, counts), sums)
            return time + 1, play, sums, running & ~play.now.done

        def unfinished(carry: tuple[Any, ...]) -> Array:
            return carry[-1].any() & (carry[0] < self.game.team.spec.max_steps)

        time, play = jnp.int32(0), jax.vmap(self.begin)(keys)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), step.eval_shape(play, keys, time)[1])
        return jax.lax.while_loop(unfinished, add_step, (time, play, zeros, ~play.now.done))[2:]

    def joined(self, results: list[tuple[Any, Any]], count: int) -> Any:
        """The results of some batches as one, for exactly `count` episodes."""
        gathered, overran = jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)
        if overran.any():
            limit = self.game.team.spec.max_steps
            raise UsageError(f"An episode did not end within the world's max_steps, {limit:,}.")
        return gathered
