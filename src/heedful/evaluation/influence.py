"""Does the listener react? At once, in its goals, and some steps later."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.special import rel_entr

from heedful.evaluation.audit_player import AuditPlayer, AuditStep
from heedful.evaluation.episodes import EpisodeBatch, EpisodeSource
from heedful.evaluation.message_bank import MessageBank
from heedful.methods import Message
from heedful.runs.findings import Goals, Matrix, Samples
from heedful.team.counterfactual import Alternatives, Effects, effects, has_words
from heedful.team.network import Params
from heedful.team.senders import Senders
from heedful.team.step import Team
from heedful.xla.options import compiled

MOST_RANKED_LINKS = 200_000
#: From weights, a batch and alternatives to each link's effects and attention, and its sender.
Probe = Callable[[Params, EpisodeBatch, Alternatives], tuple[Effects, Any, Senders]]


def probe_of(source: EpisodeSource) -> Probe:
    """Compile the trial of every alternative on every link of a batch, once for any weights."""
    team = source.game.team

    def probe(params: Params, batch: EpisodeBatch, alternatives: Alternatives) -> Any:
        key, state = source.step_keys(batch.keys, batch.time)[0], batch.states
        inputs = team.inputs(state.now)
        found, real = effects(
            team, params, state.team_state, inputs, key, source.mode, alternatives
        )
        attention = real.talk.heard.attention
        return found, None if attention is None else attention.mean(0), Senders(real.senders.index)

    axes = (None, EpisodeBatch(0, None, 0, 0), None if has_words(team) else 0)  # type: ignore[arg-type]
    return compiled(jax.vmap(probe, axes))


class Influence:
    """Adds up the immediate effects of messages, for each receiver and sender."""

    def __init__(self, team: Team, probe: Probe, params: Params, bank: MessageBank):
        self._team, self._probe, self._params, self._bank = team, probe, params, bank
        self._words, agents = bank.words(team), team.spec.agents
        self._sums = Effects(*np.zeros((len(Effects._fields), agents, agents)))
        self._goal_nats = np.zeros((agents, agents))
        self._ranked = np.zeros((2, 0))

    def add(self, batch: EpisodeBatch, rng: np.random.Generator) -> None:
        """Probe the step that a batch is about to take."""
        alternatives = self._words or self._bank.sampled(rng, len(batch.running))
        probed = jax.device_get(self._probe(self._params, batch, alternatives))
        found, attention, senders = jax.tree.map(lambda x: x[batch.running], probed)
        self._sums = jax.tree.map(lambda total, x: total + _by_pair(x, senders), self._sums, found)
        with_, without = (np.clip(p.astype(float), 1e-6, 1 - 1e-6) for p in found[-2:])
        self._goal_nats += _by_pair(
            rel_entr(with_, without) + rel_entr(1 - with_, 1 - without), senders
        )
        if attention is not None and self._ranked.shape[1] < MOST_RANKED_LINKS:
            pairs = [attention[found.linked], found.influence[found.linked]]
            self._ranked = np.concatenate([self._ranked, pairs], axis=1)

    @property
    def mean(self) -> float:
        """The mean influence over all links, in nats."""
        return max(float(self._sums.influence.sum() / max(self._sums.linked.sum(), 1)), 0)

    @property
    def matrix(self) -> Matrix:
        """Each sender's mean influence on each receiver."""
        return _means(self._sums.influence, self._sums.linked)

    @property
    def manipulation(self) -> Matrix | None:
        """Each sender's mean attention manipulation, if its messages are discrete."""
        if self._team.method.discrete_bits is None or self._team.channel.noise:
            return None
        return _means(self._sums.manipulation, self._sums.raised)

    @property
    def goals(self) -> Goals | None:
        """How messages move the receivers' goals, if the world names any."""
        sums = self._sums
        if not (self._team.spec.goals and sums.raised.any()):
            return None
        return {
            "with_message": _means(sums.goal_with, sums.raised),
            "without": _means(sums.goal_without, sums.raised),
            "manipulation": _means(self._goal_nats, sums.raised),
        }

    @property
    def samples(self) -> Samples:
        """The number of cases behind each mean."""
        linked, raised = (x.astype(int).tolist() for x in (self._sums.linked, self._sums.raised))
        return {"linked": linked, "raised": raised}

    @property
    def faithfulness(self) -> float | None:
        """Spearman's correlation between a link's attention weight and its influence."""
        if not self._ranked.size or not np.ptp(self._ranked, axis=1).all():
            return None
        return float(np.corrcoef([_ranks(values) for values in self._ranked])[0, 1])


