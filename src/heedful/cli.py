"""The command line. Commands import what they need when they run, so that help is quick."""

import atexit
import errno
import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, CycloptsError, Parameter

import heedful

app = App(
    name="heedful",
    help=heedful.__doc__,
    default_parameter=Parameter(negative=(), show_default=False),
    help_format="plaintext",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
Json = Annotated[bool, Parameter(name="--json", help="Print one JSON object, alone.")]
World = Annotated[str, Parameter(help="A built-in name, module:factory or path/file.py:factory.")]
Assignments = Annotated[
    list[str] | None, Parameter(name="--set", help="KEY=VALUE, such as world.prey=10. Repeatable.")
]


@Parameter(name="*")
@dataclass
class TrainingOptions:
    """The options that `train` and `compare` share."""

    steps: str | None = None
    "Steps to train for, such as 4e6."
    preset: str | None = None
    "A named group of settings, such as paper."
    config: Path | None = None
    "A TOML file of settings."
    assignments: Assignments = None
    start_from: Path | None = None
    "A run whose weights to begin with."
    out: Path | None = None
    "The folder to write to. The same command with the same folder continues."
    tensorboard: bool = False
    "Also write the log as TensorBoard events."

    def arguments(self) -> dict[str, Any]:
        """Give them as the Python functions take them."""
        from heedful.config.literals import parse_value

        return {
            "steps": self.steps and parse_value(self.steps),
            "preset": self.preset,
            "config": self.config,
            "settings": _settings(self.assignments),
            "start_from": self.start_from,
            "out": self.out,
            "tensorboard": self.tensorboard,
        }


@Parameter(name="*")
@dataclass
class Code:
    """The options that let a command run the outside code that a run names."""

    world: str | None = None
    "The run's world, named again, if it is outside code."
    method: str | None = None
    "The run's method, named again, if it is outside code."
    encoder: str | None = None
    "The run's encoder, named again, if it is outside code."
    trust: bool = False
    "Run whatever code the run's files name."

    def load(self, run: Path) -> "heedful.Run":
        """Open a run with them."""
        return heedful.load(run, **vars(self))


@app.command
def train(
    world: World,
    /,
    *,
    method: str | None = None,
    seed: int = 0,
    training: TrainingOptions | None = None,
    as_json: Json = False,
) -> None:
    """Train one team, evaluate it, and write its report.

    Args:
        method: How the agents talk. The default is the world's own, usually samp or amp.
        seed: The default is 0.
    """
    from heedful.report.terminal import show_result

    with _working():
        run = heedful.train(world, method, seed=seed, **(training or TrainingOptions()).arguments())
    _print(run.result, show_result, as_json)


@app.command
def compare(
    world: World,
    /,
    *,
    methods: str | None = None,
    seeds: str = "3",
    first_seed: int = 0,
    vary: list[str] | None = None,
    cluster: str | None = None,
    training: TrainingOptions | None = None,
    as_json: Json = False,
) -> None:
    """Train several methods over several seeds, on every core, and tabulate them.

    Args:
        methods: Names with commas between, such as il,samp. The default is the world's own list.
        seeds: How many seeds, or which, such as 1,5,9. The default is 3.
        first_seed: The seed to count from. The default is 0.
        vary: KEY=A,B gives a row for each value. Repeatable.
        cluster: The address of a Dask scheduler to train on, such as tcp://host:8786.
    """
    from heedful.config.parsing import from_variations
    from heedful.report.terminal import show_table

    options: Any = {"seeds": _seeds(seeds, first_seed), "vary": from_variations(vary or [])}
    try:
        with _working():
            comparison = heedful.compare(
                world,
                methods,
                cluster=cluster,
                **options,
                **(training or TrainingOptions()).arguments(),
            )
    except heedful.TrainingError as error:
        if error.comparison is not None:
            _print(error.comparison.table, show_table, as_json)
        raise
    _print(comparison.table, show_table, as_json)


@app.command(name="eval")
def evaluate(
    run: Path,
    /,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    assignments: Assignments = None,
    code: Code | None = None,
    as_json: Json = False,
) -> None:
    """Evaluate a trained team, perhaps under other world or channel settings.

    Args:
        run: A run's folder.
        episodes: The default is the run's train.eval_episodes.
        seed: Decides the episodes. The default is the run's.
    """
    from heedful.report.terminal import show_result

    with _working():
        result = (code or Code()).load(run).evaluate(episodes, _settings(assignments), seed)
    _print(result, show_result, as_json)


@app.command
def audit(
    run: Path,
    /,
    *,
    silent: list[Path] | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    code: Code | None = None,
    as_json: Json = False,
) -> None:
    """Find out whether a team's messages matter, and whose.

    Args:
        run: A run's folder.
        silent: An il run to compare with. Repeatable. Inside a comparison, they are found.
        episodes: The default is 128, or fewer for a large team or a PettingZoo environment.
        seed: Decides the episodes. The default is the run's.
    """
    from heedful.report.terminal import show_audit

    with _working():
        found = (code or Code()).load(run).audit(silent or (), episodes, seed)
    _print(found, show_audit, as_json)


@app.command
def report(folder: Path, /, *, code: Code | None = None, as_json: Json = False) -> None:
    """Rebuild the report.html of a run or a comparison, finished or not.

    Args:
        folder: A run's or a comparison's.
    """
    from heedful.report.rebuild import rebuild

    def load(run: Path) -> "heedful.Run":
        _keep_compilations()
        return (code or Code()).load(run)

    with _quiet():
        page = rebuild(folder.expanduser(), load)
    _print({"report": str(page)}, lambda _: print(page), as_json)


@app.command
def render(
    run: Path,
    /,
    *,
    out: Path,
    frames: int | None = None,
    seed: int | None = None,
    assignments: Assignments = None,
    code: Code | None = None,
    as_json: Json = False,
) -> None:
    """Write an episode as a GIF.

    Args:
        run: A run's folder.
        out: A new file, such as team.gif.
        frames: At most this many steps. The default is 500.
        seed: Decides the episode. The default is the one that the report shows.
    """
    with _working():
        path = (code or Code()).load(run).render(out, _settings(assignments), seed, frames)
    _print({"gif": str(path)}, lambda _: print(path), as_json)


@app.command
def export(
    run: Path,
    /,
    *,
    out: Path,
    greedy: bool | None = None,
    code: Code | None = None,
    as_json: Json = False,
) -> None:
    """Write the parts of one agent's step as ONNX models.

    Args:
        run: A run's folder.
        out: A new folder.
        greedy: Always take the likeliest action. The default is the run's train.greedy.
    """
    with _working():
        manifest = (code or Code()).load(run).export(out, greedy)
    files = ", ".join(manifest["models"].values())
    _print(manifest, lambda _: print(f"{files} and team.json are in {out}"), as_json)


@app.command
def check(
    world: World,
    /,
    *,
    method: str | None = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Play a world at random, and say what it is and what is wrong with it.

    Args:
        method: Also try this method on it, for leaks and for a speaker that cannot learn.
    """
    from heedful.report.terminal import show_check

    with _working():
        found = heedful.check(world, _settings(assignments), method=method)
    _print(found, show_check, as_json)
    if found["problems"]:
        _fail("\n".join(found["problems"]), 2)


@app.command(name="list")
def list_built_ins(*, as_json: Json = False) -> None:
    """List the built-in worlds and methods."""
    from heedful.config.registry import BUILT_IN
    from heedful.report.terminal import show_grid

    def show(listing: dict[str, dict[str, str]]) -> None:
        for kind, entries in listing.items():
            show_grid([kind, ""], [list(entry) for entry in entries.items()], numeric=False)

    listing = {
        f"{kind}s": {name: entry.about for name, entry in entries.items()}
        for kind, entries in BUILT_IN.items()
    }
    _print(listing, show, as_json)


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and turn a mistake or a failure into one message and an exit status."""
    logging.basicConfig(format="%(message)s")
    gc.set_threshold(100_000)  # importing and tracing make objects that live on, by the million
    atexit.register(gc.freeze)  # or Python spends a second sweeping them as it exits
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except KeyboardInterrupt:
        _fail("Stopped. The same command with the same folder continues from here.", 130)
    except (CycloptsError, heedful.UsageError) as error:
        _fail(str(error), 2)
    except heedful.TrainingError as error:
        _fail(str(error), 1)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            _fail(f"{error.strerror}. Make room, and the same command continues.", 1)
        _fail(f"{error.strerror}: {error.filename}" if error.filename else str(error), 2)


def _working() -> AbstractContextManager[None]:
    _keep_compilations()
    return _quiet()


def _keep_compilations() -> None:
    from heedful.xla.options import keep_compilations

    keep_compilations()


@contextmanager
def _quiet() -> Iterator[None]:
    # What a user's world prints must not spoil the JSON, even from C or through `sys.__stdout__`.
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        print(end="", file=sys.__stdout__, flush=True)
        os.dup2(output, 1)
        os.close(output)


def _seeds(text: str, first: int) -> Sequence[int]:
    try:
        numbers = [int(word) for word in text.split(",") if word.strip()]
    except ValueError:
        numbers = []
    if not numbers or ("," in text and first):
        raise heedful.UsageError(
            f"--seeds is a count, or a list such as 1,5,9 with no --first-seed, not {text!r}."
        )
    return numbers if "," in text else range(first, first + numbers[0])


def _settings(assignments: list[str] | None) -> dict[str, Any]:
    from heedful.config.parsing import from_assignments

    return from_assignments(assignments or [])


def _print(finding: Any, show: Callable[[Any], None], as_json: bool) -> None:
    if as_json:
        from heedful.runs.files import json_text

        print(json_text(finding))
    else:
        show(finding)


def _fail(message: str, status: int) -> None:
    print(f"heedful: {message}", file=sys.stderr)
    sys.exit(status)
