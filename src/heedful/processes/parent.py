"""Starts a worker process, sends it requests and stops it."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import psutil

from heedful.limits import TrainingError, UsageError
from heedful.processes import worker

#: How long a worker has to close its environments before it is killed.
CLOSING_SECONDS = 15.0


class Worker:
    """A new interpreter that makes one object and runs its methods on request.

    Args:
        service: What the process calls, with no arguments, to make the object. It must pickle. It
            and the object have a `title` for messages, and the object has a `close`.
        grace: The seconds that the process has to close the object if its parent dies. Above 0, the
            object is closed even when it is stopped in mid-request. With 0 it is just killed.
        variables: Defaults for the process's environment variables.
    """

    def __init__(self, service: Any, grace: float, variables: Mapping[str, str]):
        # Not a fork, which can hang once JAX has started.
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)  # noqa: PTH100
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", worker.__name__, str(os.getpid()), str(grace)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**variables, **os.environ, "PYTHONPATH": paths},
        )
        self._title, self._grace, self._is_busy = service.title, grace, False
        self._orphans: list[psutil.Process] = []
        self._write(service)

    def send(self, method: str, *arguments: Any) -> None:
        """Ask for one of the object's methods to be called, without waiting for it."""
        self._is_busy = True
        self._write((method, *arguments))

    def receive(self) -> Any:
        """Wait for the answer to the last request, and give what the method returned.

        Raises:
            UsageError: If the method raised one.
            TrainingError: If it raised any other error, or the process died.
        """
        try:
            reply = pickle.load(self._process.stdout)
        except UsageError:  # from an alarm, and a ValueError like a closed pipe's
            raise
        except EOFError, OSError, ValueError, pickle.UnpicklingError:
            raise self._death_error() from None
        self._is_busy = False
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _write(self, message: Any) -> None:
        with suppress(OSError, ValueError):  # a dead pipe, which `receive` then reports
            pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()

    def _death_error(self) -> TrainingError:
        status = self._process.wait()
        cause = f"with status {status}"
        if status < 0:
            cause = f"of signal {-status} ({signal.strsignal(-status)})"
            if status == -9:
                cause += ", perhaps for lack of memory"
        return TrainingError(f"{self._title}'s process died, {cause}.")

    def _stop(self) -> None:
        if not self._grace:
            with suppress(psutil.Error):  # its own workers see that it is gone, and close up
                children = psutil.Process(self._process.pid).children()
                self._orphans = [each for each in children if worker.__name__ in each.cmdline()]
            self._process.kill()
        elif self._is_busy and os.name == "posix":  # elsewhere this would kill it outright
            self._process.terminate()
        with suppress(OSError):
            self._process.stdin.close()


def close_all(workers: Iterable[Worker]) -> None:
    """Stop some workers side by side, and wait until they are gone."""
    workers, deadline = list(workers), time.monotonic() + CLOSING_SECONDS
    try:
        for each in workers:
            each._stop()
        for each in workers:
            with suppress(subprocess.TimeoutExpired):
                each._process.wait(max(deadline - time.monotonic(), 0))
            while any(map(worker.is_alive, each._orphans)) and time.monotonic() < deadline:
                time.sleep(0.02)
    finally:
        for each in workers:
            each._process.kill()
            each._process.wait()
            each._process.stdout.close()
