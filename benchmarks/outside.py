"""Trains on other packages' environments with default settings, beside random play.

pip install '.[jaxmarl]' mpe2 'pettingzoo[sisl]'
python benchmarks/outside.py [speaker-listener] [spread] [pursuit] [smax] [overhead] [tag]
"""

import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import timing

from heedful.config import registry

PURSUIT = "pettingzoo.sisl.pursuit_v6:parallel_env"
SPREAD = "mpe2.simple_spread_v4:parallel_env"
TAG = "mpe2.simple_tag_v4:parallel_env"
SMAX_3M = {"world.env_id": "HeuristicEnemySMAX", "world.num_allies": 3, "world.num_enemies": 3}
JOBS = {
    "speaker-listener": ("mpe2.simple_speaker_listener_v4:parallel_env", {}, 1_000_000),
    "spread": (SPREAD, {"world.continuous_actions": True}, 500_000),
    "pursuit": (PURSUIT, {}, 50_000),
    "smax": ("jaxmarl:make", SMAX_3M, 2_000_000),
}


def bare_speed(world: str, worlds: int, rounds: int) -> float:
    """Of as many environments as a worker holds, under actions that were drawn beforehand."""
    envs = [registry.load("world", world)() for _ in range(worlds)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    actions = [
        {a: env.action_space(a).sample() for a in env.agents} for _ in range(rounds + worlds)
    ]
    began, steps = time.perf_counter(), 0
    for index in range(rounds):
        for env, chosen in zip(envs, actions[index:], strict=False):
            steps += bool(env.agents)
            env.step(chosen) if env.agents else env.reset()
    return steps / (time.perf_counter() - began)


def overhead() -> None:
    cores = len(os.sched_getaffinity(0))
    for world, steps in [(SPREAD, 80_000), (JOBS["speaker-listener"][0], 120_000), (PURSUIT, 6144)]:
        share = [(world, 64 // cores, steps // 64)] * cores
        with ProcessPoolExecutor(cores) as pool:
            bare = sum(pool.map(bare_speed, *zip(*share, strict=True)))
        job = [f"--steps={steps}", "--set=train.eval_episodes=2", f"--out=runs/{time.time():.0f}"]
        speed = timing.heedful("train", world, "--method=samp", *job).output["steps_per_second"]
        print(f"{world}: {bare:,.0f} steps/s bare, {speed:,.0f} in training, {speed / bare:.0%}")


def tag() -> None:
    """Three chasers are the team, and the one that they chase learns in silence."""
    job = ["compare", TAG, "--set=train.team=adversary_*", "--methods=il,commnet", "--steps=4e5"]
    run = timing.heedful(*job, "--out=runs/tag")
    for row in run.output["rows"]:
        low, high = row["ci"]
        prey = row["agent_scores"]["agent_0"]
        print(f"{row['method']}: {row['score']:.1f} [{low:.1f}, {high:.1f}], prey {prey:.1f}")
    audit = timing.heedful("audit", "runs/tag/commnet/seed-0", "--trust", "--episodes=256")
    print(*audit.output["sentences"], run, sep="\n")


if __name__ == "__main__":
    others = {"overhead": overhead, "tag": tag}
    for name in sys.argv[1:] or [*JOBS, *others]:
        if name in others:
            others[name]()
            continue
        world, settings, steps = JOBS[name]
        job = ["train", world, *timing.sets(settings)]
        blind = timing.heedful(*job, "--method=random", f"--out=runs/{name}-random").output
        job += ["--set=train.eval_episodes=32"] * (world == PURSUIT)  # each takes seconds
        run = timing.heedful(*job, "--method=samp", f"--steps={steps}", f"--out=runs/{name}")
        scores = (
            f"{r['score']:.2f} (sd {r['score_std']:.2f}, {r['episodes']} episodes)"
            for r in (blind, run.output)
        )
        speed = f"{run.output['steps_per_second']:,.0f} steps/s"
        print(
            "{}: random {}, trained {}".format(name, *scores),
            f"after {steps:,} steps; {run}, {speed}",
            flush=True,
        )
