"""A team's score, its world's metrics, and how well its attention matches its target."""

import math
from concurrent.futures import Future, wait
from functools import cached_property, partial
from typing import Any, SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from heedful.evaluation.episodes import EpisodeSource, Player
from heedful.limits import blaming
from heedful.play.game import Game
from heedful.play.stepper import PlayedStep
from heedful.runs.findings import Attention, Evaluation
from heedful.team.network import Params
from heedful.xla.devices import unqueued


class Evaluator:
    """Evaluates any weights in one game. It compiles once, however often it is called."""

    def __init__(self, game: Game, greedy: bool):
        self.game, self._greedy = game, greedy
        self._compiling: list[Future[Any]] = []

    @cached_property
    def _player(self) -> Player:
        return Player(EpisodeSource(self.game, self._greedy), self._count)

    @unqueued()
    def compile_ahead(self, params: Params) -> list[Future[Any]]:
        """Begin to compile in the background, for a world in JAX, unless that has been done."""
        if self.game.world.in_jax and not self._compiling:
            self._compiling = self._player.compile_ahead(params)
        return self._compiling

    def __call__(self, params: Params, count: int, seed: int) -> Evaluation:
        """Play `count` episodes, which `seed` decides. A metric that is not finite is None."""
        player = self._player

        def totals(first: int) -> np.ndarray:
            batch = next(player.batches(seed, count - first, first))
            steps = player.play(params, batch)
            sums = sum(np.where(at.running[:, None], counts, 0.0) for at, counts in steps)
            return np.asarray(sums, float)[batch.running]

        wait(self.compile_ahead(params))
        with player.side_by_side() as start:
            playing = [start(partial(totals, first)) for first in range(0, count, player.size)]
            batches = [result() for result in playing]
        world, team = self.game.world, self.game.team
        returns, rest = np.split(np.concatenate(batches), [team.spec.agents], axis=1)
        metrics, counts = jax.tree.unflatten(self._names, rest.T)
        scores = returns[:, team.is_member].sum(1)
        means = {name: float(values.mean()) for name, values in metrics.items()}
        with blaming("The world's summarise failed"):
            means = {n: float(v) for n, v in world.summarise(means, float(scores.mean())).items()}
        total = {name: float(values.sum()) for name, values in counts.items()}
        attention: Attention | None = None
        if "attended" in total:
            attention = {
                "precision": ratio(total["rightly_attended"], total["attended"]),
                "recall": ratio(total["rightly_attended"], total["targeted"]),
            }
        return {
            "score": float(scores.mean()),
            "score_std": float(scores.std()),
            "agent_scores": dict(zip(world.agent_names, returns.mean(0).tolist(), strict=True)),
            "scores_cancel": cancel_out(returns[:, team.is_member]),
            "episodes": count,
            "metrics": {name: ratio(mean, 1) for name, mean in means.items()},
            "episode_steps": total["steps"] / count,
            "bits_per_step": ratio(total["messages"] * team.message_bits, total["agent_steps"]),
            "attention": attention,
        }

    def _count(self, params: Params, played: PlayedStep) -> Array:
        now, after, talk = played.before.now, played.after.now, played.output.talk
        counts = {
            "steps": jnp.ones(()),
            "agent_steps": (now.acts & self.game.team.is_member).sum(),
            "messages": talk.cost.sum(),
        }
        target = self.game.target(now, after, played.output.senders)
        if talk.heard.attention is not None and target is not None:
            attended = talk.heard.attention[-1] > 0.5
            targeted = target & talk.arrived[-1]
            counts["attended"], counts["targeted"] = attended.sum(), targeted.sum()
            counts["rightly_attended"] = (attended & targeted).sum()
        # As one vector, since each array that leaves compiled code costs as much as a small step.
        values, self._names = jax.tree.flatten((dict(after.metrics), counts))
        earned = self.game.earned(played.before, after)
        return jnp.concatenate([earned, jnp.stack(values, dtype=float)])


def ratio(part: SupportsFloat, whole: SupportsFloat) -> float | None:
    """Divide, or give None if the result is not a finite number."""
    quotient = float(part) / float(whole) if whole else math.nan
    return quotient if math.isfinite(quotient) else None


def cancel_out(rewards: np.ndarray) -> bool:
    """Whether rewards, [steps or episodes, agents], add up to 0 in every row, and are not all 0."""
    sizes = np.abs(rewards).sum(1)
    return bool(sizes.any() and (np.abs(rewards.sum(1)) <= 1e-4 * sizes).all())
