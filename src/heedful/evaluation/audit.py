"""Every measure of one trained team's messages, for any method and world."""

from itertools import islice
from typing import Any

import jax
import numpy as np

from heedful.evaluation.audit_player import SMALL_TEAM, AuditPlayer, AuditStep
from heedful.evaluation.dependence import dependence
from heedful.evaluation.episodes import EpisodeBatch, EpisodeSource
from heedful.evaluation.influence import Delayed, Influence, Prober
from heedful.evaluation.message_bank import SAMPLED_ALTERNATIVES, MessageBank
from heedful.evaluation.signalling import Signalling
from heedful.team.network import AgentNetwork

HORIZON = 8
UNTRAINED_STEPS = 64
FORKS = 16  # in each episode, on average
#: Counterfactual steps of one agent that are spent on each episode.
PROBE_BUDGET = 8000


def audit(episodes: EpisodeSource, brain: AgentNetwork, count: int, seed: int) -> dict[str, Any]:
    """Measure a team's messages over `count` episodes. Matrices have a row for every agent."""
    stage, rng = AuditPlayer(episodes, seed), np.random.default_rng(seed)
    team, prober = stage.team, Prober(stage)
    brain, untrained = jax.device_put((brain, team.build(seed)))
    bank = MessageBank.record(stage, brain, team.spec.max_steps)
    influence, delayed = (
        Influence(stage, prober, brain, bank),
        Delayed(stage, brain, bank, HORIZON),
    )
    signalling = Signalling(team) if Signalling.applies(team) else None
    words = team.method.vocabulary
    cost = team.spec.agents**2 * (SAMPLED_ALTERNATIVES if words is None else len(words))
    probes = max(PROBE_BUDGET / cost, 4)

    phase = 0.0

    def measure(position: EpisodeBatch, seen: AuditStep) -> None:
        nonlocal phase
        # Steps are picked at a fixed rate, so that every step of every episode weighs the same.
        phase = phase if position.time else rng.random()
        if _is_due(position.time, probes / bank.episode_steps, phase):
            influence.add(position, rng)
        if episodes.can_fork and _is_due(position.time, FORKS / bank.episode_steps, phase):
            delayed.add(position, seen, rng)
        if signalling:
            signalling.add(position, seen)

    intact = stage.scores(brain, count, on_step=measure)
    findings, skipped = influence.findings(), {}
    members, names = np.flatnonzero(team.is_member), episodes.game.world.agent_names
    sway = np.sum(findings["influence"], axis=0)[members]
    senders = members[np.argsort(-sway, kind="stable")[:SMALL_TEAM]].tolist()
    if len(members) > SMALL_TEAM:
        skipped["dependence_on_other_senders"] = (
            f"only the {SMALL_TEAM} most influential are tried alone"
        )
    if not episodes.can_fork:
        skipped["delayed_influence"] = "a PettingZoo environment cannot be forked in mid-episode"
    if team.method.discrete_bits and not team.spec.is_plain:
        skipped["signalling"] = "it needs each action to be one discrete choice"

    baseline_bank = MessageBank.record(stage, untrained, UNTRAINED_STEPS)
    baseline = Influence(stage, prober, untrained, baseline_bank)
    for position, _ in islice(stage.play(untrained, next(stage.starts(count))), UNTRAINED_STEPS):
        if _is_due(position.time, min(probes, 8) / baseline_bank.episode_steps, phase=0):
            baseline.add(position, rng)

    return {
        "agents": list(names),
        "team": [names[member] for member in members],
        "is_silent": not (team.widths[0] or bank.said.sent.any()),
        "episodes": count,
        "score": float(intact.mean()),
        **findings,
        "mean_influence": influence.mean,
        "untrained_influence": baseline.mean,
        "delayed_influence": delayed.findings() if episodes.can_fork else None,
        "faithfulness": influence.faithfulness,
        "signalling": signalling and signalling.findings(),
        "dependence": dependence(stage, brain, bank, intact, senders),
        "skipped": skipped,
    }


def _is_due(time: int, rate: float, phase: float) -> bool:
    """Steps by the golden ratio spread evenly, and fall in with no rhythm that a world has."""
    return (phase + time * 0.6180339887) % 1 < rate
