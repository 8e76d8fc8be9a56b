"""Progress on standard error, and results on standard output."""

import math
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table as RichTable

from heedful.report import links, names, scores
from heedful.report.numbers import counted, interval, nats, number, width
from heedful.report.tables import failures, grid
from heedful.runs.findings import (
    Attention,
    Audit,
    CheckReport,
    ComparisonTable,
    Evaluation,
    Losses,
    Result,
    is_result,
)

QUICK_SECONDS, QUIET_SECONDS = 2, 10
WIDEST_MATRIX = 10


def console(stderr: bool = False) -> Console:
    """Make a console that prints users' text as it is, and is wide when it writes to a file."""
    columns = None if Console(stderr=stderr).is_terminal else 240
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=columns)


def counting(title: str, shown: bool) -> Callable[[int, int], None]:
    """Report on slow work over a comparison's rows. Quick work prints nothing.

    Returns:
        `update(rows, total)`, which prints a line now and then if `shown`.
    """
    due = time.monotonic() + QUICK_SECONDS

    def update(rows: int, total: int) -> None:
        nonlocal due
        if shown and time.monotonic() > due:
            due = time.monotonic() + QUIET_SECONDS
            console(stderr=True).print(f"{title}: {rows:,} of {total:,} rows")

    return update


@contextmanager
def progress(title: str, shown: bool) -> Iterator[Callable[..., None]]:
    """Show how training goes: as a bar on a screen, or a line now and then in a log.

    Yields:
        `update(steps, total, score=None)`, which prints nothing unless `shown`.
    """
    screen = console(stderr=True)
    is_live = screen.is_terminal or screen.is_jupyter
    parts = [
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[note]}"),
    ]
    bar = Progress(*parts, console=screen, disable=not (shown and is_live), redirect_stdout=False)
    task = bar.add_task(title, total=None, note="compiling")
    printed, last_score = 0.0, None

    def update(steps: int, total: int, score: float | None = None) -> None:
        nonlocal printed, last_score
        last_score = last_score if score is None else score
        state = bar.tasks[0]
        if state.total is None:  # steps from before a resume must not count towards the speed
            bar.reset(task, total=total, completed=steps)
        bar.update(task, completed=min(steps, total))
        notes = [f"{steps:,} of {total:,} steps"]
        if last_score is not None:
            notes.append(f"score {number(last_score)}")
        if state.speed and state.time_remaining is not None:
            notes += [
                f"{state.speed:,.0f} steps/s",
                f"{timedelta(seconds=state.time_remaining)} left",
            ]
        bar.update(task, note=", ".join(notes))
        if shown and not is_live and time.monotonic() - printed > QUIET_SECONDS:
            printed = time.monotonic()
            screen.print(f"{title}: {', '.join(notes)}")

    with bar if not bar.disable else nullcontext():
        yield update


def show_result(result: Evaluation) -> None:
    """Print an evaluation and, if it is a run's result, how the run was trained and where it is."""
    score, sd = scores.shown(result["score"], result), scores.shown(result["score_std"], result)
    spread = f"sd {number(sd)} over {counted(result['episodes'], 'episode')}"
    lines = {"score": f"{number(score, sd or math.inf)} ({spread})"}
    if each := scores.by_agent(result):
        lines["agent scores"] = each
    for name, title in names.of_metrics(result["metrics"]).items():
        lines[title] = number(result["metrics"][name])
    lines |= _attention_lines(result["attention"])
    lines["bits sent"] = f"{number(result['bits_per_step'])} per agent per step"
    if is_result(result):
        lines |= _training_lines(result)
    _show_lines(lines)
    if result.get("scores_cancel"):
        _show_sentences([scores.CANCEL])


def _training_lines(result: Result) -> dict[str, str]:
    lines = {}
    if result["steps_per_second"]:  # a method that does not learn has no such line
        lines["trained"] = (
            f"{result['steps']:,} steps at {result['steps_per_second']:,.0f} a second"
        )
        if result.get("stopped_early"):
            lines["trained"] += ", stopped early by a callback"
    if "run" in result:
        lines |= {"run": result["run"], "report": str(Path(result["run"], "report.html"))}
    return lines


def _attention_lines(attention: Attention | None) -> dict[str, str]:
    if attention is None:
        return {}
    lines = {
        "attention precision": number(attention["precision"]),
        "attention recall": number(attention["recall"]),
    }
    if "faithfulness" in attention:
        lines["attention faithfulness"] = number(attention["faithfulness"])
    return lines


