"""Convolutions as matrix products, and pooling as slices.

Inside a loop, XLA's CPU backend runs most convolutions, and every one's gradient, by a fallback
that is tens of times slower than a product of the same size. All of training is inside a loop.
And the ONNX converter mistakes the axes of Equinox's pooling layers.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from heedful.xla.interpreter import apply, call
from heedful.xla.options import barrier, on_cpu

#: How each kind of pooling combines two values, and the value that changes nothing.
POOLINGS = {
    "reduce_window_max": (jnp.maximum, -np.inf),
    "reduce_window_min": (jnp.minimum, np.inf),
    "reduce_window_sum": (jnp.add, 0.0),
}


def patches(
    pictures: Array,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int] | None = None,
) -> Array:
    """Cut [..., *sides, channels] into what a kernel covers at each place: [..., *places, values].

    The values are in the order of the kernel's axes, and then of the channels.
    """
    gaps = dilation or [1] * len(kernel)
    for index in reversed(range(len(kernel))):
        axis = pictures.ndim - 1 - len(kernel) + index
        shifted = _shifted(pictures, axis, kernel[index], strides[index], gaps[index])
        pictures = barrier(jnp.concatenate(shifted, -1))
    return pictures


def with_plain_windows(function: Callable[[], Array]) -> Array:
    """Call a function, with pooling done by slices and, on a CPU, convolutions by products."""
    with jax.disable_jit():  # so that the function's own calls are opened up
        traced = jax.make_jaxpr(function)()
    return call(traced, [], _plain)[0]


def _plain(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    if _is_convolution(equation) and on_cpu():
        return [_product(equation, *inputs)]
    results: list[Any] = equation.outvars
    if equation.primitive.name in POOLINGS and results[0].aval.dtype == jnp.float32:
        return [_pooled(equation, *inputs)]
    return apply(equation, inputs)


def _pooled(pooling: JaxprEqn, values: Array) -> Array:
    params, (combine, nothing) = pooling.params, POOLINGS[pooling.primitive.name]
    values = _padded(values, nothing, params["padding"], params["base_dilation"])
    windows = zip(
        params["window_dimensions"],
        params["window_strides"],
        params["window_dilation"],
        strict=True,
    )
    for axis, window in enumerate(windows):
        values = reduce(combine, _shifted(values, axis, *window))
    return values


def _shifted(values: Array, axis: int, size: int, stride: int, gap: int) -> list[Array]:
    """What each place in a window meets, as the window slides along an axis."""
    reach = values.shape[axis] - gap * (size - 1)
    starts = range(0, gap * size, gap)
    return [jax.lax.slice_in_dim(values, start, start + reach, stride, axis) for start in starts]


def _padded(values: Array, fill: float, padding: Sequence[Any], dilation: Sequence[int]) -> Array:
    config = [(low, high, gap - 1) for (low, high), gap in zip(padding, dilation, strict=True)]
    return jax.lax.pad(values, jnp.array(fill, values.dtype), config) if np.any(config) else values


def _is_convolution(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "conv_general_dilated":
        return False
    return equation.params["batch_group_count"] == 1


def _product(convolution: JaxprEqn, pictures: Array, kernel: Array) -> Array:
    params = convolution.params
    picture_axes, kernel_axes, result_axes = params["dimension_numbers"]
    pictures = pictures.transpose(picture_axes[0], *picture_axes[2:], picture_axes[1])
    kernel = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])
    padding, dilation = [(0, 0), *params["padding"], (0, 0)], [1, *params["lhs_dilation"], 1]
    pictures = _padded(pictures, 0, padding, dilation)
    cut = patches(pictures, kernel.shape[:-2], params["window_strides"], params["rhs_dilation"])
    groups, (inputs, outputs) = params["feature_group_count"], kernel.shape[-2:]
    if groups > 1:  # each output reads its own group's channels alone
        is_own = (
            np.arange(groups * inputs)[:, None] // inputs == np.arange(outputs) * groups // outputs
        )
        kernel = jnp.concatenate([kernel] * groups, -2)
        kernel = jnp.where(jnp.broadcast_to(is_own, kernel.shape), kernel, 0)
    matrix = kernel.reshape(-1, outputs)
    result = barrier(jnp.tensordot(cut, matrix, 1, precision=params["precision"]))
    result = result.transpose(np.argsort([result_axes[0], *result_axes[2:], result_axes[1]]))
    return result.astype(convolution.outvars[0].aval.dtype)  # type: ignore[attr-defined]
