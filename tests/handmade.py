"""Results, audits, replays and folders that are written by hand, so nothing is trained."""

import json
from pathlib import Path

import numpy as np

from heedful.runs.folder import RunFolder
from heedful.runs.replays import Replay

RECORD = json.loads((Path(__file__).parent / "stored/format-1/run.json").read_text())
RECORD["settings"]["train"] = {"steps": 1000}


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def result(score=1.0, **more):
    """With only the keys that release 0.1.0 wrote."""
    found = {"score": score, "score_std": 0.5, "episodes": 1200, "metrics": {}, "attention": None}
    found["episode_steps"] = 20.0
    return found | {"bits_per_step": 8.0, "steps": 1000, "steps_per_second": 50.0} | more


def audit(**more):
    """The same findings as `old_audit`, with the keys that have been added since."""
    newer = {"team": ["a", "b"], "is_silent": False, "method": "dial", "trained_steps": 1000}
    return old_audit(**newer, code_differs=[], scores_cancel=False) | more


def old_audit(**more):
    """Of release 0.1.0. `a` moves `b` by 0.23 nats, and `b` moves `a` by 0.0014."""
    free = {way: {"loss": 0.0, "ci": [0.0, 0.0]} for way in ("mute", "shuffle")}
    counts = [[0, 500], [500, 0]]
    return {
        "agents": ["a", "b"],
        "episodes": 128,
        "score": 3.0,
        "influence": [[0, 0.0014], [0.23, 0]],
        "mean_influence": 0.1157,
        "untrained_influence": 2e-8,
        "delayed_influence": None,
        "samples": {"linked": counts, "raised": counts},
        "dependence": free | {"senders": [free, free]},
        "skipped": {},
        "sentences": ["Messages move the listener on 2 of 2 links."],
        **dict.fromkeys(["attention_manipulation", "goals", "signalling", "attention", "benefit"]),
    } | more


def replay(steps=20, trained_steps=1000, **arrays):
    """Two agents who stand still, each torn between two actions."""
    layer = {"name": "agent", "form": "disc", "colour": "#0072B2", "seen_by": None}
    about = {"agents": ["a", "b"], "width": 4.0, "height": 2.0, "layers": [layer]}
    about |= {"outline": ["left", "right"], "names_actions": True}
    about |= {"trained_steps": trained_steps, "is_whole": True}
    still = {
        "layer.0": np.tile(np.float32([[1, 1, 0.3], [3, 1, 0.3]]), (steps, 1, 1)),
        "score": np.zeros(steps, "f"),
        "alive": np.ones((steps, 2), bool),
        "action": np.zeros((steps, 2, 1), "i"),
        "policy": np.full((steps, 2, 2), 0.5, "f"),
    }
    return Replay(about, still | arrays)


def log(steps, rows, /, **metrics):
    """Its score is a hundredth of the steps so far."""
    ends = [steps * (row + 1) // rows for row in range(rows)]
    return [
        {"steps": end, "seconds": end / 50, "episodes": 10, "score": end / 100, "metrics": metrics}
        for end in ends
    ]


def run(path, method="dial", seed=0, steps=1000, log=(), **findings):
    """A folder with an empty checkpoint. Findings, such as `result`, are written in order."""
    folder = RunFolder(Path(path))
    folder.checkpoints.mkdir(parents=True)
    (folder.checkpoints / f"step-{steps:010}.safetensors").touch()
    (folder.path / "run.json").write_text(json.dumps(RECORD | {"method": method, "seed": seed}))
    folder.log_file.write_text("".join(json.dumps(row) + "\n" for row in log))
    for name, finding in findings.items():
        (folder.path / f"{name}.json").write_text(json.dumps(finding))
    return folder


def table_row(**more):
    """A row of a comparison's table, with one finished seed."""
    row = {"method": "dial", "label": None, "settings": {}, "runs": ["0/0"], "failures": []}
    row |= {"score": 1.0, "ci": None, "seed_scores": [1.0], "score_std": 0.5, "episodes": 1200}
    row |= {"agent_scores": {}, "scores_cancel": False, "metrics": {}, "seed_metrics": {}}
    return row | {"bits_per_step": 8.0, "steps_per_second": 50.0} | more


def comparison(rows, seeds=(0, 1)):
    """Only the plan, in the current folder. Its runs are at "ROW/SEED", counting rows from 0."""
    planned = [
        {"method": "dial", "settings": {}, "runs": [f"{index}/{seed}" for seed in seeds]} | row
        for index, row in enumerate(rows)
    ]
    plan = {"world": "w", "seeds": list(seeds), "command": "", "rows": planned}
    plan |= {"format": 2, "plan": []}
    Path("comparison.json").write_text(json.dumps(plan))
    return Path()
