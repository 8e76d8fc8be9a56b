"""What `import heedful` offers. The command line is a thin layer over this."""

import hashlib
import itertools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from heedful import sources, terminal
from heedful.brain import Brain
from heedful.experiment import comparison, training
from heedful.experiment.assembly import game_of
from heedful.experiment.benefit import benefit
from heedful.limits import UsageError
from heedful.measures.audit import audit
from heedful.measures.episodes import Episodes
from heedful.measures.evaluation import Evaluator
from heedful.recipe import Recipe, checked_seed
from heedful.registry import BUILT_IN, Factory, Kind, name_of
from heedful.report import verdict
from heedful.rollout import Game
from heedful.runs import checkpoints
from heedful.runs.folder import RunFolder
from heedful.sources import Flat, Tuned

log = logging.getLogger(__name__)
AUDIT_EPISODES = 128
Place = str | Path
Given = Mapping[str, Any] | None


@dataclass(frozen=True, repr=False)
class Run:
    """A trained team in its folder."""

    path: Path
    recipe: Recipe

    def __repr__(self) -> str:
        return f"<Run of {self.recipe.method} on {self.recipe.world} in {self.path}>"

    @property
    def settings(self) -> Flat:
        return self.recipe.flat()

    @property
    def result(self) -> dict[str, Any] | None:
        """What `heedful train --json` prints, or None if training has not finished."""
        result = RunFolder(self.path).read("result")
        return result and result | {"run": str(self.path)}

    @property
    def log(self) -> list[dict[str, Any]]:
        return RunFolder(self.path).log()

    def evaluate(
        self, episodes: int | None = None, settings: Given = None, seed: int | None = None
    ) -> dict[str, Any]:
        """Play new episodes, perhaps under other `world.*` or `channel.*` settings."""
        recipe = self._changed(settings, episodes, seed)
        game, brain = self._team(recipe)
        train = recipe.settings.train
        return Evaluator(game, train.greedy)(brain, train.eval_episodes, recipe.seed)

    def audit(
        self,
        silent: Sequence["Run | Place"] = (),
        episodes: int | None = None,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """Do the messages matter, and whose? `silent` names `il` runs to compare with."""
        recipe = self._changed(None, AUDIT_EPISODES if episodes is None else episodes, seed)
        gain = benefit(
            self.path, [run.path if isinstance(run, Run) else Path(run) for run in silent]
        )
        game, brain = self._team(recipe)
        train = recipe.settings.train
        found = audit(Episodes(game, train.greedy), brain, train.eval_episodes, recipe.seed)
        matches = (self.result or self.evaluate())["attention"]
        attention = {"precision": None, "recall": None, "faithfulness": found.pop("faithfulness")}
        attention |= matches or {}
        has_attention = any(value is not None for value in attention.values())
        found |= {"attention": attention if has_attention else None, "benefit": gain}
        found["sentences"] = verdict.sentences(found)
        if os.access(self.path, os.W_OK):
            RunFolder(self.path).write("audit", found)
        return found

    def _changed(self, settings: Given, episodes: int | None, seed: int | None) -> Recipe:
        given = sources.flatten(settings or {})
        for key in given:
            if not key.startswith(("world.", "channel.")) and key != "train.greedy":
                raise UsageError(
                    f"{key} is fixed by training. Set world.*, channel.* or train.greedy."
                )
        if episodes is not None:
            given["train.eval_episodes"] = episodes
        seed = self.recipe.seed if seed is None else checked_seed(seed)
        return replace(self.recipe.changed(given), seed=seed)

    def _team(self, recipe: Recipe) -> tuple[Game, Brain]:
        folder, game = RunFolder(self.path), game_of(recipe)
        record, model = folder.record(), recipe.settings.model
        is_resized = game.team.method.learns and game.team.spec.agents != record.spec["agents"]
        if is_resized and (model.names or not model.shared):
            raise UsageError("A team can change size only if model.shared and not model.names.")
        trained_on = record.world_version
        if trained_on != game.world.version:
            log.warning(
                "Trained on version %s of this world, not %s.", trained_on, game.world.version
            )
        brain = game.team.build(recipe.seed)
        if not game.team.method.learns:
            return game, brain
        checkpoint = checkpoints.newest(folder.checkpoints)
        if checkpoint is None:
            raise UsageError(f"{self.path} has no whole checkpoint. Run its train command again.")
        if checkpoint.steps < recipe.settings.train.steps:
            log.warning("%s is unfinished: using step %s.", self.path, f"{checkpoint.steps:,}")
        return game, checkpoint.restore(brain, "brain.")


@dataclass(frozen=True)
class Comparison:
    path: Path
    table: dict[str, Any]  # what `heedful compare --json` prints

    @property
    def rows(self) -> list[dict[str, Any]]:
        return self.table["rows"]


def train(
    world: str | Factory,
    method: str | Factory | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    preset: str | None = None,
    config: Place | None = None,
    settings: Given = None,
    out: Place | None = None,
    progress: bool = True,
) -> Run:
    """Train one team and evaluate it. With the same `out`, continue where it stopped."""
    recipe = Recipe.named(world, method, seed).resolved(preset, _given(config, settings, steps))
    path = _folder(out, [recipe.world, recipe.method], recipe.flat(), recipe.is_built_in)
    total = recipe.settings.train.steps
    with terminal.progress(str(path), progress) as update:
        training.train(recipe, path, lambda row: update(row["steps"], total, row["score"]))
    return Run(path, recipe)


def compare(
    world: str | Factory,
    methods: Sequence[str | Factory] | None = None,
    *,
    seeds: int | Sequence[int] = 3,
    vary: Mapping[str, Sequence[Any]] | None = None,
    steps: int | None = None,
    preset: str | None = None,
    config: Place | None = None,
    settings: Given = None,
    out: Place | None = None,
    progress: bool = True,
) -> Comparison:
    """Train each method with each varied setting and seed, on every core, and tabulate them."""
    name = name_of("world", world)
    varied = sources.flatten(vary or {})
    for key, values in varied.items():
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise UsageError(f"Give a list of values to vary {key} over, not {values!r}.")
    plan = comparison.Plan.of(
        world,
        methods.split(",") if isinstance(methods, str) else methods or Tuned(name).rivals,
        range(seeds) if isinstance(seeds, int) else seeds,
        preset,
        _given(config, settings, steps),
        varied,
    )
    is_built_in = all(arm.recipe.is_built_in for arm in plan.arms)
    path = _folder(out, [name, "comparison"], plan.flat(), is_built_in)
    with terminal.progress(str(path), progress) as update:
        table = comparison.compare(plan, path, update)
    return Comparison(path, table | {"out": str(path)})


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
    allowed = {kind: code or getattr(recipe, kind) for kind, code in named.items() if code or trust}
    return Run(folder.path, replace(recipe, allowed=allowed))


def parallel_env(world: str | Factory, **settings: Any) -> Any:
    """A world as a PettingZoo parallel environment. Needs the `pettingzoo` extra."""
    if find_spec("pettingzoo") is None:
        raise UsageError("parallel_env needs PettingZoo: pip install pettingzoo")
    from heedful.adapters.to_pettingzoo import ParallelWorld

    recipe = Recipe.named(world, "random", seed=0).resolved(
        None, sources.flatten({"world": settings})
    )
    return ParallelWorld(recipe.make("world"), recipe.world)


def _given(config: Place | None, settings: Given, steps: int | None) -> Flat:
    given = (sources.from_file(config) if config else {}) | sources.flatten(settings or {})
    return given if steps is None else given | {"train.steps": steps}


def _folder(out: Place | None, names: list[str], content: Flat, is_built_in: bool) -> Path:
    """By default the same job finds its folder again, unless its code may have changed since."""
    if out is not None:
        return Path(out).expanduser()
    stem = "-".join(name.rpartition(":")[2].rpartition(".")[2].strip("<>") for name in names)
    if is_built_in:
        digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
        return Path("runs", f"{stem}-{digest[:8]}")
    return next(p for n in itertools.count(1) if not (p := Path("runs", f"{stem}-{n}")).exists())
