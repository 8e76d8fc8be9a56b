"""What receivers would have done had one sender said something else, all else being equal."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from heedful.env.base import AnyArray
from heedful.methods import Message
from heedful.team.channels import Replace
from heedful.team.network import AgentNetwork
from heedful.team.step import Team
from heedful.team.types import Mode, TeamInput, TeamOutput, TeamState

PerEdge = Float[AnyArray, "... receivers senders"]
TINY = 1e-30


class Alternatives(NamedTuple):
    """Other messages for each sender, and how often it sends each."""

    messages: Message  # [alternatives, rounds, senders]
    frequency: Float[AnyArray, "alternatives senders"]  # what it lacks of 1 is the real message's

    @classmethod
    def words(cls, vocabulary: AnyArray, frequency: AnyArray, rounds: int) -> "Alternatives":
        shape = (len(vocabulary), rounds, frequency.shape[1])
        payload = jnp.broadcast_to(vocabulary[:, None, None], (*shape, vocabulary.shape[1]))
        return cls(Message(payload, jnp.ones(shape, bool)), frequency)


class Effects(NamedTuple):
    """Divergences in nats. Each is 0 on the edges where its mask is false."""

    linked: Bool[AnyArray, "... receivers senders"]
    influence: PerEdge
    raised: Bool[AnyArray, "... receivers senders"]  # a message arrived, and it had an alternative
    manipulation: PerEdge
    #: The receiver's chance of the sender's own goal, with the message and with the others.
    goal_with: PerEdge
    goal_without: PerEdge


def has_words(team: Team) -> bool:
    """Whether messages arrive as words of a known vocabulary."""
    return team.method.vocabulary is not None and not team.channel.noise


def count_words(vocabulary: AnyArray, said: Message) -> Float[Array, "words senders"]:
    """How often each sender sent each word, over all leading axes."""
    is_word = (
        said.payload[..., None, :] == jnp.expand_dims(vocabulary, range(said.sent.ndim))
    ).all(-1)
    return (is_word & said.sent[..., None]).reshape(-1, *is_word.shape[-2:]).sum(0, dtype=float).T


def on_each_edge(
    team: Team, step: Callable[..., Any], messages: Message, watch: Callable[[TeamOutput], Any]
) -> Any:
    """What `watch` makes of a `step` with each other message, as [sender, message, receiver]."""

    @partial(jax.vmap, in_axes=(None, 0))
    def suppose(where: Array, messages: Message) -> Any:
        return watch(step(intervention=Replace(where, messages))[1])

    def for_sender(sender: Array) -> Any:
        if team.method.exchanges == 1:  # nobody can pass it on, so all receivers are tried at once
            return suppose(sender, messages)

        def for_receiver(index: Array) -> Any:
            edge = jnp.outer(jnp.arange(len(sender)) == index, sender)
            return jax.tree.map(lambda x: x[:, index], suppose(edge, messages))

        each = jax.lax.map(for_receiver, jnp.arange(len(sender)))
        return jax.tree.map(lambda x: x.swapaxes(0, 1), each)

    return jax.lax.map(for_sender, jnp.eye(team.spec.agents, dtype=bool))


def effects(
    team: Team,
    brain: AgentNetwork,
    carry: TeamState,
    view: TeamInput,
    key: PRNGKeyArray,
    mode: Mode,
    alternatives: Alternatives,
) -> tuple[Effects, TeamOutput]:
    """Influence is KL(pi(.|s) || sum_s' p(s') pi(.|s')), after Jaques et al. (2019).

    Attention manipulation (Corcoll et al., 2019) leaves the real message s out of the mixture,
    and weights the rest by the sender's odds or, where the sender is sure, by their frequency.
    """
    features = team.perceive(brain, view)
    real = team.step(brain, carry, view, key, mode, features=features)[1]

    def beliefs(outcome: TeamOutput) -> tuple[Array, Array]:
        goals = outcome.goal_logits
        chances = jax.nn.softmax(goals) if goals.size else jnp.ones((len(goals), 1))
        return outcome.policy.beside(real.policy, jax.random.fold_in(key, 0)), chances

    step = partial(team.step, brain, carry, view, key, mode, features=features)
    actions, goals = on_each_edge(team, step, alternatives.messages, beliefs)
    real_actions, real_goals = beliefs(real)

    def mix(weights: Array, probs: Array, real_probs: Array) -> Array:
        """[receiver, sender, option]"""
        rest = 1 - weights.sum(0)[None, :, None]
        own = jnp.where(rest > 1e-5, rest, 0) * real_probs[:, None]
        mixture = own + jnp.einsum("ks,skro->rso", weights, probs)
        is_deaf = (probs == real_probs[None, None]).all((1, 3)).T  # so rounding cannot hide a 0
        return jnp.where(is_deaf[..., None], real_probs[:, None], mixture)

    def divergence(mixture: Array) -> Array:
        own, other = (jnp.log(jnp.maximum(p, TINY)) for p in (real_actions[:, None], mixture))
        return (real_actions[:, None] * (own - other)).sum(-1)

    others = _weights_of_others(real.packets.message, alternatives)
    linked = real.packets.links.any(0) & view.alive[:, None]
    is_raised = real.packets.message.payload.any((0, 2)) & (others.sum(0) > 0)
    raised = linked & real.packets.arrived.any(0) & is_raised[None]
    senders_goal = jax.nn.one_hot(real_goals.argmax(-1), real_goals.shape[-1])[None]
    return Effects(
        linked=linked,
        influence=linked * divergence(mix(alternatives.frequency, actions, real_actions)),
        raised=raised,
        manipulation=raised * divergence(mix(others, actions, real_actions)),
        goal_with=raised * (real_goals[:, None] * senders_goal).sum(-1),
        goal_without=raised * (mix(others, goals, real_goals) * senders_goal).sum(-1),
    ), real


def _weights_of_others(real: Message, alternatives: Alternatives) -> Float[Array, "others senders"]:
    other = alternatives.messages
    differs = (other.payload != real.payload[None]).any((1, 3)) | (
        other.sent != real.sent[None]
    ).any(1)
    # A word that the sender has never used is still an alternative, if there is no other.
    weights = alternatives.frequency + 1e-12
    if real.odds is not None and len(weights) == real.odds.shape[-1]:
        weights = real.odds[0].T + 1e-6 * weights
    weights *= differs
    return weights / jnp.maximum(weights.sum(0, keepdims=True), TINY)
