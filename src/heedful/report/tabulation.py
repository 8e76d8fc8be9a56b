"""Gathers the results in a folder into a table. A lone run is a comparison with one row."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from heedful.evaluation import intervals
from heedful.limits import UsageError
from heedful.runs.findings import ComparisonTable, Failure, TableRow
from heedful.runs.folder import COMPARISON, RECORD, RunFolder, comparison_record
from heedful.runs.records import ComparisonRecord, ComparisonRow


def table_of(folder: Path) -> ComparisonTable:
    """Tabulate what a comparison or a run holds so far: each row's results and failures.

    Raises:
        UsageError: If the folder is neither.
    """
    record = _record(folder)
    return {
        "format": record.format,
        "world": record.world,
        "seeds": record.seeds,
        "command": record.command,
        "rows": [_row(folder, planned, record.seeds) for planned in record.rows],
    }


def _record(folder: Path) -> ComparisonRecord:
    if (folder / COMPARISON).is_file():
        return comparison_record(folder)
    if not (folder / RECORD).is_file():
        raise UsageError(f"{folder} is neither a run nor a comparison.")
    run = RunFolder(folder).record()
    return ComparisonRecord(
        format=run.format,
        world=run.world,
        seeds=[run.seed],
        command=run.command,
        rows=[ComparisonRow(method=run.method, settings={}, runs=["."])],
        plan=[run],
    )


def _row(folder: Path, planned: ComparisonRow, seeds: list[int]) -> TableRow:
    runs = [RunFolder(folder / run) for run in planned.runs]
    failures: list[Failure] = [
        {"seed": seed, "error": error}
        for seed, run in zip(seeds, runs, strict=True)
        if (error := run.failure())
    ]
    results = [run.final_result() for run in runs]
    done = [result for result in results if result]
    scores = [result["score"] for result in done]
    seed_metrics = _by_name([result["metrics"] for result in done])
    agent_scores = _by_name([result.get("agent_scores", {}) for result in done])
    return {
        "method": planned.method,
        "label": planned.label,
        "settings": planned.settings,
        "runs": planned.runs,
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
        "failures": failures,
    }


def _by_name(seeds: Sequence[Mapping[str, float | None]]) -> dict[str, list[float | None]]:
    """Each seed's value, for the names that all of them have."""
    if not seeds:
        return {}
    shared = (name for name in seeds[0] if all(name in values for values in seeds))
    return {name: [values[name] for values in seeds] for name in shared}


def _mean(values: Sequence[float | None]) -> float | None:
    """None if any is, since a mean of the rest would not be over the same seeds as the score."""
    return float(np.mean(np.array(values))) if values and None not in values else None
