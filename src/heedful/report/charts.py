"""The report's charts. Each is narrow enough for a phone, or for a column of a paper."""

import io
import itertools
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from heedful import scene
from heedful.report.tables import Table, label, number
from heedful.runs.folder import RunFolder

COLOURS = [
    scene.BLUE,
    scene.VERMILION,
    scene.GREEN,
    scene.PINK,
    scene.ORANGE,
    scene.SKY,
    scene.BLACK,
]
CURVES = {"score": "score in training", "attention_manipulation": "attention manipulation, nats"}
WIDTH, HEIGHT = 4.4, 2.9
MOST_NAMED_AGENTS, MOST_NUMBERED_CELLS = 12, 6
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # a user's names are text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "heedful",
}


@matplotlib.rc_context(STYLE)
def saved(figure: Figure, form: str) -> bytes:
    file = io.BytesIO()
    undated = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}  # so a rebuild changes nothing
    figure.savefig(file, format=form, dpi=200, metadata=undated.get(form))
    figure.set_layout_engine("none")  # laid out once, however many forms it is saved in
    return file.getvalue()


@matplotlib.rc_context(STYLE)
def curves(folder: Path, table: Table, key: str) -> Figure | None:
    """Each row's mean through training as a thick line, and each of its seeds as a thin one."""
    rows = table["rows"][::-1]
    logs = [[_curve(RunFolder(folder / run).log(), key) for run in row["runs"]] for row in rows]
    logs = [[curve for curve in seeds if len(curve)] for seeds in logs]
    if not any(logs):
        return None
    axes = _axes("steps", CURVES[key])
    for row, seeds, (dashes, colour) in zip(rows, logs, _styles(), strict=False):
        if seeds:
            for curve in seeds:
                axes.plot(*curve.T, color=colour, linewidth=0.6, alpha=0.35)
            steps = min(seeds, key=lambda curve: curve[-1, 0])[:, 0]
            mean = np.mean([np.interp(steps, *curve.T) for curve in seeds], axis=0)
            marker = "o" if len(steps) == 1 else ""
            axes.plot(steps, mean, dashes + marker, color=colour, linewidth=1.8, label=label(row))
        elif key == "score" and row["score"] is not None:  # it finished no episode in training
            axes.axhline(row["score"], color="grey", linestyle=":", label=label(row))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    return _with_legend(axes)


@matplotlib.rc_context(STYLE)
def against(table: Table, key: str) -> Figure:
    """Score against a varied setting, with a line for each method and set of other settings."""
    values = list(
        dict.fromkeys(str(r["settings"][key]) for r in table["rows"] if key in r["settings"])
    )
    lines = defaultdict(list)
    for row in table["rows"][::-1]:
        if row["score"] is not None:
            others = {name: value for name, value in row["settings"].items() if name != key}
            lines[label(row | {"settings": others})].append(row)
    axes = _axes(key, "score, with 95% interval")
    for (name, rows), (dashes, colour) in zip(lines.items(), _styles(), strict=False):
        if key not in rows[0]["settings"]:
            colour = "grey" if name == "random" else colour
            axes.axhline(rows[0]["score"], color=colour, linestyle=":", label=name)
            continue
        at = [values.index(str(row["settings"][key])) for row in rows]
        margins = [row["ci"][1] - row["score"] if row["ci"] else 0 for row in rows]
        scores = [row["score"] for row in rows]
        axes.errorbar(at, scores, margins, fmt=f"{dashes}o", color=colour, capsize=3, label=name)
    axes.set_xticks(range(len(values)), [_short(value) for value in values])
    return _with_legend(axes)


@matplotlib.rc_context(STYLE)
def influence(audit: dict[str, Any]) -> Figure:
    nats, agents = np.array(audit["influence"]), audit["agents"]
    axes = _axes("sender", "receiver", height=3.6)
    image = axes.imshow(
        nats, cmap="Blues", vmin=0, vmax=max(nats.max(), 1e-3), interpolation="none"
    )
    axes.figure.colorbar(image, label="influence, nats", shrink=0.85)
    if len(agents) <= MOST_NAMED_AGENTS:
        names = [_short(name) for name in agents]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
    for (receiver, sender), value in np.ndenumerate(nats):
        if len(agents) <= MOST_NUMBERED_CELLS and receiver != sender:
            ink = "white" if value > 0.6 * image.get_clim()[1] else "black"
            text = number(float(f"{value:.2g}"))
            axes.text(sender, receiver, text, color=ink, ha="center", va="center", fontsize=7)
    return _figure(axes)


@matplotlib.rc_context(STYLE)
def delayed(audit: dict[str, Any]) -> Figure:
    axes = _axes("steps after the changed message", "divergence, nats")
    axes.plot(np.array(audit["delayed_influence"], float), "-o", color=scene.BLUE, clip_on=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylim(bottom=0)
    return _figure(axes)


def _axes(across: str, up: str, height: float = HEIGHT) -> Axes:
    return Figure(figsize=(WIDTH, height), layout="constrained").add_subplot(
        xlabel=across, ylabel=up
    )


def _figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def _with_legend(axes: Axes) -> Figure:
    figure, (handles, names) = _figure(axes), axes.get_legend_handles_labels()
    if len(names) > 1:
        names = [textwrap.fill(name, 55) for name in names]
        across = int(np.clip(60 // (max(map(len, names)) + 8), 1, 4))
        lines = sum(name.count("\n") + 1 for name in names)
        figure.set_figheight(HEIGHT + 0.19 * -(-lines // across))
        figure.legend(handles, names, loc="outside lower center", ncols=across)
    return figure


def _styles() -> Any:
    return itertools.cycle(itertools.product(["-", "--", "-."], COLOURS))


def _short(name: str) -> str:
    return name if len(name) <= 14 else f"{name[:6]}…{name[-7:]}"


def _curve(log: list[dict[str, Any]], key: str) -> np.ndarray:
    return np.array([(row["steps"], row[key]) for row in log if row.get(key) is not None])
