"""A run's log as TensorBoard events."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from heedful.runs.folder import RunFolder


@contextmanager
def writer(folder: RunFolder, wanted: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that adds a row. The log so far is written anew, so no row is repeated."""
    if not wanted:
        yield lambda row: None
        return
    from tensorboardX import SummaryWriter

    shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
    with SummaryWriter(str(folder.path / "tensorboard"), flush_secs=5) as events:

        def add(row: dict[str, Any]) -> None:
            for name, value in _scalars(row):
                events.add_scalar(name, value, row["steps"])

        for row in folder.log():
            add(row)
        yield add


def _scalars(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{name}/")
        elif value is not None and name != "steps":
            yield prefix + name, value
