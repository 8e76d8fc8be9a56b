"""Lets any Equinox module be a weight, though it holds functions, flags and tables of indices.

Compiled code and optimisers take arrays of real numbers alone. So every other leaf of a user's
module is wrapped as a part of the tree's structure, and is unwrapped just before use.
"""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np

from heedful.limits import UsageError


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Constant:
    """A leaf that is not trained. Two are equal only if they are one object."""

    value: Any


def wrapped[Tree](tree: Tree) -> Tree:
    """Leave only the arrays that can be trained as a tree's leaves."""

    def has_state(node: Any) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    def wrap(leaf: Any) -> Any:
        if has_state(leaf):
            raise UsageError(
                "A layer with running state, such as BatchNorm, cannot be used: an agent acts on"
                " one observation at a time. Use LayerNorm or GroupNorm."
            )
        return leaf if eqx.is_inexact_array(leaf) else Constant(leaf)

    # Inside a module, a plain number is a setting, such as a dropout's chance.
    outer = jax.tree.map(
        lambda leaf: np.float32(leaf) if type(leaf) is float else leaf,
        tree,
        is_leaf=lambda node: isinstance(node, eqx.Module),
    )
    return jax.tree.map(wrap, outer, is_leaf=has_state)


def like[Tree](first: Tree, tree: Tree) -> Tree:
    """Give a wrapped tree the constants of the `first` one built, and so its structure."""
    return jax.tree.unflatten(jax.tree.structure(first), jax.tree.leaves(tree))


def unwrapped[Tree](tree: Tree) -> Tree:
    """Undo `wrapped`."""
    return jax.tree.map(
        lambda leaf: leaf.value if isinstance(leaf, Constant) else leaf,
        tree,
        is_leaf=lambda node: isinstance(node, Constant),
    )
