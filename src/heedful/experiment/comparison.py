"""Many runs in one folder, and their table."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from heedful.config.literals import as_text, to_json
from heedful.config.parsing import Flat
from heedful.experiment import memory, resuming, vetting
from heedful.experiment.jobs import Job, Parent, parent_folder, require_parent
from heedful.experiment.plans import Plan, PlannedRow
from heedful.report import marl_eval, page, tables, tabulation
from heedful.runs.files import FAILURE, claimed, require_same, write_json
from heedful.runs.fingerprint import sources_of
from heedful.runs.folder import COMPARISON, RunFolder, comparison_record
from heedful.runs.migrations import FORMAT
from heedful.runs.records import ComparisonRecord, ComparisonRow, Origin

Progress = Callable[[int, int], None]
TrainAll = Callable[[list[Job], int, Callable[[], None]], None]


class Prepared:
    """A plan whose new rows are vetted, with its folder. Nothing has been trained or written.

    Args:
        plan: If `out` holds a comparison, it must be the same one, and it keeps its own defaults.
        out: None for a default folder.
        is_local: Whether it will train on this machine, whose memory it must then fit.
        on_progress: Gets the rows that are checked, and all.
    """

    def __init__(self, plan: Plan, out: Path | None, is_local: bool, on_progress: Progress):
        self._parents: dict[RunFolder | None, Parent | None] = {}
        plan = replace(plan, arms=[*map(self._fingerprinted, plan.arms)])
        names = [plan.arms[0].recipe.world, "comparison"]

        def holds_it(path: Path) -> bool:
            stored = comparison_record(path)
            runs = _runs(_continued(plan, path, stored), path)
            return not resuming.is_superseded(stored.plan[0], runs)

        if out is None and all(arm.recipe.is_built_in for arm in plan.arms):
            content = [resuming.identity(arm.recipe, arm.code) for arm in plan.arms], plan.seeds
            out = resuming.own_folder(names, content, holds_it)
        is_new = out is None or not (out / COMPARISON).is_file()
        if out is not None and not is_new:
            stored = comparison_record(out)
            plan = _continued(plan, out, stored)
            resuming.require_not_superseded(out, stored.plan[0], _runs(plan, out))
        self.plan, self.bytes_each = plan, 0
        vetter = vetting.Vetter(is_local)
        for done, arm in enumerate(plan.arms):
            on_progress(done, len(plan.arms))
            if is_new and self._parent(arm) is None:
                require_parent(arm.recipe)
            team = vetter.vet(arm.recipe, self._parent(arm)) if is_new else vetter.team(arm.recipe)
            needed = memory.bytes_needed(team, arm.recipe.settings.train)
            self.bytes_each = max(self.bytes_each, needed)
        self.out = out or resuming.new_folder(names)

    def jobs(self, tensorboard: bool) -> list[Job]:
        plan, jobs = self.plan, []
        by_code = {repr(arm.code.code): arm.recipe for arm in plan.arms}
        sources = {code: sources_of(recipe) for code, recipe in by_code.items()}
        # The slowest methods come last in a table; starting with them leaves no core idle for long.
        for from_end, arm in enumerate(reversed(plan.arms)):
            job = Job(arm.recipe, self.out, arm.code, self._parent(arm), tensorboard)
            job = replace(job, sources=sources[repr(arm.code.code)])
            for seed, path in zip(plan.seeds, plan.paths(arm), strict=True):
                replay = seed == plan.seeds[0] and from_end < page.MOST_REPLAYS
                recipe = replace(arm.recipe, seed=seed)
                jobs.append(replace(job, recipe=recipe, out=self.out / path, replay=replay))
        return jobs

    def _parent(self, arm: PlannedRow) -> Parent | None:
        if (folder := parent_folder(arm.recipe)) not in self._parents:
            self._parents[folder] = Parent.of(arm.recipe)
        return self._parents[folder]

    def _fingerprinted(self, arm: PlannedRow) -> PlannedRow:
        parent = self._parent(arm)
        digest = parent.checkpoint.digest if parent else None
        return replace(arm, code=arm.code.completed(arm.recipe, digest))


def compare(
    prepared: Prepared, train_all: TrainAll, tensorboard: bool, on_progress: Progress
) -> dict[str, Any]:
    """Finish every run that can be finished, and write and give the table."""
    out, jobs = prepared.out, prepared.jobs(tensorboard)
    budgets = {j.out: j.recipe.settings.train.steps for j in jobs if j.recipe.method != "random"}
    finished: set[Path] = set()

    def report_progress() -> None:
        steps = {path: RunFolder(path).steps for path in budgets.keys() - finished if path.exists()}
        finished.update(path for path in steps if steps[path] >= budgets[path])
        done = sum(steps[path] for path in steps.keys() - finished)
        on_progress(done + sum(budgets[path] for path in finished), sum(budgets.values()))

    with claimed(out, COMPARISON):
        write_json(out / COMPARISON, _record(prepared.plan).model_dump(mode="json"))
        for job in jobs:
            (job.out / FAILURE).unlink(missing_ok=True)
        report_progress()
        train_all(jobs, prepared.bytes_each, report_progress)
        table = tabulation.table_of(out)
        write_json(out / "table.json", table)
        tables.write_csv(out / "table.csv", table)
        marl_eval.write(out / "marl-eval.json", out, table)
        page.write(out)
    return table


def _continued(plan: Plan, out: Path, stored: ComparisonRecord) -> Plan:
    """The plan, with the folders and the defaults that the comparison in `out` began with."""
    folders = [Path(row.runs[0]).parent.name for row in stored.rows]
    old: Flat = {"seeds": stored.seeds}
    new: Flat = {"seeds": plan.seeds}
    if len(folders) != len(plan.arms):
        old["rows"], new["rows"] = folders, [arm.folder for arm in plan.arms]
    require_same(out, old, new)
    arms = []
    for arm, folder, origin in zip(plan.arms, folders, stored.plan, strict=True):
        recipe = resuming.continued(out / folder, origin, arm.recipe, arm.code)
        code = arm.code
        if origin.fingerprint and code.parent is None:  # the parent is gone
            code = code.model_copy(update={"parent": origin.fingerprint.parent})
        arms.append(replace(arm, recipe=recipe, code=code, folder=tables.file_name(folder)))
    return replace(plan, arms=arms)


def _runs(plan: Plan, out: Path) -> list[Path]:
    return [out / path for arm in plan.arms for path in plan.paths(arm)]


def _record(plan: Plan) -> ComparisonRecord:
    def shown(value: Any) -> Any:  # JSON has no tuple and no infinity
        return value if to_json(value) is value else as_text(value)

    rows = [
        ComparisonRow(
            method=arm.recipe.method,
            label=arm.label,
            settings={key: shown(value) for key, value in arm.varied.items()},
            runs=plan.paths(arm),
        )
        for arm in plan.arms
    ]
    return ComparisonRecord(
        format=FORMAT,
        world=plan.arms[0].recipe.world,
        seeds=plan.seeds,
        command=plan.command,
        rows=rows,
        plan=[Origin.of(arm.recipe, arm.code) for arm in plan.arms],
    )
