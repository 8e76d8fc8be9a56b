"""Builds what a recipe describes, and refuses what cannot work before any memory is taken."""

import logging
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import psutil

from heedful.adapters.from_jaxmarl import JaxMARLWorld
from heedful.adapters.hosted import HostedWorld
from heedful.compiler import device
from heedful.core import Environment, Spec, World
from heedful.counterfactual import has_words
from heedful.learning.learner import Learner
from heedful.limits import UsageError, unknown
from heedful.methods import Method
from heedful.recipe import Recipe
from heedful.registry import BUILT_IN
from heedful.rollout import Game
from heedful.runs.folder import RunFolder
from heedful.settings import TrainSettings
from heedful.sources import Flat
from heedful.targets import JOINT_REWARD, is_given
from heedful.team import Team

log = logging.getLogger(__name__)
#: The same on every machine, so that the same command always means the same run.
DEFAULT_BYTES = 3 * 2**30
#: In a batch. More only fall out of a CPU's caches, and leave fewer updates.
DEFAULT_AGENT_STEPS, SHORTEST_SIDE = 128 * 32 * 5, 16
LARGE_TEAM = 20


def resolved(recipe: Recipe, preset: str | None, given: Flat) -> Recipe:
    """A recipe with defaults that suit its device, its kind of world and its size."""
    given = _inherited(recipe, given) | given
    world = world_of(recipe.resolved(preset, given))
    size = "large" if world.spec.agents > LARGE_TEAM else "small"
    recipe = recipe.resolved(preset, given, {"device": device(), "kind": world.kind, "size": size})
    team = team_of(recipe, world.spec)
    while (key := _too_large(team, recipe.settings.train, given)) is not None:
        train = recipe.settings.train
        smaller = {f"train.{key}": getattr(train, key) // 2}
        if key == "worlds" and "train.minibatches" not in given:
            smaller["train.minibatches"] = min(train.minibatches, train.worlds // 2)
        recipe = recipe.changed(smaller)
    return recipe


def explain_target(recipes: list[Recipe], given: Flat) -> None:
    """Say so where SAMP falls back on the paper's matrix."""
    falls_back = any(r.settings.method.get("target") == JOINT_REWARD for r in recipes)
    if falls_back and "method.target" not in given and recipes[0].world not in BUILT_IN["world"]:
        log.warning(
            "No method.target was given, so attention learns the paper's joint-reward matrix:"
            " two agents attend to each other when both get a positive reward."
        )


def world_of(recipe: Recipe) -> Environment:
    made = recipe.make("world")
    if isinstance(made, World):
        return made
    if _is_from(made, "pettingzoo", "AECEnv", "ParallelEnv"):
        return HostedWorld(made, partial(Recipe.make_env, recipe), recipe.target_function())
    if hasattr(made, "step_env"):
        return JaxMARLWorld(made)
    raise UsageError(
        f"{recipe.world} returned {type(made).__name__}, which is not a heedful.World,"
        " a PettingZoo environment or a JaxMARL one."
    )


def team_of(recipe: Recipe, spec: Spec) -> Team:
    method = recipe.make("method")
    if not isinstance(method, Method):
        got = type(method).__name__
        raise UsageError(f"{recipe.method} returned {got}, which is not a heedful.Method.")
    return Team(spec, method, recipe.settings.model, recipe.settings.channel)


def game_of(recipe: Recipe) -> Game:
    world = world_of(recipe)
    game = Game(
        world,
        team_of(recipe, world.spec),
        recipe.target_function(),
        recipe.settings.train.precision,
    )
    _check_fit(game, recipe)
    return game


def learner_of(recipe: Recipe) -> Learner:
    learner, train = Learner(game_of(recipe), recipe.settings.train), recipe.settings.train
    if not learner.game.team.method.learns:
        return learner
    if learner.game.team.method.intrinsic_weight and not has_words(learner.game.team):
        raise UsageError("method.manipulation_reward needs discrete words, so no channel.noise.")
    if learner.sequences % train.minibatches:
        whole = "train.worlds" if learner.sequence_length > 1 else "train.worlds x train.rollout"
        raise UsageError(
            f"train.minibatches ({train.minibatches}) must divide {whole} ({learner.sequences})."
        )
    needed, limit = bytes_needed(learner.game.team, train), memory_limit()
    if needed > limit:
        raise UsageError(
            f"These sizes need about {needed / 2**30:,.0f} GB, and the limit is this machine's"
            f" {limit / 2**30:,.0f} GB. Lower train.worlds, train.rollout or the team's size."
        )
    # Worlds are shared out among as many devices as divide them evenly.
    shares = (train.worlds, learner.sequences // train.minibatches)
    most = jax.local_device_count() if isinstance(learner.game.world, World) else 1
    devices = max(n for n in range(1, most + 1) if not any(share % n for share in shares))
    return replace(learner, devices=devices, is_built_in=recipe.is_built_in)


def memory_limit() -> int:
    """In bytes: of an accelerator if there is one, and otherwise of the machine."""
    return (jax.local_devices()[0].memory_stats() or {}).get(
        "bytes_limit", psutil.virtual_memory().total
    )


def bytes_needed(team: Team, train: TrainSettings) -> int:
    """A rough count: the rollout, a minibatch's activations, and weights with their optimiser."""
    agents, values, width = team.spec.agents, team.spec.observation_size, team.model.width
    rows = train.worlds * train.rollout * agents
    layers = team.model.layers + 4 + (8 if team.model.memory != "none" else 0)
    activations = 3 * layers * width + 4 * agents * team.widths[0] * team.method.exchanges
    weights = (values + layers * width) * width * (1 if team.model.shared else agents)
    return 4 * (
        rows * (values + 2 * agents) + rows // train.minibatches * activations + 6 * weights
    )


def _too_large(team: Team, train: TrainSettings, given: Flat) -> str | None:
    """Which of a batch's default sizes to halve, if any."""
    is_gpu = device() == "gpu"
    free = [key for key in ("worlds", "rollout") if f"train.{key}" not in given]
    is_wide = train.worlds * train.rollout * team.spec.agents > DEFAULT_AGENT_STEPS
    if is_wide and not is_gpu and len(free) == 2:
        for key in free:
            if getattr(train, key) > SHORTEST_SIDE:
                return key
    is_heavy = bytes_needed(team, train) > DEFAULT_BYTES * (4 if is_gpu else 1)
    return "worlds" if is_heavy and "worlds" in free and train.worlds > 1 else None


def _inherited(recipe: Recipe, given: Flat) -> Flat:
    """A run that starts from another's weights has its shape, but runs no code that it names."""
    if not isinstance(given.get("train.start_from"), str):
        return {}
    old = RunFolder(Path(given["train.start_from"]).expanduser()).record().recipe
    sections = ("model.", "method.") if old.method == recipe.method else ("model.",)
    return {k: v for k, v in old.flat().items() if k.startswith(sections) and k != "method.target"}


def _is_from(made: Any, package: str, *classes: str) -> bool:
    module = sys.modules.get(package)  # whoever made one has imported it
    return module is not None and isinstance(made, tuple(getattr(module, c) for c in classes))


def _check_fit(game: Game, recipe: Recipe) -> None:
    spec, method, first = game.team.spec, game.team.method, game.world.preview
    options = spec.picks * spec.actions + spec.controls
    for name, given, declared in (
        ("observations", first.observation, (spec.agents, spec.observation_size)),
        ("action masks", first.action_mask, (spec.agents, options)),
    ):
        if given is not None and given.shape != declared:
            raise UsageError(
                f"{recipe.world} declares {name} of shape {declared} but gives {given.shape}."
            )
    target, targets = method.target_name, [*first.targets, JOINT_REWARD]
    if isinstance(target, str) and not is_given(target) and target not in targets:
        raise unknown(f"target in {recipe.world} called", target, targets)
    if isinstance(target, list) and [*map(len, target)] != [spec.agents] * spec.agents:
        raise UsageError(
            f"method.target must have {spec.agents} rows of {spec.agents}: a row for each receiver."
        )
    if method.needs_signals and first.signals is None:
        raise UsageError(
            f"{recipe.method} needs a world that raises signals. {recipe.world} has none."
        )
    if recipe.settings.channel.range is not None and first.distances is None:
        raise UsageError(f"channel.range needs distances between agents. {recipe.world} has none.")
