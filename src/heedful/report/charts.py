"""Learning curves."""

import io
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from heedful.report.tables import Table, label
from heedful.runs.files import write_atomically
from heedful.runs.folder import RunFolder

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]


PANELS = {"score": "score in training", "attention_manipulation": "attention manipulation, nats"}


def write_curves(path: Path, folder: Path, table: Table) -> None:
    """Each row's mean through training as a thick line, and each of its seeds as a thin one."""
    from matplotlib.figure import Figure  # slow to import, and workers never need it
    from matplotlib.ticker import EngFormatter

    rows = table["rows"][::-1]
    logs = [[RunFolder(folder / run).log() for run in row["runs"]] for row in rows]
    curves = {key: [[_curve(log, key) for log in seeds] for seeds in logs] for key in PANELS}
    keys = [key for key in PANELS if key == "score" or any(len(seeds[0]) for seeds in curves[key])]
    figure = Figure(figsize=(8, 1.5 + 3 * len(keys)), layout="constrained")
    panels = figure.subplots(len(keys), sharex=True, squeeze=False)[:, 0]
    for key, axes in zip(keys, panels, strict=True):
        styles = itertools.cycle(itertools.product(["-", "--", "-."], COLOURS))
        for row, seeds, (dashes, colour) in zip(rows, curves[key], styles, strict=False):
            if all(map(len, seeds)):
                for curve in seeds:
                    axes.plot(*curve.T, color=colour, linewidth=0.6, alpha=0.35)
                steps = seeds[0][:, 0]
                mean = np.mean([np.interp(steps, *curve.T) for curve in seeds], axis=0)
                axes.plot(steps, mean, dashes, color=colour, linewidth=2, label=label(row))
            elif key == "score":  # it did not train, or finished no episode while it did
                axes.axhline(row["score"], color="grey", linestyle=":", label=label(row))
        axes.set_ylabel(PANELS[key])
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("steps")
    panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    entries = panels[0].get_legend_handles_labels()
    legend = figure.legend(*entries, loc="outside right center", frameon=False)
    for text in [panels[0].set_title(table["world"]), *legend.get_texts()]:
        text.set_parse_math(False)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:], dpi=150)
    write_atomically(path, picture.getvalue())


def _curve(log: list[dict[str, Any]], key: str) -> np.ndarray:
    return np.array([(row["steps"], row[key]) for row in log if row.get(key) is not None])
