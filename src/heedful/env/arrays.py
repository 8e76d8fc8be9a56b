"""Random keys, and small tools for trees of arrays."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray

type AnyArray = Any  # JAX's inside compiled code, NumPy's outside it


def select[Tree](condition: Bool[Array, "..."], chosen: Tree, other: Tree) -> Tree:
    """Apply `jnp.where` to two trees, with the condition on their leading axes."""

    def where(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, a.ndim)), a, b)

    return jax.tree.map(where, chosen, other)


def stacked[Tree](trees: Iterable[Tree], xp: Any = jnp) -> Tree:
    """Join trees of one structure along a new first axis, with NumPy or `jax.numpy`."""
    return jax.tree.map(lambda *each: xp.stack(each), *trees)


def masked_mean(values: Array, mask: Array, axis: int | None = None) -> Array:
    """Average the values where `mask` is true. The mean of none is 0."""
    return jnp.where(mask, values, 0).sum(axis) / jnp.maximum(mask.sum(axis), 1)


def make_key(seed: ArrayLike, index: ArrayLike) -> PRNGKeyArray:
    """Make a random key from a seed. Each `index` gives an independent one."""
    # JAX's default, Threefry, is a slow loop on a CPU.
    return jax.random.fold_in(jax.random.key(seed, impl="philox4x32"), index)


def default_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Derive a key of JAX's default kind. It is slower, but all of `jax.random` takes it."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,)), impl="threefry2x32")
