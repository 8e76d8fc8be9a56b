"""The audit's player: it shows what was said and done, under any of the interventions."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from heedful.env.base import AnyArray
from heedful.evaluation.episodes import (
    EpisodeBatch,
    EpisodeSource,
    Intervention,
    PlayedStep,
    Player,
)
from heedful.methods import Message
from heedful.team.distributions import Distribution
from heedful.team.network import AgentNetwork

SMALL_TEAM = 10


class AuditStep(NamedTuple):
    """What one step showed, in NumPy, with episodes on the first axis."""

    alive: Bool[AnyArray, "episodes agents"]
    fresh: Bool[AnyArray, "episodes agents"]
    action: AnyArray
    policy: Distribution
    links: Bool[AnyArray, "episodes receivers senders"]
    said: Message  # [episodes, rounds, senders], as delivered if nothing was tampered with
    score: Float[AnyArray, " episodes"]  # so far


class AuditPlayer(Player):
    def __init__(self, episodes: EpisodeSource, seed: int):
        super().__init__(episodes, _see)
        self.seed, agents = seed, self.team.spec.agents
        shape = (self.size, self.team.method.exchanges, agents)
        nowhere = np.zeros((self.size, agents, agents), bool)
        silence = Message(
            np.zeros((*shape, self.team.widths[0]), np.float32), np.zeros(shape, bool)
        )
        # A payload for each edge slows a large team's every step by more than compiling twice does.
        self.untouched = Intervention(
            nowhere, nowhere[:, 0] if agents > SMALL_TEAM else nowhere, silence
        )

    def starts(self, count: int, first: int = 0) -> Iterator[EpisodeBatch]:
        return self.positions(self.seed, count, first)

    def step(
        self, brain: AgentNetwork, position: EpisodeBatch, intervention: Intervention | None = None
    ) -> tuple[EpisodeBatch, AuditStep]:
        return super().step(brain, position, intervention or self.untouched)

    def scores(
        self,
        brain: AgentNetwork,
        count: int,
        intervene: Callable[[int], Intervention] | None = None,
        on_step: Callable[[EpisodeBatch, AuditStep], None] = lambda position, seen: None,
    ) -> np.ndarray:
        scores = []
        for start in self.starts(count):
            score = np.zeros(self.size)
            for position, seen in self.play(brain, start, intervene):
                score = np.where(position.running, seen.score, score)
                on_step(position, seen)
            scores.append(score[start.running])
        return np.concatenate(scores)


def _see(brain: AgentNetwork, moment: PlayedStep) -> AuditStep:
    now, outcome = moment.before.now, moment.outcome
    payload, sent, _ = outcome.packets.message
    everyone = jnp.arange(len(now.alive))
    if payload.ndim == 4:  # with an axis of receivers
        payload = payload[:, everyone, everyone]
    if sent.ndim == 3:
        sent = sent[:, everyone, everyone]
    return AuditStep(
        alive=now.alive,
        fresh=now.joined,
        action=outcome.decision.action,
        policy=outcome.policy,
        links=outcome.packets.links.any(0),
        said=Message(payload, sent),
        score=moment.after.totals["score"],
    )
