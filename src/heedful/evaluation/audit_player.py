"""The audit's player: it shows what was said and done, under any of the interventions."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from heedful.env.arrays import AnyArray
from heedful.evaluation.episodes import EpisodeBatch, EpisodeSource, Intervention, Player
from heedful.methods import Message
from heedful.play.stepper import PlayedStep
from heedful.team import delivery
from heedful.team.distributions import Distribution
from heedful.team.network import Params
from heedful.team.senders import Links, Senders

SMALL_TEAM = 10


class AuditStep(NamedTuple):
    """What one step showed, in NumPy, with episodes on the first axis."""

    alive: Bool[AnyArray, "episodes agents"]
    fresh: Bool[AnyArray, "episodes agents"]
    action: AnyArray
    policy: Distribution
    senders: Senders
    links: Links
    said: Message  # [episodes, rounds, senders], as delivered if there was no intervention
    score: Float[AnyArray, " episodes"]  # so far


class AuditPlayer(Player):
    """Plays the episodes of one seed. `untouched` is the intervention that changes nothing."""

    def __init__(self, source: EpisodeSource, seed: int):
        super().__init__(source, _seen)
        self.seed, team, agents = seed, self.team, self.team.spec.agents
        rounds = (self.size, team.method.exchanges)
        silence = jax.eval_shape(lambda: delivery.silence(team, agents))
        silence = jax.tree.map(lambda x: np.zeros((*rounds, *x.shape), x.dtype), silence)
        nobody = np.zeros((self.size, agents), bool)
        # A payload for each link slows a large team's every step by more than compiling twice does.
        no_links = (
            np.zeros((*nobody.shape, team.sizes.senders), bool) if agents <= SMALL_TEAM else None
        )
        self.untouched = Intervention(nobody, nobody, no_links, silence)

    def starts(self, count: int, first: int = 0) -> Iterator[EpisodeBatch]:
        """Begin `count` of the seed's episodes, from the number `first`."""
        return self.batches(self.seed, count, first)

    def step(
        self, params: Params, batch: EpisodeBatch, intervention: Intervention | None = None
    ) -> tuple[EpisodeBatch, AuditStep]:
        return super().step(params, batch, intervention or self.untouched)

    def scores(
        self,
        params: Params,
        count: int,
        intervene: Callable[[int], Intervention] | None = None,
        on_step: Callable[[EpisodeBatch, AuditStep], None] = lambda batch, seen: None,
    ) -> np.ndarray:
        """Play `count` episodes, with the intervention for each time, and give their scores."""
        scores = []
        for start in self.starts(count):
            score = np.zeros(self.size)
            for batch, seen in self.play(params, start, intervene):
                score = np.where(batch.running, seen.score, score)
                on_step(batch, seen)
            scores.append(score[start.running])
        return np.concatenate(scores)


def _seen(params: Params, played: PlayedStep) -> AuditStep:
    now, output = played.before.now, played.output
    return AuditStep(
        alive=now.alive,
        fresh=now.joined,
        action=output.decision.action,
        policy=output.policy,
        senders=Senders(output.senders.index),
        links=output.talk.packets.links.any(0),
        said=output.talk.packets.message._replace(odds=None),
        score=played.after.totals["score"],
    )
