"""Does the team need its messages? The score lost without them, on paired episodes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from heedful import intervals
from heedful.brain import Brain
from heedful.measures.stage import Stage, Tampering
from heedful.measures.tapes import Tapes


def dependence(stage: Stage, brain: Brain, tapes: Tapes, intact: np.ndarray) -> dict[str, Any]:
    """`intact` holds the episodes' scores when nothing is tampered with."""
    agents, untouched = stage.team.spec.agents, stage.untouched

    def loss(tamper: Callable[[int], Tampering]) -> dict[str, Any]:
        scores = []
        for start in stage.scenes(len(intact)):
            score = np.zeros(len(start.running))
            for scene, seen in stage.play(brain, start, tamper):
                score = np.where(scene.running, seen.score, score)
            scores.append(score[start.running])
        losses = intact - np.concatenate(scores)
        return {"loss": float(losses.mean()), "ci": intervals.of_mean(losses)}

    def without(senders: np.ndarray) -> dict[str, Any]:
        edges = np.broadcast_to(senders, untouched.muted.shape).copy()
        return {
            "mute": loss(lambda time: untouched._replace(muted=edges)),
            "shuffle": loss(
                lambda time: untouched._replace(replaced=edges, messages=tapes.at(time))
            ),
        }

    each = [without(sender) for sender in np.eye(agents, dtype=bool)]
    return without(np.ones(agents, bool)) | {"senders": each}