class DelayedInfluence:
    """Forks episodes at one changed message to one receiver. The forks share their randomness."""

    def __init__(self, player: AuditPlayer, params: Params, bank: MessageBank, horizon: int):
        self._player, self._params, self._bank = player, params, bank
        self._nats, self._forks = np.zeros((2, horizon + 1))
        self._divergence = compiled(lambda own, other: own.kl(other))

    def add(self, batch: EpisodeBatch, seen: AuditStep, rng: np.random.Generator) -> None:
        """Fork each episode of a batch at a random link of the step that was `seen`."""
        episodes = np.arange(len(batch.running))
        other = self._other_messages(seen.said, rng)
        senders = seen.senders.sender_at(*np.indices(seen.links.shape, sparse=True))
        differs = _differs(other, seen.said)[episodes[:, None, None], senders]
        eligible = seen.links & differs & batch.running[:, None, None]
        link = (eligible * rng.random(eligible.shape)).reshape(len(episodes), -1).argmax(1)
        receiver, place = np.divmod(link, eligible.shape[-1])
        followed = eligible[episodes, receiver, place]
        replaced = np.zeros_like(eligible)
        replaced[episodes, receiver, place] = True
        intervention = self._player.untouched._replace(replaced_links=replaced, messages=other)
        forks = [batch, batch]
        for lag in range(len(self._nats)):
            followed &= forks[0].running & forks[1].running
            if not followed.any():
                return
            forks[0], real = self._player.step(self._params, forks[0])
            forks[1], fork = self._player.step(
                self._params, forks[1], None if lag else intervention
            )
            for side in (real, fork):
                followed &= (side.alive & ~(side.fresh & (lag > 0)))[episodes, receiver]
            nats = np.asarray(self._divergence(real.policy, fork.policy))[episodes, receiver]
            self._nats[lag] += np.maximum(nats[followed], 0).sum()
            self._forks[lag] += followed.sum()

    @property
    def by_lag(self) -> list[float | None]:
        """The receiver's mean divergence 0, 1, 2... steps after the change."""
        pairs = zip(self._nats, self._forks, strict=True)
        return [float(nats / forks) if forks else None for nats, forks in pairs]

    def _other_messages(self, real: Message, rng: np.random.Generator) -> Message:
        """For each sender, the first of a few draws that is not what it said."""
        drawn = self._bank.draw(rng, 8, len(real.sent))
        first = _differs(drawn, real).argmax(0)
        episodes, senders = np.indices(first.shape)
        return jax.tree.map(lambda part: part[first, episodes, :, senders].swapaxes(1, 2), drawn)


def _by_pair(by_link: np.ndarray, senders: Senders) -> np.ndarray:
    """Sum [episodes, receivers, places] into [receivers, senders]."""
    if senders.index is None:
        return by_link.sum(0, dtype=float)
    agents = by_link.shape[1]
    pairs = np.arange(agents)[:, None] * agents + senders.index
    return np.bincount(pairs.ravel(), by_link.ravel(), agents**2).reshape(agents, agents)


def _means(totals: np.ndarray, counts: np.ndarray) -> Matrix:
    return np.maximum(totals / np.maximum(counts, 1), 0).tolist()


def _differs(a: Message, b: Message) -> np.ndarray:
    says_else = (a.payload != b.payload).any(-1)
    if a.to is not None:
        says_else |= (a.to != b.to).any(-1)
    return (says_else & a.sent | (a.sent != b.sent)).any(-2)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank. `scipy.stats` has this, but takes a second to import."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[group]
