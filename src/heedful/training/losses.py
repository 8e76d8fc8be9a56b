"""The whole loss on a minibatch: the objective's, the method's own, and the goal head's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from heedful.env.arrays import masked_mean
from heedful.methods.base import learns_target, overrides
from heedful.team.distributions import Categorical
from heedful.team.network import Params
from heedful.team.types import TeamOutput, TeamState
from heedful.training import influence_reward, learned_target, method_losses, rewards, words
from heedful.training.objectives import Objective, Terms
from heedful.training.transitions import Transition, inputs_of
from heedful.xla import hoisting


class Sequences(NamedTuple):
    """Stretches of a rollout to learn from. Every array begins with [time, sequences]."""

    transitions: Transition
    targets: Any  # the objective's
    next_observation: Any  # packed, and only for a method with losses of its own


def recomputed(
    objective: Objective,
    params: Params,
    state: TeamState,
    transitions: Transition,
    progress: ArrayLike = 0.0,
) -> tuple[TeamOutput, Array]:
    """Play transitions again with their decisions and keys, so that gradients reach the senders.

    Args:
        objective: Whose team plays them, and which values them.
        params: The latest weights.
        state: What the team carried into each sequence.
        transitions: [time, sequences].
        progress: The share of training that is done.

    Returns:
        Each step's output and each agent's value.
    """

    @jax.vmap
    def step(state: TeamState, transition: Transition) -> tuple[TeamState, Any]:
        inputs, key = inputs_of(objective.team, transition), transition.key
        state, output, values = objective.step(
            params, state, inputs, key, decision=transition.decision
        )
        state, output = words.weighted(objective.team.method, state, output, progress)
        return state, (output, values)

    if len(transitions.acts) == 1:
        only = jax.tree.map(lambda x: x[0], transitions)
        return jax.tree.map(lambda x: x[None], step(state, only)[1])
    return hoisting.scan(step, state, transitions)[1]


def loss(
    params: Params, objective: Objective, state: TeamState, minibatch: Sequences, progress: Array
) -> tuple[Array, Terms]:
    """Give the loss whose gradient is taken, and each of its terms by name."""
    team, transitions = objective.team, minibatch.transitions
    output, values = recomputed(objective, params, state, transitions, progress)
    total, terms = objective.loss(output, values, transitions, minibatch.targets, progress)
    others, target = {}, transitions.target
    if learns_target(team.method):
        target, others["teacher_loss"] = learned_target.taught(team, params, output, transitions)
    if target is not None:
        others["target_loss"] = method_losses.target_loss(team, output, transitions.acts, target)
    if team.method.listening_weight:
        lacking = influence_reward.listening_loss(team, params, state, transitions)
        others["listening_loss"] = rewards.fading(objective.settings, progress) * lacking
    if transitions.goal is not None:
        log_probs = Categorical.of(output.heads.goal).log_prob(transitions.goal)
        others["goal_loss"] = -masked_mean(log_probs, transitions.goal >= 0)
    if overrides(team.method, "losses"):
        after = team.encoding.unpacked(minibatch.next_observation)
        others |= method_losses.own_losses(team, params, output, transitions, after)
    for term in others.values():
        total = jnp.add(total, term)
    return total, terms | others
