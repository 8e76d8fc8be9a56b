"""Runs jobs on a Dask cluster that shares no disk with this machine.

A task trains in a process and a folder of its own, and leaves a copy with the scheduler every few
seconds. This machine takes the copies from there. So does any worker that takes over from one that
died. A copy is the task's metadata, so the scheduler drops it with the task.
"""

import gc
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import loky
from cloudpickle import (
    list_registry_pickle_by_value,
    register_pickle_by_value,
    unregister_pickle_by_value,
)
from distributed import Client, Future, get_client, get_worker
from distributed.comm import get_address_host

from heedful.experiment import local_pool
from heedful.experiment.jobs import Job
from heedful.limits import TrainingError, UsageError, in_one_line, is_users_file
from heedful.processes.parent import Worker, close_all
from heedful.processes.waiting import waiting_for
from heedful.runs.files import claimed, write_atomically
from heedful.runs.folder import CHECKPOINT, RECORD, RunFolder

CONNECT_SECONDS, COPY_SECONDS = 20, 5.0
CHECKPOINTS = f"checkpoints/{CHECKPOINT}"
#: In an order in which a copy that is cut short still resumes: the result comes last.
COPIED = (RECORD, "metrics.jsonl", CHECKPOINTS, "replay.safetensors", "result.json")
Files = dict[str, bytes]


class Cluster:
    """Trains jobs on the workers of a Dask scheduler. `connected` makes one."""

    def __init__(self, client: Client):
        self._client = client

    def hardware(self) -> str:
        """Name a worker's kind of device, as `xla.options.device` does there."""
        with waiting_for("a worker of the cluster to be free"):
            return self._client.submit(_hardware, pure=False).result()

    def train_all(self, jobs: Sequence[Job], bytes_each: int, on_wait: Callable[[], None]) -> None:
        """Train each unfinished job on the cluster, or record its failure in its folder.

        Args:
            jobs: The runs. Their files are copied to their folders on this machine as they train.
            bytes_each: Unused, since the scheduler places the jobs. `local_pool.train_all` needs
                it.
            on_wait: Called now and then meanwhile, to show progress.
        """
        client, tasks, stamps = self._client, dict[str, tuple[Future, Job]](), dict[str, str]()
        with ExitStack() as stack:
            stack.callback(lambda: client.cancel([future for future, _ in tasks.values()]))
            for job in jobs:
                if RunFolder(job.out).result() is None:
                    stack.enter_context(claimed(job.out, RECORD))
                    key = f"heedful-{uuid.uuid4()}"
                    task = key, _pickled(job), _packed(job.out)
                    tasks[key] = client.submit(_finish, *task, key=key), job
            while tasks:
                time.sleep(local_pool.POLL_SECONDS)
                for key in tasks.keys() & set().union(*client.processing().values()):
                    if stamps.get(key) != (stamp := client.get_metadata([key, "stamp"], None)):
                        stamps[key] = stamp
                        _unpack(client.get_metadata([key, "files"], {}), tasks[key][1].out)
                for key in [key for key, (future, _) in tasks.items() if future.done()]:
                    _collect(*tasks.pop(key))
                on_wait()


@contextmanager
def connected(address: str) -> Iterator[Cluster]:
    """Connect to the Dask scheduler at an address, for the length of the block.

    Raises:
        UsageError: If none answers there.
    """
    client = None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        reason = str(error)
    if client is None:
        gc.collect()  # a half-made client that lives until Python exits holds the exit up
        raise UsageError(f"No Dask scheduler answers at {address}: {reason}")
    with client:
        yield Cluster(client)


def _collect(future: Future, job: Job) -> None:
    try:
        files, failure = future.result()
    except Exception as error:  # the scheduler gave up on it
        files, failure = {}, in_one_line(error)
    _unpack(files, job.out)
    if failure:
        local_pool.record_failure(job, failure)


def _pickled(job: Job) -> bytes:
    """Pickle a job with the user's code inside. Installed packages must be on the workers."""
    recipe = replace(job.recipe, allowed=dict(job.recipe.outside_code()))
    already = list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__") or ""
            is_own = file.endswith(".py") and is_users_file(file)
            if is_own and name == module.__name__ and name not in already:
                register_pickle_by_value(module)
                stack.callback(unregister_pickle_by_value, module)
        return local_pool.pickled(replace(job, recipe=recipe, sources={}))


def _packed(folder: Path) -> Files:
    """Read a run's files backwards, so that none is older than one that counts on it."""
    files = {}
    for name in reversed(COPIED):
        for path in sorted(folder.glob(name), reverse=True):
            with suppress(FileNotFoundError):  # a checkpoint that has just been replaced
                files[path.relative_to(folder).as_posix()] = path.read_bytes()
    return dict(reversed(files.items()))


def _unpack(files: Files, folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"The cluster sent a file that is outside its run: {name!r}.")
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content)
    paths = {path.relative_to(folder).as_posix(): path for path in folder.glob(CHECKPOINTS)}
    if paths.keys() & files.keys():
        for name in paths.keys() - files.keys():
            paths[name].unlink()


# On a worker


@contextmanager
def _trainer() -> Iterator[Worker]:
    """Start a process to train in, because Dask cannot stop a thread."""
    worker = Worker(local_pool.Trainer, grace=0, variables={})
    try:
        yield worker
    finally:
        close_all([worker])


def _hardware() -> str:
    with _trainer() as worker:
        worker.send("hardware")
        return worker.receive()


def _finish(key: str, pickled: bytes, files: Files) -> tuple[Files, str | None]:
    """Train a run to its end, or until nobody waits for it. Give its files and any failure."""
    client, address = get_client(), get_worker().address
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _unpack(client.get_metadata([key, "files"], None) or files, folder)
        with ThreadPoolExecutor(1) as thread, _trainer() as worker:

            def train() -> None:
                worker.send("settle", [], _share_of_cores(client, address))
                worker.receive()
                worker.send("train", pickled, name)
                worker.receive()

            training, steps, copy_at = thread.submit(train), RunFolder(folder).steps, 0.0
            while wait([training], local_pool.POLL_SECONDS).not_done:
                if time.monotonic() > copy_at and steps != (steps := RunFolder(folder).steps):
                    client.set_metadata(key, {"stamp": uuid.uuid4().hex, "files": _packed(folder)})
                    copy_at = time.monotonic() + COPY_SECONDS
                if key not in client.processing([address]).get(address, ()):
                    client.run_on_scheduler(_forget, key)
                    return {}, "It was cancelled."
        try:
            training.result()
        except (UsageError, TrainingError) as error:
            return _packed(folder), str(error)
        return _packed(folder), None


def _share_of_cores(client: Client, address: str) -> int:
    """Divide this machine's cores among all the tasks that its workers may run at once."""
    host = get_address_host(address)
    threads = sum(n for other, n in client.nthreads().items() if get_address_host(other) == host)
    return max(loky.cpu_count() // max(threads, 1), 1)


def _forget(key: str, dask_scheduler: Any) -> None:
    """Drop from the scheduler a copy that came just after its task was dropped."""
    if key not in dask_scheduler.tasks:
        dask_scheduler.task_metadata.pop(key, None)
