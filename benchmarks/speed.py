"""Measures the figures of docs/speed.md. Run it on a quiet Linux machine.

python benchmarks/speed.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

WORLD = "predator-prey-toxin"


def world_alone(worlds: int = 128, steps: int = 500, repeats: int = 8) -> float:
    """Steps a second under random actions, with every observation computed."""
    import jax

    from heedful.compiler import compiled
    from heedful.core import stream
    from heedful.worlds.predator_prey_toxin import PredatorPreyToxin

    world = PredatorPreyToxin()

    @compiled
    def play(seed: int) -> Any:
        def step(carry: Any, inputs: Any) -> Any:
            # The barrier keeps XLA from skipping the time steps that nothing reads.
            return jax.lax.optimization_barrier(jax.vmap(world.step)(carry[0], *inputs)), None

        start = jax.vmap(world.reset)(jax.random.split(stream(seed, 0), worlds))
        actions = jax.random.randint(stream(seed, 1), (steps, worlds, world.predators), 0, 4)
        return jax.lax.scan(
            step, start, (actions, jax.random.split(stream(seed, 2), (steps, worlds)))
        )

    jax.block_until_ready(play(0))
    began = time.perf_counter()
    jax.block_until_ready([play(seed) for seed in range(repeats)])
    return worlds * steps * repeats / (time.perf_counter() - began)


def timed(*arguments: str) -> tuple[dict[str, Any], str]:
    """A command's JSON, and its wall time and peak memory, with nothing compiled beforehand."""
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "heedful", *arguments, "--json"],
            stdout=subprocess.PIPE,
            env=os.environ | {"XDG_CACHE_HOME": cache},
        )
        output = process.stdout.read()
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / 2**20
        return json.loads(output), f"{time.perf_counter() - began:.1f} s, {peak:.2f} GB"


def main() -> None:
    cores = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory() as folder:
        result, cost = timed("train", WORLD, f"--out={folder}/run")
        print(
            f"train: {cost}, {result['steps_per_second']:,.0f} steps/s, score {result['score']:.1f}"
        )
        print("audit:", timed("audit", f"{folder}/run")[1])
        options = [
            "--methods=samp",
            f"--seeds={len(cores)}",
            "--steps=1e6",
            f"--out={folder}/table",
        ]
        each = timed("compare", WORLD, *options)[0]["rows"][-1]["steps_per_second"]
        print(f"compare: {each * len(cores):,.0f} steps/s over {len(cores)} cores")
    os.sched_setaffinity(0, [min(cores)])
    print(f"the world alone: {world_alone():,.0f} steps/s on one core")


if __name__ == "__main__":
    main()
