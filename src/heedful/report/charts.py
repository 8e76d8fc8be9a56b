"""The report's charts. Each is narrow enough for a phone, or for a column of a paper."""

import io
import itertools
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from heedful import scene
from heedful.report import links, numbers
from heedful.report.tables import described, label
from heedful.runs.findings import Audit, ComparisonTable, TableRow
from heedful.runs.folder import RunFolder
from heedful.runs.threshold import LEAST_NATS

COLOURS = [
    scene.BLUE,
    scene.VERMILION,
    scene.GREEN,
    scene.PINK,
    scene.ORANGE,
    scene.SKY,
    scene.BLACK,
]
#: The keys of a log's rows that can be drawn through training.
CurveKey = Literal["score", "attention_manipulation"]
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
    """Render a figure as the content of a file, where `form` is "pdf", "svg" or "png"."""
    file = io.BytesIO()
    undated = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}  # so a rebuild changes nothing
    figure.savefig(file, format=form, dpi=200, metadata=undated.get(form))
    figure.set_layout_engine("none")  # laid out once, however many forms it is saved in
    return file.getvalue()


@matplotlib.rc_context(STYLE)
def curves(folder: Path, table: ComparisonTable, key: CurveKey) -> Figure | None:
    """Plot a logged value through training: each row's mean thick, and each of its seeds thin.

    Returns:
        None if no run in the comparison's `folder` has logged `key`.
    """
    rows = table["rows"][::-1]
    logs = [_curves([RunFolder(folder / run) for run in row["runs"]], key) for row in rows]
    if not any(seeds for seeds, _ in logs):
        return None
    axes = _axes("steps", CURVES[key])
    for row, (seeds, unfailed), (dashes, colour) in zip(rows, logs, _styles(), strict=False):
        if seeds:
            for curve in seeds:
                axes.plot(*curve.T, color=colour, linewidth=0.6, alpha=0.35)
            steps, mean = _mean_curve(unfailed or seeds)
            marker = "o" if len(steps) == 1 else ""
            axes.plot(steps, mean, dashes + marker, color=colour, linewidth=1.8, label=label(row))
        elif key == "score" and row["score"] is not None:  # it finished no episode in training
            axes.axhline(row["score"], color="grey", linestyle=":", label=label(row))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlim(left=0)
    return _with_legend(axes)


@matplotlib.rc_context(STYLE)
def against(table: ComparisonTable, key: str) -> Figure | None:
    """Plot the score against a varied setting, with a line for each method and other setting.

    Returns:
        None if no row that varies the setting `key` has a score yet.
    """
    values = list(
        dict.fromkeys(str(r["settings"][key]) for r in table["rows"] if key in r["settings"])
    )
    lines = _lines(table, key)
    if not any(key in row["settings"] for _, rows in lines for row in rows):
        return None
    axes = _axes(key, "score, with 95% interval")
    for (name, rows), (dashes, colour) in zip(lines, _styles(), strict=False):
        scores = np.array([row["score"] for row in rows], float)
        if key not in rows[0]["settings"]:
            colour = "grey" if _is_chance_level(rows[0]) else colour
            axes.axhline(scores[0], color=colour, linestyle=":", label=name)
            continue
        at = [values.index(str(row["settings"][key])) for row in rows]
        margins = [
            row["ci"][1] - score if row["ci"] else 0
            for row, score in zip(rows, scores, strict=True)
        ]
        axes.errorbar(at, scores, margins, fmt=f"{dashes}o", color=colour, capsize=3, label=name)
    axes.set_xticks(range(len(values)), [_short(value) for value in values])
    return _with_legend(axes)


