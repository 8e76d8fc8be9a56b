"""A comparison in marl-eval's format: environment > task > algorithm > run > step.

marl-eval stacks it all into arrays. So every algorithm needs the same runs by name, and every run
the same steps and metrics. It lowers the case of each name, and places a step by its position.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from heedful.report import names
from heedful.report.tables import label
from heedful.runs.files import write_json
from heedful.runs.findings import ComparisonTable, LogRow
from heedful.runs.folder import RunFolder


class _Point(NamedTuple):
    steps: int
    score: float
    metrics: dict[str, float | None]


class _Run(NamedTuple):
    points: list[_Point]
    result: _Point


def write(path: Path, folder: Path, table: ComparisonTable) -> None:
    """Write a file for marl-eval, with all that a comparison's finished runs have in common."""
    rows = _same_runs(_finished(folder, table))
    every = [run for runs in rows.values() for run in runs.values()]
    aligned = _same_steps([run.points for run in every]) if every else []
    metrics = _same_metrics([*(p for each in aligned for p in each), *(r.result for r in every)])

    def lists(point: _Point) -> dict[str, list[float | None]]:
        own = {title: [point.metrics[name]] for name, title in metrics.items()}
        return own | {"return": [point.score]}

    def steps(points: list[_Point], result: _Point) -> dict[str, Any]:
        each = {f"step_{n}": {"step_count": p.steps} | lists(p) for n, p in enumerate(points, 1)}
        return each | {"absolute_metrics": lists(result)}

    in_turn = iter(aligned)
    algorithms = {
        title: {name: steps(next(in_turn), run.result) for name, run in runs.items()}
        for title, runs in rows.items()
    }
    write_json(path, {"heedful": {table["world"]: algorithms}})


def _finished(folder: Path, table: ComparisonTable) -> dict[str, dict[int, _Run]]:
    """By row and seed, the runs that have both a result and a curve."""
    titles = _unique(label(row).replace(",", ";") for row in table["rows"])
    found = []
    for title, row in zip(titles, table["rows"], strict=True):
        for seed, path in zip(table["seeds"], row["runs"], strict=True):
            run = RunFolder(folder / path)
            if (result := run.final_result()) and (log := run.log()):
                found.append((title, seed, log, result))
    is_evaluated = all(any("eval" in line for line in log) for _, _, log, _ in found)
    rows: dict[str, dict[int, _Run]] = {}
    for title, seed, log, result in found:
        if points := _points(log, is_evaluated):
            final = _Point(result["steps"], result["score"], result["metrics"])
            rows.setdefault(title, {})[seed] = _Run(points, final)
    return rows


def _points(log: list[LogRow], is_evaluated: bool) -> list[_Point]:
    """A run's curve: from its evaluations, or else from its training episodes."""
    points = []
    for line in log:
        source = line.get("eval") if is_evaluated else line
        if source is not None and source["score"] is not None:
            points.append(_Point(line["steps"], source["score"], source["metrics"]))
    return points


def _same_runs(rows: dict[str, dict[int, _Run]]) -> dict[str, dict[str, _Run]]:
    """Equally many runs in each row, named by their seeds if those are the same in every row."""
    fewest: dict[int, _Run] = min(rows.values(), key=len, default={})
    if all(fewest.keys() <= runs.keys() for runs in rows.values()):
        return {title: {f"seed_{s}": runs[s] for s in fewest} for title, runs in rows.items()}
    return {
        title: {f"run_{n}": run for n, run in enumerate([*runs.values()][: len(fewest)], 1)}
        for title, runs in rows.items()
    }


def _same_steps(curves: list[list[_Point]]) -> list[list[_Point]]:
    """Each curve's points nearest to the sparsest one's, over the steps that all of them span."""
    steps = [np.array([point.steps for point in curve]) for curve in curves]

    def nearest(own: np.ndarray, step: int | np.integer) -> int:
        return int(np.abs(own - step).argmin())

    last = min(own[-1] for own in steps)
    first = min(max(own[0] for own in steps), last)
    grid = min((own[nearest(own, first) : nearest(own, last) + 1] for own in steps), key=len)
    chosen: list[list[int]] = []
    for step in grid:
        indices = [nearest(own, step) for own in steps]
        if not chosen or np.greater(indices, chosen[-1]).all():  # no point serves twice
            chosen.append(indices)
    return [[curve[indices[run]] for indices in chosen] for run, curve in enumerate(curves)]


def _same_metrics(points: list[_Point]) -> dict[str, str]:
    """The title of each metric that has a value at every point."""
    each = [point.metrics for point in points] or [{}]
    shared = [name for name in each[0] if all(own.get(name) is not None for own in each)]
    # marl-eval adds these beside each metric.
    derived = {
        prefix + name.lower()
        for name in ["return", *shared]
        for prefix in ("mean_", "norm_", "mean_norm_")
    }
    titles = names.of_metrics(shared, lambda n: names.is_reserved(n) or n.lower() in derived)
    # It takes any name that contains "step_count" for the count of steps.
    safe = (re.sub("(?i)(step)_(count)", r"\1-\2", title) for title in titles.values())
    return dict(zip(shared, _unique(safe), strict=True))


def _unique(titles: Iterable[str]) -> list[str]:
    """Numbered, where two would be the same in lower case."""
    found: dict[str, str] = {}
    for title in titles:
        own, count = title, 1
        while own.lower() in found:
            count += 1
            own = f"{title} ({count})"
        found[own.lower()] = own
    return list(found.values())
