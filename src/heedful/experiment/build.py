"""Builds what a recipe describes, and refuses what cannot work before any memory is taken."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import jax

from heedful.adapters import from_pettingzoo
from heedful.adapters.checked import CheckedWorld
from heedful.adapters.from_jaxmarl import JaxMARLWorld, is_jaxmarl
from heedful.adapters.process_pool import PooledWorld
from heedful.config.literals import split_list
from heedful.config.recipe import Recipe
from heedful.config.registry import BUILT_IN
from heedful.env.agent_layout import AgentLayout
from heedful.env.base import Environment, World
from heedful.env.spec import Spec
from heedful.env.targets import GENERAL_TARGETS, LEARNED, is_given, is_matrix
from heedful.experiment.memory import (
    bytes_needed,
    floats_in_a_minibatch,
    host_limit,
    machine_bytes,
    memory_limit,
)
from heedful.limits import UsageError, blaming, unknown
from heedful.methods import Method
from heedful.methods.base import learns_target, overrides, samples_words
from heedful.play.game import Game
from heedful.processes.waiting import waiting_for
from heedful.team.counterfactual import has_words
from heedful.team.step import Team
from heedful.training.learner import Learner
from heedful.xla.devices import Devices, cores
from heedful.xla.options import on_cpu

#: For each minibatch, every core waits for the rest and updates all the weights. So a core is only
#: worth using if its share has this many activations, and two more for each weight.
SMALLEST_SHARE = 50_000


def world_of(recipe: Recipe, like: AgentLayout | None = None) -> Environment:
    """Make a recipe's world, to be closed after use. Its agents take the order of `like`."""
    with waiting_for(f"{recipe.world} to make an environment"):
        made = recipe.make("world")
    if isinstance(made, World):
        return made if recipe.world in BUILT_IN["world"] else CheckedWorld(made, recipe.world)
    with blaming(f"{recipe.world} cannot be played"):
        if _is_from(made, "pettingzoo", "AECEnv", "ParallelEnv"):
            make = partial(Recipe.make_env, recipe)
            return PooledWorld(made, make, recipe.target_function(), like, _reads_structure(recipe))
        if is_jaxmarl(made):
            return CheckedWorld(JaxMARLWorld(made, like.agents if like else None), recipe.world)
    is_single = _is_from(made, "gymnasium", "Env")
    if is_single:
        from_pettingzoo.close(made)
    what = "a Gymnasium environment" if is_single else type(made).__name__
    raise UsageError(
        f"{recipe.world} returned {what}, which is not a heedful.World,"
        " a PettingZoo environment or a JaxMARL one."
    )


def method_of(recipe: Recipe) -> Method:
    """Make a resolved recipe's method."""
    method = recipe.make("method")
    if not isinstance(method, Method):
        got = type(method).__name__
        raise UsageError(f"{recipe.method} returned {got}, which is not a heedful.Method.")
    return method


def is_silent_control(method: Method) -> bool:
    """Whether a method learns without ever speaking, as `il` does."""
    return method.learns and not overrides(method, "send")


def team_of(recipe: Recipe, spec: Spec, layout: AgentLayout) -> Team:
    """Make a recipe's team for a world of these sizes, and trace its method and its encoder."""
    method, model, channel = method_of(recipe), recipe.settings.model, recipe.settings.channel
    if method.needs_offsets and not layout.position_size:
        raise UsageError(
            f"{recipe.method} needs the agents' positions, as a heedful.World can give in each"
            f" TimeStep. {recipe.world} has none."
        )
    members = _members(recipe, layout.agents)
    team = Team(spec, layout, method, model, channel, members, recipe.encoder())
    with blaming(f"{recipe.method} cannot be traced by JAX"):
        _ = team.message_shape
    _ = team.encoding.feature_size
    return team


class Worlds:
    """Makes a world once for all the recipes that share it. Close any that is played."""

    def __init__(self) -> None:
        self._made: dict[str, Environment] = {}

    def of(self, recipe: Recipe) -> Environment:
        """Give a recipe's world."""
        key = repr(
            (
                recipe.world,
                recipe.settings.world,
                recipe.target_function(),
                _reads_structure(recipe),
            )
        )
        if key not in self._made:
            self._made[key] = world_of(recipe)
        return self._made[key]


def game_of(recipe: Recipe, like: AgentLayout | None = None) -> Game:
    """Make a recipe's world and team. Close the world after use."""
    return game_in(world_of(recipe, like), recipe)


def learner_of(recipe: Recipe, like: AgentLayout | None = None) -> Learner:
    """Make a recipe's learner, if it fits this machine. Close its game's world after use."""
    learner = learner_in(game_of(recipe, like), recipe)
    require_memory(learner)
    return learner


