"""Runs a command in a new process, and says what it printed and what it cost."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple


class Timed(NamedTuple):
    output: Any
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def python(*arguments: Any, cache: Path | None = None) -> Timed:
    """Its last line must be JSON. Without a `cache`, nothing is compiled beforehand."""
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=errors,
            env=os.environ | {"XDG_CACHE_HOME": str(cache or empty)},
        )
        lines = process.stdout.read().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read())
        return Timed(json.loads(lines[-1]), time.perf_counter() - began, usage.ru_maxrss / 2**20)


def heedful(*arguments: Any, cache: Path | None = None) -> Timed:
    return python("-m", "heedful", *arguments, "--json", cache=cache)


def sets(settings: dict[str, Any]) -> list[str]:
    return [f"--set={key}={value}" for key, value in settings.items()]


def log(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
