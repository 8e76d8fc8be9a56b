"""Does the default for an unknown world keep up with the best method? It resumes.

pip install '.[jaxmarl]' mpe2
python benchmarks/panel.py [TASK ...]

heedful's own worlds are named as outside code, so they get none of their tuned settings or targets.
"""

import csv
import shutil
import sys
from pathlib import Path

import numpy as np
from outside import SMAX_3M

import heedful
from heedful.config.parsing import WorldDefaults
from heedful.evaluation.intervals import of_difference

RESULTS = Path(__file__).parent / "results"
METHODS = ["il", "commnet", "vain", "amp", "samp"]
TARGETS = {"method.target": ["joint_reward", "learned"]}
SEEDS = 3
#: The defaults were chosen on the first four.
TASKS = {
    "predator-prey-toxin": ("heedful.worlds.predator_prey_toxin:PredatorPreyToxin", {}),
    "traffic-junction": ("heedful.worlds.traffic_junction:TrafficJunction", {}),
    "reference": ("jaxmarl:make", {"world.env_id": "MPE_simple_reference_v3"}),
    "smax-3m": ("jaxmarl:make", SMAX_3M),
    "grid-predator-prey": ("heedful.worlds.grid_predator_prey:GridPredatorPrey", {}),
    "defend-the-fort": ("heedful.worlds.defend_the_fort:DefendTheFort", {}),
    "spread": ("jaxmarl:make", {"world.env_id": "MPE_simple_spread_v3"}),
    "speaker-listener": ("mpe2.simple_speaker_listener_v4:parallel_env", {"train.steps": 200_000}),
}


def play(task: str) -> None:
    world, settings = TASKS[task]
    out = Path("runs", f"panel_{task}")
    heedful.compare(world, METHODS, seeds=SEEDS, vary=TARGETS, settings=settings, out=out)
    shutil.copy(out / "table.csv", RESULTS / f"panel_{task}.csv")


def summary(task: str) -> str:
    """Each row's mean, the default's share of the best gain over random, and its gain over `il`."""
    with (RESULTS / f"panel_{task}.csv").open() as file:
        scores = {
            f"{row['method']} {row['method.target']}".strip(): [
                float(row[f"seed_{seed}"]) for seed in range(SEEDS)
            ]
            for row in csv.DictReader(file)
        }
    means = {name: np.mean(each) for name, each in scores.items()}
    default = WorldDefaults("any").method
    share = (means[default] - means["random"]) / (max(means.values()) - means["random"])
    low, high = of_difference(scores[default], scores["il"])
    rows = ", ".join(f"{name} {mean:.4g}" for name, mean in means.items())
    return f"{task}: {rows}. {default} has {share:.0%}, and gains {low:.3g} to {high:.3g} over il."


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(TASKS):
        sys.exit(f"Name none or more of: {', '.join(TASKS)}")
    for task in sys.argv[1:] or TASKS:
        play(task)
        print(summary(task), flush=True)
