"""A comparison in marl-eval's format: environment > task > algorithm > seed > step."""

from pathlib import Path
from typing import Any

from heedful.report.tables import Table, label
from heedful.runs.files import write_json
from heedful.runs.folder import RunFolder


def write(path: Path, folder: Path, table: Table) -> None:
    """It reads steps in file order, and wants as many in each run of an algorithm."""
    algorithms = {}
    for row in table["rows"]:
        runs = [RunFolder(folder / run) for run in row["runs"]]
        logs = [run.log() for run in runs]
        is_evaluated = all(any("eval" in line for line in log) for log in logs)
        # Only the stretches at which every seed has a score.
        scored = [
            lines
            for lines in zip(*logs, strict=False)
            if all(line.get("eval" if is_evaluated else "score") is not None for line in lines)
        ]
        if scored:
            algorithms[label(row)] = {
                f"seed_{seed}": _run([lines[index] for lines in scored], is_evaluated, run)
                for index, (seed, run) in enumerate(zip(table["seeds"], runs, strict=True))
            }
    write_json(path, {"heedful": {table["world"]: algorithms}})


def _run(lines: list[dict[str, Any]], is_evaluated: bool, run: RunFolder) -> dict[str, Any]:
    points = [line["eval"] if is_evaluated else line for line in lines]
    result = run.read("result") or {}
    names = [name for name in result["metrics"] if all(name in p["metrics"] for p in points)]

    def lists(point: dict[str, Any]) -> dict[str, list[float]]:
        return {name: [point["metrics"][name]] for name in names} | {"return": [point["score"]]}

    steps = {
        f"step_{number}": {"step_count": line["steps"]} | lists(point)
        for number, (line, point) in enumerate(zip(lines, points, strict=True), 1)
    }
    return steps | {"absolute_metrics": lists(result)}
