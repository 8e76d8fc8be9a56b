"""Score against bits and against drop rate, for teams trained with the limit and without it.

python benchmarks/links.py
"""

from pathlib import Path

import numpy as np

import heedful
from heedful.xla.options import keep_compilations

LIMITS = {"channel.bits": [1, 2, 4], "channel.drop": [0.1, 0.3, 0.6]}
JOB = {
    "world": "traffic-junction",
    "methods": ["samp"],
    "steps": 400_000,
    "settings": {"train.entropy_weight": 0.3},
}


def cell(results: list[dict]) -> str:
    success, exits = (
        np.mean([r["metrics"][name] for r in results]) for name in ("success", "exits")
    )
    scores = [result["score"] for result in results]
    each = ", ".join(f"{score:.1f}" for score in scores)
    return f"{np.mean(scores):.1f} ({each}) | {success:.1%} | {exits:.1f}"


def runs(comparison: heedful.Comparison) -> list[list[heedful.Run]]:
    return [
        [heedful.load(comparison.path / run) for run in row["runs"]] for row in comparison.rows[1:]
    ]


if __name__ == "__main__":
    keep_compilations()
    (free,) = runs(heedful.compare(**JOB, out=Path("runs/links_free")))
    print(f"| None | {cell([run.result for run in free])} | | | |")
    for key, values in LIMITS.items():
        limited = runs(heedful.compare(**JOB, vary={key: values}, out=Path(f"runs/links_{key}")))
        for value, trained_with in zip(values, limited, strict=True):
            without = cell([run.evaluate(settings={key: value}) for run in free])
            print(f"| `{key}={value}` | {cell([run.result for run in trained_with])} | {without} |")
