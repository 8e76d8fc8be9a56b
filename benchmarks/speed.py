"""Measures the figures of docs/speed.md, but for those of peer.py. Run it on a quiet Linux machine.

python benchmarks/speed.py [main] [start] [limit] [policy] [teams] [commands] [methods]
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import timing

from heedful.config.registry import BUILT_IN

WORLD = "predator-prey-toxin"
METHODS = [method for method in BUILT_IN["method"] if method != "random"]


def main(folder: Path) -> None:
    run, cores = folder / "run", len(os.sched_getaffinity(0))
    trained = timing.heedful("train", WORLD, f"--out={run}")
    speed, score = (trained.output[key] for key in ("steps_per_second", "score"))
    report = (run / "report.html").stat().st_mtime - (run / "result.json").stat().st_mtime
    print(
        f"train: {trained}, {speed:,.0f} steps/s, score {score:.1f}, {report:.1f} s on the report"
    )
    print("audit:", timing.heedful("audit", run))
    options = ["--methods=samp", f"--seeds={cores}", "--steps=1e6", f"--out={folder}/table"]
    each = timing.heedful("compare", WORLD, *options).output["rows"][-1]["steps_per_second"]
    print(f"compare: {each * cores:,.0f} steps/s over {cores} cores")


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


PARTS = {part.__name__: part for part in (main, start, limit, policy, teams, commands, methods)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder))
