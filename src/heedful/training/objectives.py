"""The loss on a minibatch. PPO and A2C differ only in `POLICY_LOSSES`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from heedful.config.settings import TrainSettings
from heedful.limits import UsageError
from heedful.methods import Heard, Method
from heedful.play.game import Transition
from heedful.team.distributions import Categorical
from heedful.team.network import AgentNetwork
from heedful.team.normalisation import masked_mean
from heedful.team.step import Team
from heedful.team.types import TeamOutput, TeamState
from heedful.xla import hoisting


class Batch(NamedTuple):
    """Sequences of rows, [time, sequence], with what the team carried into each."""

    carry: TeamState
    rows: Transition
    advantages: Float[Array, "time sequences agents"]
    returns: Float[Array, "time sequences agents"]


def ppo(log_ratio: Array, advantage: Array, settings: TrainSettings) -> Array:
    """The clipped surrogate (Schulman et al., 2017)."""
    ratio = jnp.exp(log_ratio)
    clipped = ratio.clip(1 - settings.clip, 1 + settings.clip)
    return -jnp.minimum(ratio * advantage, clipped * advantage)


def a2c(log_ratio: Array, advantage: Array, settings: TrainSettings) -> Array:
    """The plain policy gradient: the ratio's denominator is a constant."""
    return -log_ratio * advantage


POLICY_LOSSES = {"ppo": ppo, "a2c": a2c}


def replay(team: Team, brain: AgentNetwork, carry: TeamState, rows: Transition) -> TeamOutput:
    """Play rows again with their choices and randomness, so that gradients reach the senders."""

    @jax.vmap
    def step(carry: TeamState, row: Transition) -> tuple[TeamState, TeamOutput]:
        return team.step(brain, carry, row.view, row.key, "train", decision=row.decision)

    if len(rows.acts) == 1:
        return jax.tree.map(lambda x: x[None], step(carry, jax.tree.map(lambda x: x[0], rows))[1])
    return hoisting.scan(step, carry, rows)[1]


def link_losses(method: Method, heard: Heard, target: Array) -> Array:
    """A method's loss, in the shape of `target`: [..., receivers, senders]."""
    losses = jnp.asarray(method.loss(heard, target))
    if losses.shape not in ((), target.shape, target.shape[:-1], (*target.shape[:-1], 1)):
        raise UsageError(
            f"A method's loss must give a value for each link, for each receiver, or one in all."
            f" For a target of shape {target.shape} it gave {losses.shape}."
        )
    per_receiver = losses.shape == target.shape[:-1]
    return jnp.broadcast_to(losses[..., None] if per_receiver else losses, target.shape)


def loss(
    brain: AgentNetwork, team: Team, batch: Batch, settings: TrainSettings, entropy_weight: Array
) -> tuple[Array, dict[str, Array]]:
    rows, acts = batch.rows, batch.rows.acts
    outcome = replay(team, brain, batch.carry, rows)
    log_ratio = jnp.where(acts, outcome.log_prob - rows.log_prob, 0)
    policy_loss = POLICY_LOSSES[settings.objective](log_ratio, batch.advantages, settings)
    entropy = outcome.policy.entropy()
    if outcome.choice_policy:
        entropy += outcome.choice_policy.entropy()
    terms = {
        "policy_loss": masked_mean(policy_loss, acts),
        "value_loss": masked_mean(jnp.square(outcome.value - batch.returns), acts),
        "entropy": masked_mean(entropy, acts),
        "approx_kl": masked_mean(jnp.expm1(log_ratio) - log_ratio, acts),
    }
    total = terms["policy_loss"] + settings.value_weight * terms["value_loss"]
    total -= entropy_weight * terms["entropy"]
    if rows.target is not None:
        edges = outcome.packets.links & acts[:, :, None, :, None]
        target = jnp.broadcast_to(rows.target[:, :, None], edges.shape)
        terms["target_loss"] = masked_mean(link_losses(team.method, outcome.heard, target), edges)
        total += terms["target_loss"]
    if rows.goal is not None:
        log_probs = Categorical.of(outcome.goal_logits).log_prob(rows.goal)
        terms["goal_loss"] = -masked_mean(log_probs, rows.goal >= 0)
        total += terms["goal_loss"]
    return total, terms
