"""What a folder holds so far, as one table. A lone run is a comparison with one row."""

from pathlib import Path
from typing import Any

import numpy as np

from heedful import intervals
from heedful.limits import UsageError
from heedful.report.tables import Table
from heedful.runs.files import read_json
from heedful.runs.folder import COMPARISON, RECORD, RunFolder


def table_of(folder: Path) -> Table:
    if (folder / COMPARISON).is_file():
        plan = {key: v for key, v in read_json(folder / COMPARISON).items() if key != "plan"}
    elif (folder / RECORD).is_file():
        record = RunFolder(folder).record()
        rows = [{"method": record.method, "settings": {}, "runs": ["."]}]
        plan = {"world": record.world, "seeds": [record.seed], "rows": rows}
        plan["command"] = record.command
    else:
        raise UsageError(f"{folder} is neither a run nor a comparison.")
    return plan | {"rows": [row | _summary(folder, row["runs"]) for row in plan["rows"]]}


def _summary(folder: Path, runs: list[str]) -> dict[str, Any]:
    """Over the seeds that have finished. One that has not has a score of None."""
    results = [RunFolder(folder / run).read("result") for run in runs]
    done = [result for result in results if result]
    scores = [result["score"] for result in done]
    names = (
        [name for name in done[0]["metrics"] if all(name in r["metrics"] for r in done)]
        if done
        else []
    )
    seed_metrics = {name: [result["metrics"][name] for result in done] for name in names}
    return {
        "score": _mean(scores),
        "ci": intervals.of_mean(scores),
        "seed_scores": [result and result["score"] for result in results],
        "metrics": {name: _mean(values) for name, values in seed_metrics.items()},
        "seed_metrics": seed_metrics,
        "bits_per_step": _mean([result["bits_per_step"] or 0 for result in done]),
        "steps_per_second": _mean([result["steps_per_second"] for result in done]),
    }


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None
