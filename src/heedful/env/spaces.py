"""An environment's observation or action space as plain data, which a run can store as JSON.

Functions that take `xp` work with NumPy and with `jax.numpy` alike.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from heedful.limits import UsageError

Bounds = tuple[float | None, ...]


@dataclass(frozen=True)
class Space:
    """An array of real or of discrete values, or a tuple or a dict of spaces."""

    kind: Literal["real", "discrete", "tuple", "dict"]
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    #: For each value, inclusive, and None where there is no bound. Real observations keep none.
    low: Bounds = ()
    high: Bounds = ()
    parts: tuple[tuple[str | int, "Space"], ...] = ()  # a dict's are sorted by their keys
    #: A dict of actions' keys as it declares them, if not sorted. A flat mask follows this order.
    order: tuple[str | int, ...] = ()

    @classmethod
    def of_arrays(cls, arrays: Any) -> Space:
        """Read the space off an observation with an axis of agents: an array, dict or tuple.

        Every type but bytes is taken as float32, which is how a network gets it.
        """
        if isinstance(arrays, Mapping):
            keys = sorted(arrays, key=str)
            return cls("dict", parts=tuple((key, cls.of_arrays(arrays[key])) for key in keys))
        if isinstance(arrays, tuple):
            return cls("tuple", parts=tuple(enumerate(map(cls.of_arrays, arrays))))
        return cls("real", arrays.shape[1:], "uint8" if arrays.dtype == np.uint8 else "float32")

    @classmethod
    def of(cls, space: Any, is_action: bool) -> Space:
        """Read a space of Gymnasium's or of JaxMARL's, whose classes have the same names."""
        names = {base.__name__ for base in type(space).__mro__}
        if names & {"Dict", "dict", "Tuple"}:
            inner, is_tuple = getattr(space, "spaces", space), "Tuple" in names
            keys = range(len(inner)) if is_tuple else sorted(inner, key=str)
            parts = tuple((key, cls.of(inner[key], is_action)) for key in keys)
            order = () if is_tuple or not is_action or [*inner] == keys else tuple(inner)
            return cls("tuple" if is_tuple else "dict", parts=parts, order=order)
        if not names & {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}:
            is_space = "Space" in names
            lack = "space has no fixed size" if is_space else "is not one of Gymnasium's spaces"
            raise UsageError(f"a {type(space).__name__} {lack}")
        shape, dtype = tuple(map(int, np.ravel(space.shape))), np.dtype(space.dtype).name
        if names & {"Box", "MultiBinary"} and not is_action:
            return cls("real", shape, dtype)
        if "Box" in names:
            low, high = (_bounds(end, shape, dtype) for end in (space.low, space.high))
            return cls("real", shape, dtype, low, high)
        sizes = (getattr(space, name, None) for name in ("nvec", "num_categories", "n"))
        options = 2 if "MultiBinary" in names else next(n for n in sizes if n is not None)
        start = np.asarray(getattr(space, "start", 0), int)
        low, high = _bounds(start, shape), _bounds(start + options - 1, shape)
        return cls("discrete", shape, dtype, low, high)

    def __str__(self) -> str:
        if self.kind in ("tuple", "dict"):
            is_dict = self.kind == "dict"
            named = (f"{key}: {part}" if is_dict else str(part) for key, part in self.parts)
            return f"({', '.join(named)})"
        if self.kind == "discrete":
            return f"one of {' x '.join(map(str, self.options))}"
        return f"{' x '.join(map(str, self.shape or (1,)))} real"

    def leaves(self, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], "Space"]]:
        """List the arrays inside, each with the keys that lead to it, in their flat order."""
        if self.kind in ("real", "discrete"):
            yield path, self
        for key, part in self.parts:
            yield from part.leaves((*path, key))

    @cached_property
    def values(self) -> int:
        """The number of values in an array's space."""
        return math.prod(self.shape)

    @cached_property
    def options(self) -> np.ndarray:
        """The number of options for each value of a discrete space."""
        return (np.array(self.high, float) - np.array(self.low, float) + 1).astype(int)

    @cached_property
    def size(self) -> int:
        """The length of an observation once it is a flat vector."""
        return sum(
            int(leaf.options.sum()) if leaf.kind == "discrete" else leaf.values
            for _, leaf in self.leaves()
        )

    @property
    def network_shape(self) -> tuple[int, ...]:
        """The shape in which a network gets an array. A discrete one is a one-hot vector."""
        return self.shape if self.kind == "real" and self.shape else (self.size,)

    def structured(self, arrays: Iterator[Any]) -> Any:
        """Put one item for each of `leaves` into the space's dicts and tuples."""
        if self.kind in ("real", "discrete"):
            return next(arrays)
        parts = {key: part.structured(arrays) for key, part in self.parts}
        return parts if self.kind == "dict" else tuple(parts.values())

    def unflattened(self, flat: Any, own_types: bool = False) -> Any:
        """Give flat observations, [..., values], their structure, and perhaps their own types."""
        arrays, start = [], 0
        for _, leaf in self.leaves():
            values = flat[..., start : (start := start + leaf.size)]
            if own_types:
                arrays.append(values.reshape((*flat.shape[:-1], *leaf.shape)).astype(leaf.dtype))
            else:
                arrays.append(values.reshape((*flat.shape[:-1], *leaf.network_shape)))
        return self.structured(iter(arrays))

    def flattened(self, value: Any, xp: Any = np, is_exact: bool = False) -> Any:
        """Turn an observation into a flat vector, with discrete values one-hot.

        If it `is_exact`, pictures and matrices must have just the declared shape, and bytes must
        be bytes. That matters only to a network that reads their structure.
        """
        if self.kind in ("tuple", "dict"):
            parts = [part.flattened(_part(value, key), xp, is_exact) for key, part in self.parts]
            return xp.concatenate(parts) if parts else xp.zeros(0, "float32")
        if isinstance(value, dict):
            raise UsageError(f"it is a dict, but the declared shape is {self.shape}")
        try:
            array = xp.asarray(value)
        except TypeError, ValueError:
            array = None
        if array is None or array.dtype.kind in "OUS":
            raise UsageError(f"it is {value!r:.60}, and not an array of numbers")
        is_exact = is_exact and len(self.shape) > 1
        is_turned = is_exact and array.ndim > 1 and _sides(array.shape) != _sides(self.shape)
        if array.size != self.values or is_turned:
            raise UsageError(f"its shape is {array.shape}, but the declared shape is {self.shape}")
        if is_exact and self.dtype == "uint8" and array.dtype != np.uint8:
            for stray in array[(array < 0) | (array > 255) | (array != array.round())][:1]:
                raise UsageError(f"it holds {stray:g}, but its space is declared as uint8")
        if self.kind == "real":
            return array.ravel()
        owner, option = self._one_hot
        hot = array.ravel()[owner] == option
        if xp is np and hot.sum() != self.values:
            raise UsageError(f"{value} is outside the declared space")
        return hot

    def decode(self, vector: Any, starts: dict[str, int], xp: Any = np) -> Any:
        """Make an action from a vector in which each kind of value runs on from its `starts`."""
        if self.kind in ("tuple", "dict"):
            parts = {key: part.decode(vector, starts, xp) for key, part in self.parts}
            return parts if self.kind == "dict" else tuple(parts.values())
        first = starts[self.kind]
        starts[self.kind] += self.values
        if xp is np and self.kind == "discrete" and not self.shape:  # the commonest, done quickly
            return np.dtype(self.dtype).type(vector[first])
        values = vector[first : first + self.values]
        if self.kind == "real" and not self.dtype.startswith("float"):
            values = xp.round(values)
        return values.reshape(self.shape).astype(self.dtype)

    @cached_property
    def mask_size(self) -> int:
        """The number of options, over all its discrete values."""
        return sum(int(leaf.options.sum()) for _, leaf in self.leaves() if leaf.kind == "discrete")

    def flat_mask(self, mask: Any, xp: Any = np) -> Any:
        """Give a truth value for each option, in the order of `leaves`. None allows every option.

        `mask` has this space's structure, or is flat in the order in which the space was declared.
        """
        if mask is None or not self.mask_size:
            return np.ones(self.mask_size, bool)
        if self.kind == "tuple" and _is_nested(mask) and len(mask) == len(self.parts):
            mask = dict(enumerate(mask))
        if self.parts and isinstance(mask, Mapping):
            for key in mask.keys() - dict(self.parts).keys():
                raise UsageError(f"has a part {key!r}, which its action space lacks")
            return xp.concatenate([part.flat_mask(mask.get(key), xp) for key, part in self.parts])
        if isinstance(mask, np.ndarray):  # the commonest, done quickly
            flat = mask.astype(bool).ravel()
        else:
            pieces = (xp.asarray(part).ravel() != 0 for part in _flattened(mask))
            flat = xp.concatenate([np.zeros(0, bool), *pieces])
        if flat.size != self.mask_size:
            raise UsageError(f"has {flat.size} values, for {self.mask_size} options")
        return flat[self._declared_places] if self.parts else flat

    @cached_property
    def _declared_places(self) -> np.ndarray:
        """Where each option lies in a flat mask."""
        if not self.parts:
            return np.arange(self.mask_size)
        parts, starts, start = dict(self.parts), {}, 0
        for key in self.order or parts:
            starts[key], start = start, start + parts[key].mask_size
        return np.concatenate([starts[key] + part._declared_places for key, part in self.parts])

    @cached_property
    def _one_hot(self) -> tuple[np.ndarray, np.ndarray]:
        owner = np.repeat(np.arange(self.values), self.options)
        options = zip(self.low, self.options, strict=True)
        return owner, np.concatenate([int(low or 0) + np.arange(n) for low, n in options])


def _bounds(bound: Any, shape: tuple[int, ...], dtype: str = "float32") -> Bounds:
    flat = np.broadcast_to(np.asarray(bound, float), shape).ravel().tolist()
    # Environments write "no bound" as infinity, or as the largest number of a wide type.
    is_wide_integer = np.dtype(dtype).kind in "iu" and np.dtype(dtype).itemsize >= 4
    largest = float(np.iinfo(dtype).max) if is_wide_integer else 1e30
    return tuple(value if abs(value) < largest else None for value in flat)


def _sides(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]


def _part(value: Any, key: str | int) -> Any:
    try:
        return value[key]
    except KeyError, IndexError, TypeError:
        raise UsageError(f"it lacks the declared part {key!r}") from None


def _is_nested(mask: Any) -> bool:
    if not isinstance(mask, (tuple, list)):
        return False
    return any(part is None or hasattr(part, "__len__") for part in mask)


def _flattened(mask: Any) -> list[Any]:
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask, key=str)]
    elif not _is_nested(mask):
        return [mask]
    return [leaf for part in mask if part is not None for leaf in _flattened(part)]