def show_table(table: ComparisonTable) -> None:
    """Print a comparison's table, which must have `out`, and why any of its runs failed."""
    header, *rows = grid(table)
    show_grid(header, rows)
    for run, error in failures(table):
        print(f"{run} failed:", textwrap.indent(error, "  "), "", sep="\n")
    if any(row["scores_cancel"] for row in table["rows"]):
        print(textwrap.fill(scores.CANCEL, 100), end="\n\n")
    print(f"The runs, table.csv and report.html are in {table['out']}")


def show_audit(audit: Audit) -> None:
    """Print an audit's figures for the agents that talk, and then its sentences."""
    if not audit["is_silent"]:
        _show_influence(audit)
        if not audit["scores_cancel"]:
            _show_dependence(audit)
        _show_other_measures(audit)
    _show_sentences(audit["sentences"])


def _show_influence(audit: Audit) -> None:
    agents = links.members(audit)
    matrices = {
        "influence": audit["influence"],
        "attention manipulation": audit["attention_manipulation"],
    }
    for title, matrix in matrices.items():
        if matrix and len(agents) <= WIDEST_MATRIX:
            rows = [
                [f"on {name}", *map(nats, row)]
                for name, row in zip(agents, links.within_team(audit, matrix), strict=True)
            ]
            show_grid([f"{title}, nats", *(f"of {name}" for name in agents)], rows)


def _show_dependence(audit: Audit) -> None:
    def cells(losses: Losses) -> Iterator[str]:
        for lost in (losses["mute"], losses["shuffle"]):
            yield number(lost["loss"], width(lost["ci"]))
            yield interval(lost["ci"])

    everyone = audit["dependence"]
    each = zip(["everyone", *audit["agents"]], [everyone, *everyone["senders"]], strict=True)
    rows = [[name, *cells(lost)] for name, lost in each if lost]
    show_grid(["score lost", "muted", "95% interval", "shuffled", "95% interval"], rows)


def _show_other_measures(audit: Audit) -> None:
    later = " ".join(map(nats, audit["delayed_influence"] or [None]))
    lines = {"influence 0, 1, 2... steps later": later}
    lines |= _attention_lines(audit["attention"])
    if signalling := audit["signalling"]:
        for title, each in [
            ("entropy", signalling["entropy"]),
            ("speaker consistency", signalling["speaker_consistency"]),
        ]:
            lines[f"{title}, by sender"] = " ".join(map(nats, links.of_members(audit, each)))
    if audit["trained_steps"] is not None:
        lines["trained"] = counted(audit["trained_steps"], "step")
    _show_lines(lines)


def show_check(found: CheckReport) -> None:
    """Print what `check` found out about a world."""
    groups = defaultdict(list)
    spaces = found["observation_spaces"], found["action_spaces"]
    for agent, *role in zip(found["agents"], *spaces, strict=True):
        groups[tuple(role)].append(agent)
    rows = [
        [", ".join(alike) if len(alike) < 4 else f"{alike[0]} and {len(alike) - 1} more", *role]
        for role, alike in groups.items()
    ]
    show_grid(["agents", "see", "do"], rows, numeric=False)
    _show_lines(
        {
            "kind": found["kind"],
            "action masks": "yes" if found["action_masks"] else "no",
            "targets": ", ".join(found["targets"]),
            "observations": interval(found["observation_range"]),
            "rewards": interval(found["reward_range"]),
            "episode steps": number(found["episode_steps"]),
            "random score": number(found["score"]),
            "steps/s": f"{found['steps_per_second']:,.0f}",
        }
    )
    _show_sentences(found["notes"])
    if not found["problems"]:
        _show_sentences(["Nothing is wrong."])


def _show_sentences(sentences: list[str]) -> None:
    for sentence in sentences:
        print("", textwrap.fill(sentence, 100), sep="\n")


def _show_lines(lines: dict[str, str]) -> None:
    longest = max(map(len, lines))
    for name, text in lines.items():
        print(f"{name:{longest}}  {text}")


def show_grid(header: list[str], rows: list[list[str]], numeric: bool = True) -> None:
    """Print cells of text in columns. If `numeric`, all but the first are aligned right."""
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        drawn.add_column(name, justify="right" if index and numeric else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*row)
    console().print(drawn)
