"""Attention manipulation over a rollout: for the log, a speaker's reward or a listener's loss."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from heedful.env.arrays import masked_mean
from heedful.methods import Message
from heedful.team.counterfactual import Alternatives, count_words, effects
from heedful.team.network import Params
from heedful.team.senders import Senders
from heedful.team.step import Team
from heedful.team.types import TeamState
from heedful.training.transitions import Transition, inputs_of
from heedful.xla import devices

MOST_NATS = 1.0


def measure(
    team: Team, params: Params, state: TeamState, transitions: Transition
) -> tuple[Float[Array, "time worlds agents"], Float[Array, "2"]]:
    """Give each sender's intrinsic reward, and the sum and count of all the manipulation."""
    states, said = _replayed(team, params, state, transitions)
    vocabulary = jnp.asarray(team.method.vocabulary)
    counts = devices.summed(count_words(vocabulary, said))
    frequency = counts / jnp.maximum(counts.sum(0, keepdims=True), 1)
    alternatives = Alternatives.words(vocabulary, frequency, team.method.exchanges)

    @jax.vmap
    def at(state: TeamState, step: Transition) -> tuple[Array, Array, Senders, Array]:
        inputs = inputs_of(team, step)
        found, real = effects(team, params, state, inputs, step.key, "train", alternatives)
        commonness = (count_words(vocabulary, real.talk.packets.message) * frequency).sum(0)
        return found.manipulation, found.raised, real.senders, commonness

    nats, counted, senders, commonness = jax.lax.map(lambda each: at(*each), (states, transitions))
    nats, counted = nats * transitions.acts[..., None], counted & transitions.acts[..., None]
    listeners = min(int(team.is_member.sum()) - 1, team.sizes.senders)
    pay = reward(nats, senders, commonness, 1 + team.channel.delay, listeners)
    totals = devices.summed(jnp.stack([nats.sum(), counted.sum()]))
    return team.method.intrinsic_weight * pay, totals


def reward(
    nats: Float[Array, "time worlds receivers places"],
    senders: Senders,
    commonness: Float[Array, "time worlds senders"],
    lag: int,
    listeners: int,
) -> Float[Array, "time worlds senders"]:
    """Pay each sender on the step on which it chose its word, `lag` steps before it was heard.

    Four guards stop farming. The pay is capped. A word that is always sent tells nothing and
    earns nothing. The listener is never paid for reacting. And the learner fades every bonus out.
    """
    moved = jax.vmap(jax.vmap(Senders.total_by_sender))(senders, jnp.minimum(nats, MOST_NATS))
    pay = moved / max(listeners, 1) * (1 - commonness)
    return jnp.concatenate([pay[lag:], jnp.zeros_like(pay[:lag])])


def listening_loss(team: Team, params: Params, state: TeamState, transitions: Transition) -> Array:
    """Give the weighted mean of what each link's manipulation lacks of `MOST_NATS`.

    It teaches listeners to act on words, and its gradient never crosses the link.
    """
    states = jax.lax.stop_gradient(_replayed(team, params, state, transitions)[0])
    vocabulary = jnp.asarray(team.method.vocabulary)
    evenly = jnp.full((len(vocabulary), team.spec.agents), 1 / len(vocabulary))
    alternatives = Alternatives.words(vocabulary, evenly, team.method.exchanges)

    def at(state: TeamState, step: Transition) -> tuple[Array, Array]:
        inputs = inputs_of(team, step)
        found = effects(team, params, state, inputs, step.key, "train", alternatives)[0]
        return found.manipulation, found.raised & step.acts[:, None]

    nats, counted = jax.vmap(jax.vmap(at))(states, transitions)
    return team.method.listening_weight * masked_mean(jnp.maximum(MOST_NATS - nats, 0), counted)


def _replayed(
    team: Team, params: Params, state: TeamState, transitions: Transition
) -> tuple[TeamState, Message]:
    """The team's state before each transition, and the messages that were then delivered."""

    def again(state: TeamState, step: Transition) -> tuple[TeamState, tuple[TeamState, Message]]:
        inputs = inputs_of(team, step)
        after, output = team.step(params, state, inputs, step.key, "train", decision=step.decision)
        return after, (state, output.talk.packets.message)

    return jax.lax.scan(jax.vmap(again), state, transitions)[1]
