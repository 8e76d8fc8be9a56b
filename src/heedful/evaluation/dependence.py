"""Does the team need its messages? The score lost without them, on paired episodes."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from heedful.evaluation import intervals
from heedful.evaluation.audit_player import AuditPlayer
from heedful.evaluation.episodes import Intervention
from heedful.evaluation.message_bank import MessageBank
from heedful.team.network import AgentNetwork


def dependence(
    stage: AuditPlayer,
    brain: AgentNetwork,
    bank: MessageBank,
    intact: np.ndarray,
    senders: Collection[int],
) -> dict[str, Any]:
    """`intact` holds the episodes' untouched scores. `senders` are tried alone."""
    agents, untouched = stage.team.spec.agents, stage.untouched

    def loss(intervene: Callable[[int], Intervention]) -> dict[str, Any]:
        losses = intact - stage.scores(brain, len(intact), intervene)
        return {"loss": float(losses.mean()), "ci": intervals.of_mean(losses)}

    def without(senders: np.ndarray) -> dict[str, Any]:
        edges, replaced = (np.broadcast_to(senders, like.shape).copy() for like in untouched[:2])
        return {
            "mute": loss(lambda time: untouched._replace(muted=edges)),
            "shuffle": loss(
                lambda time: untouched._replace(replaced=replaced, messages=bank.at(time))
            ),
        }

    each = [without(np.arange(agents) == i) if i in senders else None for i in range(agents)]
    return without(stage.team.is_member) | {"senders": each}
