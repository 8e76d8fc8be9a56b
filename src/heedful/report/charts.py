"""Learning curves."""

import io
import itertools
from pathlib import Path

import numpy as np

from heedful.report.tables import Table, label
from heedful.runs.files import write_atomically
from heedful.runs.folder import RunFolder

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]


def write_curves(path: Path, folder: Path, table: Table) -> None:
    """Each row's mean training score as a thick line, and each of its seeds as a thin one."""
    from matplotlib.figure import Figure  # slow to import, and workers never need it
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    styles = itertools.cycle(itertools.product(["-", "--", "-."], COLOURS))
    for row in reversed(table["rows"]):
        curves = [_curve(RunFolder(folder / run)) for run in row["runs"]]
        if not all(len(curve) for curve in curves):
            axes.axhline(row["score"], color="grey", linestyle=":", label=label(row))
            continue
        dashes, colour = next(styles)
        for curve in curves:
            axes.plot(*curve.T, color=colour, linewidth=0.6, alpha=0.35)
        steps = curves[0][:, 0]
        mean = np.mean([np.interp(steps, *curve.T) for curve in curves], axis=0)
        axes.plot(steps, mean, color=colour, linestyle=dashes, linewidth=2, label=label(row))
    axes.set(xlabel="steps", ylabel="score in training")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(loc="outside right center", frameon=False)
    for text in [axes.set_title(table["world"]), *legend.get_texts()]:
        text.set_parse_math(False)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:], dpi=150)
    write_atomically(path, picture.getvalue())


def _curve(run: RunFolder) -> np.ndarray:
    return np.array([(row["steps"], row["score"]) for row in run.log() if row["score"] is not None])
