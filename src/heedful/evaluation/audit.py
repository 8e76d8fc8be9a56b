"""Every measure of one trained team's messages, for any method and world."""

from collections.abc import Callable
from concurrent.futures import wait
from itertools import islice
from typing import Any

import jax
import numpy as np

from heedful.evaluation.audit_player import SMALL_TEAM, AuditPlayer, AuditStep
from heedful.evaluation.dependence import Ablations
from heedful.evaluation.episodes import EpisodeBatch, EpisodeSource
from heedful.evaluation.influence import DelayedInfluence, Influence, Probe, probe_of
from heedful.evaluation.message_bank import SAMPLED_ALTERNATIVES, MessageBank
from heedful.evaluation.signalling import WordCounts
from heedful.runs.findings import Measures
from heedful.team.network import Params
from heedful.xla.devices import unqueued

HORIZON = 8
UNTRAINED_STEPS = 64
FORKS = 16  # in each episode, on average
#: Counterfactual steps of one agent that are spent on each episode.
PROBE_BUDGET = 8000


@unqueued()
def audit(
    source: EpisodeSource,
    params: Params,
    untrained: Params,
    count: int,
    seed: int,
    meanwhile: Callable[[], Any] = lambda: None,
) -> Measures:
    """Measure a team's messages. Matrices have a row and a column for every agent.

    Args:
        source: The game.
        params: The trained weights.
        untrained: New ones, whose influence is the baseline.
        count: The number of episodes.
        seed: Decides the episodes.
        meanwhile: Called while the audit compiles, which leaves Python free.
    """
    player, rng, probe = AuditPlayer(source, seed), np.random.default_rng(seed), probe_of(source)
    team, (params, untrained) = player.team, jax.device_put((params, untrained))
    compiling = player.compile_ahead(params, player.untouched)
    meanwhile()
    wait(compiling)
    bank = MessageBank.record(player, params, team.spec.max_steps)
    influence = Influence(team, probe, params, bank)
    delayed = DelayedInfluence(player, params, bank, HORIZON)
    counts = WordCounts(team) if WordCounts.applies(team) else None
    words = team.method.vocabulary
    alternatives = SAMPLED_ALTERNATIVES if words is None else len(words)
    probes = max(PROBE_BUDGET / (team.spec.agents * team.sizes.senders * alternatives), 4)
    phase = 0.0

    def measure(batch: EpisodeBatch, seen: AuditStep) -> None:
        nonlocal phase
        # Steps are picked at a fixed rate, so that every step of every episode weighs the same.
        phase = phase if batch.time else rng.random()
        if _is_due(batch.time, probes / bank.episode_steps, phase):
            influence.add(batch, rng)
        if source.can_fork and _is_due(batch.time, FORKS / bank.episode_steps, phase):
            delayed.add(batch, seen, rng)
        if counts:
            counts.add(batch, seen)

    members, names = np.flatnonzero(team.is_member), source.game.world.agent_names
    with player.side_by_side() as start:
        ablations = Ablations(player, params, bank, count, start)
        if len(members) <= SMALL_TEAM:  # so all of them will be tried, and can begin now
            ablations.try_alone(members.tolist())
        intact = player.scores(params, count, on_step=measure)
        by_sender = np.array(influence.matrix).sum(0)[members]
        ablations.try_alone(members[np.argsort(-by_sender, kind="stable")[:SMALL_TEAM]].tolist())
        baseline = _baseline(player, probe, untrained, count, min(probes, 8), rng)
        dependence = ablations.dependence(intact)
    return {
        "agents": list(names),
        "team": [names[member] for member in members],
        "is_silent": not (team.payload_size or bank.said.sent.any()),
        "episodes": count,
        "score": float(intact.mean()),
        "influence": influence.matrix,
        "attention_manipulation": influence.manipulation,
        "goals": influence.goals,
        "samples": influence.samples,
        "mean_influence": influence.mean,
        "untrained_influence": baseline,
        "delayed_influence": delayed.by_lag if source.can_fork else None,
        "faithfulness": influence.faithfulness,
        "signalling": counts.measures() if counts else None,
        "dependence": dependence,
        "skipped": _skipped(source),
    }


def _baseline(
    player: AuditPlayer,
    probe: Probe,
    untrained: Params,
    count: int,
    probes: float,
    rng: np.random.Generator,
) -> float:
    bank = MessageBank.record(player, untrained, UNTRAINED_STEPS)
    influence = Influence(player.team, probe, untrained, bank)
    for batch, _ in islice(player.play(untrained, next(player.starts(count))), UNTRAINED_STEPS):
        if _is_due(batch.time, probes / bank.episode_steps, phase=0):
            influence.add(batch, rng)
    return influence.mean


def _skipped(source: EpisodeSource) -> dict[str, str]:
    team, skipped = source.game.team, {}
    if team.is_member.sum() > SMALL_TEAM:
        skipped["dependence_on_other_senders"] = (
            f"only the {SMALL_TEAM} most influential are tried alone"
        )
    if not source.can_fork:
        skipped["delayed_influence"] = "a PettingZoo environment cannot be forked in mid-episode"
    if team.method.discrete_bits and not team.spec.is_plain:
        skipped["signalling"] = "it needs each action to be one discrete choice"
    return skipped


def _is_due(time: int, rate: float, phase: float) -> bool:
    """Steps by the golden ratio spread evenly, and fall in with no rhythm that a world has."""
    return (phase + time * 0.6180339887) % 1 < rate
