"""A run's folder: its record, log, result and audit. Reading one runs no code that it names."""

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from heedful.limits import UsageError
from heedful.runs import migrations, records
from heedful.runs.files import (
    FAILURE,
    json_text,
    parse_json,
    read_json,
    write_atomically,
    write_json,
)
from heedful.runs.findings import Audit, LogRow, Result
from heedful.runs.records import ComparisonRecord, Record
from heedful.runs.replays import Replay

log = logging.getLogger(__name__)
RECORD, COMPARISON = "run.json", "comparison.json"
CHECKPOINT = f"step-{'[0-9]' * 10}.safetensors"
UNKNOWN_CAUSE = "The cause was not recorded."
#: The methods that were silent when audits did not yet record `is_silent`.
_SILENT_IN_OLD_AUDITS = ("il", "random")


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes the files of one run. The folder need not exist yet."""

    path: Path

    @property
    def checkpoints(self) -> Path:
        """The folder that holds the run's checkpoints."""
        return self.path / "checkpoints"

    @property
    def log_file(self) -> Path:
        """The file that holds a line of JSON for each stretch of training."""
        return self.path / "metrics.jsonl"

    @property
    def result_file(self) -> Path:
        """The file that holds the evaluation at the end of training."""
        return self.path / "result.json"

    @property
    def audit_file(self) -> Path:
        """The file that holds the latest audit."""
        return self.path / "audit.json"

    @property
    def has_record(self) -> bool:
        """Whether a run has begun in this folder."""
        return (self.path / RECORD).is_file()

    def record(self) -> Record:
        """Read what the run was made from, brought up to the present format.

        Raises:
            UsageError: If the folder is not a run, or its record is damaged or too new.
        """
        if not self.path.exists():
            raise UsageError(f"There is no folder {self.path}.")
        if not self.has_record:
            inner = next(self.path.glob(f"*/*/{RECORD}"), None)
            hint = f" Name one of the runs inside it, such as {inner.parent}." if inner else ""
            raise UsageError(f"{self.path} is not a run: it has no {RECORD}.{hint}")
        return records.read(self.path / RECORD, Record, migrations.RUN)

    def write_record(self, record: Record) -> None:
        """Store what the run is made from."""
        write_json(self.path / RECORD, record.model_dump(mode="json"))

    @property
    def steps(self) -> int:
        """How far training has come: to the newest checkpoint or, without any, to the result."""
        steps = [int(path.stem.removeprefix("step-")) for path in self.checkpoints.glob(CHECKPOINT)]
        if steps:
            return max(steps)
        result = self.result()
        return result["steps"] if result else 0

    def log(self) -> list[LogRow]:
        """Read the log's rows, without any that is damaged or was cut off as it was written."""
        lines = self.log_file.read_bytes().split(b"\n")[:-1] if self.log_file.exists() else []
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    _validate(LogRow, row := parse_json(line))
                    rows.append(row)
            except ValueError:
                _warn_once(f"Line {number} of {self.log_file} is damaged, so it is passed over.")
        return rows

    def append_to_log(self, row: LogRow) -> None:
        """Add a row to the end of the log."""
        with self.log_file.open("a", encoding="utf-8") as file:
            file.write(json_text(row) + "\n")

    def rewind(self, steps: int) -> None:
        """Prepare to resume from `steps`, by dropping the result and the log's later rows."""
        self.result_file.unlink(missing_ok=True)
        rows = [json_text(row) + "\n" for row in self.log() if row["steps"] <= steps]
        write_atomically(self.log_file, "".join(rows))

    def replay(self) -> Replay | None:
        """Read the recorded episode. It is None if absent, or if training has gone on since."""
        replay = Replay.of(self.path)
        return replay if replay and replay.about["trained_steps"] == self.steps else None

    @property
    def comparison(self) -> Path | None:
        """The folder of the comparison that this run is part of, if any."""
        folder = self.path.resolve().parent.parent
        return folder if (folder / COMPARISON).is_file() else None

    def result(self) -> Result | None:
        """Read the evaluation at the end of training. It is None if absent or damaged."""
        return cast(Result | None, _read(self.result_file, Result))

    def write_result(self, result: Result) -> None:
        """Store the evaluation at the end of training, which marks the run as finished."""
        write_json(self.result_file, result)

    @property
    def is_finished(self) -> bool:
        """Whether the run has a result, and no callback stopped it short of its steps."""
        result = self.result()
        return result is not None and not result.get("stopped_early")

    def final_result(self) -> Result | None:
        """Read the result that a report may count. It is None if the run has failed since."""
        return None if self.failure() else self.result()

    def audit(self) -> Audit | None:
        """Read the latest audit, if there is one, with any keys that its release lacked filled in.

        Raises:
            UsageError: If the audit or the run's record is damaged.
        """
        if not self.audit_file.exists():
            return None
        method, result = self.record().method, self.final_result()
        stored = _read(self.audit_file) or {}
        defaults: dict[str, Any] = {
            "team": stored.get("agents"),
            "is_silent": method in _SILENT_IN_OLD_AUDITS,
            "method": method,
            "trained_steps": None,
            "code_differs": [],
            "scores_cancel": result.get("scores_cancel", False) if result else False,
        }
        try:
            _validate(Audit, audit := defaults | stored)
        except ValidationError:
            raise UsageError(f"{self.audit_file} is damaged.") from None
        return cast(Audit, audit)

    def write_audit(self, audit: Audit) -> None:
        """Store an audit in place of any earlier one."""
        write_json(self.audit_file, audit)

    def failure(self) -> str | None:
        """Read why the run failed. It is None if it did not, or has been tried again since."""
        if not (self.path / FAILURE).is_file():
            return None
        stored = _read(self.path / FAILURE) or {}
        return str(stored.get("error") or "").strip() or UNKNOWN_CAUSE


def comparison_record(folder: Path) -> ComparisonRecord:
    """Read the plan of the comparison in a folder, brought up to the present format."""
    return records.read(folder / COMPARISON, ComparisonRecord, migrations.COMPARISON)


def _read(file: Path, kind: type = dict) -> dict[str, Any] | None:
    """Read a JSON object of some kind. A damaged one counts as absent, so it is made again."""
    try:
        _validate(kind, content := read_json(file))
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValueError:
        _warn_once(f"{file} is damaged, so it is passed over. Its command makes it again.")
        return None
    return content


def _validate(kind: type, content: Any) -> None:
    """Raise a ValueError unless it fits. Pydantic's copy is dropped: it lacks undeclared keys."""
    _validator(kind).validate_python(content, strict=True)


@cache
def _validator(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
