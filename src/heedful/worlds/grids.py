"""Geometry and drawing for the grid worlds. A cell is (row, column) from the top left."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from heedful.scene import BLUE, GLOW, GREY, Scene, Shapes

MOVES = np.array([[-1, 0], [1, 0], [0, -1], [0, 1], [0, 0], [0, 0]], np.int32)
UP, DOWN, LEFT, RIGHT, STAY, ATTACK = range(6)
ACTIONS = ("up", "down", "left", "right", "stay", "attack")
Cells = Int[Array, "... 2"]


def move(cells: Cells, actions: Int[Array, "..."], size: int) -> Cells:
    """Move from each cell by its action. A move off the grid goes nowhere."""
    return (cells + jnp.asarray(MOVES)[actions]).clip(0, size - 1)


def same(a: Cells | np.ndarray, b: Cells | np.ndarray) -> Bool[Array, "a b"]:
    """Say whether each cell of `a` is each cell of `b`."""
    return jnp.equal(a[:, None, 0], b[None, :, 0]) & jnp.equal(a[:, None, 1], b[None, :, 1])


def distances(cells: Cells) -> Float[Array, "agents agents"]:
    """Give the Euclidean distance between every two cells."""
    return jnp.sqrt(jnp.square(cells[:, None] - cells[None]).sum(-1).astype(float))


def square(width: int) -> Int[np.ndarray, "cells 2"]:
    """List the cells of a square, row by row."""
    return np.stack(np.divmod(np.arange(width**2, dtype=np.int32), width), axis=1)


def window(centres: Cells, width: int) -> Int[Array, "agents cells 2"]:
    """List the cells in a square view around each centre. Some may lie off the grid."""
    return centres[:, None] + (square(width) - width // 2)[None]


def count(seen: Cells, things: Cells | np.ndarray, present: Array | None = None) -> Array:
    """Count the things on each cell that is seen.

    Args:
        seen: Cells, of shape [..., 2]. The result has shape [...].
        things: The cell of each thing, [things, 2].
        present: Which things count, [things]. By default all do.
    """
    hits = same(things, seen.reshape(-1, 2)).astype(float)
    hits = hits if present is None else hits * present[:, None]
    return reduce(jnp.add, jnp.unstack(hits)).reshape(seen.shape[:-1])


def outside(cells: Cells, size: int) -> Bool[Array, "..."]:
    """Say which cells lie off the grid."""
    return (jnp.minimum(cells[..., 0], cells[..., 1]) < 0) | (
        jnp.maximum(cells[..., 0], cells[..., 1]) >= size
    )


def one_hot_positions(cells: Cells, size: int) -> Float[Array, "agents values"]:
    """Encode each agent's row and then its column as one-hot values, 2 * size in all."""
    return jax.nn.one_hot(cells, size).reshape(len(cells), -1)


def centres(cells: Cells | np.ndarray) -> Float[Array, "things 2"]:
    """Turn cells into the x and y of their centres in a scene."""
    return jnp.asarray(cells).reshape(-1, 2)[:, ::-1] + 0.5


def scene(
    size: int, name: str, at: Cells, seen: Cells, things: list[Shapes], actions: tuple[str, ...]
) -> Scene:
    """Draw a ruled grid with its agents, who make room for each other on a shared cell.

    Args:
        size: The grid's width in cells.
        name: What the legend calls an agent.
        at: Each agent's cell, [agents, 2].
        seen: The cells in each agent's view, [agents, cells, 2].
        things: What to draw beneath the agents.
        actions: The name of each action.
    """
    marks = np.arange(1, size)[:, None]
    lines = np.concatenate(
        [marks * [1, 0, 1, 0] + [0, 0, 0, size], marks * [0, 1, 0, 1] + [0, 0, size, 0]]
    )
    viewers = np.arange(len(at)).repeat(seen.shape[1])
    view = Shapes("in sight", "square", GLOW, centres(seen), seen_by=viewers)
    together = same(at, at)
    crowd = together.sum(1)
    angle = 2 * np.pi * jnp.tril(together).sum(1) / together.sum(1)
    nudge = 0.22 * (crowd > 1)[:, None] * jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=1)
    agents = Shapes(name, "disc", BLUE, centres(at) + nudge, jnp.where(crowd > 1, 0.21, 0.29))
    return Scene(
        size, size, agents, (*things, Shapes("", "line", GREY, lines, size / 800), view), actions
    )
