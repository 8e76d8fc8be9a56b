"""Builds what a recipe describes, and refuses what cannot work before any memory is taken."""

import jax
import psutil

from heedful.core import TimeStep, World, stream
from heedful.counterfactual import has_words
from heedful.learning.learner import Learner
from heedful.limits import UsageError, unknown
from heedful.methods import Method
from heedful.recipe import Recipe
from heedful.rollout import JOINT_REWARD, Game
from heedful.team import Team


def game_of(recipe: Recipe) -> Game:
    world, method, settings = recipe.make("world"), recipe.make("method"), recipe.settings
    for kind, made, base in (("world", world, World), ("method", method, Method)):
        if not isinstance(made, base):
            name, got = getattr(recipe, kind), type(made).__name__
            raise UsageError(f"{name} returned {got}, which is not a heedful.{base.__name__}.")
    game = Game(world, Team(world.spec, method, settings.model, settings.channel))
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
    needed, limit = bytes_needed(learner), psutil.virtual_memory().total
    if needed > limit:
        raise UsageError(
            f"These sizes need about {needed / 2**30:,.0f} GB, and the limit is this machine's"
            f" {limit / 2**30:,.0f} GB. Lower train.worlds, train.rollout or the team's size."
        )
    return learner


def bytes_needed(learner: Learner) -> int:
    """A rough count: the rollout, a minibatch's activations, and weights with their optimiser."""
    team, train = learner.game.team, learner.settings
    agents, values, width = team.spec.agents, team.spec.observation_size, team.model.width
    rows = train.worlds * train.rollout * agents
    layers = team.model.layers + 4 + (8 if team.model.memory != "none" else 0)
    activations = 3 * layers * width + 4 * agents * team.widths[0] * team.method.exchanges
    weights = (values + layers * width) * width * (1 if team.model.shared else agents)
    return 4 * (
        rows * (values + 2 * agents) + rows // train.minibatches * activations + 6 * weights
    )


def _check_fit(game: Game, recipe: Recipe) -> None:
    spec, method = game.team.spec, game.team.method
    first: TimeStep = jax.eval_shape(lambda: game.world.reset(stream(0, 0))[1])
    declared = (spec.agents, spec.observation_size)
    if first.observation.shape != declared:
        raise UsageError(
            f"{recipe.world} declares observations of shape {declared}"
            f" but gives {first.observation.shape}."
        )
    targets = [*first.targets, JOINT_REWARD]
    if method.target_name and method.target_name not in targets:
        raise unknown(f"target in {recipe.world} called", method.target_name, targets)
    if method.needs_signals and first.signals is None:
        raise UsageError(
            f"{recipe.method} needs a world that raises signals. {recipe.world} has none."
        )
    if recipe.settings.channel.range is not None and first.distances is None:
        raise UsageError(f"channel.range needs distances between agents. {recipe.world} has none.")
