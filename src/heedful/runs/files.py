"""Safe writing: a file is either whole or absent, and a folder has one writer at a time."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from heedful.limits import UsageError

LOCK, PARTIAL, FAILURE = ".lock", ".heedful-partial", "failure.json"
#: How long to wait for a reader to let go of a file, which Windows cannot replace until then.
RENAME_SECONDS = 5.0


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write a file so that a reader, or a crash, finds either the old content or all the new."""
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        _rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def json_text(value: Any, **options: Any) -> str:
    """Turn a value into valid JSON, with null for NaN and infinity. `options` go to `dumps`."""
    return json.dumps(finite(value), **options)


def finite(value: Any) -> Any:
    """Copy a value as JSON can hold it: NaN and infinity become None, and sets become lists."""
    return parse_json(json.dumps(value, default=list))


def parse_json(text: str | bytes) -> Any:
    """Parse JSON, reading the non-standard NaN and Infinity as None."""
    return json.loads(text, parse_constant=lambda word: None)


def write_json(path: Path, value: Any) -> None:
    """Write a value as indented JSON, atomically."""
    write_atomically(path, json_text(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a JSON file.

    Raises:
        UsageError: If it is not valid JSON.
    """
    try:
        return parse_json(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}") from None


@contextmanager
def claimed(folder: Path, record: str) -> Iterator[None]:
    """Lock a folder for writing, creating it if need be, and clear any half-written files.

    Args:
        folder: It must be empty, unless it holds `record`.
        record: The name of the file that marks a folder as heedful's own, such as "run.json".

    Raises:
        UsageError: If the folder holds other files, or another command has locked it.
    """
    if folder.exists() and not (folder / record).is_file():
        if not folder.is_dir():
            raise UsageError(f"{folder} is a file, not a folder.")
        names = {entry.name for entry in folder.iterdir() if not entry.name.endswith(PARTIAL)}
        if names - {LOCK, FAILURE, ".DS_Store"}:
            raise UsageError(f"{folder} already holds other files. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout:
        raise UsageError(f"Another command is writing to {folder}.") from None
    with lock:
        for leftover in [*folder.glob(f"*{PARTIAL}"), *folder.glob(f"checkpoints/*{PARTIAL}")]:
            leftover.unlink()
        yield


def require_same(folder: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Refuse to go on in a folder that was made with other settings.

    Raises:
        UsageError: If `stored` and `wanted` differ. It lists the first differences.
    """
    lines = [
        f"  {key}: {stored.get(key, 'not set')} there, {wanted.get(key, 'not set')} here"
        for key in stored | wanted
        if stored.get(key) != wanted.get(key)
    ]
    if lines:
        shown = "\n".join(lines[:12])
        raise UsageError(f"{folder} was made with other settings. Choose another --out.\n{shown}")


def _rename(source: Path, target: Path) -> None:
    deadline = time.monotonic() + RENAME_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)
