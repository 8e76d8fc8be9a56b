"""From a JAX function of named arrays to an ONNX model, through jax2onnx."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from heedful.limits import UsageError
from heedful.xla.interpreter import apply, call

OPSET = 21  # older than the converter's default, since robots run old runtimes


def converted(function: Callable[..., Any], examples: dict[str, np.ndarray]) -> Any:
    """Give an `onnx.ModelProto` whose inputs and outputs have the names of the function's."""
    to_onnx = _converter()
    # Traced here, because the converter's own tracing patches `jax.numpy` and Equinox.
    with jax.disable_jit():
        traced, results = jax.make_jaxpr(function, return_shape=True)(examples)
    names = sorted(examples)
    return to_onnx(
        lambda *arguments: call(traced, arguments, _without_empty_arrays),
        [jax.ShapeDtypeStruct(examples[name].shape, examples[name].dtype) for name in names],
        model_name=function.__name__,
        opset=OPSET,
        input_names=names,
        output_names=sorted(results),
    )


@cache
def _converter() -> Callable[..., Any]:
    try:
        to_onnx = _despite_broken_flax()(import_module("jax2onnx").to_onnx)
        _import_equinox_plugins()
        # It imports most of itself on first use, and a fault there is not the method's.
        to_onnx(lambda x: -x, [jax.ShapeDtypeStruct((1,), np.float32)], opset=OPSET)
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise UsageError(
            f"An export needs jax2onnx, which does not load with JAX {jax.__version__} ({cause})."
            " Upgrade jax2onnx and flax, or install an older JAX."
        ) from error
    return to_onnx


def _import_equinox_plugins() -> None:
    """They build example layers as they are imported, which would compile for seconds.

    Inside `eval_shape` nothing is computed, and heedful has no use for these plugins.
    """

    def load(module: str) -> None:
        import_module(module)

    root = Path(*import_module("jax2onnx").__path__)
    for file in sorted(root.glob("plugins/equinox/**/[!_]*.py")):
        module = ".".join(file.relative_to(root.parent).with_suffix("").parts)
        with suppress(Exception):  # the converter then imports it as usual
            jax.eval_shape(partial(load, module))


@contextmanager
def _despite_broken_flax() -> Iterator[None]:
    """Flax NNX uses private parts of JAX, so new releases break it, as 0.12.2 does Flax 0.12.12.
    A team has no Flax in it, but jax2onnx patches `flax.nnx` whatever it converts."""
    flax: Any = import_module("flax")
    with ExitStack() as undo:
        try:
            import_module("flax.nnx")
        except Exception:
            plugins = import_module("jax2onnx.plugins.plugin_system")
            log = logging.getLogger(plugins.__name__)
            undo.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)  # or it prints a traceback for each plugin that it skips
            plugins.import_all_plugins()  # first, so that none takes the stand-in for Flax
            flax.nnx = SimpleNamespace(**vars(jax.nn))  # what it patches are these, re-exported
            undo.callback(delattr, flax, "nnx")
        yield


def _without_empty_arrays(equation: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    """A team has empty arrays where it lacks a part, and they crash onnxruntime."""
    name = equation.primitive.name
    shapes: list[Any] = [variable.aval for variable in equation.outvars]
    filled = [value for value in inputs if np.size(value)]
    is_empty_sum = name in ("dot_general", "reduce_sum") and len(filled) < len(inputs)
    if is_empty_sum or not any(shape.size for shape in shapes):
        return [np.zeros(shape.shape, shape.dtype) for shape in shapes]
    if name == "optimization_barrier":
        return inputs
    return apply(equation, filled if name == "concatenate" else inputs)
