"""Optimisers at a learning rate of 1, so that the learner can scale their steps as it goes."""

from typing import Any

import equinox as eqx
import jax
import optax

from heedful.config.settings import TrainSettings
from heedful.layers import Linear, OutputLayer
from heedful.team.network import Params

NARROWEST_MATRIX = 8


def optimiser(settings: TrainSettings) -> optax.GradientTransformation:
    """Make the optimiser that `train.optimiser` names. Adam works on one flat vector, for speed."""
    clip = optax.clip_by_global_norm(settings.gradient_clip)
    if settings.optimiser == "adam":
        return optax.flatten(optax.chain(clip, optax.adam(1.0)))
    muon = optax.contrib.muon(
        1.0, beta=0.9, consistent_rms=0.2, muon_weight_dimension_numbers=_matrices
    )
    return optax.chain(clip, muon)


def _matrices(params: Params) -> Any:
    """Muon takes the hidden dense layers' matrices, and leaves all else to Adam."""

    def is_hidden(node: Any) -> bool:
        return isinstance(node, (Linear, eqx.nn.Linear)) and not isinstance(node, OutputLayer)

    weight = jax.tree_util.GetAttrKey("weight")
    nodes = jax.tree.leaves_with_path(params, is_leaf=is_hidden)
    hidden = {(*path, weight) for path, node in nodes if is_hidden(node)}

    def axes(path: Any, leaf: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        if path in hidden and min(leaf.shape[-2:]) >= NARROWEST_MATRIX:
            return optax.contrib.MuonDimensionNumbers(leaf.ndim - 1, leaf.ndim - 2)
        return None

    return jax.tree.map_with_path(axes, params)
