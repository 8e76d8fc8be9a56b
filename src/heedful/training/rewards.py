"""What each agent learns from: the world's rewards, shared within its side, and fading bonuses."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from heedful.config.settings import TrainSettings
from heedful.play.game import Game
from heedful.training import returns
from heedful.training.transitions import Transition


def shared(
    game: Game, settings: TrainSettings, transitions: Transition
) -> Float[Array, "time worlds agents"]:
    """Give each agent's own rewards, mixed with those of its side by `train.team_reward`."""
    team, shown, rewards, acts = game.team, game.world.preview, transitions.reward, transitions.acts
    if np.ndim(shown.alive) or shown.leaving is not None:  # so agents can leave
        rewards = returns.with_late_rewards(rewards, acts, settings.discount)
    by_side = [
        returns.share(jnp.where(side, rewards, 0), acts & side, settings.team_reward)
        for side in team.sides[:, None, None]
    ]
    return jnp.where(team.is_member[None, None], by_side[0], by_side[-1])


def with_bonuses(
    game: Game, settings: TrainSettings, transitions: Transition, intrinsic: Any, progress: Array
) -> Float[Array, "time worlds agents"]:
    """Add the method's `intrinsic` reward and the goal bonus to the shared rewards."""
    bonus = intrinsic
    if transitions.goal is not None:
        goals = len(game.team.spec.goals)
        bonus += settings.goal_bonus * returns.rarity(transitions.goal, transitions.acts, goals)
    return shared(game, settings, transitions) + bonus * fading(settings, progress)


def fading(settings: TrainSettings, progress: Array) -> Array:
    """Give the share of a bonus that is left. It falls to 0, so the world has the last word."""
    return jnp.maximum(1 - progress / settings.bonus_until, 0)
