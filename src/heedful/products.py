"""Rewrites a function's matrix products into the forms that XLA's CPU backend does fastest.

It works on the traced function, so that it reaches the products that differentiation makes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from heedful.hoisting import apply, read

NARROWEST = 16


def tuned(function: Callable[..., Any], precision: str) -> Callable[..., Any]:
    """In "bfloat16" only a product's operands are narrowed. Its sums stay in float32."""

    def tuned_function(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _run(traced, precision, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return tuned_function


def _run(traced: ClosedJaxpr, precision: str, *arguments: Any) -> list[Any]:
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))
    for equation in jaxpr.eqns:
        inputs, params = [read(values, variable) for variable in equation.invars], equation.params
        if equation.primitive.name == "scan":
            inner = params["jaxpr"]
            body = jax.make_jaxpr(partial(_run, inner, precision))(*inner.in_avals)
            equation = equation.replace(params=params | {"jaxpr": body})
        is_product = equation.primitive.name == "dot_general"
        if is_product and all(matrix.dtype == jnp.float32 for matrix in inputs):
            values[equation.outvars[0]] = _product(equation, precision, *inputs)
        else:
            values.update(zip(equation.outvars, apply(equation, inputs), strict=True))
    return [read(values, variable) for variable in jaxpr.outvars]


def _product(equation: JaxprEqn, precision: str, left: Any, right: Any) -> Any:
    summed, batched = axes = equation.params["dimension_numbers"]
    inner = math.prod(left.shape[axis] for axis in summed[0])
    # XLA has no bfloat16 kernel for some batched or thin products, and finds out only as it runs.
    if (
        not batched[0]
        and inner
        and min(inner, left.size // inner, right.size // inner) >= NARROWEST
    ):
        left, right = left.astype(precision), right.astype(precision)
    product = partial(jax.lax.dot_general, preferred_element_type=jnp.float32)
    # A weight's gradient sums over the leading axes, for which XLA first transposes the left side.
    is_gradient = all(
        len(own) == m.ndim - 1 and m.ndim - 1 not in own
        for own, m in zip(summed, (left, right), strict=True)
    )
    if is_gradient and left.size > right.size:
        return jax.lax.optimization_barrier(product(right, left, (summed[::-1], batched))).T
    return product(left, right, axes)
