"""Runs jobs on a Dask cluster that shares no disk with this machine.

A worker trains in a folder of its own, and leaves a copy with the scheduler every few seconds.
This machine takes the copies from there. So does any worker that takes over from one that died.
"""

import sys
import sysconfig
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
from distributed import Client, Variable, get_client

from heedful.compiler import keep_compilations
from heedful.experiment import training, workers
from heedful.experiment.training import Job
from heedful.limits import UsageError
from heedful.runs.files import claimed, write_atomically
from heedful.runs.folder import RECORD, RunFolder

CONNECT_SECONDS, COPY_SECONDS = 20, 5.0
Files = dict[str, bytes]


def train_all(jobs: Sequence[Job], address: str, on_wait: Callable[[], None]) -> None:
    jobs = [job for job in jobs if RunFolder(job.out).read("result") is None]
    if any(job.tensorboard for job in jobs):
        raise UsageError("--tensorboard does not work with --cluster.")
    with _connected(address) as client, ExitStack() as stack:
        boxes = {f"heedful-{uuid.uuid4()}": job for job in jobs}
        stack.callback(lambda: [Variable(box, client).delete() for box in boxes])
        for box, job in boxes.items():
            stack.enter_context(claimed(job.out, RECORD))
            Variable(box, client).set(_packed(job.out))
        pool = client.get_executor(pure=False)
        stack.callback(pool.shutdown, wait=False)
        futures = {pool.submit(_finish, _pickled(job), box): job for box, job in boxes.items()}
        stamps: dict[str, Any] = {}

        def collect() -> None:
            for box, stamp in client.get_metadata(["heedful"], {}).items():
                if box in boxes and stamps.get(box) != stamp:
                    stamps[box] = stamp
                    _unpack(Variable(box, client).get(), boxes[box].out)
            on_wait()

        workers.wait_for(futures, collect)


def _finish(pickled: bytes, box: str) -> None:
    """On a worker. Every write goes through the scheduler, so nothing is returned."""
    keep_compilations()
    client, copied = get_client(), time.monotonic() - COPY_SECONDS  # the first row goes at once
    with tempfile.TemporaryDirectory() as folder:
        job = replace(cloudpickle.loads(pickled), out=Path(folder))
        _unpack(Variable(box, client).get(), job.out)

        def copy(row: Any = None) -> None:
            nonlocal copied
            if row is None or time.monotonic() - copied > COPY_SECONDS:
                Variable(box, client).set(_packed(job.out))
                client.set_metadata(["heedful", box], uuid.uuid4().hex)
                copied = time.monotonic()

        training.train([job], copy)
        copy()


@contextmanager
def _connected(address: str) -> Iterator[Client]:
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"No Dask scheduler answers at {address}: {error}") from None
    with client:
        yield client


def _pickled(job: Job) -> bytes:
    """With the user's own code inside it. Installed packages must be on the workers already."""
    recipe = job.recipe
    code: dict[str, Any] = {kind: recipe.factory(kind) for kind in ("world", "method")}
    code |= {"target": function} if (function := recipe.target_function()) else {}
    homes = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    homes.append(Path(__file__).parents[1])
    already = cloudpickle.list_registry_pickle_by_value()
    own = [
        module
        for name, module in list(sys.modules.items())
        if (file := vars(module).get("__file__") if hasattr(module, "__dict__") else None)
        and file.endswith(".py")
        and name == module.__name__
        and name not in already
        and not {"site-packages", "dist-packages"} & set(Path(file).parts)
        and not any(Path(file).is_relative_to(home) for home in homes)
    ]
    with ExitStack() as stack:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(replace(job, recipe=replace(recipe, allowed=code)))


def _packed(folder: Path) -> Files:
    """In an order in which a copy that is cut short still resumes: the result comes last."""
    names = [
        RECORD,
        "metrics.jsonl",
        "checkpoints/*.safetensors",
        "replay.safetensors",
        "result.json",
    ]
    paths = [path for name in names for path in sorted(folder.glob(name))]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _unpack(files: Files, folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"The cluster sent a file that is outside its run: {name!r}.")
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content)
    for path in folder.glob("checkpoints/*.safetensors"):
        if path.relative_to(folder).as_posix() not in files:
            path.unlink()