@matplotlib.rc_context(STYLE)
def influence(audit: Audit) -> Figure:
    """Draw who moves whom as a heat map. Only links that the sentences count are coloured."""
    nats, agents = links.within_team(audit, audit["influence"]), links.members(audit)
    counted = np.where(nats > links.influence_threshold(audit), nats, 0)
    axes = _axes("sender", "receiver", height=3.6)
    top = max(nats.max(), LEAST_NATS)
    image = axes.imshow(counted, cmap="Blues", vmin=0, vmax=top, interpolation="none")
    axes.figure.colorbar(image, label="influence, nats", shrink=0.85)
    if len(agents) <= MOST_NAMED_AGENTS:
        names = [_short(name) for name in agents]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
    for (receiver, sender), value in np.ndenumerate(nats):
        if len(agents) <= MOST_NUMBERED_CELLS and receiver != sender:
            colour = "white" if counted[receiver, sender] > 0.6 * top else "black"
            text = numbers.nats(float(value))
            axes.text(sender, receiver, text, color=colour, ha="center", va="center", fontsize=7)
    return _figure(axes)


@matplotlib.rc_context(STYLE)
def delayed(audit: Audit) -> Figure:
    """Plot how a changed message moves its receiver's policy over the steps that follow."""
    axes = _axes("steps after the changed message", "divergence, nats")
    axes.plot(np.array(audit["delayed_influence"], float), "-o", color=scene.BLUE, clip_on=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    # So that rounding noise does not fill the chart.
    axes.set_ylim(0, max(axes.get_ylim()[1], LEAST_NATS))
    return _figure(axes)


def _axes(xlabel: str, ylabel: str, height: float = HEIGHT) -> Axes:
    return Figure(figsize=(WIDTH, height), layout="constrained").add_subplot(
        xlabel=xlabel, ylabel=ylabel
    )


def _figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def _with_legend(axes: Axes) -> Figure:
    figure, (handles, names) = _figure(axes), axes.get_legend_handles_labels()
    if len(names) > 1:
        names = [textwrap.fill(name, 55) for name in names]
        columns = int(np.clip(60 // (max(map(len, names)) + 8), 1, 4))
        lines = sum(name.count("\n") + 1 for name in names)
        figure.set_figheight(HEIGHT + 0.19 * math.ceil(lines / columns))
        figure.legend(handles, names, loc="outside lower center", ncols=columns)
    return figure


def _is_chance_level(row: TableRow) -> bool:
    """Whether a row never trained and varies nothing, so is the baseline for every other."""
    return row["steps_per_second"] == 0 and not row["settings"]


def _styles() -> Iterator[tuple[str, str]]:
    return itertools.cycle(itertools.product(["-", "--", "-."], COLOURS))


def _short(name: str) -> str:
    return name if len(name) <= 14 else f"{name[:6]}…{name[-7:]}"


def _lines(table: ComparisonTable, key: str) -> list[tuple[str, list[TableRow]]]:
    """The rows that have a score, in named groups that differ only in one setting."""
    lines, seen = defaultdict(list), Counter[tuple[str, str]]()
    for row in table["rows"]:
        others = {name: value for name, value in row["settings"].items() if name != key}
        name = described(row["method"], others)
        place = name, str(row["settings"].get(key))
        seen[place] += 1  # two methods can have one name
        if row["score"] is not None:
            lines[name if seen[place] == 1 else f"{name} ({seen[place]})"].append(row)
    return list(lines.items())[::-1]


def _curves(runs: list[RunFolder], key: CurveKey) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The runs' curves, and those of the runs that did not fail."""
    every, unfailed = [], []
    for run in runs:
        points = [(row["steps"], row.get(key)) for row in run.log()]
        curve = np.array([point for point in points if point[1] is not None])
        if len(curve):
            every.append(curve)
            if not run.failure():
                unfailed.append(curve)
    return every, unfailed


def _mean_curve(curves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Average some curves over the steps that all of them span."""
    steps = min(curves, key=lambda curve: curve[-1, 0])[:, 0]
    steps = steps[steps >= min(max(curve[0, 0] for curve in curves), steps[-1])]
    return steps, np.mean([np.interp(steps, *curve.T) for curve in curves], axis=0)
