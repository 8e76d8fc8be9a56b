"""What `import heedful` offers. The command line is a thin layer over this."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from heedful.config import parsing
from heedful.config.literals import split_list
from heedful.config.parsing import Flat, WorldDefaults
from heedful.config.recipe import Recipe
from heedful.config.registry import BUILT_IN, Factory, Kind, name_of
from heedful.env.base import World
from heedful.env.targets import is_given
from heedful.experiment import check as inspection
from heedful.experiment import comparison, defaults, local_pool, single
from heedful.experiment import run as training
from heedful.experiment.plans import Plan
from heedful.limits import TrainingError, UsageError, require
from heedful.report import page, terminal
from heedful.results import Comparison, Run
from heedful.runs.findings import CheckReport, LogRow
from heedful.runs.fingerprint import Fingerprint, running
from heedful.runs.folder import RunFolder
from heedful.xla.options import device


def train(
    world: str | Factory,
    method: str | Factory | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    preset: str | None = None,
    config: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    start_from: Run | str | Path | None = None,
    out: str | Path | None = None,
    tensorboard: bool = False,
    report: bool = True,
    progress: bool = True,
    callback: Callable[[LogRow], Any] | None = None,
) -> Run:
    """Train one team, evaluate it, and keep it in a folder.

    The same call with the same `out` continues where the last one stopped.

    Args:
        world: A built-in name, `module:factory`, `path/file.py:factory`, or the factory itself. A
            factory is a class or a function that makes a `World`, or a PettingZoo or JaxMARL
            environment.
        method: How the agents talk, named in the same ways. The default is the world's own, or
            `samp` if `method.target` is set.
        steps: The budget, in steps of one world. It is the same as `train.steps`.
        seed: Decides the first weights and all randomness.
        preset: A named group of settings, such as "paper".
        config: A TOML file of settings.
        settings: Settings by key, such as `{"channel.bits": 2}`. They win over the file's.
        start_from: A run whose weights to begin with.
        out: The run's folder. The default is one under `runs/`.
        tensorboard: Whether also to write the log as TensorBoard events.
        report: Whether to record a replay and write `report.html`.
        progress: Whether to show progress on standard error.
        callback: Called with each new row of the log, as a dict. If it returns `True`, training
            stops there, and the team is stored and evaluated as it is.

    Returns:
        The trained run.

    Raises:
        UsageError: If a name, a setting or the user's own code cannot work.
        TrainingError: If training could not go on. The last good checkpoint is kept.
    """
    _require_callback(callback)
    given = _given(config, settings, steps, start_from, tensorboard)
    folder = None if out is None else Path(out).expanduser()
    method = method or defaults.implied_method(name_of("world", world), given, folder)
    recipe = Recipe.named(world, method, seed).with_code(given)
    code = Fingerprint.of(recipe)
    with running(recipe):
        recipe = defaults.resolved(recipe, preset, given)
        job = single.job_for(recipe, code, folder, tensorboard, replay=report)
        defaults.explain_target([job.recipe], given)
        total = job.recipe.settings.train.steps
        with terminal.progress(str(job.out), progress) as update:

            def on_row(row: LogRow) -> Any:
                update(row["steps"], total, row["score"])
                return callback(row) if callback else None

            training.train([job], on_row, meanwhile=page.warm_up if report else lambda: None)
    if report:
        page.write(job.out)
    return Run(job.out, job.recipe)


def compare(
    world: str | Factory,
    methods: Sequence[str | Factory] | None = None,
    *,
    seeds: int | Sequence[int] = 3,
    vary: Mapping[str, Sequence[Any]] | None = None,
    cluster: str | None = None,
    steps: int | None = None,
    preset: str | None = None,
    config: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    start_from: Run | str | Path | None = None,
    out: str | Path | None = None,
    tensorboard: bool = False,
    progress: bool = True,
    callback: None = None,
) -> Comparison:
    """Train each method with each varied setting and seed, on every core, and tabulate them.

    The same call with the same `out` continues where the last one stopped.

    Args:
        world: As for `train`.
        methods: Each as for `train`. The default is the world's own list. `random` is always added.
        seeds: How many seeds, counted from 0, or which.
        vary: A list of values by key, such as `{"channel.drop": [0, 0.3]}`. Each gives a row.
        cluster: The address of a Dask scheduler to train on.
        steps: Each run's budget.
        preset: As for `train`.
        config: As for `train`.
        settings: As for `train`. A `method.*` setting goes to the methods that have it.
        start_from: A run whose weights every run begins with.
        out: The comparison's folder. The default is one under `runs/`.
        tensorboard: Whether each run also writes its log as TensorBoard events.
        progress: Whether to show progress on standard error.
        callback: Refused, since the runs train in other processes.

    Returns:
        The comparison, with its table.

    Raises:
        UsageError: If a name, a setting or the user's own code cannot work.
        TrainingError: If some runs failed. The rest are finished, and are its `comparison`.
    """
    if callback is not None:
        raise UsageError(
            "compare takes no callback, since its runs train in other processes. Call heedful.train"
            " for each run, or read each run's log afterwards."
        )
    if cluster is not None:
        require("distributed", "cluster", "A cluster")
        if tensorboard:
            raise UsageError("--tensorboard does not work with --cluster.")
    given, varied = _given(config, settings, steps, start_from, tensorboard), _varied(vary)
    if isinstance(methods, str):
        methods = split_list(methods)
    methods = methods or WorldDefaults(name_of("world", world)).rivals
    make_plan = partial(Plan.of, world, methods, _seeds(seeds), preset, given, varied)
    code = [Recipe.named(world, method, 0).with_code(given) for method in methods]
    with ExitStack() as stack:
        with running(*code):
            plan = make_plan(device(), terminal.counting("Planning", progress))
        train_all: comparison.TrainAll = local_pool.train_all
        if cluster is not None:
            from heedful.experiment.cluster import connected  # which needs Dask

            remote = stack.enter_context(connected(cluster))
            train_all = remote.train_all
            if (hardware := remote.hardware()) != device():
                with running(*code):
                    plan = make_plan(hardware, terminal.counting("Planning", progress))
        stack.enter_context(running(*code))
        defaults.explain_target([row.recipe for row in plan.rows], given | varied)
        folder = None if out is None else Path(out).expanduser()
        checked = terminal.counting("Checking", progress)
        prepared = comparison.Prepared(plan, folder, cluster is None, checked)
        with terminal.progress(str(prepared.out), progress) as update:
            table = comparison.compare(prepared, train_all, tensorboard, update)
    finished = Comparison(prepared.out, {**table, "out": str(prepared.out)})
    _require_no_failure(finished)
    return finished


def load(
    path: str | Path,
    *,
    world: str | Factory | None = None,
    method: str | Factory | None = None,
    encoder: str | Factory | None = None,
    trust: bool = False,
) -> Run:
    """Open a stored run. Outside code that it names is run only if it is named again, or trusted.

    Args:
        path: The run's folder.
        world: The run's world again, if it is outside code.
        method: The run's method again, if it is outside code.
        encoder: The run's `model.encoder` again, if it is outside code.
        trust: Whether to run whatever code the run's files name.

    Returns:
        The run, finished or not.
    """
    folder = RunFolder(Path(path).expanduser())
    recipe = folder.record().recipe
    named: dict[Kind, str | Factory | None] = {"world": world, "method": method}
    for kind, code in named.items():
        if (
            code
            and getattr(recipe, kind) in BUILT_IN[kind]
            and name_of(kind, code) != getattr(recipe, kind)
        ):
            raise UsageError(
                f"This run's {kind} is {getattr(recipe, kind)}, and cannot be changed."
            )
    allowed: dict[str, Any] = {
        kind: code or getattr(recipe, kind) for kind, code in named.items() if code or trust
    }
    stored = recipe.settings.model.encoder
    if is_given(stored) and (encoder or trust):
        allowed["encoder"] = encoder or stored
    elif encoder and encoder != stored:
        raise UsageError(f"This run's encoder is {stored}, and cannot be changed.")
    return Run(folder.path, replace(recipe, allowed=allowed))


def check(
    world: str | Factory,
    settings: Mapping[str, Any] | None = None,
    *,
    method: str | Factory | None = None,
) -> CheckReport:
    """Play a world at random and try a method on it, to find what would spoil a run.

    Args:
        world: As for `train`.
        settings: As for `train`.
        method: A method to try too, for leaks and for a speaker that cannot learn.

    Returns:
        What `heedful check --json` prints. Its `problems` are empty if nothing is wrong.
    """
    given = parsing.flatten(settings or {})
    recipe = Recipe.named(world, method or "random", seed=0).with_code(given)
    with running(recipe):
        return inspection.check(recipe, given)


def parallel_env(world: str | Factory, **settings: Any) -> Any:
    """Turn a `World` into a PettingZoo parallel environment. It needs the `pettingzoo` extra.

    Args:
        world: As for `train`.
        **settings: Its `world.*` settings, without the prefix.

    Returns:
        The environment, in which every slot is an agent for the whole episode.
    """
    require("pettingzoo", "pettingzoo", "parallel_env")
    from heedful.adapters.to_pettingzoo import ParallelWorld

    recipe = Recipe.named(world, "random", seed=0).resolved(
        None, parsing.flatten({"world": settings})
    )
    made = recipe.make("world")
    if not isinstance(made, World):
        raise UsageError(
            f"parallel_env is for heedful's own kind of world, which {recipe.world} is not."
        )
    return ParallelWorld(made, recipe.world)


def _require_callback(callback: Any) -> None:
    """Before anything is compiled, since the first row may be minutes away."""
    try:
        if callback is not None:
            inspect.signature(callback).bind({})
    except TypeError:
        raise UsageError("A callback is a function of one argument: a row of the log.") from None
    except ValueError:  # written in C, with no signature to check
        pass


def _given(
    config: str | Path | None,
    settings: Mapping[str, Any] | None,
    steps: int | None,
    start_from: Run | str | Path | None,
    tensorboard: bool,
) -> Flat:
    if tensorboard:
        require("tensorboardX", "tensorboard", "Logging to TensorBoard")
    given = (parsing.from_file(config) if config else {}) | parsing.flatten(settings or {})
    if start_from is not None:
        origin = start_from.path if isinstance(start_from, Run) else Path(start_from).expanduser()
        given["train.start_from"] = str(origin)
    return given if steps is None else given | {"train.steps": steps}


def _varied(vary: Mapping[str, Any] | None) -> dict[str, Sequence[Any]]:
    varied = parsing.flatten(vary or {})
    for key, values in varied.items():
        varied[key] = values = values.tolist() if hasattr(values, "tolist") else values
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise UsageError(f"Give a list of values to vary {key} over, not {values!r}.")
    return varied


def _seeds(seeds: Any) -> Sequence[int]:
    if isinstance(seeds, Iterable):
        return seeds if isinstance(seeds, range) else list(seeds)
    return range(operator.index(seeds))


def _require_no_failure(finished: Comparison) -> None:
    failures = [
        f"{row['label']}, seed {failure['seed']}: {failure['error']}"
        for row in finished.rows
        for failure in row["failures"]
    ]
    if failures:
        runs = len(finished.rows) * len(finished.table["seeds"])
        error = TrainingError(f"{len(failures)} of {runs} runs failed. {failures[0]}")
        error.comparison = finished
        raise error
