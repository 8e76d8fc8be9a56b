"""A team's score, its world's metrics, and how well its attention matches its target."""

from functools import cached_property
from typing import Any, SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from heedful.brain import Brain
from heedful.limits import TrainingError
from heedful.measures.episodes import Episodes, Moment, Player
from heedful.rollout import Game


class Evaluator:
    """Compiles once, however often it is called."""

    def __init__(self, game: Game, greedy: bool):
        self.game, self._greedy = game, greedy

    @cached_property
    def _player(self) -> Player:
        return Player(Episodes(self.game, self._greedy), self._count)

    def __call__(self, brain: Brain, count: int, seed: int) -> dict[str, Any]:
        batches = []
        for start in self._player.positions(seed, count):
            steps = self._player.play(brain, start)
            sums = sum(np.where(at.running[:, None], counts, 0.0) for at, counts in steps)
            batches.append(np.asarray(sums)[start.running])
        tallies, counts = jax.tree.unflatten(self._names, np.concatenate(batches).T)
        scores = tallies.pop("score").astype(float)
        if not np.isfinite(scores).all():
            episode = np.isfinite(scores).argmin()
            raise TrainingError(f"The world gave a reward that is not finite in episode {episode}.")
        means = {name: float(values.mean(dtype=float)) for name, values in tallies.items()}
        total = {name: float(values.sum(dtype=float)) for name, values in counts.items()}
        attention = None
        if "attended" in total:
            attention = {
                "precision": ratio(total["rightly_attended"], total["attended"]),
                "recall": ratio(total["rightly_attended"], total["targeted"]),
            }
        bits = total["messages"] * self.game.team.message_bits
        return {
            "score": float(scores.mean()),
            "score_std": float(scores.std()),
            "episodes": count,
            "metrics": self.game.world.summarise(means, float(scores.mean())),
            "episode_steps": total["steps"] / count,
            "bits_per_step": ratio(bits, total["agent_steps"]),
            "attention": attention,
        }

    def _count(self, brain: Brain, moment: Moment) -> Array:
        now, after, outcome = moment.before.now, moment.after.now, moment.outcome
        counts = {
            "steps": jnp.ones(()),
            "agent_steps": now.acts.sum(),
            "messages": outcome.sent.sum(),
        }
        target = self.game.target(now, after)
        if outcome.heard.attention is not None and target is not None:
            attended = outcome.heard.attention[-1] > 0.5
            targeted = target & outcome.packets.arrived[-1]
            counts["attended"], counts["targeted"] = attended.sum(), targeted.sum()
            counts["rightly_attended"] = (attended & targeted).sum()
        # As one vector, since each array that leaves compiled code costs as much as a small step.
        values, self._names = jax.tree.flatten((after.tally(now), counts))
        return jnp.stack(values, dtype=float)


def ratio(part: SupportsFloat, whole: SupportsFloat) -> float | None:
    return float(part) / float(whole) if whole else None
