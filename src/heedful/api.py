"""What `import heedful` offers. The command line is a thin layer over this."""

import operator
from collections.abc import Iterable, Mapping, Sequence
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
from heedful.experiment import check as inspection
from heedful.experiment import comparison, defaults, local_pool, single
from heedful.experiment import run as training
from heedful.experiment.plans import Plan
from heedful.limits import TrainingError, UsageError, require
from heedful.report import page, terminal
from heedful.results import Comparison, Given, Place, Run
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
    config: Place | None = None,
    settings: Given = None,
    start_from: Run | Place | None = None,
    out: Place | None = None,
    tensorboard: bool = False,
    report: bool = True,
    progress: bool = True,
) -> Run:
    """Train one team and evaluate it. With the same `out`, continue where it stopped."""
    given = _given(config, settings, steps, start_from, tensorboard)
    folder = None if out is None else Path(out).expanduser()
    recipe = Recipe.named(world, method or _parents_method(given, folder), seed).with_target(given)
    code = Fingerprint.of(recipe)
    with running(recipe):
        recipe = defaults.resolved(recipe, preset, given)
        job = single.job_for(recipe, code, folder, tensorboard, replay=report)
        defaults.explain_target([job.recipe], given)
        total = job.recipe.settings.train.steps
        with terminal.progress(str(job.out), progress) as update:
            training.train([job], lambda row: update(row["steps"], total, row["score"]))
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
    config: Place | None = None,
    settings: Given = None,
    start_from: Run | Place | None = None,
    out: Place | None = None,
    tensorboard: bool = False,
    progress: bool = True,
) -> Comparison:
    """Train each method with each varied setting and seed, on every core, and tabulate them.

    If some runs fail, the rest are finished, and a `TrainingError` holds their `comparison`.
    """
    if cluster is not None:
        require("distributed", "cluster", "A cluster")
        if tensorboard:
            raise UsageError("--tensorboard does not work with --cluster.")
    given, varied = _given(config, settings, steps, start_from, tensorboard), _varied(vary)
    if isinstance(methods, str):
        methods = split_list(methods)
    methods = methods or WorldDefaults(name_of("world", world)).rivals
    make_plan = partial(Plan.of, world, methods, _seeds(seeds), preset, given, varied)
    code = [Recipe.named(world, method, 0).with_target(given) for method in methods]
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
        defaults.explain_target([arm.recipe for arm in plan.arms], given | varied)
        folder = None if out is None else Path(out).expanduser()
        checked = terminal.counting("Checking", progress)
        prepared = comparison.Prepared(plan, folder, cluster is None, checked)
        with terminal.progress(str(prepared.out), progress) as update:
            table = comparison.compare(prepared, train_all, tensorboard, update)
    finished = Comparison(prepared.out, table | {"out": str(prepared.out)})
    _require_no_failure(finished)
    return finished


def load(
    path: Place,
    *,
    world: str | Factory | None = None,
    method: str | Factory | None = None,
    trust: bool = False,
) -> Run:
    """Open a run. Outside code that it names is run only if it is named again here, or trusted."""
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
    return Run(folder.path, replace(recipe, allowed=allowed))


def check(
    world: str | Factory, settings: Given = None, *, method: str | Factory | None = None
) -> dict[str, Any]:
    """Play a world at random and try a method on it. `problems` lists what would spoil a run."""
    given = parsing.flatten(settings or {})
    recipe = Recipe.named(world, method or "random", seed=0).with_target(given)
    with running(recipe):
        return inspection.check(recipe, given)


def parallel_env(world: str | Factory, **settings: Any) -> Any:
    """A world as a PettingZoo parallel environment. Needs the `pettingzoo` extra."""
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


def _given(
    config: Place | None,
    settings: Given,
    steps: int | None,
    start_from: Run | Place | None,
    tensorboard: bool,
) -> Flat:
    if tensorboard:
        require("tensorboardX", "tensorboard", "Logging to TensorBoard")
    given = (parsing.from_file(config) if config else {}) | parsing.flatten(settings or {})
    if start_from is not None:
        origin = start_from.path if isinstance(start_from, Run) else Path(start_from).expanduser()
        given["train.start_from"] = str(origin)
    return given if steps is None else given | {"train.steps": steps}


def _parents_method(given: Flat, out: Path | None) -> str | None:
    """The built-in method of `train.start_from` or, if that is gone, of the child in `out`."""
    origin = given.get("train.start_from")
    if type(origin) is not str:
        return None
    folders = [RunFolder(path) for path in (Path(origin).expanduser(), out) if path]
    method = next((folder.record().method for folder in folders if folder.has_record), None)
    return method if method in BUILT_IN["method"] else None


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
