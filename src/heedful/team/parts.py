"""The arrays inside an observation, and which built-in encoder reads each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from heedful.env.spaces import Space
from heedful.limits import UsageError, listed, unknown

Kind = Literal["vector", "picture", "set"]
KIND_READ_BY: dict[str, Kind] = {"dense": "vector", "conv": "picture", "set": "set"}
#: The shortest side of a picture: with an axis of channels, and as a bare matrix.
SHORTEST_SIDE, SHORTEST_BARE_SIDE = 5, 8
MOST_COLOURS = 4


class Part(NamedTuple):
    """One array of an observation."""

    group: int  # of the agents whose observations have this part
    name: str  # its keys, joined by dots
    start: int  # in the flat observation
    shape: tuple[int, ...]
    kind: Kind
    is_bytes: bool

    @property
    def size(self) -> int:
        """The number of its values."""
        return math.prod(self.shape)

    @property
    def column_axis(self) -> int | None:
        """The axis of a picture's channels or a set's features. A bare picture has none."""
        return channel_axis(self.shape) if self.kind == "picture" else -1

    @property
    def columns(self) -> int:
        """The number of separate statistics. Pixels share theirs, as do the items of a set."""
        if self.kind == "vector":
            return self.size
        return 1 if self.column_axis is None else self.shape[self.column_axis]

    def of(self, observation: Array) -> Array:
        """Cut its values out of flat observations, [..., values]."""
        return observation[..., self.start : self.start + self.size]

    def by_column(self, values: Array) -> Array:
        """Arrange its values, [..., size], as [..., pixels or items, columns]."""
        leading = values.shape[:-1]
        if self.kind == "picture" and self.column_axis is not None:
            values = jnp.moveaxis(values.reshape(*leading, *self.shape), self.column_axis, -1)
        return values.reshape(*leading, -1, self.columns)

    def to_values(self, by_column: Array) -> Array:
        """Repeat a number for each column, so that there is one for each of its flat values."""
        if self.kind == "vector":
            return by_column
        shape = [1] * len(self.shape)
        shape[self.column_axis or -1] = self.columns
        return jnp.broadcast_to(by_column.reshape(shape), self.shape).ravel()


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Find a picture's channels: last, as -1, or before its height and width, as -3."""
    if len(shape) < 3:
        return None
    first, middle, last = shape[-3:]
    is_first = abs(math.log(first / middle)) > abs(math.log(last / middle))
    return -3 if is_first and last > MOST_COLOURS else -1


def sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Give a picture's height and width."""
    return shape[-3:-1] if channel_axis(shape) == -1 else shape[-2:]


def is_picture(shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape is convolved by default."""
    if len(shape) < 2 or 0 in shape:
        return False
    return min(sides(shape)) >= (SHORTEST_BARE_SIDE if len(shape) == 2 else SHORTEST_SIDE)


def is_item(rows: Array) -> Array:
    """Say which rows of a set hold an item, as [rows, 1]. A row of zeros is no item."""
    return jnp.abs(rows).max(1, keepdims=True) > 0


def default_encoder(spaces: Sequence[Space]) -> str:
    """Choose `model.encoder` from the shapes of the agents' observations."""
    shapes = (leaf.network_shape for space in spaces for _, leaf in space.leaves())
    return "conv" if any(map(is_picture, shapes)) else "dense"


def parts_of(spaces: Sequence[Space], encoder: Any) -> tuple[Part, ...]:
    """List the parts of each group's observation, with the kinds that `model.encoder` gives them.

    Raises:
        UsageError: If the encoder has nothing that it could read.
    """
    found = []
    for group, space in enumerate(spaces):
        start = 0
        for path, leaf in space.leaves():
            name, is_bytes = ".".join(map(str, path)), leaf.dtype == "uint8"
            found.append(Part(group, name, start, leaf.network_shape, "vector", is_bytes))
            start += leaf.size
    kinds = _chosen_kinds(found, encoder) if isinstance(encoder, Mapping) else None
    parts = tuple(
        part._replace(kind=kind, is_bytes=part.is_bytes and kind == "picture")
        for part, kind in zip(found, kinds or _kinds(found, encoder), strict=True)
    )
    if encoder in ("conv", "set") and KIND_READ_BY[encoder] not in {part.kind for part in parts}:
        wanted = "a picture" if encoder == "conv" else "a matrix with a row for each item"
        raise UsageError(
            f"model.encoder={encoder} needs {wanted}, and the observations have none:"
            f" {listed([*map(str, spaces)])}."
        )
    return parts


def _kinds(parts: list[Part], encoder: str) -> list[Kind]:
    has_picture = any(is_picture(part.shape) for part in parts)

    def kind(shape: tuple[int, ...]) -> Kind:
        if len(shape) < 2 or 0 in shape:
            return "vector"
        if encoder == "set" and len(shape) == 2:
            return "set"
        if is_picture(shape) or (encoder == "conv" and not has_picture):
            return "picture"
        # A user's encoder may treat a matrix's rows alike, so they must be scaled alike.
        return "vector" if encoder in KIND_READ_BY else "set"

    return [kind(part.shape) for part in parts]


def _chosen_kinds(parts: list[Part], encoders: Mapping[str, str]) -> list[Kind]:
    for name, encoder in encoders.items():
        named = [part for part in parts if part.name == name]
        if not named:
            known = {part.name for part in parts if part.name}
            raise unknown("part of an observation for model.encoder called", name, sorted(known))
        for part in named:
            rank = len(part.shape)
            if (encoder == "conv" and rank < 2) or (encoder == "set" and rank != 2):
                raise UsageError(f"{encoder} cannot read {name!r}, whose shape is {part.shape}.")
    default = {True: "conv", False: "dense"}
    return [KIND_READ_BY[encoders.get(p.name, default[is_picture(p.shape)])] for p in parts]
