"""One training run, from its first step or its newest checkpoint to its evaluation."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from heedful.compiler import compiled
from heedful.experiment.assembly import learner_of
from heedful.learning.learner import FAULTS, Learner, Summary, TrainState
from heedful.limits import TrainingError
from heedful.measures.evaluation import Evaluator, ratio
from heedful.recipe import Recipe
from heedful.runs import checkpoints
from heedful.runs.checkpoints import Checkpoint
from heedful.runs.files import claimed
from heedful.runs.folder import RECORD, RunFolder

LOG_ROWS, LONGEST_STRETCH = 50, 1_000_000
LogRow = dict[str, Any]


def train(
    recipe: Recipe, out: Path, on_row: Callable[[LogRow], None] = lambda row: None
) -> dict[str, Any]:
    """Finish the run in `out`, and give its result."""
    learner, folder, settings = learner_of(recipe), RunFolder(out), recipe.settings.train
    game = learner.game
    with claimed(out, RECORD):
        folder.begin(recipe, game.world.version, asdict(game.team.spec))
        evaluate = Evaluator(game, settings.greedy)
        brain, steps, seconds = game.team.build(recipe.seed), 0, 0.0
        result = folder.read("result")
        if game.team.method.learns:
            checkpoint = checkpoints.newest(folder.checkpoints)
            if checkpoint:
                brain = checkpoint.restore(brain, "brain.")
                steps, seconds = checkpoint.steps, checkpoint.seconds
            if steps < settings.steps:
                folder.rewind_log(steps)
                result, every = None, settings.eval_every
                for state, row in _stretches(learner, brain, recipe.seed, checkpoint):
                    if every and row["steps"] // every > steps // every:
                        row["eval"] = evaluate(state.brain, settings.eval_episodes, recipe.seed)
                    brain, steps, seconds = state.brain, row["steps"], row["seconds"]
                    folder.append_to_log(row)
                    checkpoints.save(folder.checkpoints, state, seconds)
                    on_row(row)
        if result is None:
            result = evaluate(brain, settings.eval_episodes, recipe.seed)
            result |= {"steps": steps, "steps_per_second": ratio(steps, seconds) or 0.0}
            folder.write("result", result)
    return result


def _stretches(
    learner: Learner, brain: Any, seed: int, checkpoint: Checkpoint | None
) -> Iterator[tuple[TrainState, LogRow]]:
    """Train, pausing at each multiple of `log_every`. Where it pauses changes nothing else."""
    total, dials, start = learner.settings.steps, learner.dials, compiled(learner.start)
    every = learner.settings.log_every or min(-(-total // LOG_ROWS), LONGEST_STRETCH)
    if checkpoint:
        state = checkpoint.restore(start.eval_shape(brain, np.uint32(seed)))
    else:
        state = start(brain, np.uint32(seed))
    run_until = compiled(learner.run_until).lower(state, np.uint32(0), dials).compile()
    steps, seconds = int(state.steps), checkpoint.seconds if checkpoint else 0.0
    while steps < total:
        began = time.perf_counter()
        state, summary = run_until(
            state, np.uint32(min((steps // every + 1) * every, total)), dials
        )
        summary = jax.device_get(summary)
        seconds += time.perf_counter() - began
        steps = int(state.steps)
        if summary.fault[0]:
            raise TrainingError(_describe_fault(summary, steps))
        yield state, {"steps": steps, "seconds": round(seconds, 4)} | _means(summary)


def _means(summary: Summary) -> LogRow:
    episodes = int(summary.finished.episodes)
    totals = {name: ratio(total, episodes) for name, total in summary.finished.totals.items()}
    terms: LogRow = {name: float(total / summary.updates) for name, total in summary.terms.items()}
    if summary.manipulation is not None:
        terms["attention_manipulation"] = ratio(*summary.manipulation)
    return {"episodes": episodes, "score": totals.pop("score"), "metrics": totals} | terms


def _describe_fault(summary: Summary, steps: int) -> str:
    kind, world, agent = summary.fault
    cause = FAULTS[kind - 1]
    where = "" if cause == FAULTS[-1] else f" for agent {agent} in world {world}"
    return (
        f"Training stopped in the update that ended at step {steps:,}: {cause}{where} was not"
        " finite. The last good checkpoint is kept."
    )
