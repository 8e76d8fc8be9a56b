"""How far a run has come, and so whether its audit and its replay show the final team."""

from pathlib import Path
from typing import NamedTuple

from heedful.runs.findings import Audit
from heedful.runs.folder import RunFolder


class Stage(NamedTuple):
    """When in training an audit or a replay was made."""

    steps: int | None  # None if that is unknown
    doubt: str | None  # why it is not final, if it is not

    @property
    def title(self) -> str:
        """The stage as a phrase for a heading, such as "at training step 400, not final"."""
        when = "at an unknown step" if self.steps is None else f"at training step {self.steps:,}"
        return f"{when}, not final" if self.doubt else when


def of_step(run: RunFolder, steps: int | None) -> Stage:
    """Find the stage of something made from a run's weights at `steps`, or at an unknown step."""
    finished = run.final_result()
    if steps is None:
        return Stage(None, "training may have gone on since")
    # The result also counts, since a finished run's checkpoints can be deleted.
    latest = max(run.steps, finished["steps"] if finished else 0)
    if steps != latest and (latest or finished):
        return Stage(steps, f"the run was unfinished, and is now at step {latest:,}")
    if finished is None:
        return Stage(steps, "the run failed" if run.failure() else "the run is unfinished")
    return Stage(steps, None)


def of_audit(run: RunFolder, audit: Audit) -> Stage:
    """Find the stage at which a run's stored audit was made.

    One by release 0.1.0 names no step. It counts as final if it was written after the result.
    """
    steps, finished = audit["trained_steps"], run.final_result()
    if steps is None and finished and _written_at(run.audit_file) >= _written_at(run.result_file):
        steps = finished["steps"]
    return of_step(run, steps)


def _written_at(file: Path) -> int:
    return file.stat().st_mtime_ns
