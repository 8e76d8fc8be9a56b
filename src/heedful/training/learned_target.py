"""`method.target=learned`: a team finds out for itself who should attend to whom.

A *teacher* learns to tell two agents' observations from the same moment from two that come from
different episodes. Its log odds for a link then estimate the pointwise mutual information,

    log p(what the receiver sees | what the sender sees) - log p(what the receiver sees),

which is how far all that the sender could say would change a prediction of the receiver's view.
It reads every link, whatever the attention, so a sender that is ignored can still be found.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from heedful.env.arrays import masked_mean
from heedful.layers import Linear, Vector, softplus, tanh
from heedful.methods.base import learns_target
from heedful.team.network import Params
from heedful.team.senders import Links, Senders
from heedful.team.step import Team
from heedful.team.types import TeamOutput
from heedful.training.transitions import Transition

#: The features that an agent has for each other agent, or else for all of them.
FEATURES_BY_NAME, SHARED_FEATURES = 3, 8
#: In a larger team, features for each agent would cost more than the team's own network.
MOST_NAMES = 20
#: A teacher whose mean link tells fewer nats has found nothing, and its ranking would be noise.
LEAST_NATS = 0.1

Features = Float[Array, "agents names features"]


class Teacher(eqx.Module):
    """One agent's side of a link's score, which is a product of the two sides' features."""

    layer: Linear
    bias: Float[ArrayLike, ""]
    names: int = eqx.field(static=True)  # 1 if the same features serve for every other agent

    def __call__(self, observation: Vector) -> tuple[Array, Array, Any]:
        """Give its features as a receiver and as a sender, each [names, features], and a bias."""
        receiving, sending = 2 * tanh(self.layer(observation)).reshape(2, self.names, -1)
        return receiving, sending, self.bias


def teacher_of(team: Team, rng: np.random.Generator) -> Teacher | None:
    """Draw one agent's `Params.teacher`, if the team learns its target."""
    if not learns_target(team.method):
        return None
    is_named = (team.model.names or not team.model.shared) and team.spec.agents <= MOST_NAMES
    names, features = (team.spec.agents, FEATURES_BY_NAME) if is_named else (1, SHARED_FEATURES)
    layer = Linear(team.spec.observation_size, 2 * names * features, rng, gain=0.3)
    return Teacher(layer, np.zeros((), np.float32), names)


def taught(
    team: Team, params: Params, output: TeamOutput, transitions: Transition
) -> tuple[Links, Array]:
    """Give a minibatch's target, as [time, sequences, receivers, places], and the teacher's loss.

    A link is on target if it tells more than the minibatch's mean link. Where links tell next to
    nothing, all are, so that no sender is ignored without a reason.
    """
    steps = output.observation, output.senders, output.talk.packets.links.any(2), transitions.acts
    observation, senders, links, acts = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps)
    # An empty slot's observation can be anything.
    observation = jax.lax.stop_gradient(jnp.where(acts[..., None], observation, 0))
    receiving, sending, bias = jax.vmap(
        lambda seen: team.each_agent(Teacher.__call__, params.teacher, seen)
    )(observation)

    def scored(sending: Features, speaks: Array) -> tuple[Array, Links]:
        odds = jax.vmap(_products)(senders, receiving, sending) + bias[..., None]
        return odds, links & acts[..., None] & jax.vmap(Senders.gather)(senders, speaks)

    real, is_real = scored(sending, acts)
    # Neighbouring steps of a minibatch come from different worlds.
    forged, is_forged = scored(jnp.roll(sending, 1, axis=0), jnp.roll(acts, 1, axis=0))
    loss = masked_mean(softplus(-real), is_real) + masked_mean(softplus(forged), is_forged)
    mean = masked_mean(real, is_real)
    target = (real > mean) | (mean < LEAST_NATS)
    return target.reshape(*transitions.acts.shape, -1), loss


def _products(senders: Senders, receiving: Features, sending: Features) -> Array:
    """[receivers, places]: the receiver's features for the sender, times the sender's for it."""
    if receiving.shape[1] == 1:
        return (receiving * senders.gather(sending[:, 0])).sum(-1)
    return senders.pick((receiving * sending.swapaxes(0, 1)).sum(-1))
