"""Does the team need its messages? The score lost without them, on paired episodes."""

from collections.abc import Callable, Collection

import numpy as np

from heedful.evaluation import intervals
from heedful.evaluation.audit_player import AuditPlayer
from heedful.evaluation.episodes import Intervention
from heedful.evaluation.message_bank import MessageBank
from heedful.runs.findings import Dependence, Loss, Losses
from heedful.team.network import Params


def dependence(
    player: AuditPlayer,
    params: Params,
    bank: MessageBank,
    intact: np.ndarray,
    senders: Collection[int],
) -> Dependence:
    """Play the episodes again with messages muted, and with them shuffled.

    Args:
        player: What played them.
        params: The team's weights.
        bank: The messages to shuffle in.
        intact: Each episode's score with its messages untouched.
        senders: The agents that are also tried alone.
    """
    agents, untouched = player.team.spec.agents, player.untouched

    def loss(intervene: Callable[[int], Intervention]) -> Loss:
        losses = intact - player.scores(params, len(intact), intervene)
        return {"loss": float(losses.mean()), "ci": intervals.of_mean(losses)}

    def without(senders: np.ndarray) -> Losses:
        where = np.tile(senders, (player.size, 1))
        return {
            "mute": loss(lambda time: untouched._replace(muted=where)),
            "shuffle": loss(
                lambda time: untouched._replace(replaced=where, messages=bank.at(time))
            ),
        }

    each = [without(np.arange(agents) == i) if i in senders else None for i in range(agents)]
    return {**without(player.team.is_member), "senders": each}
