"""Rebuilds a folder's report. It loads JAX only if an episode has still to be recorded."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from heedful.limits import TrainingError, UsageError
from heedful.report import page, tabulation
from heedful.runs.folder import RunFolder

log = logging.getLogger(__name__)


def rebuild(folder: Path, load: Callable[[Path], Any]) -> Path:
    """Write a folder's page again, first recording any replay that is missing or out of date.

    Args:
        folder: A run or a comparison.
        load: Opens a run's folder as a `heedful.Run`. It is called only to record a replay.

    Returns:
        The page's file.
    """
    for path in page.runs_to_replay(folder, tabulation.table_of(folder)).values():
        run = RunFolder(path)
        if run.has_record and not run.failure() and run.replay() is None:
            try:
                load(path).replay()
            except (TrainingError, UsageError) as error:
                log.warning("The report has no new replay of %s. %s", path, error)
    return page.write(folder)
