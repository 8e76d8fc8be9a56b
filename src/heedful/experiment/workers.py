"""Runs trainings side by side, one process to a core: XLA gains little from a second core."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any

import jax
import loky
import psutil
from loky.backend import get_context

from heedful.compiler import keep_compilations
from heedful.experiment import training
from heedful.experiment.training import Job
from heedful.processes import serve_until_gone

POLL_SECONDS = 0.5


def train_all(jobs: Sequence[Job], bytes_each: int, on_wait: Callable[[], None]) -> None:
    if jax.default_backend() != "cpu":  # processes would fight over an accelerator's memory
        for job in jobs:
            training.train([job], lambda row: on_wait())
        return
    fit_in_memory = psutil.virtual_memory().available // (bytes_each + 2**30)
    count = max(1, min(len(jobs), loky.cpu_count(), fit_in_memory))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    shares = get_context("loky").SimpleQueue()
    for index in range(count):
        shares.put(cores[index::count])
    pool = loky.ProcessPoolExecutor(count, initializer=_settle, initargs=(shares, os.getpid()))
    try:
        pending = {pool.submit(training.train, [job]) for job in jobs}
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
    serve_until_gone(parent)  # or it would hold its run's lock against a resume
    keep_compilations()