def game_in(world: Environment, recipe: Recipe) -> Game:
    """Put a recipe's team in a world, or refuse if the two do not fit."""
    game = Game(world, team_of(recipe, world.spec, world.declared_layout), recipe.target_function())
    _check_fit(game, recipe)
    return game


def learner_in(game: Game, recipe: Recipe) -> Learner:
    """Make a game's learner, or refuse settings that it cannot learn with."""
    team, train = game.team, recipe.settings.train
    learner = Learner(game, train)
    if not team.method.learns:
        return learner
    method = team.method
    manipulates = method.intrinsic_weight or method.listening_weight
    if manipulates and not (has_words(team) and samples_words(method)):
        raise UsageError(
            "A manipulation reward or loss needs discrete words that the agents sample, as"
            " symbol's are, and no channel.noise."
        )
    if method.straight_through and not samples_words(method):
        raise UsageError(
            f"{recipe.method} has straight_through, which needs words that the agents sample:"
            " listens_first, choices and a vocabulary."
        )
    if learner.sequences % train.minibatches:
        whole = "train.worlds" if learner.sequence_length > 1 else "train.worlds x train.rollout"
        raise UsageError(
            f"train.minibatches ({train.minibatches}) must divide {whole} ({learner.sequences})."
        )
    return replace(learner, devices=_devices_for(learner))


def require_memory(learner: Learner) -> None:
    """Refuse a learner that would not fit in memory."""
    team = learner.game.team
    needed, limit = bytes_needed(team, learner.settings), memory_limit()
    if team.method.learns and needed > limit:
        whose = "this job's" if limit == host_limit() < machine_bytes() else "this machine's"
        sizes = "train.worlds, train.rollout" + (", channel.delay" if team.channel.delay else "")
        raise UsageError(
            f"These sizes need about {needed / 2**30:,.1f} GB, and the limit is {whose}"
            f" {limit / 2**30:,.1f} GB. Lower {sizes} or the team's size."
        )


def _devices_for(learner: Learner) -> Devices:
    """As many as divide the worlds and a minibatch evenly, and have enough to do."""
    if not learner.game.world.in_jax:  # its environments' processes have the cores
        return Devices(1)
    train, most = learner.settings, jax.local_device_count()
    if most == 1 and on_cpu():
        activations, weights = floats_in_a_minibatch(learner.game.team, train)
        most = min(cores(), max(activations // (2 * weights + SMALLEST_SHARE), 1))
    whole = math.gcd(train.worlds, learner.sequences // train.minibatches)
    return Devices(max(count for count in range(1, most + 1) if whole % count == 0))


def _reads_structure(recipe: Recipe) -> bool:
    return recipe.settings.model.encoder not in (None, "dense")


def _members(recipe: Recipe, agents: Sequence[str]) -> tuple[bool, ...] | None:
    """Which agents `train.team` names. None if that is all of them."""
    given = recipe.settings.train.team
    if given is None:
        return None
    if isinstance(given, list):
        names = [*map(str, given)]
    else:
        names = [str(given)] if str(given) in agents else split_list(str(given))
    if not names:
        raise UsageError("train.team names no agent.")
    members: set[str] = set()
    for name in names:
        matches = [name] if name in agents else [a for a in agents if fnmatchcase(a, name)]
        if not matches:
            raise unknown("agent for train.team called", name, agents)
        members.update(matches)
    return None if len(members) == len(agents) else tuple(agent in members for agent in agents)


def _is_from(made: Any, package: str, *classes: str) -> bool:
    module = sys.modules.get(package)  # whoever made one has imported it
    return module is not None and isinstance(made, tuple(getattr(module, c) for c in classes))


def _check_fit(game: Game, recipe: Recipe) -> None:
    spec, method, first = game.team.spec, game.team.method, game.world.preview
    target, targets = method.loss_target, [*first.targets, *GENERAL_TARGETS]
    if learns_target(method) and LEARNED in first.targets:
        raise UsageError(
            f"{recipe.world} has a target called {LEARNED}, which is the name of the one that a"
            " team learns for itself. Give the world's another name."
        )
    if isinstance(target, str) and not is_given(target) and target not in targets:
        raise unknown(f"target in {recipe.world} called", target, targets)
    if is_matrix(target) and _row_lengths(target) != [spec.agents] * spec.agents:
        raise UsageError(
            f"method.target must have {spec.agents} rows of {spec.agents}: a row for each receiver."
        )
    if method.needs_signals and first.signals is None:
        raise UsageError(
            f"{recipe.method} needs a world that raises signals. {recipe.world} has none."
        )
    if (
        recipe.settings.channel.range is not None
        and first.distances is None
        and first.positions is None
    ):
        raise UsageError(f"channel.range needs distances between agents. {recipe.world} has none.")


def _row_lengths(matrix: Any) -> list[int | None]:
    return [len(row) if hasattr(row, "__len__") else None for row in matrix]
