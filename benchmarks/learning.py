"""Regenerates the tables of docs/results.md. Each resumes, and leaves its CSV in results/.

python benchmarks/learning.py predator-prey-toxin [more names]
"""

import shutil
import sys
from pathlib import Path
from typing import Any

from speed import crowd

import heedful
from heedful.report.terminal import show_table

PRESSURES = ["signalling", "specialization", "limited_vision", "time_pressure", "collective_goals"]
POSTER_WORLDS = ["resource-mining", "defend-the-fort"]
PPT, THREE_KINDS = "predator-prey-toxin", ["il", "commnet", "samp"]
FIRST_GRID = {
    "train.learning_rate": [3e-3, 6e-3],
    "train.entropy_weight": [0.05, 0.1],
    "train.gae_lambda": [0.5, 0.7],
}
SECOND_GRID = {"train.learning_rate": [6e-3, 1e-2], "train.entropy_weight": [0.1, 0.2]}

# Defaults were tuned on seeds from 100 up, and all tables but "tuning" count from 0.
TABLES: dict[str, list[dict[str, Any]]] = {
    PPT: [{"world": PPT, "seeds": 5}],
    "samp-seeds": [{"world": PPT, "methods": ["samp"], "seeds": 10}],
    "tuning": [
        {"world": PPT, "seeds": [100], "vary": FIRST_GRID},
        {"world": PPT, "seeds": [100], "vary": SECOND_GRID, "settings": {"train.gae_lambda": 0.25}},
    ],
    "long": [{"world": PPT, "methods": ["samp"], "seeds": 5, "preset": "long"}],
    "long-silent": [{"world": PPT, "methods": ["il"], "preset": "long"}],
    "targets": [
        {
            "world": PPT,
            "methods": ["samp"],
            "seeds": 5,
            "vary": {"method.target": ["in_view", "joint_reward"]},
        }
    ],
    "harsher": [
        {"world": PPT, "methods": THREE_KINDS, "settings": settings}
        for settings in ({"world.toxins": 30}, {"world.prey": 10})
    ],
    "team-size": [{"world": PPT, "methods": THREE_KINDS, "steps": 10**6, "settings": crowd(20)}],
    "signals": [{"world": world, "seeds": 5} for world in POSTER_WORLDS],
    "stag-hunt": [{"world": "stag-hunt", "vary": {"train.goal_bonus": [0, 1]}}],
    "pressures": [
        {"world": world, "settings": {f"world.{pressure}": False}}
        for world in POSTER_WORLDS
        for pressure in PRESSURES
    ],
    "symbols": [
        {"world": world, "methods": ["symbol"], "vary": {"method.manipulation_reward": [0, 0.1]}}
        for world in POSTER_WORLDS
    ],
    "traffic-junction": [
        {"world": "traffic-junction", "seeds": 5, "settings": {"world.level": level}}
        for level in ("easy", "medium")
    ]
    + [{"world": "traffic-junction", "methods": ["samp"], "settings": {"world.level": "hard"}}],
    "grid-predator-prey": [
        {
            "world": "grid-predator-prey",
            "methods": ["samp"],
            "seeds": seeds,
            "settings": {"world.level": level},
        }
        for level, seeds in [("easy", 5), ("medium", 5), ("hard", 3)]
    ],
    "switch-riddle": [{"world": "switch-riddle", "seeds": 5}],
}


def name_of(table: str, job: dict[str, Any]) -> str:
    settings = [
        f"{key.split('.')[1]}={value}".lower() for key, value in job.get("settings", {}).items()
    ]
    return "_".join(dict.fromkeys([table, job["world"], *settings]))


if __name__ == "__main__":
    if not sys.argv[1:] or set(sys.argv[1:]) - set(TABLES):
        sys.exit(f"Name one or more of: {', '.join(TABLES)}")
    for table in sys.argv[1:]:
        for job in TABLES[table]:
            name = name_of(table, job)
            comparison = heedful.compare(**job, out=Path("runs", name))
            show_table(comparison.table)
            shutil.copy(
                comparison.path / "table.csv", Path(__file__).parent / "results" / f"{name}.csv"
            )
