"""Numbers as text, and a comparison's table for a spreadsheet."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from heedful.runs.files import write_atomically

Table = dict[str, Any]
LATEX = (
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


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}" if abs(value) >= 1e-3 else "0"


def interval(ends: list[float] | None) -> str:
    return f"{number(ends[0])} to {number(ends[1])}" if ends else "-"


def label(row: dict[str, Any]) -> str:
    return " ".join([row["method"], *(f"{key}={value}" for key, value in row["settings"].items())])


def columns(table: Table, field: str) -> list[str]:
    """The names that any row has under `field`, in order."""
    return list(dict.fromkeys(name for row in table["rows"] for name in row[field]))


def file_name(text: str) -> str:
    return re.sub(r"[^\w.=-]+", "-", text).strip(".")[:150]


def grid(table: Table) -> list[list[str]]:
    """A header, and a line of text for each row."""
    metrics = columns(table, "metrics")
    lines = [["method", "score", "95% interval", "each seed", *metrics, "bits"]]
    lines += [
        [
            label(row),
            number(row["score"]),
            interval(row["ci"]),
            ", ".join(map(number, row["seed_scores"])),
            *(number(row["metrics"].get(name)) for name in metrics),
            number(row["bits_per_step"]),
        ]
        for row in table["rows"]
    ]
    return lines if len(table["seeds"]) > 1 else [line[:2] + line[4:] for line in lines]


def write_latex(path: Path, table: Table) -> None:
    """For the booktabs package."""
    header, *rows = (" & ".join(map(_latex, line)) + r" \\" for line in grid(table))
    begin = rf"\begin{{tabular}}{{l{'r' * (len(grid(table)[0]) - 1)}}}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
    write_atomically(path, "\n".join(lines))


def write_csv(path: Path, table: Table) -> None:
    varied, metrics = columns(table, "settings"), columns(table, "metrics")
    seeds = [f"seed_{seed}" for seed in table["seeds"]]
    lines = [["method", *varied, "score", "ci_low", "ci_high", *metrics, "bits_per_step", *seeds]]
    lines += [
        [
            row["method"],
            *map(row["settings"].get, varied),
            row["score"],
            *(row["ci"] or [None, None]),
            *map(row["metrics"].get, metrics),
            row["bits_per_step"],
            *row["seed_scores"],
        ]
        for row in table["rows"]
    ]
    text = io.StringIO()
    csv.writer(text).writerows([map(_inert, line) for line in lines])
    write_atomically(path, text.getvalue())


def _latex(text: str) -> str:
    text = text.translate(LATEX)
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", text)


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running text as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
