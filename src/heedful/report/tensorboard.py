"""A run's log as TensorBoard events."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from heedful.runs.findings import LogRow
from heedful.runs.folder import RunFolder

SUFFIX = ".heedful"  # tells our event files from any that a user keeps beside them


@contextmanager
def writer(folder: RunFolder, wanted: bool) -> Iterator[Callable[[LogRow], None]]:
    """Mirror a run's log as TensorBoard events, if that is `wanted`.

    The log so far replaces heedful's earlier events, so that resuming repeats no row.

    Yields:
        A function that adds a row. It does nothing unless `wanted`.
    """
    if not wanted:
        yield lambda row: None
        return
    from tensorboardX import SummaryWriter

    place = folder.path / "tensorboard"
    for earlier in list(place.glob(f"events.out.tfevents.*{SUFFIX}")):
        earlier.unlink()
    with SummaryWriter(str(place), flush_secs=5, filename_suffix=SUFFIX) as events:

        def add(row: LogRow) -> None:
            for name, value in _scalars(row):
                events.add_scalar(name, value, row["steps"])

        for row in folder.log():
            add(row)
        yield add


def _scalars(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{name}/")
        elif _is_number(value) and prefix + name != "steps":
            yield prefix + name, value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
