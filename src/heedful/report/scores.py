"""What a summed score hides: how it is shared among the agents."""

import math
import statistics

from heedful.report.numbers import numbers
from heedful.runs.findings import Evaluation, TableRow

MOST_LISTED = 8
CANCEL = (
    "The agents' rewards cancel out, so the summed score is 0 whatever they do."
    " Set train.team to the agents of one side, and train again."
)


def shown(value: float | None, source: Evaluation | TableRow) -> float | None:
    """Give a score or its spread for display: exactly 0 if the returns in its `source` cancel."""
    return 0.0 if value and source.get("scores_cancel") else value


def by_agent(result: Evaluation | TableRow) -> str | None:
    """Describe the agents' scores in a line, or give None if each has an equal share."""
    scores = {k: v for k, v in result.get("agent_scores", {}).items() if v is not None}
    if not scores or result["score"] is None:
        return None
    share = result["score"] / len(scores)
    if all(math.isclose(score, share, rel_tol=1e-6) for score in scores.values()):
        return None
    if len(scores) <= MOST_LISTED:
        texts = numbers(list(scores.values()))
        return ", ".join(f"{name}: {text}" for name, text in zip(scores, texts, strict=True))
    worst, best = min(scores, key=scores.__getitem__), max(scores, key=scores.__getitem__)
    low, median, high = numbers([scores[worst], statistics.median(scores.values()), scores[best]])
    return f"from {low} ({worst}) to {high} ({best}), median {median}, over {len(scores):,} agents"
