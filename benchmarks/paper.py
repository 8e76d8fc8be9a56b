"""The SAMP paper's Table 1, Figure 4 and Figure 5, under `--preset paper`. It resumes.

python benchmarks/paper.py [SEEDS]
"""

import csv
import sys
from pathlib import Path
from typing import Any

import jax
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle

import heedful
from heedful import scene
from heedful.env.timestep import canonical
from heedful.evaluation import intervals
from heedful.experiment.build import game_of
from heedful.report import charts
from heedful.runs import checkpoints
from heedful.runs.folder import RunFolder
from heedful.training.stored_state import restored_params
from heedful.worlds.predator_prey_toxin import PredatorPreyToxin
from heedful.xla.options import compiled

ROOT, FOLDER = Path(__file__).parents[1], Path("runs/paper")
LAST_EPOCHS, EPISODES = 20, 16
#: Each is a title, and how many fellows each predator has in view, in rising order.
SITUATIONS = [
    ("one pair", [0, 0, 0, 1, 1]),
    ("all apart", [0, 0, 0, 0, 0]),
    ("two pairs", [0, 1, 1, 1, 1]),
    ("three together", [0, 0, 2, 2, 2]),
]


def training_means(run: Path) -> tuple[float, float]:
    """Score and collisions, over the episodes of the last epochs. `random` has only a result."""
    rows = RunFolder(run).log()[-LAST_EPOCHS:] or [RunFolder(run).result()]
    values = [(row["score"], row["metrics"]["collisions"]) for row in rows]
    return tuple(np.average(values, axis=0, weights=[row["episodes"] for row in rows]))


def table_1(table: dict[str, Any]) -> None:
    header = ["method", "score", "ci_low", "ci_high", "collisions", "scoring_rate"]
    lines = [header + [f"seed_{seed}" for seed in table["seeds"]]]
    for row in table["rows"]:
        scores, collisions = np.transpose([training_means(FOLDER / run) for run in row["runs"]])
        ends, rate = intervals.of_mean(scores) or [np.nan] * 2, scores.mean() / collisions.mean()
        numbers = [scores.mean(), *ends, collisions.mean(), rate, *scores]
        lines.append([row["method"], *(f"{number:.2f}" for number in numbers)])
    save("paper", lines)
    csv.writer(sys.stdout).writerows(lines)


def figure_4(table: dict[str, Any]) -> Figure | None:
    runs = [run for row in table["rows"] if row["method"] != "random" for run in row["runs"]]
    curves = [[f"{row['score']:.1f}" for row in RunFolder(FOLDER / run).log()] for run in runs]
    epochs = [[epoch, *scores] for epoch, scores in enumerate(zip(*curves, strict=True), 1)]
    save("paper-curves", [["epoch", *runs], *epochs])
    return charts.curves(FOLDER, table, "score")


def save(name: str, lines: list[list[Any]]) -> None:
    with (ROOT / f"benchmarks/results/{name}.csv").open("w", newline="") as file:
        csv.writer(file).writerows(lines)


def attention_in_play() -> tuple[Any, np.ndarray, dict[str, np.ndarray]]:
    """States that the SAMP team passes through, who is in view, and both teams' weights there."""
    paths = {method: FOLDER / method / "seed-0" for method in ("samp", "amp")}
    games = {method: game_of(heedful.load(path).recipe) for method, path in paths.items()}
    params = {
        method: restored_params(checkpoints.required(RunFolder(path)), games[method].team.build(0))
        for method, path in paths.items()
    }
    world = games["samp"].world

    def episode(params: dict[str, Any], key: Any) -> Any:
        def step(shown: Any, key: Any) -> Any:
            (state, now), (team_key, world_key) = shown, jax.random.split(key)
            outcomes = {
                method: game.team.step(
                    params[method], game.team.start(), game.team.inputs(now), team_key, "sample"
                )[1]
                for method, game in games.items()
            }
            weights = {
                method: output.talk.heard.attention[-1] for method, output in outcomes.items()
            }
            after, seen = world.step(state, outcomes["samp"].decision.action, world_key)
            return (after, canonical(seen)), (state, now.targets["in_view"], weights)

        keys = jax.random.split(key, world.max_steps + 1)
        state, now = world.reset(keys[0])
        return jax.lax.scan(step, (state, canonical(now)), keys[1:])[1]

    played = compiled(jax.vmap(episode, (None, 0)))(
        params, jax.random.split(jax.random.key(0), EPISODES)
    )
    return jax.tree.map(lambda x: np.concatenate(np.asarray(x)), played)


@matplotlib.rc_context(charts.STYLE)
def figure_5() -> Figure:
    """Each column is the first step that fits its title, so none is picked for its looks."""
    states, in_view, weights = attention_in_play()
    world = PredatorPreyToxin()
    others = ~np.eye(world.predators, dtype=bool)
    for method, each in weights.items():
        seen, unseen = each[in_view & others], each[~in_view]
        print(f"{method}: mean weight {seen.mean():.3f} in view, and {unseen.mean():.3f} out of it")
    fellows, names = np.sort((in_view & others).sum(-1)), range(world.predators)
    figure = Figure(figsize=(8.4, 6), layout="constrained")
    grid = figure.subplots(3, len(SITUATIONS))
    for (title, counts), (arena, *maps) in zip(SITUATIONS, grid.T, strict=True):
        step = np.flatnonzero((fellows == counts).all(1))[0]
        prey, toxins = np.split(states.drifters.position[step], [world.prey])
        arena.scatter(*prey.T, s=8, color=scene.GREEN)
        arena.scatter(*toxins.T, s=8, color=scene.VERMILION, marker="D")
        for name, at in enumerate(states.predators.position[step]):
            arena.add_patch(Circle(at, world.reach, color=scene.BLUE, alpha=0.12, linewidth=0))
            arena.text(*at, name, color=scene.BLUE, ha="center", va="center", weight="bold")
        arena.set(title=title, xlim=(0, world.size), ylim=(world.size, 0), xticks=[], yticks=[])
        arena.set_aspect(1)
        arena.spines[:].set_visible(True)
        for axes, method in zip(maps, ("samp", "amp"), strict=True):
            image = axes.imshow(weights[method][step], cmap="Blues", vmin=0, vmax=1)
            axes.set(xticks=names, yticks=names, xlabel="sender", ylabel=f"{method}: receiver")
            axes.label_outer()
    figure.colorbar(image, ax=grid[1:], label="attention weight", shrink=0.6)
    return figure


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if sys.argv[1:] else 3
    table = heedful.compare("predator-prey-toxin", seeds=seeds, preset="paper", out=FOLDER).table
    table_1(table)
    for number, figure in [(4, figure_4(table)), (5, figure_5())]:
        (ROOT / f"docs/figure-{number}.png").write_bytes(charts.saved(figure, "png"))
