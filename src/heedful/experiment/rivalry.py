"""Finds, by random play, agents whose rewards oppose each other. Their sum would be no score."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from heedful.config.settings import ChannelSettings, ModelSettings
from heedful.env.base import Environment
from heedful.evaluation.episodes import EpisodeSource, Player
from heedful.evaluation.evaluation import cancel_out
from heedful.limits import listed
from heedful.methods.random import Random
from heedful.play.game import Game
from heedful.team.step import Team

#: Play ends after the usual steps or seconds, or after the most if there is a hint to follow up.
USUAL_STEPS, MOST_STEPS = 2048, 20_000
USUAL_SECONDS, MOST_SECONDS = 6.0, 30.0
#: Of an episode: outside JAX, where a step is slow, and inside it.
STEPS_OF_EACH = {False: 64, True: 256}
MOST_AGENTS = 64
#: The chance of so much evidence among agents that are not opposed: for a hint, and for a finding.
HINT, FINDING = 0.05, 1e-6
OPPOSITE_CORRELATION = -0.4


class Rewards(NamedTuple):
    """What random play paid, with the episode of each step and whether each was played out."""

    of_steps: Float[np.ndarray, "steps agents"]
    episode: Int[np.ndarray, " steps"]
    is_whole: Bool[np.ndarray, " episodes"]

    @property
    def returns(self) -> Float[np.ndarray, "episodes agents"]:
        """Each agent's total in each episode."""
        returns = np.zeros((len(self.is_whole), self.of_steps.shape[1]))
        np.add.at(returns, self.episode, self.of_steps)
        return returns


def problem(world: Environment) -> str | None:
    """Say why this world needs `train.team`, or None if it shows no sign of that."""
    if world.opponents:
        first, second = (listed([*map(str, side)]) for side in world.opponents[:2])
        return asking_for_a_team(f"This world sets {first} against {second}")
    if world.spec.agents < 2:
        return None
    for rewards, seconds in _played(world):
        chance, finding = min(evidence(rewards, world.agent_names), default=(1.0, ""))
        if chance < FINDING:
            return asking_for_a_team(f"In random play, {finding}")
        enough = (MOST_STEPS, MOST_SECONDS) if chance < HINT else (USUAL_STEPS, USUAL_SECONDS)
        if len(rewards.episode) >= enough[0] or seconds >= enough[1]:
            break
    return None


def asking_for_a_team(finding: str) -> str:
    """Finish a sentence about opposed rewards with what the user should do."""
    return (
        f"{finding}, so the sum of all rewards is no team's score. Set train.team to the agents"
        " that talk and are scored, by names or a pattern such as 'red_*', or to '*' for everyone."
    )


def random_game(world: Environment) -> Game:
    """Give the cheapest team that can play a world: one that acts at random."""
    model = ModelSettings(width=1, encoder="dense")
    return Game(world, Team(world.spec, world.declared_layout, Random(), model, ChannelSettings()))


def evidence(rewards: Rewards, names: Sequence[str]) -> Iterator[tuple[float, str]]:
    """List the signs of opposition, each with its chance of arising among independent agents."""
    whole = rewards.returns[rewards.is_whole]
    if cancel_out(rewards.of_steps):
        paid = len(set(rewards.episode[rewards.of_steps.any(1)]))
        yield 0.01**paid, "the agents' rewards always add up to 0"
    # A prize that all share out is no rivalry if a better team can get it sooner.
    lengths = set(np.bincount(rewards.episode)[rewards.is_whole])
    is_fixed = whole.size and (len(lengths) == 1 or whole.min() < 0)
    if is_fixed and whole.sum(1).var() < 1e-6 * whole.var(0).sum():
        unusual = (whole != np.median(whole, axis=0)).any(1).sum()
        yield 0.1**unusual, "the agents' returns always add up to the same number"
    tried = np.unique(np.linspace(0, len(names) - 1, MOST_AGENTS).astype(int))
    returns, tests = rewards.returns, 2 * len(tried) ** 2
    for agent in tried:
        others = tried[tried != agent]
        rivals = [*(names[other] for other in others), "another agent"]
        for chances in (_losses(rewards, agent, others), _trends(rewards, returns, agent, others)):
            rival = rivals[chances.argmin()]
            yield float(chances.min()) * tests, f"{rival} loses when {names[agent]} gains"


def _losses(rewards: Rewards, agent: int, others: np.ndarray) -> np.ndarray:
    """For each of `others`, and then for the worst off: is every gain of `agent` a loss to it?"""
    own, theirs = rewards.of_steps[:, agent], rewards.of_steps[:, others]
    theirs = np.column_stack([theirs, np.delete(rewards.of_steps, agent, axis=1).min(1)])
    gains = own > max(np.median(own), 0)
    if not gains.any():
        return np.ones(theirs.shape[1])
    mildest = theirs[gains].max(0)
    # Steps of one episode are alike, so it counts as one trial.
    chances = (theirs <= mildest).mean(0) ** len(set(rewards.episode[gains]))
    return np.where(mildest < 0, chances, 1)


def _trends(rewards: Rewards, returns: np.ndarray, agent: int, others: np.ndarray) -> np.ndarray:
    """For each of `others`, and then for all the rest: do steps and episodes go opposite ways?"""

    def correlations(values: np.ndarray) -> np.ndarray:
        centred = values - values.mean(0)
        own = centred[:, agent]
        theirs = np.column_stack([centred[:, others], centred.sum(1) - own])
        return own @ theirs / (np.linalg.norm(own) * np.linalg.norm(theirs, axis=0) + 1e-12)

    by_episode = correlations(returns)
    is_strong = np.maximum(correlations(rewards.of_steps), by_episode) < OPPOSITE_CORRELATION
    # Fisher's transform of a correlation is about normal, and this bounds its tail.
    deviations = np.arctanh(by_episode.clip(-0.999, 0)) * np.sqrt(max(len(returns) - 3, 0))
    return np.where(is_strong, np.exp(-(deviations**2) / 2), 1)


def _played(world: Environment) -> Iterator[tuple[Rewards, float]]:
    """After each batch of episodes: all the rewards so far, and the seconds that they took."""
    game = random_game(world)
    episodes = EpisodeSource(game, greedy=False)
    player = Player(episodes, lambda _, at: game.earned(at.before, at.after.now), is_strict=False)
    params, most = jax.device_put(game.team.build(0)), STEPS_OF_EACH[episodes.can_fork]
    rewards, numbers, are_whole, seconds = list[np.ndarray](), [], list[np.ndarray](), 0.0
    for batch in player.batches(0, MOST_STEPS):
        first, pause = len(are_whole) * player.size, seconds + USUAL_SECONDS
        while batch.running.any() and batch.time < most and seconds < pause:
            running, began = batch.running, time.monotonic()
            batch, earned = player.step(params, batch)
            # Compiling does not count, so the verdict on a world in JAX is the same everywhere.
            if rewards and not episodes.can_fork:
                seconds += time.monotonic() - began
            rewards.append(np.where(np.isfinite(earned), earned, 0)[running].astype(float))
            numbers.append(first + np.flatnonzero(running))
        are_whole.append(~batch.running)
        yield Rewards(*map(np.concatenate, (rewards, numbers, are_whole))), seconds
