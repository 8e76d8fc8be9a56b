"""Regenerates the tables of docs/results.md. Each resumes, and leaves its CSV in results/.

python benchmarks/learning.py predator-prey-toxin [more names]
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import heedful
from heedful.terminal import show_table

PRESSURES = ["signalling", "specialization", "limited_vision", "time_pressure", "collective_goals"]
POSTER_WORLDS = ["resource-mining", "defend-the-fort"]

# Defaults were tuned on seeds from 100 up, and these count from 0.
TABLES: dict[str, list[dict[str, Any]]] = {
    "predator-prey-toxin": [{"world": "predator-prey-toxin"}],
    "samp-seeds": [{"world": "predator-prey-toxin", "methods": ["samp"], "seeds": 10}],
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
