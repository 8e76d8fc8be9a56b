"""`report.html`: one file that needs no network. Its charts and table are also saved for papers."""

import base64
import html
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from heedful.report import findings, tables
from heedful.report.tables import Table, label
from heedful.runs.files import write_atomically
from heedful.runs.folder import RECORD, RunFolder
from heedful.runs.replays import Replay

FILE = "report.html"
MOST_REPLAYS = 8
EXACT = ("score", "action")


class Chart(NamedTuple):
    name: str
    title: str
    figure: Any


def replayed(folder: Path, table: Table) -> dict[str, Path]:
    """The runs whose episodes a page shows, by label: first seeds, so that all start alike."""
    return {label(row): folder / row["runs"][0] for row in table["rows"][-MOST_REPLAYS:]}


def write(folder: Path) -> Path:
    from heedful.report import charts  # Matplotlib is slow to import, and workers never need it

    table = findings.table_of(folder)
    runs = [(row, RunFolder(folder / run)) for row in table["rows"] for run in row["runs"]]
    runs = [(row, run) for row, run in runs if (run.path / RECORD).is_file()]
    audits = {
        f"{label(row)}, seed {run.record().seed}": audit
        for row, run in runs
        if (audit := run.read("audit"))
    }
    (folder / "charts").mkdir(exist_ok=True)
    pictures = []
    for name, title, figure in _charts(folder, table, audits):
        write_atomically(folder / "charts" / f"{name}.pdf", charts.saved(figure, "pdf"))
        pictures.append((title, _url(charts.saved(figure, "svg"), "image/svg+xml")))
        if name == "curves" and not (folder / RECORD).is_file():
            write_atomically(folder / "curves.png", charts.saved(figure, "png"))
    tables.write_latex(folder / "table.tex", table)
    replays = {name: Replay.of(run) for name, run in replayed(folder, table).items()}
    record = runs[0][1].record() if runs else None
    loader = jinja2.PackageLoader("heedful.report", "assets")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    page = templates.get_template("page.html").render(
        table=table,
        grid=tables.grid(table),
        progress={
            run.path.relative_to(folder): _progress(run)
            for _, run in runs
            if not run.read("result")
        },
        is_finished=all(None not in row["seed_scores"] for row in table["rows"]),
        audits=audits,
        pictures=pictures,
        replays=[_packed(name, replay) for name, replay in replays.items() if replay],
        record=record,
        settings=record.recipe.flat() if record and (folder / RECORD).is_file() else None,
    )
    write_atomically(folder / FILE, page)
    return folder / FILE


def framed(folder: Path) -> str:
    """The page for a notebook, in a frame that keeps its styles and keys to itself."""
    page = (folder / FILE if (folder / FILE).exists() else write(folder)).read_text("utf-8")
    style = "width:100%;height:760px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _charts(folder: Path, table: Table, audits: dict[str, Any]) -> Iterator[Chart]:
    from heedful.report import charts

    if figure := charts.curves(folder, table, "score"):
        yield Chart("curves", "Learning curves", figure)
    if figure := charts.curves(folder, table, "attention_manipulation"):
        yield Chart("attention-manipulation", "Attention manipulation in training", figure)
    for name, audit in audits.items():
        suffix = f"-{tables.file_name(name)}" * (len(table["rows"]) > 1)
        yield Chart(f"influence{suffix}", f"Who moves whom: {name}", charts.influence(audit))
        if any(nats is not None for nats in audit["delayed_influence"] or ()):
            yield Chart(f"delayed{suffix}", f"Delayed influence: {name}", charts.delayed(audit))
    for key in tables.columns(table, "settings"):
        yield Chart(
            f"score-by-{tables.file_name(key)}", f"Score by {key}", charts.against(table, key)
        )


def _progress(run: RunFolder) -> str:
    log, total = run.log(), run.record().settings.train.steps
    scores = [row["score"] for row in log if row["score"] is not None]
    latest = f", scoring {tables.number(scores[-1])} in training" if scores else ""
    return f"{log[-1]['steps'] if log else 0:,} of {total:,} steps{latest}"


def _packed(name: str, replay: Replay) -> dict[str, Any]:
    arrays = {key: array for key, array in replay.arrays.items() if not key.startswith("picture")}
    arrays |= {f"arrows.{key}": boldness for key, boldness in replay.arrows.items()}
    return replay.about | {
        "name": name,
        "moments": replay.moments,
        "tops": {key: replay.top(key) for key in replay.arrows},
        "pictures": [_url(picture, "image/webp") for picture in replay.pictures],
        "arrays": {key: _deflated(array, key in EXACT) for key, array in arrays.items()},
    }


def _deflated(array: np.ndarray, is_exact: bool) -> dict[str, Any]:
    bits = array.astype("<f4").view("<u4")
    if not is_exact:  # three digits are all that a screen shows, and zeros compress
        bits = (bits + 0x1000) & 0xFFFFE000
    return {"shape": array.shape, "data": base64.b64encode(zlib.compress(bits.tobytes())).decode()}


def _url(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
