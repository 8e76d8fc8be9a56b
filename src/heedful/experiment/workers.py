"""Runs trainings side by side, one process to a core: XLA gains little from a second core."""

import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from pathlib import Path
from typing import Any

import jax
import loky
import psutil
from loky.backend import get_context

from heedful.compiler import keep_compilations
from heedful.experiment import training
from heedful.recipe import Recipe

POLL_SECONDS = 0.5


def train_all(
    jobs: Sequence[tuple[Recipe, Path]], bytes_each: int, on_wait: Callable[[], None]
) -> None:
    if jax.default_backend() != "cpu":  # processes would fight over an accelerator's memory
        for recipe, out in jobs:
            training.train(recipe, out, lambda row: on_wait())
        return
    fit_in_memory = psutil.virtual_memory().available // (bytes_each + 2**30)
    count = max(1, min(len(jobs), loky.cpu_count(), fit_in_memory))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    shares = get_context("loky").SimpleQueue()
    for index in range(count):
        shares.put(cores[index::count])
    pool = loky.ProcessPoolExecutor(count, initializer=_settle, initargs=(shares, os.getpid()))
    try:
        pending = {pool.submit(training.train, *job) for job in jobs}
        while pending:
            done, pending = wait(pending, POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            on_wait()
    finally:
        pool.shutdown(kill_workers=True)


def _settle(shares: Any, parent: int) -> None:
    if cores := shares.get():
        os.sched_setaffinity(0, cores)  # before JAX starts, since it sizes its threads by this
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    keep_compilations()
    threading.Thread(target=_leave_with, args=(psutil.Process(parent),), daemon=True).start()


def _leave_with(parent: psutil.Process) -> None:
    """A worker that outlived a killed parent would hold its run's lock against a resume."""
    try:
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_SECONDS / 2)
    finally:
        os._exit(1)
