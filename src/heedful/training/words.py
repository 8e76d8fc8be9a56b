"""How sampled words are learnt under `Method.straight_through`: by gradient, and then by reward.

Reward alone seldom starts a code, since a speaker gains nothing until someone listens. The
listeners' gradient starts one, but it is biased, and can later wreck it. So as training goes on,
the gradient's weight falls from 1 to 0, and the reward's rises from 0 to 1.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from heedful.methods import Method
from heedful.team.types import TeamOutput, TeamState


def weighted(
    method: Method, state: TeamState, output: TeamOutput, progress: ArrayLike
) -> tuple[TeamState, TeamOutput]:
    """Give a step's results unchanged, but with those weights on the gradients of its words."""
    said = state.agents.said
    if not method.straight_through or said is None or said.odds is None:
        return state, output
    slope = (1 - progress) * _zeros_with_slope(said.odds) @ jnp.asarray(method.vocabulary)
    agents = state.agents._replace(said=said._replace(payload=said.payload + slope))
    if not method.intrinsic_weight:  # which is paid early on, and could not teach without reward
        chances = jax.tree.map(
            lambda x: x - (1 - progress) * _zeros_with_slope(x), output.choice_policy
        )
        output = output._replace(choice_policy=chances)
    return state._replace(agents=agents), output


def _zeros_with_slope(values: Array) -> Array:
    return values - jax.lax.stop_gradient(values)
