"""Rewrites a function's matrix products into the forms that XLA's CPU backend does fastest.

It works on the traced function, so that it reaches the products that differentiation makes.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from heedful.xla.interpreter import apply, bound, call, read, run
from heedful.xla.options import barrier

#: A product with an inner or outer size below this stays in float32.
NARROWEST = 16


def with_fast_products(function: Callable[..., Any], precision: str) -> Callable[..., Any]:
    """Wrap a function so that its float32 matrix products run in their fastest form on a CPU.

    Args:
        function: Any function that JAX can trace, such as a gradient.
        precision: "float32" or "bfloat16". Only a product's operands are narrowed to it, and its
            sums stay in float32.
    """

    def rewritten(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = call(traced, jax.tree.leaves(arguments), partial(_fast, precision))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _fast(precision: str, equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    if equation.primitive.name == "scan":
        return _scan(equation, precision, inputs)
    if _is_product(equation):
        return [_product(*inputs, axes=_axes(equation), precision=precision)]
    return apply(equation, inputs)


def _product(left: Any, right: Any, *, axes: Any, precision: str) -> Any:
    product: Any = partial(jax.lax.dot_general, preferred_element_type=jnp.float32)
    if precision != "float32" and _is_wide(left.shape, right.shape, axes):
        left, right, product = left.astype(precision), right.astype(precision), _narrow_product
    summed, batched = axes
    # A weight's gradient sums over the leading axes, for which XLA first transposes the left side.
    sides = zip(summed, (left, right), strict=True)
    is_gradient = all(sorted(own) == [*range(matrix.ndim - 1)] for own, matrix in sides)
    if is_gradient and left.size > right.size + left.shape[-1] * right.shape[-1]:
        return barrier(product(right, left, (summed[::-1], batched))).T
    return product(left, right, axes)


def _narrow_product(left: Any, right: Any, axes: Any) -> Any:
    """XLA's bfloat16 kernel sums over the left side's last axis only.

    The barriers keep it from folding a neighbouring transpose in, and then failing as it runs.
    """
    (own, others), _ = axes
    kept = [axis for axis in range(left.ndim) if axis not in own]
    rows = [left.shape[axis] for axis in kept]
    columns = [size for axis, size in enumerate(right.shape) if axis not in others]
    left = barrier(left.transpose(*kept, *own).reshape(math.prod(rows), -1))
    if list(others) == [right.ndim - 1]:
        right, axis = right.reshape(math.prod(columns), -1), 1
    else:
        right, axis = jnp.moveaxis(right, others, range(len(others))).reshape(left.shape[1], -1), 0
    result = jax.lax.dot_general(left, right, (((1,), (axis,)), ((), ())), None, jnp.float32)
    return barrier(result).reshape(*rows, *columns)


def _scan(scan: JaxprEqn, precision: str, inputs: list[Any]) -> Sequence[Any]:
    """Run a scan with its weights cast before the loop, and their gradients summed after it."""
    traced = scan.params["jaxpr"]
    body = traced.jaxpr
    # Constants come first and then carries, and only those two have one shape inside and out.
    unstacked, carries = (
        sum(_shape(outer) == _shape(inner) for outer, inner in zip(*pair, strict=True))
        for pair in ((scan.invars, body.invars), (scan.outvars, body.outvars))
    )
    first = unstacked - carries
    others = [step.invars for step in body.eqns if not _is_wide_product(step)]
    elsewhere = {id(variable) for variables in [body.outvars, *others] for variable in variables}
    wide = {id(v) for step in body.eqns if _is_wide_product(step) for v in step.invars}
    constants = [
        jnp.astype(value, precision) if id(variable) in wide - elsewhere else value
        for variable, value in zip(body.invars, inputs[:first], strict=False)
    ]
    sums = _sums_of_products(body, body.invars[first:unstacked])
    deferred = {id(step) for pair in sums.values() for step in pair}
    equations = [step for step in body.eqns if id(step) not in deferred]

    def loop(carry: list[Any], row: list[Any]) -> tuple[list[Any], Any]:
        values = run(
            equations, bound(traced, [*constants, *carry, *row]), partial(_fast, precision)
        )
        results = [carry[i] if i in sums else read(values, v) for i, v in enumerate(body.outvars)]
        operands = [[read(values, v) for v in product.invars] for product, _ in sums.values()]
        return results[:carries], (results[carries:], operands)

    options = {name: scan.params[name] for name in ("length", "reverse", "unroll")}
    last, (stacked, operands) = jax.lax.scan(
        loop, inputs[first:unstacked], inputs[unstacked:], **options
    )
    for (index, (product, _)), pair in zip(sums.items(), operands, strict=True):
        summed = tuple((0, *(axis + 1 for axis in side)) for side in _axes(product)[0])
        last[index] += _product(*pair, axes=(summed, ((), ())), precision=precision)
    return [*last, *stacked]


def _sums_of_products(body: Any, carries: list[Any]) -> dict[int, tuple[JaxprEqn, JaxprEqn]]:
    """Find the carries that only add up a product, each with that product and the addition."""
    maker = {id(variable): step for step in body.eqns for variable in step.outvars}
    uses = Counter(map(id, [*body.outvars, *(v for step in body.eqns for v in step.invars)]))
    found = {}
    for index, (old, new) in enumerate(zip(carries, body.outvars, strict=False)):
        addition = maker.get(id(new))
        if addition is None or addition.primitive.name != "add_any":
            continue
        terms = [variable for variable in addition.invars if variable is not old]
        product = maker.get(id(terms[0])) if len(terms) == 1 else None
        is_private = all(uses[id(variable)] == 1 for variable in (old, new, *terms))
        if product and is_private and _is_product(product) and not _axes(product)[1][0]:
            found[index] = product, addition
    return found


def _is_product(equation: JaxprEqn) -> bool:
    """Is it a float32 product, for which its author has asked for no particular precision?"""
    operands: list[Any] = equation.invars
    is_dot = equation.primitive.name == "dot_general" and equation.params["precision"] is None
    return is_dot and all(operand.aval.dtype == jnp.float32 for operand in operands)


def _is_wide_product(equation: JaxprEqn) -> bool:
    shapes = [_shape(variable) for variable in equation.invars]
    return _is_product(equation) and _is_wide(shapes[0], shapes[1], _axes(equation))


def _is_wide(left: tuple[int, ...], right: tuple[int, ...], axes: Any) -> bool:
    """XLA has no bfloat16 kernel for some batched or thin products, and finds out as it runs."""
    summed, batched = axes
    inner = math.prod(left[axis] for axis in summed[0])
    outer = min(math.prod(left), math.prod(right)) // max(inner, 1)
    return not batched[0] and min(inner, outer) >= NARROWEST


def _axes(product: JaxprEqn) -> Any:
    return product.params["dimension_numbers"]


def _shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape
