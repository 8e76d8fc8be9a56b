"""Was communication worth having? The gain over teams trained silent on the same budget."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from heedful.config.parsing import Flat
from heedful.config.registry import Name
from heedful.evaluation import intervals
from heedful.limits import UsageError, listed
from heedful.runs.findings import Benefit
from heedful.runs.folder import RunFolder, comparison_record
from heedful.runs.records import Record

SHARED_SETTINGS = ("train.steps", "train.greedy", "train.team")


def benefit(run: Path, silent: Sequence[Path]) -> Benefit | None:
    """Compare a run with the silent runs given or else, inside a comparison, with its own."""
    (own, siblings), record = _relatives(run), RunFolder(run).record()
    if is_named := bool(silent):
        silent = tried = list(dict.fromkeys(path.resolve() for path in silent))
        for path in silent:
            if reason := _unfit(path, record):
                raise UsageError(f"{path} is no silent match for {run}: {reason}.")
    else:
        matches = [([path for path in row if not _unfit(path, record)], row) for row in siblings]
        # Where silent teams were trained in several ways, the best of them is the one to beat.
        silent, tried = max(
            (match for match in matches if match[0]),
            key=lambda match: np.mean(_scores(match[0])),
            default=([], []),
        )
    if (result := RunFolder(run).result()) and result.get("stopped_early"):
        if is_named:
            raise UsageError(
                f"{run} was stopped early, so it had a smaller budget than the others."
            )
        return None
    ours, theirs = _scores(own), _scores(silent)
    if not ours or not theirs or record.is_silent_control:
        return None
    memories = {RunFolder(path).record().settings.model.memory for path in silent}
    return {
        "gain": float(np.mean(ours) - np.mean(theirs)),
        "ci": intervals.of_difference(ours, theirs),
        "scores": ours,
        "silent_scores": theirs,
        "steps": record.settings.train.steps + (record.earlier_steps or 0),
        "silent_memory": "none" not in memories,
        "missing_seeds": len(own) + len(tried) - len(ours) - len(theirs),
    }


def _relatives(run: Path) -> tuple[list[Path], list[list[Path]]]:
    """The seeds of this run's row in its comparison, and those of every row."""
    folder = RunFolder(run).comparison
    if folder is None:
        return [run], []
    rows = comparison_record(folder).rows
    paths = [[folder / path for path in row.runs] for row in rows]
    return next((runs for runs in paths if run.resolve() in runs), [run]), paths


def _terms(record: Record, knows_code: bool) -> Flat:
    """What two runs must share for their scores to be compared."""
    flat = record.recipe.flat()
    terms = {key: v for key, v in flat.items() if key.startswith("world") or key in SHARED_SETTINGS}
    if knows_code:  # so that it does not matter by what path the code was named
        terms["world"] = Name.of(record.world).attribute
    earlier = record.earlier_steps
    return terms | {
        "world's version": record.world_version,
        "count of steps before train.start_from": flat["train.start_from"]
        if earlier is None
        else earlier,
    }


def _unfit(path: Path, ours: Record) -> str | None:
    folder = RunFolder(path)
    if not folder.is_finished:
        return "it is not a finished run"
    record = folder.record()
    if not record.is_silent_control:
        return f"its method is {record.method}, not il or another that learns in silence"
    readings = {each.fingerprint and each.fingerprint.reading for each in (record, ours)}
    knows_code = len(readings) == 1 and None not in readings
    theirs, terms = _terms(record, knows_code), _terms(ours, knows_code)
    for key in terms | theirs:
        if terms.get(key) != theirs.get(key):
            return f"its {key} is {theirs.get(key)}, not {terms.get(key)}"
    if record.fingerprint and ours.fingerprint:
        changes = record.fingerprint.changes(ours.fingerprint, ["world"])
        return f"its world differs in {listed(changes)}" if changes else None
    return None


def _scores(runs: Sequence[Path]) -> list[float]:
    finished = (folder for folder in map(RunFolder, runs) if folder.is_finished)
    return [result["score"] for folder in finished if (result := folder.result())]
