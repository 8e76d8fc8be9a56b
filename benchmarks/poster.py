"""The poster's two learning curves under `--preset paper`, beside its own figures. It resumes.

python benchmarks/poster.py
"""

import shutil
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import heedful
from heedful import scene
from heedful.report import charts
from heedful.runs.folder import RunFolder

ROOT = Path(__file__).parents[1]
COLOURS = {"il": scene.VERMILION, "signal": scene.BLUE}
#: For each world, what the poster plots, and roughly where each of its curves ends.
PUBLISHED = {
    "resource-mining": ("joint_unloads", {"signal": 50, "il": 2.5}),
    "defend-the-fort": ("steps_alive", {"signal": 140, "il": 140}),
}


def curve(run: Path, metric: str) -> np.ndarray:
    """[2, rows]: the steps, and the metric's mean over the training episodes."""
    rows = [row for row in RunFolder(run).log() if row["score"] is not None]
    return np.transpose([(row["steps"], row["metrics"][metric]) for row in rows])


def draw(axes: Axes, world: str) -> None:
    comparison = heedful.compare(world, [*COLOURS], preset="paper", out=f"runs/poster_{world}")
    shutil.copy(comparison.path / "table.csv", ROOT / f"benchmarks/results/poster_{world}.csv")
    (metric, ends), rows = PUBLISHED[world], {r["method"]: r for r in comparison.table["rows"]}
    for phase, (method, colour) in enumerate(COLOURS.items()):
        runs = [comparison.path / run for run in rows[method]["runs"]]
        lines = [axes.plot(*curve(run, metric), color=colour, linewidth=1)[0] for run in runs]
        lines[0].set_label(f"{method}, each seed")
        dashes = (3 * phase, (2, 4))  # so that both show where they are level
        axes.axhline(ends[method], color=colour, linestyle=dashes, label=f"{method}, the poster")
        each = [RunFolder(run).result()["metrics"][metric] for run in runs]
        print(f"{world}, {method}: {metric} {np.mean(each):.1f}", np.round(each, 1))
    axes.set(title=world, xlabel="steps", ylabel=metric.replace("_", " "), xlim=0, ylim=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


if __name__ == "__main__":
    with matplotlib.rc_context(charts.STYLE):
        figure = Figure(figsize=(8.4, 3.2), layout="constrained")
        for axes, world in zip(figure.subplots(1, 2), PUBLISHED, strict=True):
            draw(axes, world)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    (ROOT / "docs/poster.png").write_bytes(charts.saved(figure, "png"))
