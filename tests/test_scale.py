"""Beyond one core: a Dask cluster, seeds under vmap, and large teams."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import probes
import psutil
import pytest
from distributed import Client
from probes import SMALL, Secret, weights

import heedful
from heedful.config.recipe import Recipe
from heedful.experiment import build, defaults, local_pool, memory
from heedful.experiment import run as training
from heedful.runs.folder import RunFolder

LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
WORLD = """
import time
from pathlib import Path

from helper import Secret

class Held(Secret):
    def summarise(self, means, score):
        # However fast the machine is, no training ends before the test has killed a worker.
        while any(Path({home!r}).glob("*/checkpoints")) and not Path({home!r}, "killed").exists():
            time.sleep(0.02)
        return means

def world(pay=1.0):
    return Held(pay=pay)
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@pytest.fixture
def cluster(tmp_path_factory):
    """A scheduler and two workers, in a folder from which they can import nothing of the test's.

    Dask listens on every interface by default, and serves HTTP even without its dashboard.
    """
    home, dask = tmp_path_factory.mktemp("cluster"), [sys.executable, "-m", "dask"]
    options = [*LOOPBACK, f"--scheduler-file={home}/address.json"]
    commands = [["scheduler", "--port=0"]] + [["worker", "--no-nanny", "--nthreads=1"]] * 2
    env = os.environ | {"TMPDIR": str(home)}
    processes = [subprocess.Popen([*dask, *c, *options], cwd=home, env=env) for c in commands]
    try:
        file = home / "address.json"
        text = until(
            lambda: file.exists() and file.read_text().strip().endswith("}") and file.read_text()
        )
        yield json.loads(text)["address"], processes, home
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_gives_the_local_results_though_a_worker_is_killed(cluster):
    address, processes, home = cluster
    Path("mine.py").write_text(WORLD.format(home=str(home)))
    Path("helper.py").write_text(Path(__file__).with_name("probes.py").read_text())
    job = {"steps": 3000, "settings": SMALL | {"world.pay": 2}, "progress": False}
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        stack.callback((home / "killed").touch)  # so that a failure does not hang
        remote = pool.submit(
            heedful.compare,
            "mine.py:world",
            ["commnet"],
            seeds=2,
            cluster=address,
            out="far",
            **job,
        )
        copied = until(
            lambda: remote.done() or next(Path().glob("far/commnet/*/checkpoints/*s"), None)
        )
        assert not remote.done(), remote.exception()
        listening = [
            socket.laddr.ip
            for process in processes
            for socket in psutil.Process(process.pid).net_connections()
            if socket.status == psutil.CONN_LISTEN
        ]
        seed = int(copied.parts[2][-1])
        (lock,) = [
            path.with_name(".lock")
            for path in home.glob("*/run.json")
            if (RunFolder(path.parent).record().method, RunFolder(path.parent).record().seed)
            == ("commnet", seed)
        ]
        (busy,) = [
            p
            for p in processes
            for child in psutil.Process(p.pid).children()
            if str(lock) in [f.path for f in child.open_files()]
        ]
        busy.kill()
        first_row = RunFolder(copied.parents[1]).log()[0]
        (home / "killed").touch()
        row = remote.result().rows[-1]
    assert set(listening) == {"127.0.0.1"}
    assert RunFolder(copied.parents[1]).log()[0] == first_row  # by its seconds, not trained again
    for seed in range(2):
        local = heedful.train("mine.py:world", "commnet", seed=seed, report=False, **job)
        far = heedful.load(f"far/commnet/seed-{seed}")
        assert local.result["score"] == row["seed_scores"][seed]
        assert [line["steps"] for line in far.log] == [line["steps"] for line in local.log]
        np.testing.assert_array_equal(weights(local.path), weights(far.path))


def test_stopping_the_command_stops_the_cluster_and_leaves_nothing_there(cluster):
    address, processes, _ = cluster
    sets = [f"--set={key}={value}" for key, value in SMALL.items()]
    command = ["compare", f"{probes.__file__}:Secret", "--methods=il", "--seeds=1", "--steps=4e9"]
    command += [*sets, "--set=train.log_every=1000", f"--cluster={address}", "--out=far"]
    client = subprocess.Popen([sys.executable, "-m", "heedful", *command])
    try:
        until(lambda: client.poll() is not None or any(Path().glob("far/il/*/checkpoints/*s")))
        client.send_signal(signal.SIGINT)
        assert client.wait(60) == 130
    finally:
        client.kill()
    until(lambda: not any(psutil.Process(process.pid).children() for process in processes))
    with Client(address, set_as_default=False) as watcher:
        held = watcher.run_on_scheduler(
            lambda dask_scheduler: [*dask_scheduler.tasks, *dask_scheduler.task_metadata]
        )
    assert not held


def test_an_address_that_is_no_address_is_refused(cli):
    status, _, errors = cli("compare", "switch-riddle", "--cluster=nonsense://", "--methods=il")
    assert status == 2 and "No Dask scheduler answers at nonsense://" in errors


def test_seeds_that_train_together_equal_seeds_that_train_apart():
    recipe = Recipe.named(Secret, "ic3net", 0).resolved(None, SMALL | {"train.steps": 100})
    jobs = [
        training.Job(replace(recipe, seed=seed), Path(f"{way}-{seed}"), replay=False)
        for way, seed in [("together", 0), ("together", 1), ("apart", 1)]
    ]
    for group in local_pool.together(jobs, most=2):
        training.train(group)
    np.testing.assert_allclose(weights("together-1"), weights("apart-1"), atol=1e-4)
    assert np.abs(weights("together-0") - weights("together-1")).max() > 0.1


def test_defaults_suit_the_device_and_the_teams_size(monkeypatch):
    def worlds(**given):
        recipe = Recipe.named("predator-prey-toxin", "samp", 0)
        return defaults.resolved(recipe, None, given).settings.train.worlds

    crowd = {"world.predators": 200}
    assert worlds() == worlds(**crowd, **{"train.worlds": 128}) == 128 > 4 * worlds(**crowd)
    monkeypatch.setattr(defaults, "device", lambda: "gpu")
    assert worlds() > 128


def test_a_delay_lengthens_the_default_rollout_and_counts_towards_memory():
    def needed(delay):
        given = {"world.predators": 200, "world.named": False, "train.worlds": 64}
        recipe = Recipe.named("predator-prey-toxin", "commnet", 0)
        recipe = defaults.resolved(recipe, None, given | {"channel.delay": delay})
        assert recipe.settings.train.rollout > delay
        team = build.game_of(recipe).team
        return memory.bytes_needed(team, recipe.settings.train.model_copy(update={"rollout": 1}))

    queue = 64 * 256 * 200 * (200 + 4 * 32)
    assert needed(256) - needed(0) > queue > needed(0)


@pytest.mark.parametrize("source", ["slurm", "cgroup 1", "cgroup 2"])
def test_a_jobs_memory_limit_is_heeded(source, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    if source == "slurm":
        monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    else:
        limit = "job/memory.max" if source == "cgroup 2" else "memory/job/memory.limit_in_bytes"
        Path("own").write_text("0::/job/step\n")
        Path(limit).parent.mkdir(parents=True)
        Path(limit).write_text(f"{100 * 2**20}\n")
    with pytest.raises(heedful.UsageError, match=r"the limit is this job's 0\.1 GB"):
        heedful.train("predator-prey-toxin", settings={"train.worlds": 1024})
