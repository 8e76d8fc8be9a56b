"""Puts an audit into a few plain sentences."""

from collections.abc import Iterator

import numpy as np

from heedful.report import links, scores
from heedful.report.numbers import counted, interval, nats, number, width
from heedful.runs.findings import Audit, Benefit, Goals, Interval, Loss

FEW_SAMPLES = 100


def sentences(audit: Audit) -> list[str]:
    """Say what an audit found, and how far that can be trusted. Its `sentences` are not read."""
    found = [*_changed_code(audit)]
    if audit["is_silent"]:
        found.append("This team is silent, so it has no messages to audit.")
        return [*found, scores.CANCEL] if audit["scores_cancel"] else found
    found += _who_moves_whom(audit)
    if audit["scores_cancel"]:  # dependence and benefit are both read from the score
        found.append(f"The score cannot show whether the team needs its messages. {scores.CANCEL}")
    else:
        found += [*_dependence(audit), *_benefit(audit)]
    return [*found, *_limits(audit)]


def _changed_code(audit: Audit) -> Iterator[str]:
    if names := audit["code_differs"]:
        yield (
            f"The code differs from what this team was trained with: {', '.join(names)}."
            " These findings are for the code as it was at the audit."
        )


def _who_moves_whom(audit: Audit) -> Iterator[str]:
    influence = links.within_team(audit, audit["influence"])
    agents, least = links.members(audit), links.influence_threshold(audit)
    if moved := np.count_nonzero(influence > least):
        pairs = int(np.count_nonzero(links.within_team(audit, audit["samples"]["linked"])))
        receiver, sender = np.unravel_index(influence.argmax(), influence.shape)
        yield (
            f"Messages move the listener on {moved:,} of {counted(pairs, 'link')}, counting those"
            f" over {nats(least)} nats a step. {agents[sender]} moves {agents[receiver]} most, by"
            f" {nats(influence.max())}; in an untrained team the mean is"
            f" {nats(audit['untrained_influence'])}."
        )
    else:
        yield "No agent's next action moves noticeably with another's message."
    delayed = [float(value or 0) for value in audit["delayed_influence"] or [0]]
    if (lag := int(np.argmax(delayed))) and delayed[lag] > max(least, 2 * delayed[0]):
        yield f"A changed message has its greatest effect {counted(lag, 'step')} later."
    if audit["goals"]:
        yield _goals(audit, audit["goals"])


def _goals(audit: Audit, goals: Goals) -> str:
    """Describe one pair, since a mean over pairs that differ describes none of them."""
    with_ = links.within_team(audit, goals["with_message"])
    without = links.within_team(audit, goals["without"])
    raised, agents = links.within_team(audit, audit["samples"]["raised"]), links.members(audit)
    change = np.where(raised > 0, np.abs(with_ - without), 0)
    is_changed = change > 0.01  # so the two percentages differ
    if not is_changed.any():
        return "No message changes a listener's chance of pursuing the sender's goal."
    is_sure = is_changed & (raised >= FEW_SAMPLES)
    best = np.where(is_sure, change, 0) if is_sure.any() else change
    pair = np.unravel_index(best.argmax(), best.shape)
    receiver, sender = (agents[index] for index in pair)
    return (
        f"{sender} moves {receiver}'s goal most: with its message, {receiver} pursues {sender}'s"
        f" goal with chance {with_[pair]:.0%}; with another, {without[pair]:.0%}."
    )


def _dependence(audit: Audit) -> Iterator[str]:
    dependence = audit["dependence"]
    mute, shuffle = dependence["mute"], dependence["shuffle"]
    costs = f"muting them costs {_cost(mute)} and shuffling them {_cost(shuffle)}"
    costs += f", from a score of {number(audit['score'])}."
    if _is_positive(mute["ci"]) and _is_positive(shuffle["ci"]):
        yield f"The team needs its messages: {costs}"
    elif _is_positive(mute["ci"]):
        yield f"The team needs to hear something, but what is said may not matter: {costs}"
    elif _is_positive(shuffle["ci"]):
        yield f"Wrong messages mislead the team, but it shows no need of the right ones: {costs}"
    else:
        yield f"The team shows no need of its messages: {costs}"
    senders = zip(links.members(audit), links.of_members(audit, dependence["senders"]), strict=True)
    needed = [
        name
        for name, lost in senders
        if lost and _is_positive(lost["mute"]["ci"]) and _is_positive(lost["shuffle"]["ci"])
    ]
    if 0 < len(needed) < len(links.members(audit)):
        yield f"Taken one at a time, it needs those of {', '.join(needed)}."


def _benefit(audit: Audit) -> Iterator[str]:
    benefit = audit["benefit"]
    if benefit is None:
        yield (
            "Whether talking beats silence is unknown: a team can need its messages and still do"
            " worse than one trained without them. Pass --silent, or audit a run in a comparison."
        )
        return
    yield " ".join([_gain(benefit), *_caveats(benefit)])
    if benefit["ci"] and len(benefit["scores"]) == 1:
        yield "That interval assumes that this method's seeds vary as much as the silent ones."


def _gain(benefit: Benefit) -> str:
    gain = _amount(benefit["gain"], benefit["ci"])
    if benefit.get("steps"):
        gain += f" after {counted(benefit['steps'], 'step')} of training each"
    if benefit["ci"] is None:
        return f"The gain over silence is {gain}, but one silent seed cannot tell that from luck."
    if _is_positive(benefit["ci"]):
        return f"Talking beats training in silence, by {gain}."
    if benefit["ci"][1] < 0:
        return f"Teams trained in silence do better: the gain is {gain}."
    return f"These seeds cannot tell talking from training in silence: the gain is {gain}."


def _caveats(benefit: Benefit) -> Iterator[str]:
    if benefit.get("silent_memory") is False:
        yield "The silent team had no memory, and one with memory might do better."
    if missing := benefit.get("missing_seeds"):
        yield f"This leaves out {counted(missing, 'run')} that failed or did not finish."


def _limits(audit: Audit) -> Iterator[str]:
    linked = links.within_team(audit, audit["samples"]["linked"])
    raised = links.within_team(audit, audit["samples"]["raised"])
    few = int(np.count_nonzero((raised < FEW_SAMPLES) & (linked > 0)))
    if audit["attention_manipulation"] and few:
        where = counted(few, "link")
        yield f"On {where}, attention manipulation rests on under {FEW_SAMPLES} messages."
    for measure, reason in audit["skipped"].items():
        yield f"{measure.replace('_', ' ').capitalize()} was skipped: {reason}."
    yield "Influence and dependence describe this team alone. Other seeds may differ."


def _is_positive(ci: Interval) -> bool:
    return ci is not None and ci[0] > 0


def _cost(lost: Loss) -> str:
    return _amount(lost["loss"], lost["ci"])


def _amount(value: float, ci: Interval) -> str:
    amount = number(value, width(ci))
    return f"{amount} ({interval(ci)})" if ci else amount
