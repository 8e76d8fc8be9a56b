"""Does the listener react? At once, in its goals, and some steps later."""

from typing import Any

import jax
import numpy as np
from scipy.special import rel_entr

from heedful.evaluation.audit_player import AuditPlayer, AuditStep
from heedful.evaluation.episodes import EpisodeBatch
from heedful.evaluation.message_bank import MessageBank
from heedful.methods import Message
from heedful.team.counterfactual import Alternatives, Effects, effects, has_words
from heedful.team.network import AgentNetwork
from heedful.team.types import TeamInput
from heedful.xla.options import compiled

MOST_RANKED_EDGES = 200_000


class Prober:
    """Tries every alternative on every edge of a position. Compiles once for any weights."""

    def __init__(self, stage: AuditPlayer):
        episodes, team = stage.episodes, stage.team

        def probe(
            brain: AgentNetwork, position: EpisodeBatch, alternatives: Alternatives
        ) -> tuple[Effects, Any]:
            key = episodes.step_keys(position.keys, position.time)[0]
            play, mode = position.play, episodes.mode
            found, real = effects(
                team, brain, play.carry, TeamInput.of(play.now), key, mode, alternatives
            )
            attention = real.heard.attention
            return found, None if attention is None else attention.mean(0)

        axes = (None, EpisodeBatch(0, None, 0, 0), None if has_words(team) else 0)  # type: ignore[arg-type]
        self.probe = compiled(jax.vmap(probe, axes))


class Influence:
    """Sums of the immediate effects, edge by edge."""

    def __init__(self, stage: AuditPlayer, prober: Prober, brain: AgentNetwork, bank: MessageBank):
        self._team, self._prober, self._brain, self._bank = stage.team, prober, brain, bank
        self._words = bank.words(stage.team)
        agents = stage.team.spec.agents
        self._sums = Effects(*np.zeros((len(Effects._fields), agents, agents)))
        self._goal_nats = np.zeros((agents, agents))
        self._ranked = np.zeros((2, 0))

    def add(self, position: EpisodeBatch, rng: np.random.Generator) -> None:
        alternatives = self._words or self._bank.sampled(rng, len(position.running))
        found, attention = jax.device_get(self._prober.probe(self._brain, position, alternatives))
        found = jax.tree.map(lambda x: x[position.running], found)
        self._sums = jax.tree.map(lambda total, x: total + x.sum(0, dtype=float), self._sums, found)
        with_, without = (np.clip(p.astype(float), 1e-6, 1 - 1e-6) for p in found[-2:])
        self._goal_nats += (rel_entr(with_, without) + rel_entr(1 - with_, 1 - without)).sum(0)
        if attention is not None and self._ranked.shape[1] < MOST_RANKED_EDGES:
            pairs = [attention[position.running][found.linked], found.influence[found.linked]]
            self._ranked = np.concatenate([self._ranked, pairs], axis=1)

    @property
    def mean(self) -> float:
        return max(float(self._sums.influence.sum() / max(self._sums.linked.sum(), 1)), 0)

    @property
    def faithfulness(self) -> float | None:
        """Spearman's correlation between an edge's weight and its influence."""
        if not self._ranked.size or not np.ptp(self._ranked, axis=1).all():
            return None
        return float(np.corrcoef([_ranks(values) for values in self._ranked])[0, 1])

    def findings(self) -> dict[str, Any]:
        sums, team = self._sums, self._team
        is_discrete = team.method.discrete_bits is not None and not team.channel.noise

        def per(total: np.ndarray, count: np.ndarray) -> list[list[float]]:
            return np.maximum(total / np.maximum(count, 1), 0).tolist()

        goals = {
            "with_message": per(sums.goal_with, sums.raised),
            "without": per(sums.goal_without, sums.raised),
            "manipulation": per(self._goal_nats, sums.raised),
        }
        return {
            "influence": per(sums.influence, sums.linked),
            "attention_manipulation": per(sums.manipulation, sums.raised) if is_discrete else None,
            "goals": goals if team.spec.goals and sums.raised.any() else None,
            "samples": {
                name: getattr(sums, name).astype(int).tolist() for name in ("linked", "raised")
            },
        }


class Delayed:
    """Forks episodes at one changed message to one receiver. The forks share their randomness."""

    def __init__(self, stage: AuditPlayer, brain: AgentNetwork, bank: MessageBank, horizon: int):
        self._stage, self._brain, self._bank = stage, brain, bank
        self._nats, self._forks = np.zeros((2, horizon + 1))
        self._divergence = compiled(lambda own, other: own.kl(other))

    def add(self, position: EpisodeBatch, seen: AuditStep, rng: np.random.Generator) -> None:
        episodes = np.arange(len(position.running))
        other = self._other_messages(seen.said, rng)
        eligible = (
            seen.links & _differs(other, seen.said)[:, None] & position.running[:, None, None]
        )
        edge = (eligible * rng.random(eligible.shape)).reshape(len(episodes), -1).argmax(1)
        receiver, sender = np.divmod(edge, eligible.shape[-1])
        followed = eligible[episodes, receiver, sender]
        replaced = np.zeros_like(eligible)
        replaced[episodes, receiver, sender] = True
        intervention = self._stage.untouched._replace(replaced=replaced, messages=other)
        forks = [position, position]
        for lag in range(len(self._nats)):
            followed &= forks[0].running & forks[1].running
            if not followed.any():
                return
            forks[0], real = self._stage.step(self._brain, forks[0])
            forks[1], fork = self._stage.step(self._brain, forks[1], None if lag else intervention)
            for side in (real, fork):
                followed &= (side.alive & ~(side.fresh & (lag > 0)))[episodes, receiver]
            nats = np.asarray(self._divergence(real.policy, fork.policy))[episodes, receiver]
            self._nats[lag] += np.maximum(nats[followed], 0).sum()
            self._forks[lag] += followed.sum()

    def findings(self) -> list[float | None]:
        return [
            float(nats / n) if n else None for nats, n in zip(self._nats, self._forks, strict=True)
        ]

    def _other_messages(self, real: Message, rng: np.random.Generator) -> Message:
        """For each sender, the first of a few draws that is not what it said."""
        drawn = self._bank.draw(rng, 8, len(real.sent))
        first = _differs(drawn, real).argmax(0)
        episodes, senders = np.indices(first.shape)
        payload, sent = (part[first, episodes, :, senders] for part in drawn[:2])
        return Message(payload.swapaxes(1, 2), sent.swapaxes(1, 2))


def _differs(a: Message, b: Message) -> np.ndarray:
    return ((a.payload != b.payload).any(-1) & a.sent | (a.sent != b.sent)).any(-2)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank. `scipy.stats` has this, but takes a second to import."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[group]
