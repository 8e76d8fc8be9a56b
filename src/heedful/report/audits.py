"""A run's stored audit, prepared for the page."""

import logging
from typing import NamedTuple

from heedful.limits import UsageError
from heedful.report import stages, verdict
from heedful.runs.findings import Audit
from heedful.runs.folder import RunFolder

log = logging.getLogger(__name__)


class StoredAudit(NamedTuple):
    """An audit as the page shows it: its measures, its sentences, and when it was made."""

    measures: Audit
    sentences: list[str]
    stage: stages.Stage


def stored(run: RunFolder) -> StoredAudit | None:
    """Prepare a run's audit for the page. It is None if absent, or if damaged, with a warning."""
    try:
        audit = run.audit()
        if audit is None:
            return None
        # Worded anew, so that an earlier release's text agrees with the charts drawn now.
        return StoredAudit(audit, verdict.sentences(audit), stages.of_audit(run, audit))
    except UsageError, OSError, LookupError, TypeError, ValueError:  # shapes are not validated
        log.warning("%s is damaged, and is left out. Audit the run again.", run.audit_file)
        return None
