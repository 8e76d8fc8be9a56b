"""Training runs, each from its first step or its newest checkpoint to its evaluation."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any, cast

import jax
import numpy as np

from heedful.config.settings import TrainSettings
from heedful.evaluation.episodes import EpisodeSource
from heedful.evaluation.evaluation import Evaluator, ratio
from heedful.evaluation.recording import Recorder
from heedful.experiment import resuming, rivalry
from heedful.experiment.build import is_silent_control, learner_of
from heedful.experiment.jobs import Job, require_parent
from heedful.limits import TrainingError, UsageError
from heedful.report import tensorboard
from heedful.runs import checkpoints
from heedful.runs.files import FAILURE, claimed, finite, require_same
from heedful.runs.findings import Evaluation, LogRow, Result
from heedful.runs.fingerprint import packages
from heedful.runs.folder import RECORD, RunFolder
from heedful.runs.migrations import FORMAT
from heedful.runs.records import Origin, Record
from heedful.training import non_finite, stored_state
from heedful.training.critics import initial_params
from heedful.training.drivers import Driver, driver_of, with_new_episodes
from heedful.training.learner import Learner, Summary, TrainState

LOG_ROWS, LONGEST_STRETCH = 50, 1_000_000
#: A GPU plays so many worlds that it would spend most of its time saving them.
SAVED_BYTES_A_SECOND = 20_000_000
#: With this many episodes from each world, those that are still going hardly bias a mean.
MANY_EPISODES = 10
#: Gets each new row of the log. It stops the run by returning True.
Callback = Callable[[LogRow], Any]


def train(
    jobs: Sequence[Job],
    on_row: Callback = lambda row: None,
    meanwhile: Callable[[], Any] = lambda: None,
) -> None:
    """Finish some runs, together. They may differ only in their seeds.

    `meanwhile` is called while the training compiles, which leaves Python and a core free.
    """
    learner = learner_of(jobs[0].recipe, jobs[0].like)
    with closing(learner.game.world), ExitStack() as stack:
        evaluate = Evaluator(learner.game, learner.settings.greedy)
        record = Recorder(EpisodeSource(learner.game, learner.settings.greedy))
        runs = [_Run(job, learner, evaluate, stack) for job in jobs]
        unfinished = [run for run in runs if run.must_train]
        # Environments in other processes already keep every core busy for one run.
        size = len(runs) if learner.game.world.in_jax else 1
        for first in range(0, len(unfinished), size):
            together, params = unfinished[first : first + size], runs[0].params
            # In this order, so that a core has something to compile while each is traced.
            compiling = evaluate.compile_ahead(params)
            driver = driver_of(learner, params, len(together))
            replaying = record.compile_ahead(params) if any(job.replay for job in jobs) else []
            meanwhile()
            wait(compiling + replaying)
            _advance(driver, learner.settings, together, on_row)
        for run in runs:
            run.finish(record)


def _advance(driver: Driver, settings: TrainSettings, runs: list["_Run"], on_row: Callback) -> None:
    """Train, pausing at each multiple of `log_every`. Where it pauses changes nothing else."""
    total = settings.steps
    every = settings.log_every or min(-(-total // LOG_ROWS), LONGEST_STRETCH)
    states = [run.begin(driver) for run in runs]
    driver.compile(states)
    while any(run.must_train for run in runs):
        stops = [
            min((run.steps // every + 1) * every, total) if run.must_train else 0 for run in runs
        ]
        began = time.perf_counter()
        results = jax.block_until_ready(driver.run_until(states, stops))
        seconds, states = time.perf_counter() - began, [state for state, _ in results]
        for run, (state, summary) in zip(runs, results, strict=True):
            if run.must_train:
                answer = on_row(run.keep(state, jax.device_get(summary), seconds))
                # Only True itself, since many loggers return a count or a handle.
                if answer is True or answer is np.True_:
                    run.stop(state)


class _Run:
    """A folder that is being written, and how far its training has come."""

    def __init__(self, job: Job, learner: Learner, evaluate: Evaluator, stack: ExitStack):
        self._job, self._settings, self._evaluate = job, learner.settings, evaluate
        self._folder, self._game = RunFolder(job.out), learner.game
        self.params = initial_params(self._game.team, job.recipe.seed)
        self.steps, self._seconds = 0, 0.0
        if job.parent:
            self.params = stored_state.restored_params(job.parent.checkpoint, self.params)
        self._record = self._new_record()  # first, so that a world that fails leaves no folder
        stack.enter_context(claimed(job.out, RECORD))
        if self._folder.has_record:
            self._record = self._resumed(self._folder.record())
        self._checkpoint = checkpoints.newest(self._folder.checkpoints)
        self._is_evaluated = self._folder.result() is not None
        if self._checkpoint is None and job.parent is None and not self._is_evaluated:
            require_parent(job.recipe)
        if self._checkpoint:
            self.params = stored_state.restored_params(self._checkpoint, self.params)
            self.steps, self._seconds = self._checkpoint.steps, self._checkpoint.seconds
        learns = self._game.team.method.learns
        self._has_lost_weights = learns and self._is_evaluated and self._checkpoint is None
        self.must_train = (
            learns and self.steps < self._settings.steps and not self._has_lost_weights
        )
        if self.must_train or not self._is_evaluated:
            self._folder.write_record(self._record)
        (job.out / FAILURE).unlink(missing_ok=True)
        if self.must_train:
            self._folder.rewind(self.steps)
            self._is_evaluated = False
        self._save_at, self._has_scored = 0.0, False
        self._show = stack.enter_context(tensorboard.writer(self._folder, job.tensorboard))

    def begin(self, driver: Driver) -> TrainState:
        """Give the state to train on from: a new one, a checkpoint's, or one with a parent's."""
        checkpoint, parent, seed = self._checkpoint, self._job.parent, self._job.recipe.seed
        try:
            state = driver.begin(self.params, seed, checkpoint)
        except UsageError:
            if checkpoint is None or checkpoint.format == FORMAT:
                raise
            # Its episodes have other fields now, so they begin again.
            state = with_new_episodes(checkpoint, driver.begin(self.params, seed, None))
        self._has_scored = int(state.firsts.episodes) >= self._settings.worlds
        if parent and not checkpoint:  # the critic's units go with its weights
            return state._replace(
                objective=stored_state.restored_objective(parent.checkpoint, state)
            )
        return state

    def keep(self, state: TrainState, summary: Summary, seconds: float) -> LogRow:
        """Log a stretch of training, store a checkpoint if one is due, and give the new row."""
        steps, every = int(state.steps), self._settings.eval_every
        if summary.non_finite[0] != non_finite.NOTHING:
            raise TrainingError(self._why_stopped(summary, steps))
        self.params = jax.device_get(state.params)
        self._seconds = round(self._seconds + seconds, 4)
        figures = self._scores(summary, state) | _terms(summary)
        row = cast(LogRow, {"steps": steps, "seconds": self._seconds} | figures)
        if every and steps // every > self.steps // every:
            row["eval"] = self._evaluation()
        self.steps, self.must_train = steps, steps < self._settings.steps
        self._note_masks()
        self._folder.append_to_log(row)
        if self._seconds >= self._save_at or not self.must_train:
            self._save(state)
        self._show(row)
        return finite(row)  # as the log's file holds it

    def stop(self, state: TrainState) -> None:
        """End training here, with a checkpoint from which the same job would go on."""
        self.must_train = False
        self._save(state)

    def finish(self, record: Recorder) -> None:
        """Evaluate the team and record its replay, unless that has been done."""
        recipe = self._job.recipe
        if not self._is_evaluated:
            result = self._evaluation()
            self._note_masks()
            if result["scores_cancel"] and recipe.may_have_sides:
                finding = "The agents' returns add up to 0 in every episode"
                raise UsageError(rivalry.asking_for_a_team(finding))
            speed = ratio(self.steps, self._seconds) or 0.0
            whole: Result = {**result, "steps": self.steps, "steps_per_second": speed}
            if self._game.team.method.learns and self.steps < self._settings.steps:
                whole["stopped_early"] = True
            self._folder.write_result(whole)
        if self._job.replay and not self._has_lost_weights and self._folder.replay() is None:
            record(self.params, recipe.seed, self.steps).save(self._job.out)

    def _save(self, state: TrainState) -> None:
        size = checkpoints.save(
            self._folder.checkpoints, stored_state.arrays_of(state), self._seconds
        )
        self._save_at = self._seconds + size // SAVED_BYTES_A_SECOND

    def _new_record(self) -> Record:
        job, game = self._job, self._game
        return Record(
            **dict(Origin.of(job.recipe, job.fingerprint)),
            format=FORMAT,
            world_version=game.world.version,
            spec=asdict(game.team.spec),
            agent_layout=game.world.agent_layout,
            rounds=game.team.method.exchanges,
            is_silent_control=is_silent_control(game.team.method),
            earlier_steps=job.parent.steps if job.parent else 0,
            packages=packages(),
            command=job.recipe.command,
        )

    def _resumed(self, stored: Record) -> Record:
        """The stored record, for the heedful that goes on with it. It must be of the same run."""
        job, new = self._job, self._record
        resuming.continued(job.out, stored, job.recipe, job.fingerprint)
        facts = [
            {"world version": each.world_version, "rounds of talk": each.rounds}
            | {
                "agents": each.agent_layout and each.agent_layout.agents
                if stored.agent_layout
                else None
            }
            for each in (stored, new)
        ]
        require_same(job.out, *facts)
        parent = stored.fingerprint.parent if stored.fingerprint else None
        kept: Any = {"earlier_steps": stored.earlier_steps, "given": stored.given}
        kept["fingerprint"] = job.fingerprint.model_copy(update={"parent": parent})
        return new.model_copy(update=kept)

    def _note_masks(self) -> None:
        """An environment may first put a mask in its infos at any time, and a policy must know."""
        if (layout := self._game.world.agent_layout) != self._record.agent_layout:
            self._record = self._record.model_copy(update={"agent_layout": layout})
            self._folder.write_record(self._record)

    def _scores(self, summary: Summary, state: TrainState) -> dict[str, Any]:
        """Short episodes end first, so there is no score until every world has ended one."""
        ended, worlds = summary.tally.ended, self._settings.worlds
        row = {"episodes": int(ended.episodes)}
        if not self._has_scored:
            firsts = jax.device_get(state.firsts)
            self._has_scored = firsts.episodes >= worlds
            if not self._has_scored:
                return row | jax.tree.map(lambda total: None, ended.totals)
            if ended.episodes < MANY_EPISODES * worlds:
                ended = firsts
        return row | jax.tree.map(lambda total: ratio(total, ended.episodes), ended.totals)

    def _evaluation(self) -> Evaluation:
        return self._evaluate(self.params, self._settings.eval_episodes, self._job.recipe.seed)

    def _why_stopped(self, summary: Summary, steps: int) -> str:
        cause = non_finite.described(summary.non_finite.tolist(), self._game.world.agent_names)
        kept = self._folder.steps
        return (
            f"Training stopped in the update that ended at step {steps:,}: {cause} was not finite."
            + (f" The last good checkpoint, of step {kept:,}, is kept." if kept else "")
        )


def _terms(summary: Summary) -> dict[str, Any]:
    terms: dict[str, Any] = {
        name: float(total / summary.updates) for name, total in summary.terms.items()
    }
    if summary.manipulation is not None:
        terms["attention_manipulation"] = ratio(*summary.manipulation)
    return terms
