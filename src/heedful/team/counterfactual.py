"""What receivers would have done had one sender said something else, all else being equal."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from heedful.env.arrays import AnyArray
from heedful.methods import Message
from heedful.team.channels import Replace
from heedful.team.network import Params
from heedful.team.senders import Links
from heedful.team.step import Team
from heedful.team.types import Mode, TeamInput, TeamOutput, TeamState

ByLink = Float[AnyArray, "... receivers places"]
TINY = 1e-30


class Alternatives(NamedTuple):
    """Other messages for each sender, and how often it sends each."""

    messages: Message  # [alternatives, rounds, senders]
    #: The real message's weight is 1 minus the sum of these.
    frequency: Float[AnyArray, "alternatives senders"]

    @classmethod
    def words(cls, vocabulary: AnyArray, frequency: AnyArray, rounds: int) -> Alternatives:
        """Make every word of a vocabulary an alternative, for every sender and round."""
        shape = (len(vocabulary), rounds, frequency.shape[1])
        payload = jnp.broadcast_to(vocabulary[:, None, None], (*shape, vocabulary.shape[1]))
        return cls(Message(payload, jnp.ones(shape, bool)), frequency)


class Effects(NamedTuple):
    """What each link's message changed. Divergences are in nats, and 0 off their masks."""

    linked: Links
    influence: ByLink
    raised: Links  # a message arrived, and it had an alternative
    manipulation: ByLink
    #: The receiver's chance of the sender's own goal, with the message and with the others.
    goal_with: ByLink
    goal_without: ByLink


def has_words(team: Team) -> bool:
    """Whether messages arrive as words of a known vocabulary."""
    return team.method.vocabulary is not None and not team.channel.noise


def count_words(vocabulary: AnyArray, said: Message) -> Float[Array, "words senders"]:
    """Count how often each sender sent each word, over all leading axes."""
    words = jnp.expand_dims(vocabulary, range(said.sent.ndim))
    is_word = (said.payload[..., None, :] == words).all(-1)
    return (is_word & said.sent[..., None]).reshape(-1, *is_word.shape[-2:]).sum(0, dtype=float).T


def on_each_link(
    team: Team, step: Callable[..., Any], messages: Message, watch: Callable[[TeamOutput], Any]
) -> Any:
    """Play a step again for each other message on each link, with only that one link changed.

    Args:
        team: The team that plays it.
        step: `Team.step`, with all but its `intervention` given.
        messages: [alternatives, rounds, senders].
        watch: Gives a tree of arrays with a first axis of agents.

    Returns:
        What `watch` gives for each link's receiver, as [places, alternatives, receivers].
    """
    agents, places = team.spec.agents, team.sizes.senders

    @partial(jax.vmap, in_axes=(None, 0))
    def suppose(where: Array, messages: Message) -> Any:
        return watch(step(intervention=Replace(where, messages))[1])

    def for_place(place: Array) -> Any:
        if team.method.exchanges == 1:  # nobody can pass it on, so all receivers are tried at once
            is_one_sender = team.layout.list_length is None
            return suppose(place if is_one_sender else jnp.tile(place, (agents, 1)), messages)

        def for_receiver(index: Array) -> Any:
            link = jnp.outer(jnp.arange(agents) == index, place)
            return jax.tree.map(lambda x: x[:, index], suppose(link, messages))

        each = jax.lax.map(for_receiver, jnp.arange(agents))
        return jax.tree.map(lambda x: x.swapaxes(0, 1), each)

    return jax.lax.map(for_place, jnp.eye(places, dtype=bool))


def effects(
    team: Team,
    params: Params,
    state: TeamState,
    inputs: TeamInput,
    key: PRNGKeyArray,
    mode: Mode,
    alternatives: Alternatives,
) -> tuple[Effects, TeamOutput]:
    """Measure what each link's message changes in one step, and give the real step too.

    Influence is KL(pi(.|s) || sum_s' p(s') pi(.|s')), after Jaques et al. (2019). Attention
    manipulation (Corcoll et al., 2019) leaves the real message s out of the mixture, and weights
    the rest by the sender's odds or, where the sender is sure, by their frequency.
    """
    features = team.encode(params, inputs, key, mode)
    step = partial(team.step, params, state, inputs, key, mode, features=features)
    real = step()[1]
    senders, said = real.senders, real.talk.packets.message

    def beliefs(output: TeamOutput) -> tuple[Array, Array]:
        goals = output.heads.goal
        chances = jax.nn.softmax(goals) if goals.size else jnp.ones((len(goals), 1))
        return output.policy.on_shared_points(real.policy, jax.random.fold_in(key, 0)), chances

    actions, goals = on_each_link(team, step, alternatives.messages, beliefs)
    real_actions, real_goals = beliefs(real)

    def mix(weights: Array, probs: Array, real_probs: Array) -> Array:
        """[receivers, places, options], from weights of [alternatives, senders]."""
        rest = senders.gather(1 - weights.sum(0))[..., None]
        own = jnp.where(rest > 1e-5, rest, 0) * real_probs[:, None]
        mixture = own + jnp.einsum("rpk,pkro->rpo", senders.gather(weights.T), probs)
        is_deaf = (probs == real_probs[None, None]).all((1, 3)).T  # so rounding cannot hide a 0
        return jnp.where(is_deaf[..., None], real_probs[:, None], mixture)

    def divergence(mixture: Array) -> Array:
        own, other = (jnp.log(jnp.maximum(p, TINY)) for p in (real_actions[:, None], mixture))
        return (real_actions[:, None] * (own - other)).sum(-1)

    others = _weights_of_others(said, alternatives)
    linked = real.talk.packets.links.any(0) & inputs.alive[:, None]
    is_raised = said.payload.any((0, 2)) & (others.sum(0) > 0)
    raised = linked & real.talk.arrived.any(0) & senders.gather(is_raised)
    senders_goal = senders.gather(jax.nn.one_hot(real_goals.argmax(-1), real_goals.shape[-1]))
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
    says_else = (other.payload != real.payload[None]).any((1, 3))
    differs = says_else | (other.sent != real.sent[None]).any(1)
    # A word that the sender has never used is still an alternative, if there is no other.
    weights = alternatives.frequency + 1e-12
    if real.odds is not None and len(weights) == real.odds.shape[-1]:
        weights = real.odds[0].T + 1e-6 * weights
    weights *= differs
    return weights / jnp.maximum(weights.sum(0, keepdims=True), TINY)
