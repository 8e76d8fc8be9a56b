"""What grid worlds share. A cell is (row, column) from the top left."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1], [0, 0], [0, 0]], np.int32)
UP, DOWN, LEFT, RIGHT, STAY, ATTACK = range(6)
Cells = Int[Array, "... 2"]


def move(cells: Cells, actions: Int[Array, "..."], size: int) -> Cells:
    return (cells + jnp.asarray(MOVES)[actions]).clip(0, size - 1)


def same(a: Cells | np.ndarray, b: Cells | np.ndarray) -> Bool[Array, "a b"]:
    """Whether each cell of `a` is each cell of `b`."""
    return jnp.equal(a[:, None, 0], b[None, :, 0]) & jnp.equal(a[:, None, 1], b[None, :, 1])


def distances(cells: Cells) -> Float[Array, "agents agents"]:
    return jnp.sqrt(jnp.square(cells[:, None] - cells[None]).sum(-1).astype(float))


def square(width: int) -> Int[np.ndarray, "cells 2"]:
    """The cells of a square, row by row."""
    return np.stack(np.divmod(np.arange(width**2, dtype=np.int32), width), axis=1)


def window(centres: Cells, width: int) -> Int[Array, "agents cells 2"]:
    return centres[:, None] + (square(width) - width // 2)[None]


def count(seen: Cells, things: Cells | np.ndarray, present: Array | None = None) -> Array:
    """How many of `things` are on each cell that is seen."""
    hits = same(things, seen.reshape(-1, 2)).astype(float)
    hits = hits if present is None else hits * present[:, None]
    return reduce(jnp.add, jnp.unstack(hits)).reshape(seen.shape[:-1])


def outside(cells: Cells, size: int) -> Bool[Array, "..."]:
    return (jnp.minimum(cells[..., 0], cells[..., 1]) < 0) | (
        jnp.maximum(cells[..., 0], cells[..., 1]) >= size
    )


def whereabouts(cells: Cells, size: int) -> Float[Array, "agents values"]:
    """Each agent's row and column, one-hot."""
    return jax.nn.one_hot(cells, size).reshape(len(cells), -1)
