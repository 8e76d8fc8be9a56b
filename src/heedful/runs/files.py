"""Files that are whole or absent, in folders that have one writer."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from heedful.limits import UsageError

LOCK, PARTIAL = ".lock", ".partial"


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}") from None


@contextmanager
def claimed(folder: Path, record: str) -> Iterator[None]:
    """Be the only writer of a folder, which must be empty unless it holds the file `record`."""
    if folder.exists() and not (folder / record).is_file():
        if not folder.is_dir():
            raise UsageError(f"{folder} is a file, not a folder.")
        if any(not entry.name.endswith((LOCK, PARTIAL, ".DS_Store")) for entry in folder.iterdir()):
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
    lines = [
        f"  {key}: {stored.get(key, 'not set')} there, {wanted.get(key, 'not set')} here"
        for key in stored | wanted
        if stored.get(key) != wanted.get(key)
    ]
    if lines:
        shown = "\n".join(lines[:12])
        raise UsageError(f"{folder} was made with other settings. Choose another --out.\n{shown}")
