"""Lays out a comparison's table for the terminal, the page, a paper and a spreadsheet."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from heedful.report import names, scores
from heedful.report.numbers import gaps, interval, number, numbers, width
from heedful.runs.files import write_atomically
from heedful.runs.findings import ComparisonTable, Interval, TableRow

LATEX_ESCAPES = (
    {ord(sign): rf"\{sign}" for sign in "&%$#_{}"}
    | {ord(sign): rf'{{\char"{ord(sign):X}}}' for sign in "[*"}
    | {
        ord(sign): rf"\text{name}{{}}"
        for sign, name in zip(
            "\\~^<>|",
            ["backslash", "asciitilde", "asciicircum", "less", "greater", "bar"],
            strict=True,
        )
    }
)


def label(row: TableRow) -> str:
    """Name a row: by its own label, or else by its method and its varied settings."""
    return row["label"] or described(row["method"], row["settings"])


def described(method: str, settings: Mapping[str, Any]) -> str:
    """Name a method under some settings, such as "dial channel.drop=0.5"."""
    return " ".join([method, *(f"{key}={value}" for key, value in settings.items())])


def columns(table: ComparisonTable, field: Literal["settings", "metrics"]) -> list[str]:
    """List the settings or the metrics that any row has, in order of first appearance."""
    return list(dict.fromkeys(name for row in table["rows"] for name in row[field]))


def file_name(text: str) -> str:
    """Make text safe to use as the name of a file or a folder."""
    return re.sub(r"[^\w.=-]+", "-", text).strip(".")[:150]


def grid(table: ComparisonTable) -> list[list[str]]:
    """Format a table as cells of text: first the header, and then a list for each row."""
    rows, means = table["rows"], [scores.shown(row["score"], row) for row in table["rows"]]
    cis = list(map(_shown_interval, rows))
    precisions = list(map(min, gaps(means), map(width, cis), strict=True))
    cells = {
        "method": list(map(label, rows)),
        "score": list(map(number, means, precisions, strict=True)),
    }
    if len(table["seeds"]) > 1:
        cells["95% interval"] = list(map(interval, cis, precisions, strict=True))
        cells["each seed"] = list(map(_each_seed, rows, precisions, strict=True))
    else:
        cells["sd"] = [number(scores.shown(row["score_std"], row)) for row in rows]
        cells["episodes"] = [f"{row['episodes']:,}" if row["episodes"] else "-" for row in rows]
    for name, title in names.of_metrics(columns(table, "metrics")).items():
        cells[title] = numbers([row["metrics"].get(name) for row in rows])
    cells["bits"] = [number(row["bits_per_step"]) for row in rows]
    if any(map(_failed_seeds, rows)):
        cells["failed"] = [_seeds(_failed_seeds(row)) for row in rows]
    return [list(cells), *map(list, zip(*cells.values(), strict=True))]


def failures(table: ComparisonTable) -> list[tuple[str, str]]:
    """List the runs that failed, as pairs of a name and an error.

    The seeds of a row that failed with the same error share one pair.
    """
    found = defaultdict(list)
    for row in table["rows"]:
        for failure in row["failures"]:
            found[label(row), failure["error"]].append(failure["seed"])
    return [(f"{name}, {_seeds(seeds)}", error) for (name, error), seeds in found.items()]


def write_latex(path: Path, table: ComparisonTable) -> None:
    """Write a table as a LaTeX tabular, which needs the booktabs package."""
    cells = grid(table)
    header, *rows = (" & ".join(map(_latex, line)) + r" \\" for line in cells)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
    write_atomically(path, "\n".join(lines))


def write_csv(path: Path, table: ComparisonTable) -> None:
    """Write a table for a spreadsheet, with every digit."""
    rows = table["rows"]
    cells: dict[str, list[Any]] = {"method": [row["method"] for row in rows]}
    if any(label(row) != described(row["method"], row["settings"]) for row in rows):
        cells["label"] = list(map(label, rows))
    for key in columns(table, "settings"):
        cells[key] = [row["settings"].get(key) for row in rows]
    cells["score"] = [row["score"] for row in rows]
    for end, title in enumerate(["ci_low", "ci_high"]):
        cells[title] = [row["ci"][end] if row["ci"] else None for row in rows]
    for name, title in names.of_metrics(columns(table, "metrics")).items():
        cells[title] = [row["metrics"].get(name) for row in rows]
    cells["bits_per_step"] = [row["bits_per_step"] for row in rows]
    for index, seed in enumerate(table["seeds"]):
        cells[f"seed_{seed}"] = [row["seed_scores"][index] for row in rows]
    if any(map(_failed_seeds, rows)):
        cells["failed_seeds"] = [" ".join(map(str, _failed_seeds(row))) for row in rows]
    text, lines = io.StringIO(), [list(cells), *zip(*cells.values(), strict=True)]
    csv.writer(text).writerows([map(_without_formula, line) for line in lines])
    write_atomically(path, text.getvalue())


def _shown_interval(row: TableRow) -> Interval:
    if row["ci"] and row["scores_cancel"]:
        return [0, 0]
    return row["ci"]


def _each_seed(row: TableRow, gap: float) -> str:
    each = [scores.shown(score, row) for score in row["seed_scores"]]
    known = [score for score in each if score is not None] or [0.0]
    return ", ".join(number(score, min(gap, width([min(known), max(known)]))) for score in each)


def _failed_seeds(row: TableRow) -> list[int]:
    return [failure["seed"] for failure in row["failures"]]


def _seeds(seeds: list[int]) -> str:
    if not seeds:
        return ""
    return f"{'seed' if len(seeds) == 1 else 'seeds'} {', '.join(map(str, seeds))}"


def _latex(text: str) -> str:
    text = text.translate(LATEX_ESCAPES)
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", text)


def _without_formula(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
