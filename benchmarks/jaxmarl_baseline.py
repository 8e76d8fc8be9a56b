"""Times one of JaxMARL's own IPPO baselines, unchanged, and prints JSON. peer.py runs this.

python benchmarks/jaxmarl_baseline.py CHECKOUT ff|rnn SEEDS STEPS [WORLDS]
"""

import json
import runpy
import sys
import time
from pathlib import Path

began = time.perf_counter()
checkout, kind, seeds, steps, *worlds = sys.argv[1:]
sys.path.insert(0, checkout)

import jax  # noqa: E402
import numpy as np  # noqa: E402
import wandb  # noqa: E402
from omegaconf import OmegaConf  # noqa: E402

folder = Path(checkout, "baselines", "IPPO")
config = OmegaConf.to_container(OmegaConf.load(folder / "config" / f"ippo_{kind}_mpe.yaml"))
config["TOTAL_TIMESTEPS"] = int(float(steps))
config["NUM_ENVS"] = int(worlds[0]) if worlds else config["NUM_ENVS"]
logged = []
wandb.log = lambda row, **_: logged.append(row)  # cheaper than its own, even when that is disabled

train = runpy.run_path(str(folder / f"ippo_{kind}_mpe.py"))["make_train"](config)
keys = jax.random.split(jax.random.PRNGKey(0), int(seeds))
train, keys = (jax.vmap(train), keys) if len(keys) > 1 else (train, keys[0])
program = jax.jit(train).lower(keys).compile()
compiled = time.perf_counter()
jax.block_until_ready(program(keys))
jax.effects_barrier()
ended = time.perf_counter()

taken = int(seeds) * config["NUM_UPDATES"] * config["NUM_STEPS"] * config["NUM_ENVS"]
last = logged[-max(len(logged) // 50, 1) :]
score = np.mean([row.get("returned_episode_returns", row.get("returns")) for row in last])
speed = taken / (ended - compiled)
print(json.dumps({"steps_per_second": speed, "seconds": ended - began, "score": float(score)}))
