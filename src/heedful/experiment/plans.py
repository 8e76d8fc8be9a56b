"""What a comparison is to train: methods x varied settings x seeds."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from heedful.config.literals import as_text
from heedful.config.parsing import Flat
from heedful.config.recipe import Recipe, checked_seed, command_of, typed
from heedful.config.registry import Factory, Name
from heedful.experiment import defaults
from heedful.experiment.build import Worlds, is_silent_control, method_of
from heedful.limits import UsageError, unknown
from heedful.methods import Method
from heedful.report import tables
from heedful.runs.fingerprint import Fingerprint

MAX_RUNS = 10_000
FLOOR = "random"  # the method that every comparison has
#: What the score of a team that never learns still depends on.
MATTERS_TO_RANDOM = ("world.", "train.team", "train.eval_episodes")


@dataclass(frozen=True)
class PlannedRow:
    """One row of the table. Its label and its folder are its own."""

    recipe: Recipe
    code: Fingerprint
    varied: Flat
    label: str
    folder: str


@dataclass(frozen=True)
class Plan:
    """The rows and the seeds of a comparison, and the command that makes it."""

    rows: list[PlannedRow]
    seeds: list[int]
    command: str | None

    @classmethod
    def of(
        cls,
        world: str | Factory,
        methods: Sequence[str | Factory],
        seeds: Sequence[int],
        preset: str | None,
        given: Flat,
        vary: dict[str, Sequence[Any]],
        hardware: str | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Plan:
        """Resolve a row for each method and each choice of the varied settings that it heeds.

        `hardware` is as for `defaults.resolved`. `on_progress` gets the rows planned, and all.
        """
        count = len(methods) * len(seeds[: MAX_RUNS + 1]) * math.prod(map(len, vary.values()))
        if not 1 <= count <= MAX_RUNS:
            found = "more" if len(seeds[: MAX_RUNS + 1]) > MAX_RUNS else f"{count:,}"
            raise UsageError(f"A comparison has from 1 to {MAX_RUNS:,} runs, not {found}.")
        seeds = [*dict.fromkeys(map(checked_seed, seeds))]
        recipes = [Recipe.named(world, method, seed=0) for method in methods]
        if FLOOR not in [recipe.method for recipe in recipes]:
            recipes.insert(0, Recipe.named(world, FLOOR, seed=0))
        _require_takers(recipes, [*given, *vary])
        choices = [*itertools.product(*vary.values())]
        rows = [
            (r, _taken(r, dict(zip(vary, values, strict=True))))
            for r in recipes
            for values in choices
        ]
        # All are taken first, since making a world or a method may change the user's variables.
        fingerprints = Fingerprint.of_each([r.with_code(_taken(r, given) | own) for r, own in rows])
        distinct: dict[str, tuple[Recipe, Fingerprint, Flat]] = {}
        worlds = Worlds()
        for done, ((recipe, chosen), code) in enumerate(zip(rows, fingerprints, strict=True)):
            on_progress(done, len(rows))
            fixed = _taken(recipe, given)
            method = method_of(recipe.resolved(None, fixed | chosen))
            varied = {key: value for key, value in chosen.items() if _matters(method, key)}
            recipe = defaults.resolved(recipe, preset, fixed | varied, hardware, worlds)
            flat, code = recipe.flat(), code.of_kinds(recipe.allowed)
            distinct.setdefault(repr((flat, code)), (recipe, code, {k: flat[k] for k in varied}))
        return cls(
            _named([*distinct.values()]), seeds, _command(recipes, seeds, preset, given, vary)
        )

    def paths(self, row: PlannedRow) -> list[str]:
        """Name the folder of each of a row's seeds, within the comparison's."""
        return [f"{row.folder}/seed-{seed}" for seed in self.seeds]


def _require_takers(recipes: list[Recipe], keys: list[str]) -> None:
    """A method's setting goes to the methods that have it, and at least one must."""
    for key in keys:
        if not any(_takes(recipe, key) for recipe in recipes):
            names = {name for recipe in recipes for name in recipe.schema("method").model_fields}
            raise unknown("setting", key, sorted(f"method.{name}" for name in names))


def _taken(recipe: Recipe, settings: Flat) -> Flat:
    return {key: value for key, value in settings.items() if _takes(recipe, key)}


def _takes(recipe: Recipe, key: str) -> bool:
    return not key.startswith("method.") or recipe.takes(key)


def _matters(method: Method, key: str) -> bool:
    """Whether varying a setting calls for more rows of this method."""
    if not method.learns:
        return key.startswith(MATTERS_TO_RANDOM) and key != "train.team_reward"
    return not (is_silent_control(method) and key.startswith("channel."))


def _named(distinct: list[tuple[Recipe, Fingerprint, Flat]]) -> list[PlannedRow]:
    rows, labels, folders = list[PlannedRow](), Counter[str](), set[str]()
    for recipe, code, varied in distinct:
        words = [f"{key}={as_text(value)}" for key, value in varied.items()]
        labels[label := " ".join([recipe.method, *words])] += 1
        if labels[label] > 1:  # as for two lambdas
            label += f" #{labels[label]}"
        method = "".join(Name.of(recipe.method)[1:])
        folder = "_".join(tables.file_name(word).strip("-") for word in [method, *words])[:140]
        while folder.lower() in folders:  # some file systems ignore case
            folder += f"_{len(rows)}"
        folders.add(folder.lower())
        rows.append(PlannedRow(recipe, code, varied, label, folder))
    return rows


def _command(
    recipes: list[Recipe],
    seeds: list[int],
    preset: str | None,
    given: Flat,
    vary: dict[str, Sequence[Any]],
) -> str | None:
    def joined(texts: list[str | None]) -> str | None:
        return None if None in texts else ",".join(map(str, texts))

    options = [
        ("", recipes[0].command_name("world")),
        ("--methods=", joined([recipe.command_name("method") for recipe in recipes])),
    ]
    if seeds == [*range(seeds[0], seeds[0] + len(seeds))]:
        options += [("--seeds=", str(len(seeds))), ("--first-seed=", str(seeds[0]))]
    else:
        options += [("--seeds=", ",".join(map(str, seeds)))]
    options += [("--preset=", preset)] if preset else []
    options += [(f"--vary={k}=", joined([*map(typed, values)])) for k, values in vary.items()]
    options += [(f"--set={key}=", typed(value)) for key, value in given.items()]
    return command_of("compare", options)
