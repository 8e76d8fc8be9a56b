"""Progress on standard error, and results on standard output."""

import math
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from heedful.report import names, scores, verdict
from heedful.report.numbers import counted, interval, nats, number, width
from heedful.report.tables import failures, grid

QUICK_SECONDS, QUIET_SECONDS = 2, 10
WIDEST_MATRIX = 10
WAYS = ("mute", "shuffle")


def console(stderr: bool = False) -> Console:
    """One that shows users' text as it is, and never squeezes a table meant for a file."""
    columns = None if Console(stderr=stderr).is_terminal else 240
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=columns)


def counting(title: str, shown: bool) -> Callable[[int, int], None]:
    """Gives `update(rows, total)`, which prints an odd line once the work has proved slow."""
    due = time.monotonic() + QUICK_SECONDS

    def update(rows: int, total: int) -> None:
        nonlocal due
        if shown and time.monotonic() > due:
            due = time.monotonic() + QUIET_SECONDS
            console(stderr=True).print(f"{title}: {rows:,} of {total:,} rows")

    return update


@contextmanager
def progress(title: str, shown: bool) -> Iterator[Callable[..., None]]:
    """Gives `update(steps, total, score=None)`. It draws a bar or, in a log, an odd line."""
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


def show_result(result: dict[str, Any]) -> None:
    """Print an evaluation."""
    sd = scores.shown(result, "score_std")
    spread = f"sd {number(sd)} over {counted(result['episodes'], 'episode')}"
    lines = {"score": f"{number(scores.shown(result), sd or math.inf)} ({spread})"}
    if each := scores.by_agent(result):
        lines["agent scores"] = each
    for name, title in names.of_metrics(result["metrics"]).items():
        lines[title] = number(result["metrics"][name])
    lines |= {f"attention {name}": number(v) for name, v in (result["attention"] or {}).items()}
    lines["bits sent"] = f"{number(result['bits_per_step'])} per agent per step"
    if result.get("steps_per_second"):
        lines["trained"] = (
            f"{result['steps']:,} steps at {result['steps_per_second']:,.0f} a second"
        )
    if "run" in result:
        lines |= {"run": result["run"], "report": str(Path(result["run"], "report.html"))}
    _show_lines(lines)
    if result.get("scores_cancel"):
        _show_sentences([scores.CANCEL])


def show_table(table: dict[str, Any]) -> None:
    """Print a comparison, and why any of its runs failed."""
    header, *rows = grid(table)
    show_grid(header, rows)
    for run, error in failures(table):
        print(f"{run} failed:", textwrap.indent(error, "  "), "", sep="\n")
    if any(row.get("scores_cancel") for row in table["rows"]):
        print(textwrap.fill(scores.CANCEL, 100), end="\n\n")
    print(f"The runs, table.csv and report.html are in {table['out']}")


def show_audit(audit: dict[str, Any]) -> None:
    """Print an audit's figures for the agents that talk, and then its sentences."""
    if not verdict.is_silent(audit):
        _show_influence(audit)
        if not audit.get("scores_cancel"):
            _show_dependence(audit)
        _show_other_measures(audit)
    _show_sentences(audit["sentences"])


def _show_influence(audit: dict[str, Any]) -> None:
    agents = verdict.team(audit)
    for key in ("influence", "attention_manipulation"):
        if audit[key] and len(agents) <= WIDEST_MATRIX:
            rows = [
                [f"on {name}", *map(nats, row)]
                for name, row in zip(agents, verdict.links(audit, audit[key]), strict=True)
            ]
            show_grid([f"{key.replace('_', ' ')}, nats", *(f"of {name}" for name in agents)], rows)


def _show_dependence(audit: dict[str, Any]) -> None:
    def cells(lost: dict[str, Any]) -> Iterator[str]:
        for way in WAYS:
            yield number(lost[way]["loss"], width(lost[way]["ci"]))
            yield interval(lost[way]["ci"])

    everyone = audit["dependence"]
    each = zip(["everyone", *audit["agents"]], [everyone, *everyone["senders"]], strict=True)
    rows = [[name, *cells(lost)] for name, lost in each if lost]
    show_grid(["score lost", "muted", "95% interval", "shuffled", "95% interval"], rows)


def _show_other_measures(audit: dict[str, Any]) -> None:
    later = " ".join(map(nats, audit["delayed_influence"] or [None]))
    lines = {"influence 0, 1, 2... steps later": later}
    lines |= {f"attention {name}": number(v) for name, v in (audit["attention"] or {}).items()}
    for name in ("entropy", "speaker_consistency") if audit["signalling"] else ():
        each = verdict.of_team(audit, audit["signalling"][name])
        lines[f"{name.replace('_', ' ')}, by sender"] = " ".join(map(nats, each))
    if audit.get("trained_steps") is not None:
        lines["trained"] = counted(audit["trained_steps"], "step")
    _show_lines(lines)


def show_check(found: dict[str, Any]) -> None:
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
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        drawn.add_column(name, justify="right" if index and numeric else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*row)
    console().print(drawn)
