"""Keeps the statistics of `model.scaling` up to date, between updates."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from heedful.team.network import Params
from heedful.team.normalisation import Normaliser
from heedful.team.parts import Part
from heedful.team.step import Team
from heedful.xla import devices

#: Of each agent's pixels or items in one update. They share statistics, so a sample is plenty.
MOST_VALUES = 2**17


def with_statistics(
    team: Team, params: Params, observations: Any, alive: Bool[Array, "... agents"]
) -> Params:
    """Add packed observations, with any leading axes, to the team's normalisers."""
    steps = jax.tree.map(
        lambda x: x.reshape(alive[..., 0].size, *x.shape[alive.ndim - 1 :]), (observations, alive)
    )
    pairs = zip(team.encoding.parts, params.normalisers, strict=False)
    return params._replace(normalisers=tuple(_including(team, *pair, *steps) for pair in pairs))


def _including(
    team: Team, part: Part, normaliser: Normaliser, observations: Any, alive: Array
) -> Normaliser:
    if part.kind != "vector":
        values = len(alive) * devices.count() * part.size
        stride = -(-values // MOST_VALUES) | 1  # odd, to meet every world
        observations, alive = jax.tree.map(lambda x: x[::stride], (observations, alive))
    readings = part.by_column(part.of(team.encoding.unpacked(observations))).swapaxes(1, 2)
    in_group = np.array(team.encoding.group_of) == part.group
    is_counted = jnp.broadcast_to((alive & in_group[None])[:, None], readings.shape[:-1])
    including = partial(Normaliser.including, may_be_wild=not part.is_bytes)
    if not team.has_weights_by_side:
        return including(normaliser, readings, is_counted)
    by_side = is_counted[None] & team.sides[:, None, None]
    return jax.vmap(including, (0, None, 0))(normaliser, readings, by_side)
