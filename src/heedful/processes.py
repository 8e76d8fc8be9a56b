"""What every worker process does first."""

import os
import signal
import threading
import time

import psutil

POLL_SECONDS = 0.25


def serve_until_gone(parent: int) -> None:
    """Leave Ctrl-C to the parent, and exit with it, however it ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_leave_with, args=(psutil.Process(parent),), daemon=True).start()


def _leave_with(parent: psutil.Process) -> None:
    try:
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_SECONDS)
    finally:
        os._exit(1)
