"""The built-in encoders. Each turns one array of one agent's observation into a vector."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from heedful.env.arrays import masked_mean
from heedful.layers import RELU_GAIN, Linear, Stack, Vector
from heedful.team.parts import Part, channel_axis, is_item, sides
from heedful.xla.convolutions import patches

FILTERS, MAPPED_FILTERS = 32, 8
#: Along each side: the most places at which a filter is tried, and the most cells in its map.
MOST_PLACES, MOST_CELLS = 32, 5
#: The map has several times as many features, whose noise would otherwise drown the rest.
WHAT_GAIN, WHERE_GAIN = 1.5, 0.5


class ConvEncoder(eqx.Module):
    """Says what is in a picture wherever it lies, and roughly where things are.

    Small filters slide over the picture. *What* is each filter's strongest response anywhere.
    *Where* is a coarse map of the strongest responses of a few of them.
    """

    filters: Linear

    def __init__(self, shape: tuple[int, ...], width: int, rng: np.random.Generator):
        channels = math.prod(shape) // math.prod(sides(shape))
        kernel = [_Axis.of(side).kernel for side in sides(shape)]
        self.filters = Linear(math.prod(kernel) * channels, FILTERS, rng, RELU_GAIN)

    def __call__(self, picture: Array) -> Vector:
        picture = _channels_last(picture)
        down, across = axes = [_Axis.of(side) for side in picture.shape[:2]]
        picture = jnp.pad(picture, [down.padding, across.padding, (0, 0)])
        responses = self.filters(
            patches(picture, [a.kernel for a in axes], [a.stride for a in axes])
        )
        by_cell = responses.reshape(down.cells, down.cell, across.cells, across.cell, FILTERS)
        cells = by_cell.max((1, 3))
        # Maxima share a large offset, beside which their differences would be learnt slowly.
        what = cells.max((0, 1))
        what -= what.mean()
        what *= jax.lax.rsqrt(jnp.square(what).mean() + 1e-2)
        where = cells[..., :MAPPED_FILTERS]
        where -= where.mean((0, 1), keepdims=True)
        return jnp.concatenate([WHAT_GAIN * what, WHERE_GAIN * where.ravel()])


class _Axis(NamedTuple):
    """How filters slide along one side of a picture. On a long side, they are larger and stride."""

    kernel: int
    stride: int
    cells: int
    cell: int  # the places in each
    padding: tuple[int, int]

    @classmethod
    def of(cls, side: int) -> "_Axis":
        """Lay the filters out so that they meet every pixel, and the cells come out even."""
        stride = math.ceil(side / MOST_PLACES)
        kernel = min(max(2 * stride, 3), side)
        places = math.ceil((side - kernel) / stride) + 1
        cell = math.ceil(places / MOST_CELLS)
        cells = math.ceil(places / cell)
        extra = (cells * cell - 1) * stride + kernel - side
        return cls(kernel, stride, cells, cell, (extra // 2, extra - extra // 2))


def _channels_last(picture: Array) -> Float[Array, "height width channels"]:
    """Any leading axes, such as one of frames, become channels too."""
    first = picture.ndim - (3 if channel_axis(picture.shape) == -1 else 2)
    return jnp.moveaxis(picture, (first, first + 1), (0, 1)).reshape(*sides(picture.shape), -1)


class SetEncoder(eqx.Module):
    """Reads the rows of a matrix in no order (Zaheer et al., 2017). A row of zeros is no item.

    The same layers read each item. The result is their mean, their maximum and the share of rows
    that hold an item.
    """

    layers: Stack

    def __init__(self, shape: tuple[int, ...], width: int, rng: np.random.Generator):
        self.layers = Stack(shape[-1], width, 2, rng)

    def __call__(self, items: Float[Array, "items features"]) -> Vector:
        is_there = is_item(items)
        features = jnp.where(is_there, self.layers(items), 0)
        share = is_there.astype(float).mean(0)
        return jnp.concatenate([masked_mean(features, is_there, axis=0), features.max(0), share])


class PartsEncoder(eqx.Module):
    """Reads each array of an observation in its own way, and joins the results."""

    parts: list[ConvEncoder | SetEncoder | None]  # None passes a part on as it is

    def __init__(self, parts: list[Part], width: int, rng: np.random.Generator):
        kinds: dict[str, Any] = {"picture": ConvEncoder, "set": SetEncoder}
        self.parts = [
            kinds[p.kind](p.shape, width, rng) if p.kind in kinds else None for p in parts
        ]

    def __call__(self, arrays: list[Array]) -> Vector:
        pairs = zip(self.parts, arrays, strict=True)
        features = [array.ravel() if read is None else read(array) for read, array in pairs]
        return jnp.concatenate([jnp.zeros(0), *features])
