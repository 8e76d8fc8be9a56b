"""A worker process. It serves one object's methods to its parent, on its standard streams."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from typing import Any

import psutil

from heedful.limits import TrainingError, UsageError

POLL_SECONDS = 0.25


def main() -> None:
    """Answer pickled requests from standard input, until the parent closes it.

    The command's arguments are the parent's process id and the `grace` of `parent.Worker`. The
    first message makes the object, and each later one names a method and its arguments.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    parent, grace = psutil.Process(int(sys.argv[1])), float(sys.argv[2])
    threading.Thread(target=_exit_with, args=(parent, grace), daemon=True).start()
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what a user's code prints must not reach the pipe
    if grace:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with suppress(EOFError, OSError), closing(pickle.load(requests)()) as service:
        try:
            while True:
                reply = memoryview(pickle.dumps(_answer(service, *pickle.load(requests)), -1))
                sys.stdout.flush()
                while reply:
                    reply = reply[replies.write(reply) :]
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that closing is not cut short


def is_alive(process: psutil.Process) -> bool:
    """Say whether a process is still running. A zombie is not."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _answer(service: Any, name: str, *arguments: Any) -> Any:
    try:
        return getattr(service, name)(*arguments)
    except (UsageError, TrainingError) as error:
        return error
    except Exception:
        return TrainingError(f"{service.title} raised an error:\n{traceback.format_exc().strip()}")


def _exit_with(parent: psutil.Process, grace: float) -> None:
    """Exit with the parent, however it ends."""
    while is_alive(parent):
        time.sleep(POLL_SECONDS)
    if grace and hasattr(signal, "pthread_kill"):  # out of a step that hangs, to close up
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(grace)
    os._exit(1)


if __name__ == "__main__":
    main()
