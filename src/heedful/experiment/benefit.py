"""Was communication worth having? The gain over teams trained silent on the same budget."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from heedful import intervals
from heedful.limits import UsageError
from heedful.runs.files import read_json
from heedful.runs.folder import COMPARISON, RunFolder
from heedful.sources import Flat

SILENT = "il"


def benefit(run: Path, silent: Sequence[Path]) -> dict[str, Any] | None:
    """Against the runs given or else, inside a comparison, against its silent runs."""
    own, siblings = _relatives(run)
    if silent:
        silent = list(dict.fromkeys(path.resolve() for path in silent))
        for path in silent:
            if reason := _unfit(path, _terms(run)):
                raise UsageError(f"{path} is no silent match for {run}: {reason}.")
    else:
        matches = ([path for path in row if not _unfit(path, _terms(run))] for row in siblings)
        # Where silent teams were trained in several ways, the best of them is the one to beat.
        silent = max(filter(None, matches), key=lambda row: np.mean(_scores(row)), default=[])
    ours, theirs = _scores(own), _scores(silent)
    if not ours or not theirs or RunFolder(run).record().method == SILENT:
        return None
    return {
        "gain": float(np.mean(ours) - np.mean(theirs)),
        "ci": intervals.of_difference(ours, theirs),
        "scores": ours,
        "silent_scores": theirs,
    }


def _relatives(run: Path) -> tuple[list[Path], list[list[Path]]]:
    """The seeds of this run's row in its comparison, and those of each silent row."""
    folder = RunFolder(run).comparison
    if folder is None:
        return [run], []
    rows = read_json(folder / COMPARISON)["rows"]
    paths = [(row["method"], [folder / path for path in row["runs"]]) for row in rows]
    own = next((runs for _, runs in paths if run.resolve() in runs), [run])
    return own, [runs for method, runs in paths if method == SILENT]


def _terms(run: Path) -> Flat:
    """What two runs must share for their scores to be compared."""
    flat = RunFolder(run).record().recipe.flat()
    return {key: v for key, v in flat.items() if key.startswith("world") or key == "train.steps"}


def _unfit(path: Path, terms: Flat) -> str | None:
    folder = RunFolder(path)
    if folder.read("result") is None:
        return "it is not a finished run"
    if folder.record().method != SILENT:
        return f"its method is {folder.record().method}, not {SILENT}"
    theirs = _terms(path)
    different = (key for key in terms | theirs if terms.get(key) != theirs.get(key))
    return next(
        (f"its {key} is {theirs.get(key)}, not {terms.get(key)}" for key in different), None
    )


def _scores(runs: Sequence[Path]) -> list[float]:
    return [result["score"] for path in runs if (result := RunFolder(path).read("result"))]
