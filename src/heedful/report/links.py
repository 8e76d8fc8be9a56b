"""The team's part of an audit, whose lists and matrices also cover agents outside the team."""

from collections.abc import Sequence

import numpy as np

from heedful.runs.findings import Audit, Matrix
from heedful.runs.threshold import threshold


def members(audit: Audit) -> list[str]:
    """List the agents that use the channel, in the order of the matrices' rows."""
    return of_members(audit, audit["agents"])


def of_members[Entry](audit: Audit, each: Sequence[Entry]) -> list[Entry]:
    """Pick the team's entries from a list that has one for every agent."""
    team = set(audit["team"])
    return [entry for name, entry in zip(audit["agents"], each, strict=True) if name in team]


def within_team(audit: Audit, matrix: Matrix) -> np.ndarray:
    """Cut a matrix down to the team: [receivers, senders], with 0 for a missing value."""
    rows = np.array([of_members(audit, row) for row in of_members(audit, matrix)], float)
    return np.nan_to_num(rows)


def influence_threshold(audit: Audit) -> float:
    """Give the influence, in nats, that a link of this audit must exceed to count."""
    return threshold(within_team(audit, audit["influence"]).max(), audit["untrained_influence"])
