"""What each sender said in other episodes: the source of every alternative message."""

from itertools import islice
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from heedful.env.arrays import AnyArray, stacked
from heedful.evaluation.audit_player import AuditPlayer
from heedful.methods import Message
from heedful.team.counterfactual import Alternatives, count_words, has_words
from heedful.team.network import Params
from heedful.team.step import Team

FIRST_DONOR = 2**30  # far from the numbers of the episodes that are measured
MOST_VALUES = 2**24
SAMPLED_ALTERNATIVES = 15


class MessageBank(NamedTuple):
    """For each sender and donor episode, the messages of its living steps, packed to the front."""

    said: Message  # [senders, donors, time, rounds]
    lengths: Int[np.ndarray, "senders donors"]
    episode_steps: float  # the donors' mean

    @classmethod
    def record(cls, player: AuditPlayer, params: Params, most_steps: int) -> MessageBank:
        """Play one batch of donor episodes, for as many steps as fit in memory."""
        silence = player.untouched.messages
        values = silence.payload.size + (0 if silence.to is None else silence.to.size)
        steps = min(max(MOST_VALUES // max(values, 1), 8), most_steps)
        played = islice(player.play(params, next(player.starts(player.size, FIRST_DONOR))), steps)
        each = [(seen.alive & at.running[:, None], at.running, seen.said) for at, seen in played]
        living, running, said = stacked(each, np)
        alive = living.T  # [senders, donors, time]
        senders, donors = np.ogrid[: alive.shape[0], : alive.shape[1], :1][:2]
        order = np.argsort(~alive, axis=-1, kind="stable")
        said = jax.tree.map(lambda part: part[order, donors, :, senders], said)
        return cls(said, alive.sum(-1), running.mean(1).sum())

    def at(self, time: int) -> Message:
        """Give each donor's messages at a time, as [donors, rounds, senders]. Short ones repeat."""
        senders, donors = np.mgrid[: self.lengths.shape[0], : self.lengths.shape[1]]
        # A sender that never lived in one donor borrows the donor in which it lived longest.
        donors = np.where(self.lengths > 0, donors, self.lengths.argmax(1, keepdims=True))
        return self._read(
            senders.T, donors.T, time % np.maximum(self.lengths[senders, donors], 1).T
        )

    def draw(self, rng: np.random.Generator, *shape: int) -> Message:
        """Draw [*shape, rounds, senders] messages, evenly from each sender's living steps."""
        agents, donors = self.lengths.shape
        ends = np.cumsum(self.lengths)
        starts = ends - self.lengths.ravel()
        index = starts[::donors] + rng.integers(
            np.maximum(self.lengths.sum(1), 1), size=(*shape, agents)
        )
        record = np.minimum(np.searchsorted(ends, index, side="right"), len(ends) - 1)
        time = np.minimum(index - starts[record], self.said.sent.shape[2] - 1)
        return self._read(record // donors, record % donors, time)

    def words(self, team: Team) -> Alternatives | None:
        """Give the whole vocabulary with its frequencies, if the team has one."""
        if not has_words(team):
            return None
        is_recorded = np.arange(self.said.sent.shape[2]) < self.lengths[..., None]
        sent = np.moveaxis(self.said.sent & is_recorded[..., None], 0, -1)
        said = Message(np.moveaxis(self.said.payload, 0, -2), sent)
        counts = count_words(team.method.vocabulary, said)
        frequency = counts / np.maximum(counts.sum(0, keepdims=True), 1)
        return Alternatives.words(team.method.vocabulary, frequency, team.method.exchanges)

    def sampled(self, rng: np.random.Generator, episodes: int) -> Alternatives:
        """Draw a few messages for each episode, which weigh as much each as the real one."""
        shape = (episodes, SAMPLED_ALTERNATIVES)
        frequency = np.full((*shape, len(self.lengths)), 1 / (SAMPLED_ALTERNATIVES + 1), np.float32)
        return Alternatives(self.draw(rng, *shape), frequency)

    def _read(self, senders: AnyArray, donors: AnyArray, time: np.ndarray) -> Message:
        axes = time.ndim - 1, time.ndim  # of senders and of rounds
        return jax.tree.map(lambda part: part[senders, donors, time].swapaxes(*axes), self.said)
