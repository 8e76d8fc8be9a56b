"""Attention manipulation over a rollout: for the log, and as an intrinsic reward."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from heedful.methods import Message
from heedful.team.counterfactual import Alternatives, count_words, effects
from heedful.team.network import Params
from heedful.team.senders import Senders
from heedful.team.step import Team
from heedful.team.types import TeamState
from heedful.training.losses import inputs_of
from heedful.training.transitions import Transition
from heedful.xla import devices

MOST_NATS = 1.0


def measure(
    team: Team, params: Params, state: TeamState, transitions: Transition
) -> tuple[Float[Array, "time worlds agents"], Float[Array, "2"]]:
    """Give each sender's intrinsic reward, and the sum and count of all the manipulation."""

    def recompute(
        state: TeamState, step: Transition
    ) -> tuple[TeamState, tuple[TeamState, Message]]:
        inputs = inputs_of(team, step)
        after, output = team.step(params, state, inputs, step.key, "train", decision=step.decision)
        return after, (state, output.talk.packets.message)

    states, said = jax.lax.scan(jax.vmap(recompute), state, transitions)[1]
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
