"""Does the team need its messages? The score lost without them, on paired episodes."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from heedful.evaluation import intervals
from heedful.evaluation.audit_player import AuditPlayer
from heedful.evaluation.episodes import Intervention, Start
from heedful.evaluation.message_bank import MessageBank
from heedful.runs.findings import Dependence, Loss, Losses
from heedful.team.network import Params


class Ablations:
    """Plays an audit's episodes again, with messages muted and with them shuffled.

    Args:
        player: What plays the audit's episodes.
        params: The team's weights.
        bank: The messages to shuffle in.
        count: The number of episodes.
        start: From `Player.side_by_side`, so that they play while the audit goes on.
    """

    def __init__(
        self, player: AuditPlayer, params: Params, bank: MessageBank, count: int, start: Start
    ):
        self._player, self._bank, self._start = player, bank, start
        self._play = partial(player.scores, params, count)
        self._scores: dict[int | None, list[Callable[[], np.ndarray]]] = {}
        self._begin(None, player.team.is_member)

    def try_alone(self, senders: Iterable[int]) -> None:
        """Also take away each of these agents' messages alone."""
        for sender in senders:
            if sender not in self._scores:
                self._begin(sender, np.arange(self._player.team.spec.agents) == sender)

    def dependence(self, intact: np.ndarray) -> Dependence:
        """Give the losses from `intact`, which is each episode's score with its messages."""

        def loss(scores: Callable[[], np.ndarray]) -> Loss:
            losses = intact - scores()
            return {"loss": float(losses.mean()), "ci": intervals.of_mean(losses)}

        def without(sender: int | None) -> Losses:
            mute, shuffle = map(loss, self._scores[sender])
            return {"mute": mute, "shuffle": shuffle}

        agents = range(self._player.team.spec.agents)
        each = [without(agent) if agent in self._scores else None for agent in agents]
        return {**without(None), "senders": each}

    def _begin(self, sender: int | None, is_affected: np.ndarray) -> None:
        untouched, where = self._player.untouched, np.tile(is_affected, (self._player.size, 1))

        def muted(time: int) -> Intervention:
            return untouched._replace(muted=where)

        def shuffled(time: int) -> Intervention:
            return untouched._replace(replaced=where, messages=self._bank.at(time))

        self._scores[sender] = [self._start(partial(self._play, way)) for way in (muted, shuffled)]
