"""`report.html`: one file that needs no network. Its charts and table are also saved for papers."""

import html
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from heedful.report import audits, numbers, packing, scores, tables, tabulation
from heedful.report.tables import label
from heedful.runs.files import finite, write_atomically
from heedful.runs.findings import ComparisonTable
from heedful.runs.folder import COMPARISON, RECORD, RunFolder
from heedful.runs.replays import Replay

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FILE = "report.html"
MOST_REPLAYS = 8


class Chart(NamedTuple):
    """A figure, with what the page and the charts' folder call it."""

    name: str  # of its file, without a suffix
    title: str
    figure: Figure
    is_summary: bool = False  # whether a comparison also keeps it as a PNG beside its table


def runs_to_replay(folder: Path, table: ComparisonTable) -> dict[str, Path]:
    """Choose the runs whose episodes a page shows, by their rows' labels.

    Each is its row's first seed, so that all the episodes start alike.
    """
    return {label(row): folder / row["runs"][0] for row in table["rows"][-MOST_REPLAYS:]}


def write(folder: Path) -> Path:
    """Write the page of a run or a comparison, from whatever its folder holds so far."""
    from heedful.report import charts  # Matplotlib is slow to import, and workers never need it

    table = tabulation.table_of(folder)
    runs = [(row, RunFolder(folder / run)) for row in table["rows"] for run in row["runs"]]
    runs = [(row, run) for row, run in runs if run.has_record]
    is_run = (folder / RECORD).is_file()
    audited = {
        f"{label(row)}, seed {run.record().seed}": audit
        for row, run in runs
        if (audit := audits.stored(run))
    }
    (folder / "charts").mkdir(exist_ok=True)
    pictures = []
    for name, title, figure, is_summary in _charts(folder, table, audited):
        write_atomically(folder / "charts" / f"{name}.pdf", charts.saved(figure, "pdf"))
        pictures.append((title, packing.data_url(charts.saved(figure, "svg"), "image/svg+xml")))
        if is_summary and not is_run:
            write_atomically(folder / f"{name}.png", charts.saved(figure, "png"))
    tables.write_latex(folder / "table.tex", table)
    replays = [
        packing.packed(name, replay, RunFolder(run))
        for name, run in runs_to_replay(folder, table).items()
        if (replay := Replay.of(run))
    ]
    record = runs[0][1].record() if runs else None
    loader = jinja2.PackageLoader("heedful.report", "assets")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    page = templates.get_template("page.html").render(
        table=table,
        grid=tables.grid(table),
        progress={
            run.path.relative_to(folder): _progress(run)
            for _, run in runs
            if not run.final_result() and not run.failure()
        },
        early_stops={
            run.path.relative_to(folder): text for _, run in runs if (text := _early_stop(run))
        },
        is_finished=all(
            row["seed_scores"].count(None) <= len(row["failures"]) for row in table["rows"]
        ),
        failures=tables.failures(table),
        agent_scores=scores.by_agent(table["rows"][0]) if is_run else None,
        cancel=scores.CANCEL if any(row["scores_cancel"] for row in table["rows"]) else None,
        has_team=any(run.record().settings.train.team is not None for _, run in runs),
        audits=audited,
        pictures=pictures,
        replays=finite(replays),
        record=record,
        settings=record.recipe.flat() if record and is_run else None,
    )
    write_atomically(folder / FILE, page)
    return folder / FILE


def warm_up() -> None:
    """Import now what drawing a page needs, which takes longer than drawing it."""
    for module in (
        "heedful.report.charts",
        "matplotlib.backends.backend_pdf",
        "matplotlib.backends.backend_svg",
    ):
        import_module(module)


def framed(folder: Path) -> str:
    """Wrap a folder's page for a notebook, in a frame that keeps its styles and keys to itself."""
    page = (folder / FILE if (folder / FILE).exists() else write(folder)).read_text("utf-8")
    style = "width:100%;height:760px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


def _charts(
    folder: Path, table: ComparisonTable, audited: dict[str, audits.StoredAudit]
) -> Iterator[Chart]:
    from heedful.report import charts

    if figure := charts.curves(folder, table, "score"):
        yield Chart("curves", "Learning curves", figure, is_summary=True)
    if figure := charts.curves(folder, table, "attention_manipulation"):
        yield Chart("attention-manipulation", "Attention manipulation in training", figure)
    for name, (audit, _, stage) in audited.items():
        if audit["is_silent"]:
            continue
        suffix = f"-{tables.file_name(name)}" if (folder / COMPARISON).is_file() else ""
        figures = [("influence", "Who moves whom", charts.influence(audit))]
        if any(nats is not None for nats in audit["delayed_influence"] or ()):
            figures.append(("delayed", "Delayed influence", charts.delayed(audit)))
        for kind, title, figure in figures:
            if stage.doubt:  # in the figure itself, since its PDF is read without the page
                figure.suptitle(stage.title.capitalize(), fontsize=9)
            yield Chart(kind + suffix, f"{title}: {name}, {stage.title}", figure)
    for key in tables.columns(table, "settings"):
        if figure := charts.against(table, key):
            yield Chart(f"score-by-{tables.file_name(key)}", f"Score by {key}", figure)


def _progress(run: RunFolder) -> str:
    log, total = run.log(), run.record().settings.train.steps
    scored = [row["score"] for row in log if row["score"] is not None]
    latest = f", scoring {numbers.number(scored[-1])} in training" if scored else ""
    return f"{log[-1]['steps'] if log else 0:,} of {total:,} steps{latest}"


def _early_stop(run: RunFolder) -> str | None:
    result = run.final_result()
    if result is None or not result.get("stopped_early"):
        return None
    return f"{result['steps']:,} of {run.record().settings.train.steps:,} steps"
