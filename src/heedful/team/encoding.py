"""How a team reads observations: `model.encoder`, applied to the agents' spaces.

Observations travel as flat vectors, padded to one length. An encoder gets them back in their own
structure. Agents whose spaces differ form *groups*, each with an encoder of its own.
"""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from heedful.env.agent_layout import AgentLayout
from heedful.env.arrays import default_key
from heedful.env.spaces import Space
from heedful.layers import Vector, jax_key
from heedful.limits import UsageError, blaming
from heedful.team import constants
from heedful.team.encoders import PartsEncoder
from heedful.team.parts import Part, default_encoder, parts_of
from heedful.xla.convolutions import with_plain_windows

#: A user's `factory(shape, width, key=key)` that gives an Equinox module, or the module itself.
EncoderFactory = Callable[..., Any]


class PackedObservation(NamedTuple):
    """Flat observations as a rollout stores them, if some of their values are bytes."""

    reals: Float[Array, "... reals"]
    bytes: UInt8[Array, "... bytes"]


@dataclass(frozen=True)
class Encoding:
    """The structure of a team's observations, and the encoders that read it."""

    spaces: tuple[Space, ...]  # one for each group
    group_of: tuple[int, ...]  # for each agent
    parts: tuple[Part, ...]
    width: int
    factory: EncoderFactory | None = None
    #: The values at the end of a flat observation that pass the encoder by.
    attributes: int = 0

    @classmethod
    def of(
        cls,
        layout: AgentLayout,
        encoder: Any,
        width: int,
        factory: EncoderFactory | None = None,
        attributes: int = 0,
    ) -> Encoding:
        """Apply the setting `model.encoder`, whose code is `factory` if it names any."""
        each = [layout.role(agent).observation for agent in range(len(layout.agents))]
        encoder = encoder or default_encoder(each)
        if encoder == "dense":
            each = [Space("real", (layout.observation_size,))] * len(each)
        spaces = tuple(dict.fromkeys(each))
        group_of = tuple(map(spaces.index, each))
        return cls(spaces, group_of, parts_of(spaces, encoder), width, factory, attributes)

    @property
    def is_dense(self) -> bool:
        """Whether the flat observation goes straight into the first layer."""
        is_flat = len(self.parts) == 1 and self.parts[0].kind == "vector"
        return is_flat and self.factory is None

    @cached_property
    def observation_size(self) -> int:
        """The length of a flat observation."""
        return max(space.size for space in self.spaces)

    @cached_property
    def feature_size(self) -> int:
        """The length of what `encode` gives, to which every group's features are padded."""
        return max(traced.out_avals[0].size for traced in self._traced)

    @property
    def activations(self) -> int:
        """Roughly how many numbers the encoders compute from one observation."""
        results = ([v for step in t.jaxpr.eqns for v in step.outvars] for t in self._traced)
        return max(sum(getattr(v.aval, "size", 1) for v in each) for each in results)

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        """Make the first weights of each group's encoder."""
        if self.is_dense:
            return ()
        return constants.like(self._first_built, self._built(rng))

    def encode(
        self, encoders: tuple[Any, ...], group: int, observation: Vector, key: PRNGKeyArray | None
    ) -> Vector:
        """Turn one agent's flat, normalised observation into features. Only training has a key."""
        features = self._features(encoders, group, observation, key)
        return padded(features, self.feature_size)

    def packed(self, observation: Float[Array, "... values"]) -> Any:
        """Give observations in the form that a rollout stores, with pictures as bytes."""
        if not any(is_bytes for is_bytes, _ in self._runs):
            return observation
        pieces: dict[bool, list[Array]] = {False: [observation[..., :0]], True: []}
        for is_bytes, run in self._runs:
            pieces[is_bytes].append(observation[..., run])
        reals, whole = (jnp.concatenate(pieces[is_bytes], -1) for is_bytes in (False, True))
        return PackedObservation(reals, whole.astype(jnp.uint8))

    def unpacked(self, stored: Any) -> Float[Array, "... values"]:
        """Undo `packed`."""
        if not isinstance(stored, PackedObservation):
            return stored
        pieces, taken = [], {False: 0, True: 0}
        for is_bytes, run in self._runs:
            source = stored.bytes if is_bytes else stored.reals
            start, taken[is_bytes] = taken[is_bytes], taken[is_bytes] + run.stop - run.start
            pieces.append(source[..., start : taken[is_bytes]].astype(float))
        return jnp.concatenate(pieces, -1)

    @property
    def stored_bytes(self) -> int:
        """The memory that one packed observation takes."""
        return sum((run.stop - run.start) * (1 if is_bytes else 4) for is_bytes, run in self._runs)

    @cached_property
    def _runs(self) -> list[tuple[bool, slice]]:
        """Stretches of a flat observation, and whether each is bytes or padding for all groups."""
        is_bytes = np.ones(self.observation_size, bool)
        for part in self.parts:
            is_bytes[part.start : part.start + part.size] &= part.is_bytes
        ends = [0, *(np.flatnonzero(np.diff(is_bytes)) + 1).tolist(), len(is_bytes)]
        return [(bool(is_bytes[a]), slice(a, b)) for a, b in itertools.pairwise(ends) if a < b]

    @cached_property
    def _traced(self) -> list[Any]:
        encoders = () if self.is_dense else self._first_built
        observation = jax.ShapeDtypeStruct((self.observation_size,), np.float32)
        with blaming("model.encoder cannot be traced by JAX"):
            return [
                jax.make_jaxpr(self._features, static_argnums=1)(encoders, group, observation, None)
                for group in range(len(self.spaces))
            ]

    def _space(self, group: int) -> Space:
        if self.attributes:  # which only a flat observation has
            return Space("real", (self.observation_size - self.attributes,))
        return self.spaces[group]

    @cached_property
    def _first_built(self) -> tuple[Any, ...]:
        with jax.ensure_compile_time_eval():
            return self._built(np.random.default_rng(0))

    def _built(self, rng: np.random.Generator) -> tuple[Any, ...]:
        return tuple(self._encoder(group, rng) for group in range(len(self.spaces)))

    def _encoder(self, group: int, rng: np.random.Generator) -> Any:
        if self.factory is None:
            return PartsEncoder(
                [part for part in self.parts if part.group == group], self.width, rng
            )
        module, space = self.factory, self._space(group)
        if not isinstance(module, eqx.Module):
            shape = space.structured(leaf.network_shape for _, leaf in space.leaves())
            with blaming(
                f"model.encoder could not be made as factory({shape}, {self.width}, key=key)"
            ):
                module = self.factory(shape, self.width, key=jax_key(rng))
        if not isinstance(module, eqx.Module) or not callable(module):
            raise UsageError(
                f"model.encoder gave {type(module).__name__}, which is not an Equinox module with"
                " a __call__."
            )
        return constants.wrapped(module)

    def _features(
        self, encoders: tuple[Any, ...], group: int, observation: Vector, key: PRNGKeyArray | None
    ) -> Vector:
        if self.is_dense:
            return observation[: self.observation_size - self.attributes]
        if self.factory is None:
            own = (part for part in self.parts if part.group == group)
            return encoders[group]([part.of(observation).reshape(part.shape) for part in own])
        module = constants.unwrapped(encoders[group])
        arrays = self._space(group).unflattened(observation)
        return with_plain_windows(lambda: _called(module, arrays, key))


def padded(vector: Vector, size: int) -> Vector:
    """Add zeros to a vector until it has this size."""
    missing = size - len(vector)
    return jnp.concatenate([vector, jnp.zeros(missing)]) if missing else vector


def _called(module: Any, observation: Any, key: PRNGKeyArray | None) -> Any:
    """Call a module as Equinox's own layers are called, with dropout in training alone."""
    if key is None:
        module = eqx.nn.inference_mode(module)
    if "key" in inspect.signature(type(module).__call__).parameters:
        features = module(observation, key=None if key is None else default_key(key))
    else:
        features = module(observation)
    if not eqx.is_array(features) or not features.size:
        raise UsageError(f"model.encoder must give one array of features, not {features!r:.60}.")
    return features.astype(float).ravel()
