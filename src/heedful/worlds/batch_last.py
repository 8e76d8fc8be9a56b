"""Lets a hot part of a world put the axis of worlds last, where a CPU's vector lanes can use it.

`vmap` puts that axis first, which leaves inner loops of 2 or 5 values that run one at a time.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, UInt32

from heedful.xla.options import barrier


def worlds_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function whose arrays all end in an axis of worlds into one for a single world.

    Under `vmap`, the result calls `function` once on the whole batch, with the batch's axis last.
    """

    @custom_vmap
    def single(*args: Any) -> Any:
        results = function(*jax.tree.map(lambda x: x[..., None], args))
        return jax.tree.map(lambda x: x[..., 0], results)

    @single.def_vmap
    def many(worlds: int, batched: Any, *args: Any) -> tuple[Any, Any]:
        def to_last(x: jax.Array, has_axis: bool) -> jax.Array:
            return jnp.moveaxis(x if has_axis else jnp.broadcast_to(x, (worlds, *x.shape)), 0, -1)

        # The barrier keeps XLA from folding the transposes into the arithmetic.
        inputs = barrier(jax.tree.map(to_last, list(args), batched))
        results = function(*inputs)
        first = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), results)
        return first, jax.tree.map(lambda _: True, results)

    return single


def random_words(
    seed: UInt32[Array, "words worlds"], shape: tuple[int, ...]
) -> UInt32[Array, "*shape worlds"]:
    """Draw cheap random bits for a batch of worlds, by MurmurHash3's finaliser over a counter.

    `jax.random.bits` would take a third of a fast world's step on a CPU.

    Args:
        seed: Each world's `jax.random.key_data`.
        shape: The shape of one world's draw.
    """
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32)[:, None]
    for word in seed:
        bits ^= word[None]
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits.reshape(*shape, -1)


def cosine(turns: Float[Array, "..."]) -> Float[Array, "..."]:
    """Approximate cos(2 pi turns) to within 1e-5, for turns in [0, 1].

    A CPU vectorises this polynomial, but not `jnp.cos`.
    """
    x = (jnp.abs(turns - 0.5) - 0.25) * 2 * math.pi
    return sum((-1) ** n / math.factorial(2 * n + 1) * x ** (2 * n + 1) for n in range(1, 5)) + x
