"""Optimisers at a learning rate of 1, so that the learner can scale their steps as it goes."""

from typing import Any

import jax
import optax

from heedful.config.settings import TrainSettings
from heedful.team.network import AgentNetwork

NARROWEST_MATRIX = 8


def optimiser(settings: TrainSettings) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(settings.gradient_clip)
    if settings.optimiser == "adam":
        return optax.flatten(optax.chain(clip, optax.adam(1.0)))
    muon = optax.contrib.muon(
        1.0, beta=0.9, consistent_rms=0.2, muon_weight_dimension_numbers=_matrices
    )
    return optax.chain(clip, muon)


def _matrices(brain: AgentNetwork) -> Any:
    """Muon takes the hidden layers' matrices, and leaves heads, names and biases to Adam."""

    def axes(path: Any, leaf: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        name = jax.tree_util.keystr(path)
        is_hidden = name.endswith(".weight") and "head" not in name
        if is_hidden and min(leaf.shape[-2:]) >= NARROWEST_MATRIX:
            return optax.contrib.MuonDimensionNumbers(leaf.ndim - 1, leaf.ndim - 2)
        return None

    return jax.tree.map_with_path(axes, brain)
