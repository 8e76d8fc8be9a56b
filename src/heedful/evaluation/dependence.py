"""Does the team need its messages? The score lost without them, on paired episodes."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial

import numpy as np

from heedful.evaluation import intervals
from heedful.evaluation.audit_player import AuditPlayer
from heedful.evaluation.episodes import Intervention
from heedful.evaluation.message_bank import MessageBank
from heedful.runs.findings import Dependence, Loss, Losses
from heedful.team.network import Params
from heedful.xla.devices import cores, unqueued

#: Python's own share of each step would leave more threads waiting for each other.
MOST_THREADS = 4


class Ablations:
    """Plays an audit's episodes again, with messages muted and with them shuffled. Close it after.

    A world in JAX plays them in other threads, while the audit goes on.

    Args:
        player: What plays the audit's episodes. It has taken a step, and so has compiled.
        params: The team's weights.
        bank: The messages to shuffle in.
        count: The number of episodes.
    """

    def __init__(self, player: AuditPlayer, params: Params, bank: MessageBank, count: int):
        self._player, self._params, self._bank, self._count = player, params, bank, count
        self._scores: dict[int | None, list[Callable[[], np.ndarray]]] = {}
        self._threads = ThreadPoolExecutor(min(cores(), MOST_THREADS))
        self._is_closed = threading.Event()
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

    def close(self) -> None:
        """Stop whatever is still playing."""
        self._is_closed.set()
        self._threads.shutdown(cancel_futures=True)

    def _begin(self, sender: int | None, is_affected: np.ndarray) -> None:
        untouched, where = self._player.untouched, np.tile(is_affected, (self._player.size, 1))
        self._scores[sender] = [
            self._playing(lambda time: untouched._replace(muted=where)),
            self._playing(
                lambda time: untouched._replace(replaced=where, messages=self._bank.at(time))
            ),
        ]

    def _playing(self, intervene: Callable[[int], Intervention]) -> Callable[[], np.ndarray]:
        """Give a function that gives the scores."""

        def unless_closed(time: int) -> Intervention:
            if self._is_closed.is_set():
                raise CancelledError
            return intervene(time)

        play = partial(unqueued()(self._player.scores), self._params, self._count, unless_closed)
        # Environments outside JAX can only play one batch of episodes at a time.
        return self._threads.submit(play).result if self._player.source.can_fork else play
