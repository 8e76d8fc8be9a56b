"""Rebuilds a folder's report. It loads JAX only if an episode has still to be recorded."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from heedful.limits import TrainingError, UsageError
from heedful.report import findings, page, stages
from heedful.runs.folder import RECORD, RunFolder

log = logging.getLogger(__name__)


def rebuild(folder: Path, load: Callable[[Path], Any]) -> Path:
    """`load` opens a run."""
    for run in page.replayed(folder, findings.table_of(folder)).values():
        is_playable = (run / RECORD).is_file() and not stages.failure(RunFolder(run))
        if is_playable and RunFolder(run).replay() is None:
            try:
                load(run).replay()
            except (TrainingError, UsageError) as error:
                log.warning("The report has no new replay of %s. %s", run, error)
    return page.write(folder)
