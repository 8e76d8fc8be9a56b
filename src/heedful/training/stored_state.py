"""The names under which a checkpoint holds a training's state.

They are fixed here, apart from the names and the order of fields in the code, so that the code can
change without a new format. Below a layer or a time step, an array keeps its attribute's name.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from heedful.limits import UsageError
from heedful.play.game import EpisodeState
from heedful.runs import migrations
from heedful.runs.checkpoints import WEIGHTS, Checkpoint
from heedful.team.channels import Packets
from heedful.team.network import Params, Trunk
from heedful.team.normalisation import Moments, Normaliser
from heedful.team.types import AgentState, TeamState
from heedful.training.critics import ValueNetwork
from heedful.training.learner import TrainState
from heedful.training.transitions import Ended


def _state(state: TrainState) -> dict[str, Any]:
    return {
        WEIGHTS: state.params,
        "optimiser": state.optimiser,
        "scale": state.objective,
        "play": state.episodes,
        "seed": state.seed,
        "updates": state.updates,
        "steps": state.steps,
        "firsts": state.firsts,
    }


def _params(params: Params) -> dict[str, Any]:
    network, normalisers = params.network, params.normalisers
    return _trunk(network.trunk) | {
        "recall": network.recall,
        "method": network.method,
        "reader": network.reader,
        "memory": network.memory,
        "final": network.final,
        "heads": network.heads,
        "goal_layer": network.goal_layer,
        "goal_head": network.goal_head,
        "critic": params.critic,
        "teacher": params.teacher,
        "scaling": normalisers[0] if len(normalisers) == 1 else normalisers,
    }


def _trunk(trunk: Trunk) -> dict[str, Any]:
    return {
        "features": trunk.encoders,
        "first": trunk.first,
        "names": trunk.names,
        "encoder": trunk.layers,
    }


def _episode(episode: EpisodeState) -> dict[str, Any]:
    return {
        "state": episode.env_state,
        "now": episode.now,
        "carry": episode.team_state,
        "totals": episode.totals,
        "has_lived": episode.has_lived,
        "is_first": episode.is_first,
    }


#: For each type, its parts by their stored names.
STORED_AS: dict[type, Callable[[Any], dict[str, Any]]] = {
    TrainState: _state,
    Params: _params,
    EpisodeState: _episode,
    ValueNetwork: lambda it: _trunk(it.trunk) | {"reader": it.reader, "head": it.head},
    Normaliser: lambda it: {"scale": it.moments, "count": it.count},
    Moments: lambda it: {"mean": it.mean, "variance": it.variance},
    TeamState: lambda it: {"mind": it.agents, "held": it.held},
    AgentState: lambda it: {"memory": it.memory, "said": it.said, "choice": it.choice},
    Packets: lambda it: {"message": it.message, "links": it.links, "senders": it.senders},
    Ended: lambda it: {"episodes": it.episodes, "totals": it.totals},
}


def names_of(tree: Any) -> list[str]:
    """Give the stored name of each of a tree's leaves, in their order."""

    def renamed(node: Any) -> Any:
        if type(node) in STORED_AS:
            node = STORED_AS[type(node)](node)
        elif isinstance(node, int):
            return node
        return jax.tree.map(renamed, node, is_leaf=lambda part: type(part) in STORED_AS)

    leaves, structure = jax.tree.flatten(tree)
    numbered = renamed(jax.tree.unflatten(structure, range(len(leaves))))
    names = {
        number: jax.tree_util.keystr(path, simple=True, separator=".")
        for path, number in jax.tree.leaves_with_path(numbered)
    }
    return [names[number] for number in range(len(leaves))]


def arrays_of(state: TrainState) -> dict[str, Any]:
    """Give a state's arrays by name, with Adam's flat moments cut up by weight."""
    leaves, structure = jax.tree.flatten(state.params)
    ends = np.cumsum([leaf.size for leaf in leaves])[:-1]

    def by_weight(flat: Any) -> Params:
        pieces = zip(np.split(np.asarray(flat), ends), leaves, strict=True)
        return jax.tree.unflatten(structure, [piece.reshape(like.shape) for piece, like in pieces])

    return _by_name(_with_moments(state, state, by_weight))


def restored_state(checkpoint: Checkpoint, like: TrainState) -> TrainState:
    """Read a state with the structure of `like`. Fields that are None there are left so."""
    by_weight = _with_moments(like, like, lambda flat: like.params)
    if checkpoint.format < migrations.FORMAT:
        wanted = _by_name(by_weight)
        checkpoint = Checkpoint(migrations.state_from_format_2(checkpoint.arrays, wanted))

    def flat(moments: Params) -> np.ndarray:
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(moments)])

    return _with_moments(_restored(checkpoint, by_weight), like, flat)


def restored_params(checkpoint: Checkpoint, like: Params) -> Params:
    """Read the weights, in the structure of `like`, which must have a place for every one.

    A teacher is no part of how the team acts, so it may be dropped, or begin anew.
    """
    taught = {name for name in checkpoint.weights if name.startswith(f"{WEIGHTS}.teacher.")}
    if like.teacher is not None and not taught:
        acting = restored_params(checkpoint, like._replace(teacher=None))
        return acting._replace(teacher=like.teacher)
    for name in sorted(checkpoint.weights.keys() - taught - set(names_of({WEIGHTS: like}))):
        raise UsageError(
            f"The stored team does not fit these settings, which have no place for {name}."
        )
    return _restored(checkpoint, {WEIGHTS: like})[WEIGHTS]


def restored_objective(checkpoint: Checkpoint, like: TrainState) -> Any:
    """Read the objective's state alone, such as the units in which a stored critic speaks."""
    alone = TrainState._make([None] * len(like))._replace(objective=like.objective)
    return _restored(checkpoint, alone).objective


def _by_name(tree: Any) -> dict[str, Any]:
    return dict(zip(names_of(tree), jax.tree.leaves(tree), strict=True))


def _restored[Tree](checkpoint: Checkpoint, like: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(
        structure, list(map(checkpoint.array, names_of(like), leaves, strict=True))
    )


def _with_moments(state: TrainState, like: TrainState, change: Callable[[Any], Any]) -> TrainState:
    """Change those of Adam's moments that are flat vectors in `like`."""

    def is_flat(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState) and not isinstance(node.mu, Params)

    def changed(original: Any, node: Any) -> Any:
        return node._replace(mu=change(node.mu), nu=change(node.nu)) if is_flat(original) else node

    optimiser = jax.tree.map(changed, like.optimiser, state.optimiser, is_leaf=is_flat)
    return state._replace(optimiser=optimiser)
