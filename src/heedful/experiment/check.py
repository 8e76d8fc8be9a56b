"""`heedful check`: plays a world at random, tries a method, and says what is wrong."""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from heedful.config.parsing import Flat
from heedful.config.recipe import Recipe
from heedful.env.arrays import AnyArray, stacked
from heedful.env.targets import GENERAL_TARGETS
from heedful.evaluation.episodes import EpisodeSource, Player
from heedful.experiment import defaults
from heedful.experiment.build import learner_of
from heedful.experiment.rivalry import random_game
from heedful.experiment.vetting import Vetter
from heedful.play.game import Game
from heedful.play.stepper import PlayedStep
from heedful.processes.waiting import impatient
from heedful.runs.findings import CheckReport
from heedful.team.network import Params

#: The longest wait for any one call of an environment.
PATIENT_SECONDS = 20.0
#: Of play, without compiling. With the search for rivals, that makes 20 seconds.
SECONDS, REPEATED_SECONDS = 10.0, 4.0
REPEATED_STEPS = 20


class Sample(NamedTuple):
    """What is kept of each step of random play, as [episodes, agents]."""

    alive: AnyArray
    reward: AnyArray
    least: AnyArray  # of the values in an observation
    most: AnyArray
    checksum: AnyArray
    is_stuck: AnyArray


def check(recipe: Recipe, given: Flat) -> CheckReport:
    """Play a recipe's world at random, and try its method. The recipe is not yet resolved."""
    with impatient(PATIENT_SECONDS):
        recipe = defaults.resolved(recipe, None, given)
        game = learner_of(recipe).game
        with closing(game.world):
            refusals = [*Vetter().problems(recipe, game)]
            found = _findings(game, recipe)
    found["problems"] += refusals
    return found


def _findings(game: Game, recipe: Recipe) -> CheckReport:
    world, spec, at_random = game.world, game.team.spec, random_game(game.world)
    player = Player(
        EpisodeSource(at_random, greedy=False), partial(_sample, at_random), is_strict=False
    )
    params = at_random.team.build(0)
    again = list(_play(player, params, REPEATED_STEPS, REPEATED_SECONDS))  # which also compiles
    began = time.perf_counter()
    steps = list(_play(player, params, spec.max_steps, SECONDS))
    seconds, layout = time.perf_counter() - began, world.agent_layout
    running, still_running, samples = stacked(steps, np)
    counted = samples.alive & running[..., None]
    rewards = np.where(running[..., None], samples.reward, 0)
    ended = ~still_running[-1]
    problems = []
    for bad, what in (
        (~np.isfinite(rewards), "got a reward that is not finite"),
        (counted & ~np.isfinite(samples.checksum), "saw a value that is not finite"),
        (counted & samples.is_stuck, "had no legal action"),
    ):
        if bad.any():
            step, _, agent = np.argwhere(bad)[0]
            problems.append(f"{layout.agents[agent]} {what} at step {step + 1}.")
    repeats = zip(again, steps, strict=False)
    if not all(np.array_equal(a[2].checksum, b[2].checksum, True) for a, b in repeats):
        problems.append(
            "The same seed and actions gave different episodes. Draw all randomness from the seed"
            " that reset gets, or runs cannot be repeated and an audit's episodes are not paired."
        )
    if len(steps) == spec.max_steps and not ended.all():
        problems.append(f"An episode did not end within {spec.max_steps:,} steps.")
    notes = []
    if not ended.any() and len(steps) < spec.max_steps:
        notes.append(f"No episode ended in {len(steps):,} steps. Evaluation needs episodes to end.")
    if not rewards.any():
        notes.append("Random play earned no reward, so training may have nothing to learn from.")
    if not ((rewards > 0).sum(-1) > 1).any() and not world.preview.targets:
        notes.append(
            "No two agents had a positive reward at once, so the joint-reward matrix may teach"
            " samp little. Set method.target, to learned or a target of your own."
        )
    roles = [layout.role(agent) for agent in range(spec.agents)]
    return {
        "world": recipe.world,
        "method": recipe.method if game.team.method.learns else None,
        "kind": world.kind,
        "agents": list(layout.agents),
        "observation_spaces": [str(role.observation) for role in roles],
        "action_spaces": [str(role.action) for role in roles],
        "action_masks": world.has_masks,
        "targets": [*world.preview.targets, *GENERAL_TARGETS],
        "observation_range": _range(samples.least[counted], samples.most[counted]),
        "reward_range": _range(rewards[running], rewards[running]),
        "episode_steps": _mean(running.sum(0)[ended]),
        "score": _mean(rewards[..., game.team.is_member].sum((0, 2))[ended]),
        "steps_per_second": float(running.sum() / seconds),
        "problems": problems,
        "notes": notes,
    }


def _play(
    player: Player, params: Params, most: int, seconds: float
) -> Iterator[tuple[np.ndarray, np.ndarray, Sample]]:
    batch, params = next(player.batches(0, player.size)), jax.device_put(params)
    deadline = np.inf
    while batch.running.any() and batch.time < most and time.perf_counter() < deadline:
        before = batch.running
        batch, sample = player.step(params, batch)
        yield before, batch.running, sample
        deadline = min(deadline, time.perf_counter() + seconds)


def _sample(game: Game, params: Params, played: PlayedStep) -> Sample:
    now, after = played.before.now, played.after.now
    seen, origin = now.observation, game.world.agent_layout.origin
    return Sample(
        alive=now.alive,
        reward=game.earned(played.before, after),
        least=(seen + origin).min(1),
        most=(seen + origin).max(1),
        checksum=seen @ jnp.linspace(1, 2, seen.shape[1]),
        is_stuck=jnp.zeros_like(now.alive) if now.action_mask is None else ~now.action_mask.any(1),
    )


def _range(least: np.ndarray, most: np.ndarray) -> list[float] | None:
    is_known = least.size and np.isfinite(least).all() and np.isfinite(most).all()
    return [float(least.min()), float(most.max())] if is_known else None


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if values.size and np.isfinite(values).all() else None
