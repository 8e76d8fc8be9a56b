"""Regenerates the tables of docs/results.md. Each resumes, and leaves its CSV in results/.

python benchmarks/learning.py predator-prey-toxin [more names]
"""

import shutil
import sys
from pathlib import Path
from typing import Any

from speed import crowd

import heedful
from heedful.config.parsing import WorldDefaults
from heedful.report.terminal import show_table

PRESSURES = ["signalling", "specialization", "limited_vision", "time_pressure", "collective_goals"]
FORT = "defend-the-fort"
POSTER_WORLDS = ["resource-mining", FORT]
PPT, THREE_KINDS = "predator-prey-toxin", ["il", "commnet", "samp"]
FIRST_GRID = {
    "train.learning_rate": [3e-3, 6e-3],
    "train.entropy_weight": [0.05, 0.1],
    "train.gae_lambda": [0.5, 0.7],
}
SECOND_GRID = {"train.learning_rate": [6e-3, 1e-2], "train.entropy_weight": [0.1, 0.2]}
NO_GRADIENT, LEARNED = {"method.gradient": False}, {"method.target": "learned"}
#: For each constant of mining that the poster leaves out, two values other than ours.
MINING_CONSTANTS = {
    "ore_steps": [3, 30],
    "basket": [2, 4],
    "stock_steps": [100, 600],
    "unit_steps": [60, 400],
    "joint_reward": [1, 100],
    "max_steps": [500, 8000],
}
LONG_GAMES = {"world.max_steps": 8000}
#: Seeds 0 to 9 had a part in choosing how words are learnt, so they cannot test it.
FRESH_SEEDS = [*range(10, 15)]


def tuned_for_words(world: str) -> dict[str, Any]:
    """The defaults that `symbol` has in a world, and `il` lacks."""
    own, usual = (WorldDefaults(world).settings(method, None, {}) for method in ("symbol", "il"))
    return {key: value for key, value in own.items() if usual.get(key) != value}


def proposal(weights: dict[str, list[float]]) -> dict[str, Any]:
    """A search for words in the fort, with no gradient through the channel."""
    job = {"world": FORT, "methods": ["symbol"], "settings": NO_GRADIENT}
    return job | {"seeds": [100, 101], "vary": weights}


# Searches use seeds from 100 up, and no other table does.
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
    "learned": [
        {"world": PPT, "methods": ["samp"], "seeds": 5, "settings": LEARNED},
        {
            "world": "traffic-junction",
            "methods": ["samp"],
            "seeds": 5,
            "settings": {"world.level": "medium"} | LEARNED,
        },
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
    "constants": [
        {"world": "resource-mining", "settings": {f"world.{constant}": value}}
        for constant, values in MINING_CONSTANTS.items()
        for value in values
    ],
    "long-games": [
        {"world": "resource-mining", "seeds": [5, 6, 7], "settings": LONG_GAMES | settings}
        for settings in (
            {},
            {"world.stock_steps": 600},
            {"world.stock_steps": 600, "train.steps": 15_000_000},
            {"world.joint_reward": 1},
            {"world.joint_reward": 1, "world.stock_steps": 600},
            {"world.joint_reward": 1, "train.steps": 15_000_000},
        )
    ],
    "words": [
        {"world": FORT, "methods": ["symbol"], "seeds": [*range(10, 20)]},
        {"world": "resource-mining", "methods": ["symbol"], "seeds": FRESH_SEEDS},
        {"world": "switch-riddle", "methods": ["symbol"], "seeds": FRESH_SEEDS},
    ],
    "words-silent": [
        {"world": world, "methods": ["il"], "settings": tuned_for_words(world)}
        for world in POSTER_WORLDS
    ],
    "other-ways": [
        {"world": FORT, "methods": ["symbol"], "settings": NO_GRADIENT},
        {"world": FORT, "methods": ["dial"], "settings": {"method.bits": 1}},
        {"world": FORT, "methods": ["commnet"], "settings": {"method.width": 1, "channel.bits": 1}},
    ],
    "manipulation-reward": [proposal({"method.manipulation_reward": [0.01, 0.1, 1, 10]})],
    "manipulation-loss": [proposal({"method.manipulation_loss": [0.003, 0.03, 0.3, 3]})],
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
    if table == "words-silent":  # whose settings would make too long a name
        settings = []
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
