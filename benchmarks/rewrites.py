"""What each of the rewrites in `heedful/xla` is worth: training's speed with it, over that without.

python benchmarks/rewrites.py [JOB]...
"""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax

from heedful.config import parsing
from heedful.config.recipe import Recipe
from heedful.experiment import build, defaults
from heedful.training.critics import initial_params
from heedful.training.drivers import driver_of
from heedful.xla import hoisting, products

HERE, TURNS, SECONDS = Path(__file__).parent, 12, 0.25
FLOAT32, BFLOAT16 = ({"train.precision": name} for name in ("float32", "bfloat16"))
RECURRENT = parsing.from_file(HERE / "jaxmarl-rnn.toml")
# The same network and batch, for a JAX that is too new for JaxMARL.
RECURRENT_MODEL = {key: value for key, value in RECURRENT.items() if key != "world.env_id"}
JOBS = {
    "main": ("predator-prey-toxin", "samp", None, {}),
    "long": ("predator-prey-toxin", "samp", "long", FLOAT32),
    "long-bfloat16": ("predator-prey-toxin", "samp", "long", BFLOAT16),
    "switch": ("switch-riddle", "dial", None, {}),
    "few-worlds": ("predator-prey-toxin", "il", None, RECURRENT_MODEL | FLOAT32),
    "jaxmarl-rnn": ("jaxmarl:make", "il", None, RECURRENT | FLOAT32),
}
WITHOUT = {
    "hoisting": patch.object(hoisting, "scan", jax.lax.scan),
    "products": patch.object(products, "with_fast_products", lambda function, _: function),
}


def stopwatch(job: str, change: AbstractContextManager[Any]) -> Callable[[], float]:
    """Compile a job, and give a function that trains it briefly and gives its steps a second."""
    world, method, preset, given = JOBS[job]
    learner = build.learner_of(defaults.resolved(Recipe.named(world, method, 0), preset, given))
    with change:
        driver = driver_of(learner, params := initial_params(learner.game.team, 0))
    driver.compile(states := [driver.begin(params, 0, None)])

    def speed() -> float:
        first, began = int(states[0].steps), time.perf_counter()
        states[0] = jax.block_until_ready(driver.run_until(states, [first + stretch]))[0][0]
        return (int(states[0].steps) - first) / (time.perf_counter() - began)

    stretch = 1
    speed()
    stretch = max(int(speed() * SECONDS), 1)
    return speed


if __name__ == "__main__":
    for job in sys.argv[1:] or JOBS:
        usual = stopwatch(job, nullcontext())
        others = {name: stopwatch(job, change) for name, change in WITHOUT.items()}
        # In turns, since a shared machine's speed drifts.
        gains = {
            name: statistics.median(usual() / other() for _ in range(TURNS))
            for name, other in others.items()
        }
        print(job, *(f"{name} {gain:.2f}" for name, gain in gains.items()), flush=True)
