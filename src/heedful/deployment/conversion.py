"""From a JAX function of named arrays to an ONNX model, through jax2onnx."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from heedful.hoisting import apply, read

OPSET = 21  # older than the converter's default, since robots run old runtimes


def converted(function: Callable[..., Any], examples: dict[str, np.ndarray]) -> bytes:
    from jax2onnx import to_onnx

    # Traced here, because the converter's own tracing patches `jax.numpy` and Equinox.
    with jax.disable_jit():
        traced, results = jax.make_jaxpr(function, return_shape=True)(examples)
    names = sorted(examples)
    model = to_onnx(
        partial(_without_empty_arrays, traced),
        [jax.ShapeDtypeStruct(examples[name].shape, examples[name].dtype) for name in names],
        model_name=function.__name__,
        opset=OPSET,
        input_names=names,
        output_names=sorted(results),
    )
    return model.SerializeToString()


def _without_empty_arrays(traced: ClosedJaxpr, *arguments: Any) -> list[Any]:
    """Run a traced function. A team has empty arrays where it lacks a part, and they crash
    onnxruntime."""
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arguments], strict=True))

    for step in jaxpr.eqns:
        shapes: list[Any] = [variable.aval for variable in step.outvars]
        inputs = [read(values, variable) for variable in step.invars]
        filled = [value for value in inputs if np.size(value)]
        is_empty_sum = step.primitive.name in ("dot_general", "reduce_sum") and len(filled) < len(
            inputs
        )
        if is_empty_sum or not any(shape.size for shape in shapes):
            outputs: Any = [np.zeros(shape.shape, shape.dtype) for shape in shapes]
        elif step.primitive.name == "optimization_barrier":
            outputs = inputs
        else:
            outputs = apply(step, filled if step.primitive.name == "concatenate" else inputs)
        values.update(zip(step.outvars, outputs, strict=True))
    return [read(values, variable) for variable in jaxpr.outvars]
