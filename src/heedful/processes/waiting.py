"""Waiting for a user's code, which may never return: say what is awaited, or give up."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from heedful.limits import UsageError

log = logging.getLogger(__name__)
#: A wait is mentioned after this long, and again whenever it has doubled.
PATIENT_SECONDS = 10.0
_waits: dict[object, tuple[str, float]] = {}
_limit: ContextVar[float | None] = ContextVar("limit", default=None)


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Log a warning now and then while the block runs long, since it may hang.

    Args:
        what: Names the call, as in "the environment's step".

    Raises:
        UsageError: Inside `impatient`, if the block outlasts its limit.
    """
    _start_watching()
    token, limit = object(), _limit.get()
    _waits[token] = what, time.monotonic()
    if limit is not None:

        def give_up(number: int, frame: Any) -> None:
            raise UsageError(f"Gave up waiting for {what}: it did not return in {limit:g} seconds.")

        before = signal.signal(signal.SIGALRM, give_up), signal.setitimer(signal.ITIMER_REAL, limit)
    try:
        yield
    finally:
        del _waits[token]
        if limit is not None:
            signal.setitimer(signal.ITIMER_REAL, *before[1])
            signal.signal(signal.SIGALRM, before[0])


@contextmanager
def impatient(seconds: float) -> Iterator[None]:
    """Make any `waiting_for` in the block give up after this many seconds.

    It needs an alarm signal, so it has no effect except on POSIX and in the main thread.
    """
    has_alarm = hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
    token = _limit.set(seconds if has_alarm else None)
    try:
        yield
    finally:
        _limit.reset(token)


@cache  # once
def _start_watching() -> None:
    threading.Thread(target=_watch, daemon=True).start()


def _watch() -> None:
    due: dict[object, float] = {}
    while True:
        time.sleep(0.5)
        waits = _waits.copy()
        due = {token: due.get(token, PATIENT_SECONDS) for token in waits}
        for token, (what, began) in waits.items():
            if (seconds := time.monotonic() - began) >= due[token]:
                log.warning("Still waiting for %s, after %.0f seconds.", what, seconds)
                due[token] = 2 * seconds
