"""Objectives: how a team explores, what it aims at, and its loss. The loop knows nothing else."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from heedful.config.settings import TrainSettings
from heedful.env.arrays import masked_mean, stacked
from heedful.team.distributions import Distribution
from heedful.team.network import Params
from heedful.team.normalisation import Moments
from heedful.team.step import Team
from heedful.team.types import TeamInput, TeamOutput, TeamState
from heedful.training import returns
from heedful.training.critics import Critic, critic_of
from heedful.training.transitions import Rollout, Transition

Terms = dict[str, Array]
#: The moments of the returns are a mean over about this many.
REMEMBERED_UPDATES = 100


@dataclass(frozen=True)
class Objective(ABC):
    """A learning rule. `progress` is the share of `train.steps` that has been taken."""

    team: Team
    settings: TrainSettings

    def start(self) -> Any:
        """Give the state that it keeps from update to update, such as running statistics."""
        return None

    def explore(self, policy: Distribution, draws: Array, progress: Array) -> Array:
        """Choose each agent's action in a rollout, from [agents, draws] uniform numbers."""
        return policy.sample(draws)

    @abstractmethod
    def values(
        self, params: Params, inputs: TeamInput, output: TeamOutput
    ) -> Float[Array, " agents"]:
        """Give each agent's value in one step, which the rollout stores for `targets`."""

    @abstractmethod
    def targets(
        self, state: Any, rollout: Rollout, rewards: Array, updates: Array
    ) -> tuple[Any, Any]:
        """Work out what a rollout should teach, once, before its minibatches.

        Each device has only its own worlds, and must come to the same state: see `xla.devices`.

        Args:
            state: From `start`, or from the last update.
            rollout: What was just played.
            rewards: [time, worlds, agents], after sharing and bonuses.
            updates: How many have been made.

        Returns:
            A tree of arrays that begin with [time, worlds], for `loss`, and the next state.
        """

    def carried_over(self, params: Params, old: Any, new: Any, updates: Array) -> Params:
        """Give the weights to fit from, once `targets` has moved its state from `old` to `new`."""
        return params

    @abstractmethod
    def loss(
        self,
        output: TeamOutput,
        values: Array,
        transitions: Transition,
        targets: Any,
        progress: Array,
    ) -> tuple[Array, Terms]:
        """Give the loss on a minibatch, and figures for the log by name.

        `output` and `values` are recomputed with the latest weights. Every array begins with
        [time, sequences].
        """

    def step(
        self, params: Params, state: TeamState, inputs: TeamInput, key: PRNGKeyArray, **how: Any
    ) -> tuple[TeamState, TeamOutput, Array]:
        """Take `Team.step` in training, with its `decision` or `explore`, and value it."""
        state, output = self.team.step(params, state, inputs, key, "train", **how)
        return state, output, self.values(params, inputs, output)


class Advantages(NamedTuple):
    """An actor-critic's targets."""

    advantages: Float[Array, "time worlds agents"]
    returns: Float[Array, "time worlds agents"]  # standardised, as the critic predicts them


class ActorCritic(Objective):
    """A policy gradient on generalised advantages. Its state is the moments of the returns."""

    @cached_property
    def critic(self) -> Critic:
        """What values each step."""
        return critic_of(self.team)

    @abstractmethod
    def policy_loss(self, log_ratio: Array, advantage: Array) -> Array:
        """Give each decision's loss, from the log of its new chance over its old one."""

    def start(self) -> Moments:
        return Moments(jnp.float32(0), jnp.float32(1))

    def values(self, params: Params, inputs: TeamInput, output: TeamOutput) -> Array:
        return self.critic.values(params, inputs, output)

    def targets(
        self, state: Moments, rollout: Rollout, rewards: Array, updates: Array
    ) -> tuple[Advantages, Moments]:
        settings, acts = self.settings, rollout.transitions.acts
        values = state.restore(rollout.transitions.value)
        advantages = returns.advantages(
            rewards,
            values,
            state.restore(rollout.last_value),
            acts,
            rollout.transitions.continues,
            settings.discount,
            settings.gae_lambda,
        )
        wanted = values + advantages
        if settings.normalise:
            both = stacked([Moments.of(wanted, acts), Moments.of(advantages, acts)])
            (means, variances), acted = both.over_devices(acts.sum())
            rate = jnp.where(acted > 0, 1 / jnp.minimum(updates + 2, REMEMBERED_UPDATES), 0)
            state = state.towards(Moments(means[0], variances[0]), rate)
            advantages = Moments(means[1], variances[1]).standardise(advantages)
        return Advantages(advantages, state.standardise(wanted)), state

    def carried_over(self, params: Params, old: Moments, new: Moments, updates: Array) -> Params:
        """Keep the values as they were, in new units, as in Pop-Art (van Hasselt et al., 2016).

        Returns are built on values. If a wider unit swelled those, it would widen itself again, and
        without end where the critic learns slowly. A new critic, though, does better to follow.
        """
        if not self.settings.normalise:
            return params
        is_new = updates + 2 < REMEMBERED_UPDATES
        gain = jnp.where(is_new, 1, old.deviation / new.deviation)
        return self.critic.rescaled(params, gain, jnp.where(is_new, 0, new.standardise(old.mean)))

    def loss(
        self,
        output: TeamOutput,
        values: Array,
        transitions: Transition,
        targets: Advantages,
        progress: Array,
    ) -> tuple[Array, Terms]:
        settings, acts = self.settings, transitions.acts
        log_ratio = jnp.where(acts, output.log_prob - transitions.log_prob, 0)
        policy_loss = self.policy_loss(log_ratio, targets.advantages)
        entropy = output.policy.entropy()
        # A bonus for random words would drown the faint gradient that starts a code.
        if output.choice_policy and not self.team.method.straight_through:
            entropy += output.choice_policy.entropy()
        terms = {
            "policy_loss": masked_mean(policy_loss, acts),
            "value_loss": masked_mean(jnp.square(values - targets.returns), acts),
            "entropy": masked_mean(entropy, acts),
            "approx_kl": masked_mean(jnp.expm1(log_ratio) - log_ratio, acts),
        }
        explored = jnp.minimum(progress / settings.entropy_until, 1)
        entropy_weight = falling(
            settings.entropy_weight, settings.final_entropy_weight_share, explored
        )
        total = terms["policy_loss"] + settings.value_weight * terms["value_loss"]
        return total - entropy_weight * terms["entropy"], terms


class PPO(ActorCritic):
    """The clipped surrogate of Schulman et al. (2017)."""

    def policy_loss(self, log_ratio: Array, advantage: Array) -> Array:
        ratio = jnp.exp(log_ratio)
        clipped = ratio.clip(1 - self.settings.clip, 1 + self.settings.clip)
        return -jnp.minimum(ratio * advantage, clipped * advantage)


class A2C(ActorCritic):
    """The plain policy gradient, since the ratio's denominator is a constant."""

    def policy_loss(self, log_ratio: Array, advantage: Array) -> Array:
        return -log_ratio * advantage


OBJECTIVES: dict[str, type[Objective]] = {"ppo": PPO, "a2c": A2C}


def falling(start: float, final_share: float, progress: Array) -> Array:
    """Give a value that falls in a line from `start` to a share of it, as progress goes to 1."""
    return start * (1 + (final_share - 1) * progress)
