"""A run's folder: its record, its log and its result. Reading one runs no code that it names."""

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from heedful.limits import UsageError
from heedful.runs import migrations, records
from heedful.runs.files import json_text, parse_json, read_json, write_atomically, write_json
from heedful.runs.records import ComparisonRecord, Record
from heedful.runs.replays import Replay

log = logging.getLogger(__name__)
RECORD, COMPARISON = "run.json", "comparison.json"
CHECKPOINT = f"step-{'[0-9]' * 10}.safetensors"


class LogRow(BaseModel, strict=True):
    """What readers of a log count on."""

    steps: int
    score: float | None
    metrics: dict[str, float | None]


class Result(LogRow):
    """What readers of a result count on."""

    score: float
    score_std: float
    episodes: int
    bits_per_step: float | None
    attention: dict[str, float | None] | None
    steps_per_second: float


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def log_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def has_record(self) -> bool:
        return (self.path / RECORD).is_file()

    def record(self) -> Record:
        if not self.path.exists():
            raise UsageError(f"There is no folder {self.path}.")
        if not self.has_record:
            inner = next(self.path.glob(f"*/*/{RECORD}"), None)
            hint = f" Name one of the runs inside it, such as {inner.parent}." if inner else ""
            raise UsageError(f"{self.path} is not a run: it has no {RECORD}.{hint}")
        return records.read(self.path / RECORD, Record, migrations.RUN)

    def write_record(self, record: Record) -> None:
        write_json(self.path / RECORD, record.model_dump(mode="json"))

    @property
    def steps(self) -> int:
        """At the newest checkpoint or, if the checkpoints were deleted, at the result."""
        steps = [int(path.stem.removeprefix("step-")) for path in self.checkpoints.glob(CHECKPOINT)]
        return max(steps) if steps else (self.read("result") or {}).get("steps", 0)

    def log(self) -> list[dict[str, Any]]:
        """The log's rows, without any that is damaged or was cut off as it was written."""
        lines = self.log_file.read_bytes().split(b"\n")[:-1] if self.log_file.exists() else []
        rows = []
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    LogRow.model_validate(row := parse_json(line))
                    rows.append(row)
            except ValueError:
                _warn_once(f"Line {number} of {self.log_file} is damaged, so it is passed over.")
        return rows

    def append_to_log(self, row: dict[str, Any]) -> None:
        with self.log_file.open("a", encoding="utf-8") as file:
            file.write(json_text(row) + "\n")

    def rewind(self, steps: int) -> None:
        """Drop all that came after a checkpoint, which resuming will write again."""
        (self.path / "result.json").unlink(missing_ok=True)
        rows = [json_text(row) + "\n" for row in self.log() if row["steps"] <= steps]
        write_atomically(self.log_file, "".join(rows))

    def replay(self) -> Replay | None:
        """The recorded episode, unless training has gone on since."""
        replay = Replay.of(self.path)
        return replay if replay and replay.about["trained_steps"] == self.steps else None

    @property
    def comparison(self) -> Path | None:
        """The folder of the comparison that this run is part of."""
        folder = self.path.resolve().parent.parent
        return folder if (folder / COMPARISON).is_file() else None

    def read(self, name: str) -> dict[str, Any] | None:
        """A finding, such as the "result". A damaged one is as good as none, to be made again."""
        file = self.path / f"{name}.json"
        try:
            finding = read_json(file)
            if name == "result":
                Result.model_validate(finding)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:
            finding = None
        if not isinstance(finding, dict):
            _warn_once(f"{file} is damaged, so it is passed over. Its command makes it again.")
            return None
        return finding

    def write(self, name: str, finding: dict[str, Any]) -> None:
        write_json(self.path / f"{name}.json", finding)


def comparison_record(folder: Path) -> ComparisonRecord:
    return records.read(folder / COMPARISON, ComparisonRecord, migrations.COMPARISON)


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
