"""Convolutions as matrix products.

Inside a loop, XLA's CPU backend runs most convolutions, and every one's gradient, by a fallback
that is tens of times slower than a product of the same size. All of training is inside a loop.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from heedful.xla.hoisting import apply, read
from heedful.xla.options import barrier, on_cpu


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
        axis, stride, gap = pictures.ndim - 1 - len(kernel) + index, strides[index], gaps[index]
        reach = pictures.shape[axis] - gap * (kernel[index] - 1)
        starts = range(0, gap * kernel[index], gap)
        shifted = [jax.lax.slice_in_dim(pictures, at, at + reach, stride, axis) for at in starts]
        pictures = barrier(jnp.concatenate(shifted, -1))
    return pictures


def as_products(function: Callable[[], Array]) -> Array:
    """Call a function, with its plain convolutions done as products if this is a CPU."""
    if not on_cpu():
        return function()
    with jax.disable_jit():  # so that the function's own calls are opened up
        traced = jax.make_jaxpr(function)()
    values = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    for equation in traced.jaxpr.eqns:
        inputs = [read(values, variable) for variable in equation.invars]
        outputs = [_product(equation, *inputs)] if _is_plain(equation) else apply(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(values, traced.jaxpr.outvars[0])


def _is_plain(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "conv_general_dilated":
        return False
    return equation.params["batch_group_count"] == 1


def _product(convolution: JaxprEqn, pictures: Array, kernel: Array) -> Array:
    params = convolution.params
    picture_axes, kernel_axes, result_axes = params["dimension_numbers"]
    pictures = pictures.transpose(picture_axes[0], *picture_axes[2:], picture_axes[1])
    kernel = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])
    spread = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in spread), (0, 0, 0)]
    if np.any(padding):
        pictures = jax.lax.pad(pictures, jnp.zeros((), pictures.dtype), padding)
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
