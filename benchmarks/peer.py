"""heedful beside JaxMARL's own IPPO baselines on simple_spread. Run it on a quiet Linux machine.

pip install '.[jaxmarl]' distrax hydra-core wandb
python benchmarks/peer.py JAXMARL_CHECKOUT [ff] [rnn] [seeds] [defaults] [avx2] [gpu]
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import timing

HERE = Path(__file__).parent
SPREAD = ["jaxmarl:make", "--method=samp", "--set=world.env_id=MPE_simple_spread_v3"]
STEPS, FLOAT32 = 3_000_000, "--set=train.precision=float32"
#: Enough for a speed, though not for a score.
BRIEF_STEPS = {"ff": 1_000_000, "rnn": 150_000}
GPU_STEPS, GPU_WORLDS = 20_000_000, 4096
GPU_BATCH = {"train.worlds": 32_768, "train.rollout": 16, "train.minibatches": 4}


def theirs(kind: str, seeds: int, steps: int, *worlds: int) -> dict[str, float]:
    return timing.python(HERE / "jaxmarl_baseline.py", checkout, kind, seeds, steps, *worlds).output


def ours(kind: str, steps: int, out: Path, *options: str) -> dict[str, float]:
    """Like theirs, the score is of the training episodes in the last fiftieth."""
    job = [f"--config={HERE}/jaxmarl-{kind}.toml", f"--steps={steps}", f"--out={out}", *options]
    result = timing.heedful("train", "jaxmarl:make", "--method=il", *job).output
    return result | {"score": timing.log(out)[-1]["score"]}


def show(name: str, peer: dict[str, float], own: dict[str, float]) -> None:
    sides = (
        f"{side['steps_per_second']:,.0f} steps/s, score {side['score']:.1f}"
        for side in (peer, own)
    )
    ratio = own["steps_per_second"] / peer["steps_per_second"]
    print("{}: JaxMARL {}; heedful {}; {:.2f} times".format(name, *sides, ratio), flush=True)


def four_seeds(out: Path) -> None:
    import jax

    peer = theirs("ff", 4, STEPS)
    job = [f"--config={HERE}/jaxmarl-ff.toml", f"--steps={STEPS}", f"--out={out}", FLOAT32]
    row = timing.heedful("compare", "jaxmarl:make", "--methods=il", "--seeds=4", *job).output[
        "rows"
    ][-1]
    at_once = min(len(os.sched_getaffinity(0)), 4) if jax.default_backend() == "cpu" else 4
    score = sum(timing.log(out / run)[-1]["score"] for run in row["runs"]) / 4
    show(
        "ff, 4 seeds", peer, {"steps_per_second": row["steps_per_second"] * at_once, "score": score}
    )


def defaults(peer: dict[str, float], out: Path) -> None:
    """The whole command, from its start to its report, on a twentieth of the steps."""
    own = timing.heedful("train", *SPREAD, f"--steps={STEPS // 20}", f"--out={out}")
    print(
        f"defaults: JaxMARL scores {peer['score']:.1f} in {peer['seconds']:.0f} s;",
        f"heedful {own.output['score']:.1f} in {own.seconds:.0f} s,",
        f"{own.seconds / peer['seconds']:.2f} of the time",
    )


def avx2(out: Path) -> None:
    """Both sides, with the code that XLA generates held to what most laptops have."""
    with patch.dict(os.environ, XLA_FLAGS="--xla_cpu_max_isa=AVX2"):
        for kind, steps in BRIEF_STEPS.items():
            show(f"{kind}, AVX2", theirs(kind, 1, steps), ours(kind, steps, out / kind, FLOAT32))


def gpu(out: Path) -> None:
    """SAMP, and then both sides, with as many worlds as a GPU wants."""
    job = ["--steps=5e7", *timing.sets(GPU_BATCH), f"--out={out / 'samp'}"]
    run = timing.heedful("train", "predator-prey-toxin", *job)
    print(f"samp on predator-prey-toxin: {run.output['steps_per_second']:,.0f} steps/s, {run}")
    for kind in BRIEF_STEPS:
        own = ours(kind, GPU_STEPS, out / kind, f"--set=train.worlds={GPU_WORLDS}")
        show(f"{kind}, {GPU_WORLDS} worlds", theirs(kind, 1, GPU_STEPS, GPU_WORLDS), own)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    checkout, parts = sys.argv[1], sys.argv[2:] or ["ff", "rnn", "seeds", "defaults", "avx2"]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # processes take turns on one GPU
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind in BRIEF_STEPS:
            if kind in parts or (kind == "ff" and "defaults" in parts):
                show(
                    kind, peer := theirs(kind, 1, STEPS), ours(kind, STEPS, folder / kind, FLOAT32)
                )
                if kind == "ff" and "defaults" in parts:
                    defaults(peer, folder / "defaults")
        if "avx2" in parts:
            avx2(folder / "avx2")
        if "seeds" in parts:
            four_seeds(folder / "seeds")
        if "gpu" in parts:
            gpu(folder / "gpu")
