"""Attention manipulation over a rollout: for the log, and as an intrinsic reward."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from heedful.methods import Message
from heedful.play.game import Transition
from heedful.team.counterfactual import Alternatives, Effects, count_words, effects
from heedful.team.network import AgentNetwork
from heedful.team.step import Team
from heedful.team.types import TeamState

MOST_NATS = 1.0


def measure(
    team: Team, brain: AgentNetwork, carry: TeamState, rows: Transition
) -> tuple[Float[Array, "time worlds agents"], Float[Array, "2"]]:
    """Each sender's intrinsic reward; and the sum and count of all the manipulation measured."""

    def replay(carry: TeamState, row: Transition) -> tuple[TeamState, tuple[TeamState, Message]]:
        after, outcome = team.step(brain, carry, row.view, row.key, "train", decision=row.decision)
        return after, (carry, outcome.packets.message)

    carries, said = jax.lax.scan(jax.vmap(replay), carry, rows)[1]
    vocabulary = jnp.asarray(team.method.vocabulary)
    counts = count_words(vocabulary, said)
    frequency = counts / jnp.maximum(counts.sum(0, keepdims=True), 1)
    alternatives = Alternatives.words(vocabulary, frequency, team.method.exchanges)

    def at(carry: TeamState, row: Transition) -> tuple[Effects, Array]:
        found, real = effects(team, brain, carry, row.view, row.key, "train", alternatives)
        return found, (count_words(vocabulary, real.packets.message) * frequency).sum(0)

    found, commonness = jax.lax.map(lambda inputs: jax.vmap(at)(*inputs), (carries, rows))
    nats, counted = found.manipulation * rows.acts[..., None], found.raised & rows.acts[..., None]
    listeners = int(team.is_member.sum()) - 1
    bonus = team.method.intrinsic_weight * reward(
        nats, commonness, 1 + team.channel.delay, listeners
    )
    return bonus, jnp.stack([nats.sum(), counted.sum()])


def reward(
    nats: Float[Array, "time worlds receivers senders"],
    commonness: Float[Array, "time worlds senders"],
    lag: int = 1,
    listeners: int | None = None,
) -> Float[Array, "time worlds senders"]:
    """Pays the sender on the row on which it chose its word, `lag` rows before it was heard.

    Four guards stop farming. The pay is capped. A word that is always sent tells nothing and
    earns nothing. The listener is never paid for reacting. And the learner fades every bonus out.
    """
    listeners = nats.shape[-2] - 1 if listeners is None else listeners
    pay = jnp.minimum(nats, MOST_NATS).sum(-2) / max(listeners, 1) * (1 - commonness)
    return jnp.concatenate([pay[lag:], jnp.zeros_like(pay[:lag])])
