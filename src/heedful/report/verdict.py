"""An audit in a few plain sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from heedful.report.tables import interval, number
from heedful.runs.replays import NOTICEABLE_NATS

Audit = dict[str, Any]
FEW_SAMPLES = 100


def sentences(audit: Audit) -> list[str]:
    return [*_who_moves_whom(audit), *_need(audit), _benefit(audit), *_limits(audit)]


def _who_moves_whom(audit: Audit) -> Iterator[str]:
    influence, agents = np.array(audit["influence"]), audit["agents"]
    floor = max(NOTICEABLE_NATS, 2 * audit["untrained_influence"])
    moved, pairs = (influence > floor).sum(), np.count_nonzero(audit["samples"]["linked"])
    if moved:
        receiver, sender = np.unravel_index(influence.argmax(), influence.shape)
        yield (
            f"Messages move the listener on {moved} of {pairs} links. {agents[sender]} moves"
            f" {agents[receiver]} most, by {influence.max():.2g} nats a step; in an untrained"
            f" team the mean is {audit['untrained_influence']:.1g}."
        )
    else:
        yield "No agent's next action moves noticeably with another's message."
    delayed = [nats or 0 for nats in audit["delayed_influence"] or [0]]
    if (lag := int(np.argmax(delayed))) and delayed[lag] > max(floor, 2 * delayed[0]):
        yield f"A changed message has its greatest effect {lag} step{'s' * (lag > 1)} later."
    if goals := audit["goals"]:
        raised = np.array(audit["samples"]["raised"])
        with_, without = (
            np.average(goals[key], weights=raised) for key in ("with_message", "without")
        )
        yield (
            f"With a message, a listener pursues the sender's goal with chance {with_:.0%};"
            f" with another, {without:.0%}."
        )


def _need(audit: Audit) -> Iterator[str]:
    mute, shuffle = (audit["dependence"][way] for way in ("mute", "shuffle"))
    costs = (
        f"muting them costs {_amount(mute, 'loss')} and shuffling them {_amount(shuffle, 'loss')}"
    )
    costs += f", from a score of {number(audit['score'])}."
    if _is_positive(mute) and _is_positive(shuffle):
        yield f"The team needs its messages: {costs}"
    elif _is_positive(mute):
        yield f"The team needs to hear something, but what is said may not matter: {costs}"
    elif _is_positive(shuffle):
        yield f"Wrong messages mislead the team, but it shows no need of the right ones: {costs}"
    else:
        yield f"The team shows no need of its messages: {costs}"
    senders = zip(audit["agents"], audit["dependence"]["senders"], strict=True)
    needed = [name for name, lost in senders if lost and all(map(_is_positive, lost.values()))]
    if 0 < len(needed) < len(audit["agents"]):
        yield f"Taken one at a time, it needs those of {', '.join(needed)}."


def _benefit(audit: Audit) -> str:
    benefit = audit["benefit"]
    if benefit is None:
        return (
            "Whether talking beats silence is unknown: a team can need its messages and still do"
            " worse than one trained without them. Pass --silent, or audit a run in a comparison."
        )
    gain = _amount(benefit, "gain")
    if benefit["ci"] is None:
        return f"The gain over silence is {gain}, but one silent seed cannot tell that from luck."
    if _is_positive(benefit):
        return f"Talking beats training in silence, by {gain}."
    if benefit["ci"][1] < 0:
        return f"Teams trained in silence do better: the gain is {gain}."
    return f"These seeds cannot tell talking from training in silence: the gain is {gain}."


def _limits(audit: Audit) -> Iterator[str]:
    if audit["benefit"] and audit["benefit"]["ci"] and len(audit["benefit"]["scores"]) == 1:
        yield "That interval assumes that this method's seeds vary as much as the silent ones."
    linked, raised = (np.array(audit["samples"][name]) for name in ("linked", "raised"))
    if audit["attention_manipulation"] and (few := ((raised < FEW_SAMPLES) & (linked > 0)).sum()):
        links = f"{few} link{'s' * int(few > 1)}"
        yield f"On {links}, attention manipulation rests on under {FEW_SAMPLES} messages."
    for measure, reason in audit["skipped"].items():
        yield f"{measure.replace('_', ' ').capitalize()} was skipped: {reason}."
    yield "Influence and dependence describe this team alone. Other seeds may differ."


def _is_positive(finding: dict[str, Any]) -> bool:
    return finding["ci"] is not None and finding["ci"][0] > 0


def _amount(finding: dict[str, Any], key: str) -> str:
    return number(finding[key]) + (f" ({interval(finding['ci'])})" if finding["ci"] else "")
