"""Every measure of one trained team's messages, for any method and world."""

from itertools import islice
from typing import Any

import jax
import numpy as np

from heedful.brain import Brain
from heedful.measures.dependence import dependence
from heedful.measures.episodes import Episodes
from heedful.measures.influence import Delayed, Influence, Prober
from heedful.measures.signalling import Signalling
from heedful.measures.stage import Stage
from heedful.measures.tapes import SAMPLED_ALTERNATIVES, Tapes

HORIZON = 8
UNTRAINED_STEPS = 64
FORKS = 16  # in each episode, on average
#: Counterfactual steps of one agent that are spent on each episode.
PROBE_BUDGET = 8000


def audit(episodes: Episodes, brain: Brain, count: int, seed: int) -> dict[str, Any]:
    stage, rng = Stage(episodes, seed), np.random.default_rng(seed)
    team, prober = stage.team, Prober(stage)
    brain, untrained = jax.device_put((brain, team.build(seed)))
    tapes = Tapes.record(stage, brain, team.spec.max_steps)
    influence, delayed = (
        Influence(stage, prober, brain, tapes),
        Delayed(stage, brain, tapes, HORIZON),
    )
    signalling = Signalling(team) if Signalling.applies(team) else None
    words = team.method.vocabulary
    cost = team.spec.agents**2 * (SAMPLED_ALTERNATIVES if words is None else len(words))
    probes = max(PROBE_BUDGET / cost, 4)

    scores = []
    for start in stage.scenes(count):
        score = np.zeros(len(start.running))
        # Steps are picked at a fixed rate, so that every step of every episode weighs the same.
        phase = rng.random()
        for scene, seen in stage.play(brain, start):
            score = np.where(scene.running, seen.score, score)
            if _is_due(scene.time, probes / tapes.episode_steps, phase):
                influence.add(scene, rng)
            if _is_due(scene.time, FORKS / tapes.episode_steps, phase):
                delayed.add(scene, seen, rng)
            if signalling:
                signalling.add(scene, seen)
        scores.append(score[start.running])
    intact = np.concatenate(scores)

    baseline_tapes = Tapes.record(stage, untrained, UNTRAINED_STEPS)
    baseline = Influence(stage, prober, untrained, baseline_tapes)
    for scene, _ in islice(stage.play(untrained, next(stage.scenes(count))), UNTRAINED_STEPS):
        if _is_due(scene.time, min(probes, 8) / baseline_tapes.episode_steps, phase=0):
            baseline.add(scene, rng)

    return {
        "agents": [f"agent_{index}" for index in range(team.spec.agents)],
        "episodes": count,
        "score": float(intact.mean()),
        **influence.findings(),
        "mean_influence": influence.mean,
        "untrained_influence": baseline.mean,
        "delayed_influence": delayed.findings(),
        "faithfulness": influence.faithfulness,
        "signalling": signalling and signalling.findings(),
        "dependence": dependence(stage, brain, tapes, intact),
    }


def _is_due(time: int, rate: float, phase: float) -> bool:
    """Steps by the golden ratio spread evenly, and fall in with no rhythm that a world has."""
    return (phase + time * 0.6180339887) % 1 < rate
