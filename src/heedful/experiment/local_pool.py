"""Runs trainings side by side: in processes that share out the cores or, on a GPU, under `vmap`.

A run that fails leaves its error in its folder, and the others go on.
"""

import logging
import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import cloudpickle
import loky
import psutil

from heedful.experiment import run as training
from heedful.experiment.build import method_of
from heedful.experiment.jobs import Job
from heedful.experiment.memory import host_limit, memory_limit
from heedful.limits import TrainingError, UsageError, blaming, in_one_line
from heedful.processes.parent import Worker, close_all
from heedful.runs.files import FAILURE, write_json
from heedful.runs.own_code import digest_of_source
from heedful.xla.options import device, keep_compilations, on_cpu

log = logging.getLogger(__name__)
POLL_SECONDS = 0.5
#: What a process takes besides its run, and how far it may grow before a new one replaces it.
PROCESS_BYTES, MOST_GROWTH = 2**30, 2**29


class Trainer:
    """Trains runs inside a worker process. Its methods are the requests that a parent can make."""

    title = "The run"

    def settle(self, cores: list[int], count: int) -> None:
        """Set the process up for its share of the machine, before it trains anything.

        Args:
            cores: The cores to pin it to, or none to leave it free.
            count: How many cores it may train on, or fill with its environments' processes.
        """
        if cores:
            os.sched_setaffinity(0, cores)  # before JAX starts, since it sizes its threads by this
        os.environ["LOKY_MAX_CPU_COUNT"] = str(count)
        keep_compilations()

    def hardware(self) -> str:
        """Name this process's kind of device, as `xla.options.device` does."""
        return device()

    def train(self, pickled: bytes, out: str) -> int:
        """Train a job, from `pickled`, in the folder `out`.

        Returns:
            The bytes of memory that this process holds afterwards.

        Raises:
            TrainingError: If training fails, or the user's code was edited after the job was made.
        """
        job = replace(pickle.loads(pickled), out=Path(out))
        for file, text in job.sources.items():
            if digest_of_source(Path(file)) != text:
                raise TrainingError(f"{file} was edited after the comparison began.")
        try:
            training.train([job])
        except OSError as error:
            raise TrainingError(in_one_line(error)) from None
        return psutil.Process().memory_info().rss

    def close(self) -> None:
        """Do nothing: a worker calls this as it exits, and a trainer holds nothing open."""
        pass


def train_all(jobs: Sequence[Job], bytes_each: int, on_wait: Callable[[], None]) -> None:
    """Train each job on this machine, or record its failure in its folder.

    Args:
        jobs: The runs.
        bytes_each: The memory that one run needs, which limits how many train at once.
        on_wait: Called now and then meanwhile, to show progress.
    """
    if not on_cpu():  # processes would fight over an accelerator's memory
        for group in together(jobs, most=max(memory_limit() // (2 * bytes_each), 1)):
            _train_here(group, on_wait)
        return
    # A run's share of the cores decides its rounding, so it must not follow what is free just now.
    each, learning = bytes_each + PROCESS_BYTES, sum(method_of(job.recipe).learns for job in jobs)
    most = max(1, min(learning, loky.cpu_count(), host_limit() // each))
    count = max(1, min(most, psutil.virtual_memory().available // each))
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    pool = _Pool(jobs, share=loky.cpu_count() // most)
    with ThreadPoolExecutor(count) as threads:
        try:
            pending = {threads.submit(pool.serve, cores[index::count]) for index in range(count)}
            while pending:
                done, pending = wait(pending, POLL_SECONDS)
                on_wait()
                for future in done:
                    future.result()
        finally:
            pool.close()


def together(jobs: Sequence[Job], most: int) -> Iterator[list[Job]]:
    """Group neighbouring jobs that differ only in their seeds, at most `most` to a group."""
    for _, alike in groupby(jobs, lambda job: replace(job.recipe, seed=0)):
        seeds = list(alike)
        yield from (seeds[first : first + most] for first in range(0, len(seeds), most))


def pickled(job: Job) -> bytes:
    """Pickle a job for another process.

    Its folder is left out, since one system's kind of path cannot be read on another.
    """
    with blaming("The world or method cannot be sent to another process"):
        return cloudpickle.dumps(replace(job, out=None))  # type: ignore[arg-type]


def record_failure(job: Job, error: str) -> None:
    """Log why a job failed, and write the reason in its folder."""
    log.warning("%s failed, and the other runs go on. %s", job.out, error)
    job.out.mkdir(parents=True, exist_ok=True)
    write_json(job.out / FAILURE, {"error": error})


class _Pool:
    """Jobs in a queue, for threads that each keep one worker process busy."""

    def __init__(self, jobs: Sequence[Job], share: int):
        self._waiting, self._share = deque(jobs), share
        self._workers: set[Worker] = set()
        self._lock, self._is_closed = threading.Lock(), False

    def serve(self, cores: list[int]) -> None:
        """Train jobs from the queue until it is empty, in a process that is pinned to `cores`.

        A new process takes over after a failure, or once the old one has grown too much.
        """
        worker, first_size = None, 0
        while (job := self._next()) is not None:
            try:
                if worker is None:
                    worker, first_size = self._started(), 0
                    worker.send("settle", cores, self._share)
                    worker.receive()
                worker.send("train", pickled(job), str(job.out))
                size = worker.receive()
                first_size = first_size or size
                is_spent = size > first_size + MOST_GROWTH
            except (UsageError, TrainingError) as error:
                if self._is_closed:
                    return
                record_failure(job, str(error))
                is_spent = True
            if is_spent and worker is not None:
                close_all([worker])
                with self._lock:
                    self._workers.discard(worker)
                worker = None

    def close(self) -> None:
        """Stop every worker, and hand out no more jobs."""
        with self._lock:
            self._is_closed, running = True, [*self._workers]
        close_all(running)

    def _next(self) -> Job | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting and not self._is_closed else None

    def _started(self) -> Worker:
        with self._lock:
            if self._is_closed:
                raise TrainingError("The comparison was stopped.")
            self._workers.add(worker := Worker(Trainer, grace=0, variables={}))
        return worker


def _train_here(group: list[Job], on_wait: Callable[[], None]) -> None:
    try:
        training.train(group, lambda row: on_wait())
    except Exception as error:
        if len(group) == 1:
            is_own = isinstance(error, (UsageError, TrainingError))
            record_failure(group[0], str(error) if is_own else in_one_line(error))
        else:  # each alone, to find which it was
            for job in group:
                _train_here([job], on_wait)
