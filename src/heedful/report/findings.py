"""What a folder holds so far, as one table. A lone run is a comparison with one row."""

from pathlib import Path
from typing import Any

import numpy as np

from heedful.evaluation import intervals
from heedful.limits import UsageError
from heedful.report import stages
from heedful.report.tables import Table
from heedful.runs.folder import COMPARISON, RECORD, RunFolder, comparison_record


def table_of(folder: Path) -> Table:
    """The plan of a comparison or a run, with each row's results and failures added."""
    if (folder / COMPARISON).is_file():
        plan = comparison_record(folder).model_dump(exclude={"plan"})
    elif (folder / RECORD).is_file():
        record = RunFolder(folder).record()
        rows = [{"method": record.method, "settings": {}, "runs": ["."]}]
        plan = {"world": record.world, "seeds": [record.seed], "rows": rows}
        plan["command"] = record.command
    else:
        raise UsageError(f"{folder} is neither a run nor a comparison.")
    rows = []
    for row in plan["rows"]:
        runs = [RunFolder(folder / run) for run in row["runs"]]
        failures = [
            {"seed": seed, "error": error}
            for seed, run in zip(plan["seeds"], runs, strict=True)
            if (error := stages.failure(run))
        ]
        rows.append(row | _summary(list(map(stages.result, runs))) | {"failures": failures})
    return plan | {"rows": rows}


def _summary(results: list[dict[str, Any] | None]) -> dict[str, Any]:
    """Over the seeds that have finished. One that has not has a score of None."""
    done = [result for result in results if result]
    scores = [result["score"] for result in done]
    seed_metrics, agent_scores = _by_name(done, "metrics"), _by_name(done, "agent_scores")
    return {
        "score": _mean(scores),
        "ci": intervals.of_mean(scores),
        "seed_scores": [result["score"] if result else None for result in results],
        "score_std": _mean([result["score_std"] for result in done]),
        "episodes": min((result["episodes"] for result in done), default=None),
        "agent_scores": {name: _mean(values) for name, values in agent_scores.items()},
        "scores_cancel": bool(done) and all(result.get("scores_cancel") for result in done),
        "metrics": {name: _mean(values) for name, values in seed_metrics.items()},
        "seed_metrics": seed_metrics,
        "bits_per_step": _mean([result["bits_per_step"] or 0 for result in done]),
        "steps_per_second": _mean([result["steps_per_second"] for result in done]),
    }


def _by_name(results: list[dict[str, Any]], field: str) -> dict[str, list[float | None]]:
    """Each result's value, for the names that all of them have."""
    each = [result.get(field) or {} for result in results] or [{}]
    shared = (name for name in each[0] if all(name in own for own in each))
    return {name: [own[name] for own in each] for name in shared}


def _mean(values: list[Any]) -> float | None:
    """None if any is, since a mean of the rest would not be over the same seeds as the score."""
    return float(np.mean(values)) if values and None not in values else None
