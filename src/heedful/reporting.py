"""Rebuilds a folder's report. It loads JAX only if an episode has still to be recorded."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from heedful.limits import UsageError
from heedful.report import findings, page
from heedful.runs.folder import RECORD, RunFolder

log = logging.getLogger(__name__)


def rebuild(folder: Path, load: Callable[[Path], Any]) -> Path:
    """`load` opens a run."""
    for run in page.replayed(folder, findings.table_of(folder)).values():
        if (run / RECORD).is_file() and RunFolder(run).replay() is None:
            try:
                load(run).replay()
            except UsageError as error:
                log.warning("The report has no new replay of %s. %s", run, error)
    return page.write(folder)
