"""A method's part of the loss: `Method.loss` on its target, and `Method.losses` of its own."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from heedful.env.arrays import masked_mean
from heedful.limits import UsageError
from heedful.methods import Batch, Heard, Method, Weights
from heedful.runs.findings import LogRow
from heedful.team import constants
from heedful.team.channels import Packets
from heedful.team.network import Params
from heedful.team.senders import Links
from heedful.team.step import Team
from heedful.team.types import TeamOutput
from heedful.training.transitions import Transition
from heedful.xla import devices

#: What a row of the log may hold already.
TAKEN_NAMES = {
    *LogRow.__annotations__,
    *("policy_loss", "value_loss", "goal_loss"),
    *("target_loss", "teacher_loss", "listening_loss"),
    *("entropy", "approx_kl", "gradient_norm"),
}


def target_loss(team: Team, output: TeamOutput, acts: Array, target: Links) -> Array:
    """Average `Method.loss` over the links of receivers that acted, in every round."""
    links = output.talk.packets.links & acts[:, :, None, :, None]
    target = jnp.broadcast_to(target[:, :, None], links.shape)
    return masked_mean(link_losses(team.method, output.talk.heard, target), links)


def link_losses(method: Method, heard: Heard, target: Array) -> Array:
    """Call `Method.loss`, and give its result the shape of `target`: [..., receivers, places]."""
    losses = jnp.asarray(method.loss(heard, target))
    if losses.shape not in ((), target.shape, target.shape[:-1], (*target.shape[:-1], 1)):
        raise UsageError(
            f"A method's loss must give a value for each link, for each receiver, or one in all."
            f" For a target of shape {target.shape} it gave {losses.shape}."
        )
    per_receiver = losses.shape == target.shape[:-1]
    return jnp.broadcast_to(losses[..., None] if per_receiver else losses, target.shape)


def own_losses(
    team: Team, params: Params, output: TeamOutput, transitions: Transition, next_observation: Array
) -> dict[str, Array]:
    """Average each of `Method.losses` over the team's agents and the rounds of talk.

    The arrays begin with [time, sequences]. An agent counts for the steps on which it acted.
    """
    # A user's loss may compare steps with each other, so each device gets the whole minibatch.
    whole = devices.joined((output, transitions, next_observation), axis=1)
    output, transitions, next_observation = jax.tree.map(
        lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), whole
    )
    agents, rounds = jnp.arange(team.spec.agents), team.method.exchanges
    next_observation = jax.vmap(
        lambda seen: team.each_by_group(team.normalised, params, seen, agents)
    )(next_observation)
    acted = jnp.where(team.is_member, transitions.acts.sum(0), 0)
    shares, totals = acted / jnp.maximum(acted.sum(), 1) / rounds, dict[str, Any]()
    for round_ in range(rounds):

        def for_agent(weights: Weights, batch: Batch, round_: int = round_) -> dict[str, Array]:
            batch = batch._replace(round=round_)
            return agent_losses(team.method, constants.unwrapped(weights), batch)

        batch = _batch(output, transitions, next_observation, round_)
        by_agent = jax.tree.map(lambda x: x.swapaxes(0, 1), batch)
        for name, each in team.each_agent(for_agent, params.network.method, by_agent).items():
            totals[name] = totals.get(name, 0) + jnp.where(acted > 0, shares * each, 0).sum()
    return totals


def agent_losses(method: Method, weights: Weights, batch: Batch) -> dict[str, Array]:
    """Call `Method.losses` for one agent, and make one number of each loss."""
    losses, steps = method.losses(weights, batch), len(batch.acts)
    if not isinstance(losses, Mapping) or not all(isinstance(name, str) for name in losses):
        raise UsageError(
            'A method\'s losses must give a dict by name, as {"reconstruction": loss}.'
        )
    means = {}
    for name, loss in losses.items():
        if name in TAKEN_NAMES:
            raise UsageError(
                f"A loss cannot be called {name!r}, since the log has that key already."
            )
        loss = jnp.asarray(loss, float)
        if loss.shape[:1] not in ((), (steps,)):
            raise UsageError(
                f"The loss {name!r} must be one number, or have a first axis of the batch's"
                f" {steps} steps. Its shape is {loss.shape}."
            )
        means[name] = (
            masked_mean(loss.reshape(steps, -1).mean(1), batch.acts) if loss.ndim else loss
        )
    return means


def _batch(
    output: TeamOutput, transitions: Transition, next_observation: Array, round_: int
) -> Batch:
    """Gather one round, with axes [steps, agents] and no `round`."""

    def inbox(packets: Packets) -> Array:
        return jnp.where(packets.arrived[..., None], packets.payloads, 0)

    talk = jax.tree.map(itemgetter((slice(None), round_)), output.talk)
    return Batch(
        acts=transitions.acts,
        observation=output.observation,
        next_observation=next_observation,
        continues=transitions.continues,
        thought=talk.speech.thought,
        message=talk.speech.message.payload,
        sent=talk.speech.message.sent,
        inbox=jax.vmap(inbox)(talk.packets),
        arrived=talk.arrived,
        heard=talk.heard,
        policy=output.policy.parameters,
        action=output.decision.action,
        choice_policy=None if output.choice_policy is None else output.choice_policy.probs,
        choice=output.decision.choice,
        reward=transitions.reward,
        round=None,  # type: ignore[arg-type]
    )
