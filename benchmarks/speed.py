"""Measures the figures of docs/speed.md, but for those of peer.py. Run it on a quiet Linux machine.

python benchmarks/speed.py [main] [cores] [devices] [start] [limit] [policy] [teams] [commands]
    [methods]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import timing

from heedful.config.registry import BUILT_IN

WORLD = "predator-prey-toxin"
METHODS = [method for method in BUILT_IN["method"] if method != "random"]
SCALED = {
    "default": ["--steps=6e5"],
    "recurrent": ["--steps=8e4", "--preset=long", "--set=train.precision=float32"],
}


def main(folder: Path) -> None:
    run = folder / "run"
    trained = timing.heedful("train", WORLD, f"--out={run}")
    steps, speed, score = (trained.output[key] for key in ("steps", "steps_per_second", "score"))
    outside = trained.seconds - steps / speed
    print(
        f"train: {trained}, {speed:,.0f} steps/s, score {score:.1f}, {outside:.1f} s not training"
    )
    print("audit:", timing.heedful("audit", run))
    print("export:", timing.heedful("export", run, f"--out={folder}/export"))


def cores(folder: Path) -> None:
    """One run on all the cores, over one on a single core. A run on each shows the most to gain."""
    every = sorted(os.sched_getaffinity(0))

    def speed(job: list[str], allowed: list[int]) -> float:
        os.sched_setaffinity(0, allowed)  # of this thread, and so of the process that it starts
        out = f"--out={tempfile.mkdtemp(dir=folder)}"
        options = [*job, out, "--set=train.log_every=80000"]  # as often as a whole run pauses
        return timing.heedful("train", WORLD, *options, cache=folder).output["steps_per_second"]

    def at_once(job: list[str], *shares: list[int]) -> float:
        with ThreadPoolExecutor(len(shares)) as threads:
            return sum(threads.map(lambda allowed: speed(job, allowed), shares))

    for name, job in SCALED.items():
        turns = [[every[:1]], [every], [[core] for core in every]]
        speeds = [[at_once(job, *shares) for shares in turns] for _ in range(3)]
        one, whole, apart = map(statistics.median, zip(*speeds, strict=True))
        print(
            f"{name}: {one:,.0f} steps/s on one core, {whole:,.0f} on {len(every)}:",
            f"{whole / one:.2f} times. A run on each core: {apart / one:.2f} times.",
        )


def devices(folder: Path) -> None:
    """Whether a team that must talk learns as well on any number of devices, if simulated."""

    def success(count: int, seed: int) -> float:
        job = ["traffic-junction", f"--seed={seed}", f"--out={folder}/{count}-{seed}"]
        return timing.heedful("train", *job, cache=folder).output["metrics"]["success"]

    for count in (1, 2, 8):
        with patch.dict(os.environ, JAX_NUM_CPU_DEVICES=str(count), LOKY_MAX_CPU_COUNT="1"):
            print(f"{count} devices:", *(f"{success(count, s):.1%}" for s in range(3)), flush=True)


def start(folder: Path) -> None:
    command = [sys.executable, "-m", "heedful", "--help"]
    helps = timeit.repeat(lambda: subprocess.run(command, capture_output=True), number=1)
    print(f"--help: {min(helps):.2f} s")
    for name in ("first", "repeat"):
        began, out = time.time(), folder / name
        timing.heedful("train", WORLD, "--steps=1", f"--out={out}", cache=folder / "cache")
        print(f"first update, {name}: {(out / 'metrics.jsonl').stat().st_mtime - began:.1f} s")


def limit(folder: Path) -> None:
    """The most that XLA makes of all the cores, on large products."""
    import jax.numpy as jnp

    from heedful.xla.options import compiled

    product = compiled(lambda a: jnp.matmul(a, a, preferred_element_type=jnp.float32))
    for dtype in ("float32", "bfloat16"):
        a = jnp.ones((2048, 2048), dtype)
        best = min(timeit.repeat(lambda a=a: product(a).block_until_ready(), number=1, repeat=12))
        print(f"{dtype}: {2 * 2048**3 / best / 1e9:.0f} GFLOP/s")


def policy(folder: Path) -> None:
    import heedful
    from heedful.config.recipe import Recipe
    from heedful.deployment.policy import Policy
    from heedful.experiment.build import game_of

    def microseconds(world: str, method: str, settings: dict[str, Any], seen: Any) -> str:
        try:
            game = game_of(Recipe.named(world, method, 0).resolved(None, settings))
        except heedful.UsageError:
            return "-"
        team = Policy(game.team, game.team.build(0), "sample", 0)
        return f"{min(timeit.repeat(lambda: team.act(seen), number=100)) * 1e4:.0f}"

    print("policy.act, microseconds", *METHODS)
    for world, settings in [*((world, {}) for world in BUILT_IN["world"]), (WORLD, crowd(50))]:
        own = {key.removeprefix("world."): value for key, value in settings.items()}
        seen = heedful.parallel_env(world, **own).reset(seed=0)[0]
        print(world, len(seen), *(microseconds(world, m, settings, seen) for m in METHODS))


def crowd(predators: int) -> dict[str, Any]:
    """At the default density."""
    sizes = {"predators": predators, "prey": 4 * predators, "toxins": 2 * predators}
    sizes["size"] = round(256 * (predators / 5) ** 0.5)
    return {f"world.{name}": size for name, size in sizes.items()}


def teams(folder: Path) -> None:
    for predators, steps in [(5, 500_000), (50, 20_000), (200, 1_500)]:
        settings = crowd(predators) | {"world.max_steps": 100, "train.eval_episodes": 1}
        job = [*timing.sets(settings), f"--steps={steps}", f"--out={folder}/{predators}"]
        run = timing.heedful("train", WORLD, *job)
        print(f"{predators} predators: {run.output['steps_per_second']:,.0f} steps/s, {run}")


def each_command(folder: Path, world: str, *options: str, steps: int = 100_000) -> None:
    """After a short training. They share a cache that starts empty, as a newcomer's would."""
    run = folder / "run"
    jobs = [
        ["check", world, *options],
        ["train", world, f"--steps={steps}", f"--out={run}", *options],
        *([verb, run] for verb in ("eval", "audit", "report")),
        ["render", run, f"--out={folder}/team.gif"],
        ["export", run, f"--out={folder}/export"],
    ]
    times = [timing.heedful(*job, cache=folder / "cache") for job in jobs]
    cells = (f"{job[0]} {timed.seconds:.1f}" for job, timed in zip(jobs, times, strict=True))
    print(world, *options, *cells, f"{times[1].output['steps_per_second']:,.0f} steps/s")


def commands(folder: Path) -> None:
    for world in BUILT_IN["world"]:
        each_command(folder / world, world)
    short = crowd(50) | {"world.max_steps": 100}
    each_command(folder / "crowd", WORLD, *timing.sets(short), steps=10_000)


def methods(folder: Path) -> None:
    for method in METHODS:
        if method != "signal":  # the junction raises none
            job = [f"--method={method}", "--steps=3e5", f"--out={folder / method}"]
            run = timing.heedful("train", "traffic-junction", *job)
            print(f"{method}: {run.output['steps_per_second']:,.0f} steps/s, {run}")


PARTS = {
    part.__name__: part
    for part in (main, cores, devices, start, limit, policy, teams, commands, methods)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder))
