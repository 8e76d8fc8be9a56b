"""Progress on standard error, and results on standard output."""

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

from heedful.report.tables import grid, interval, number

QUIET_SECONDS = 10
WIDEST_MATRIX = 10
WAYS = ("mute", "shuffle")


def console(stderr: bool = False) -> Console:
    """One that shows users' text as it is, and never squeezes a table meant for a file."""
    width = None if Console(stderr=stderr).is_terminal else 240
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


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
            notes.append(f"score {last_score:,.1f}")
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
    spread = f"sd {number(result['score_std'])} over {result['episodes']:,} episodes"
    lines = {"score": f"{number(result['score'])} ({spread})"}
    lines |= {name: number(value) for name, value in result["metrics"].items()}
    lines |= {f"attention {name}": number(v) for name, v in (result["attention"] or {}).items()}
    lines["bits sent"] = f"{number(result['bits_per_step'])} per agent per step"
    if result.get("steps_per_second"):
        lines["trained"] = (
            f"{result['steps']:,} steps at {result['steps_per_second']:,.0f} a second"
        )
    if "run" in result:
        lines |= {"run": result["run"], "report": str(Path(result["run"], "report.html"))}
    _show_lines(lines)


def show_table(table: dict[str, Any]) -> None:
    header, *rows = grid(table)
    show_grid(header, rows)
    print(f"The runs, table.csv and report.html are in {table['out']}")


def show_audit(audit: dict[str, Any]) -> None:
    agents, lost = audit["agents"], audit["dependence"]
    for key in ("influence", "attention_manipulation"):
        if audit[key] and len(agents) <= WIDEST_MATRIX:
            rows = [
                [f"on {name}", *map(number, row)]
                for name, row in zip(agents, audit[key], strict=True)
            ]
            show_grid([f"{key.replace('_', ' ')}, nats", *(f"of {name}" for name in agents)], rows)
    rows = [
        [
            name,
            *(text for way in WAYS for text in (number(of[way]["loss"]), interval(of[way]["ci"]))),
        ]
        for name, of in zip(["everyone", *agents], [lost, *lost["senders"]], strict=True)
        if of
    ]
    show_grid(["score lost", "muted", "95% interval", "shuffled", "95% interval"], rows)
    later = " ".join(map(number, audit["delayed_influence"] or [None]))
    lines = {"influence 0, 1, 2... steps later": later}
    lines |= {f"attention {name}": number(v) for name, v in (audit["attention"] or {}).items()}
    for name in ("entropy", "speaker_consistency") if audit["signalling"] else ():
        lines[f"{name.replace('_', ' ')}, by sender"] = " ".join(
            map(number, audit["signalling"][name])
        )
    _show_lines(lines)
    for sentence in audit["sentences"]:
        print("", textwrap.fill(sentence, 100), sep="\n")


def show_check(found: dict[str, Any]) -> None:
    groups = defaultdict(list)
    spaces = found["observation_spaces"], found["action_spaces"]
    for agent, *role in zip(found["agents"], *spaces, strict=True):
        groups[tuple(role)].append(agent)
    rows = [
        [", ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more", *role]
        for role, names in groups.items()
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
    for sentence in [*found["notes"], *["Nothing is wrong."] * (not found["problems"])]:
        print("", textwrap.fill(sentence, 100), sep="\n")


def _show_lines(lines: dict[str, str]) -> None:
    width = max(map(len, lines))
    for name, text in lines.items():
        print(f"{name:{width}}  {text}")


def show_grid(header: list[str], rows: list[list[str]], numeric: bool = True) -> None:
    drawn = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        drawn.add_column(name, justify="right" if index and numeric else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*row)
    console().print(drawn)
