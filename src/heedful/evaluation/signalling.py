"""What discrete messages say about actions (Lowe et al., 2019), from counts, in nats."""

from collections import deque

import numpy as np
from scipy.special import entr

from heedful.evaluation.audit_player import AuditStep
from heedful.evaluation.episodes import EpisodeBatch
from heedful.runs.findings import Signalling
from heedful.team.step import Team

MOST_BITS = 8


class WordCounts:
    """Counts each word beside its speaker's action, and beside each listener's."""

    def __init__(self, team: Team):
        self._vocabulary = team.method.vocabulary
        words = 2**team.payload_size if self._vocabulary is None else len(self._vocabulary)
        agents, actions = team.spec.agents, team.spec.actions
        self._speaker = np.zeros((agents, words, actions))
        self._listener = np.zeros((agents, agents, words, actions))
        # A message is heard some steps after the action that its speaker chose along with it.
        lag = team.channel.delay + (1 if team.method.listens_first else 0)
        self._actions: deque[np.ndarray] = deque(maxlen=lag + 1)

    @staticmethod
    def applies(team: Team) -> bool:
        """Whether a team's words and actions are few enough to count."""
        bits = team.method.discrete_bits
        is_countable = bits is not None and bits <= MOST_BITS and not team.channel.noise
        return is_countable and team.spec.is_plain

    def add(self, batch: EpisodeBatch, seen: AuditStep) -> None:
        """Count one step of a batch."""
        self._actions.append(seen.action)
        payload, sent = seen.said.payload[:, 0], seen.said.sent[:, 0] & batch.running[:, None]
        if self._vocabulary is None:
            word = (payload > 0.5) @ 2 ** np.arange(payload.shape[-1])
        else:
            word = (payload[:, :, None] == self._vocabulary).all(-1).argmax(-1)
        episode, sender = sent.nonzero()
        np.add.at(self._speaker, (sender, word[sent], self._actions[0][episode, sender]), 1)
        episode, receiver, place = seen.links.nonzero()
        sender = seen.senders.sender_at(episode, receiver, place)
        arrived = sent[episode, sender]
        if seen.said.to is not None:
            arrived &= seen.said.to[episode, 0, sender, receiver]
        episode, receiver, sender = episode[arrived], receiver[arrived], sender[arrived]
        where = receiver, sender, word[episode, sender], seen.action[episode, receiver]
        np.add.at(self._listener, where, 1)

    def measures(self) -> Signalling:
        """Give the entropy and the mutual informations of the counts so far."""
        return {
            "entropy": entropy(self._speaker.sum(-1)).tolist(),
            "speaker_consistency": mutual_information(self._speaker).tolist(),
            "coordination": mutual_information(self._listener).tolist(),
        }


def entropy(counts: np.ndarray) -> np.ndarray:
    """Give the entropy of counts along their last axis, in nats."""
    return entr(counts / np.maximum(counts.sum(-1, keepdims=True), 1)).sum(-1)


def mutual_information(counts: np.ndarray) -> np.ndarray:
    """Give the mutual information between the last two axes of some counts, in nats."""
    joint = entropy(counts.reshape(*counts.shape[:-2], -1))
    return np.maximum(entropy(counts.sum(-1)) + entropy(counts.sum(-2)) - joint, 0)
