"""Many runs in one folder, and their table."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from heedful.config.literals import as_text, to_json
from heedful.config.parsing import Flat
from heedful.experiment import memory, resuming, vetting
from heedful.experiment.build import method_of
from heedful.experiment.jobs import Job, Parent, parent_folder, require_parent
from heedful.experiment.plans import Plan, PlannedRow
from heedful.report import marl_eval, page, tables, tabulation
from heedful.runs.files import FAILURE, claimed, require_same, write_json
from heedful.runs.findings import ComparisonTable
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
        plan = replace(plan, rows=[*map(self._fingerprinted, plan.rows)])
        names = [plan.rows[0].recipe.world, "comparison"]

        def holds_it(path: Path) -> bool:
            stored = comparison_record(path)
            runs = _runs(_continued(plan, path, stored), path)
            return not resuming.is_superseded(stored.plan[0], runs)

        if out is None and all(row.recipe.is_built_in for row in plan.rows):
            content = [resuming.identity(row.recipe, row.code) for row in plan.rows], plan.seeds
            out = resuming.own_folder(names, content, holds_it)
        is_new = out is None or not (out / COMPARISON).is_file()
        if out is not None and not is_new:
            stored = comparison_record(out)
            plan = _continued(plan, out, stored)
            resuming.require_not_superseded(out, stored.plan[0], _runs(plan, out))
        self.plan, self.bytes_each = plan, 0
        vetter = vetting.Vetter(is_local)
        for done, row in enumerate(plan.rows):
            on_progress(done, len(plan.rows))
            if is_new and self._parent(row) is None:
                require_parent(row.recipe)
            team = vetter.vet(row.recipe, self._parent(row)) if is_new else vetter.team(row.recipe)
            needed = memory.bytes_needed(team, row.recipe.settings.train)
            self.bytes_each = max(self.bytes_each, needed)
        self.out = out or resuming.new_folder(names)

    def jobs(self, tensorboard: bool) -> list[Job]:
        """Give a job for each row and seed, in the order in which to start them."""
        plan, jobs = self.plan, []
        by_code = {repr(row.code.code): row.recipe for row in plan.rows}
        sources = {code: sources_of(recipe) for code, recipe in by_code.items()}
        # The slowest methods come last in a table; starting with them leaves no core idle for long.
        for from_end, row in enumerate(reversed(plan.rows)):
            job = Job(row.recipe, self.out, row.code, self._parent(row), tensorboard)
            job = replace(job, sources=sources[repr(row.code.code)])
            for seed, path in zip(plan.seeds, plan.paths(row), strict=True):
                replay = seed == plan.seeds[0] and from_end < page.MOST_REPLAYS
                recipe = replace(row.recipe, seed=seed)
                jobs.append(replace(job, recipe=recipe, out=self.out / path, replay=replay))
        return jobs

    def _parent(self, row: PlannedRow) -> Parent | None:
        if (folder := parent_folder(row.recipe)) not in self._parents:
            self._parents[folder] = Parent.of(row.recipe)
        return self._parents[folder]

    def _fingerprinted(self, row: PlannedRow) -> PlannedRow:
        parent = self._parent(row)
        digest = parent.checkpoint.digest if parent else None
        return replace(row, code=row.code.completed(row.recipe, digest))


def compare(
    prepared: Prepared, train_all: TrainAll, tensorboard: bool, on_progress: Progress
) -> ComparisonTable:
    """Finish every run that can be finished, and write and give the table."""
    out, jobs = prepared.out, prepared.jobs(tensorboard)
    budgets = {j.out: j.recipe.settings.train.steps for j in jobs if method_of(j.recipe).learns}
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
    if len(folders) != len(plan.rows):
        old["rows"], new["rows"] = folders, [row.folder for row in plan.rows]
    require_same(out, old, new)
    rows = []
    for row, folder, origin in zip(plan.rows, folders, stored.plan, strict=True):
        recipe = resuming.continued(out / folder, origin, row.recipe, row.code)
        code = row.code
        if origin.fingerprint and code.parent is None:  # the parent is gone
            code = code.model_copy(update={"parent": origin.fingerprint.parent})
        rows.append(replace(row, recipe=recipe, code=code, folder=tables.file_name(folder)))
    return replace(plan, rows=rows)


def _runs(plan: Plan, out: Path) -> list[Path]:
    return [out / path for row in plan.rows for path in plan.paths(row)]


def _record(plan: Plan) -> ComparisonRecord:
    def shown(value: Any) -> Any:  # JSON has no tuple and no infinity
        return value if to_json(value) is value else as_text(value)

    rows = [
        ComparisonRow(
            method=row.recipe.method,
            label=row.label,
            settings={key: shown(value) for key, value in row.varied.items()},
            runs=plan.paths(row),
        )
        for row in plan.rows
    ]
    return ComparisonRecord(
        format=FORMAT,
        world=plan.rows[0].recipe.world,
        seeds=plan.seeds,
        command=plan.command,
        rows=rows,
        plan=[Origin.of(row.recipe, row.code) for row in plan.rows],
    )
