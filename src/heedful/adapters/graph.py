"""A traced function as a flat list of operations, which can be searched and partly run again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from heedful.xla.interpreter import apply

#: These change a flag's type or shape, but not what it says.
CASTS = {"convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "copy", "stop_gradient"}

Value = int  # the number of an array in a `Graph`
Fact = tuple[Value, bool]  # that the whole of an array is true, or that it is false
Changes = Mapping[Value, Callable[..., Any]]  # functions that stand in for some operations


class Node(NamedTuple):
    """One operation of a `Graph`, with the values that it reads and makes."""

    name: str  # of its JAX primitive
    run: Callable[[Sequence[Any]], Sequence[Any]]
    inputs: list[Value]
    outputs: list[Value]


class Graph:
    """A traced function as one list of operations, with its calls and branches opened up.

    Attributes:
        nodes: The operations, in an order in which they can run.
        producer: The operation that makes each value. Inputs and constants have none.
        constants: The array of each value that tracing fixed.
        types: The shape and dtype of each value.
        inputs: The function's flattened arguments.
        outputs: Its flattened results.
    """

    def __init__(self, traced: ClosedJaxpr):
        self.nodes: list[Node] = []
        self.producer: dict[Value, Node] = {}
        self.constants: dict[Value, Any] = {}
        self.types: list[Any] = []
        #: The selections with which `MultiAgentEnv.step` restarts.
        self.stock_restarts: set[Value] = set()
        self.inputs = [self._new(variable.aval) for variable in traced.jaxpr.invars]
        self.outputs = self._open(traced, self.inputs)

    def run(
        self,
        known: Mapping[Value, Any],
        changes: Changes | None = None,
        wanted: Value | None = None,
    ) -> dict[Value, Any]:
        """Compute the graph's values, or compute again those that some changes affect.

        Args:
            known: The inputs and constants. With `changes`, every value from an earlier run.
            changes: Functions to use in place of the operations that make these values.
            wanted: If given, operations that this value does not depend on are skipped.

        Returns:
            `known`, updated with all that was computed.
        """
        values, changed = dict(known), set[Value]()
        needed = None if wanted is None else self.sources([wanted])
        for node in self.nodes:
            if needed is not None and needed.isdisjoint(node.outputs):
                continue
            change = changes.get(node.outputs[0]) if changes and node.outputs else None
            if changes is None or change or not changed.isdisjoint(node.inputs):
                inputs = [values[value] for value in node.inputs]
                results = [change(*inputs)] if change else node.run(inputs)
                values.update(zip(node.outputs, results, strict=True))
                changed.update(node.outputs)
        return values

    def sources(self, values: Iterable[Value], past: Mapping[Value, Value] = {}) -> set[Value]:
        """Find every value that `values` depend on, themselves included.

        Args:
            values: Where to start.
            past: Selections to see through, each with the one input that it is taken to choose.
        """
        found = set(values)
        for node in reversed(self.nodes):
            if not found.isdisjoint(node.outputs):
                found.update([past[node.outputs[0]]] if node.outputs[0] in past else node.inputs)
        return found

    def flag(self, value: Value) -> Fact:
        """Find the fact that makes `value` true, behind any casts and negations."""
        is_true = True
        while (node := self.producer.get(value)) and (self.is_cast(node) or node.name == "not"):
            value, is_true = node.inputs[0], is_true != (node.name == "not")
        return value, is_true

    def is_cast(self, node: Node) -> bool:
        """Say whether an operation keeps its input's truth, and changes only its type or shape."""
        return node.name in CASTS or (node.name == "ne" and self.number(node.inputs[1]) == 0)

    def number(self, value: Value) -> float | None:
        """Give the one number that fills an array if tracing fixed it, and None otherwise."""
        while (node := self.producer.get(value)) and node.name in CASTS:
            value = node.inputs[0]
        if value not in self.constants or self.types[value].size != 1:
            return None
        return float(np.asarray(self.constants[value]).item())

    def _new(self, kind: Any, *constant: Any) -> Value:
        self.types.append(kind)
        if constant:
            self.constants[len(self.types) - 1] = constant[0]
        return len(self.types) - 1

    def _open(self, traced: ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Add a traced function's operations on these inputs, and give its outputs."""
        jaxpr = traced.jaxpr
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, traced.consts, strict=True):
            names[variable] = self._new(variable.aval, constant)

        def read(each: Sequence[Any]) -> list[Value]:
            return [self._new(v.aval, v.val) if isinstance(v, Literal) else names[v] for v in each]

        for equation in jaxpr.eqns:
            results = self._add(equation, read(equation.invars))
            names.update(zip(equation.outvars, results, strict=True))
        source = jaxpr.debug_info.func_src_info or ""
        if source.startswith("step at ") and "multi_agent_env.py:" in source:
            # It ends by selecting each part of the state and the observations on one flag.
            selections = [e for e in jaxpr.eqns if e.primitive.name == "select_n"]
            last = [e.outvars[0] for e in selections if e.invars[0] is selections[-1].invars[0]]
            given = set(read(last)) & set(read(jaxpr.outvars))
            self.stock_restarts.update(v for v in given if self.producer[v].name == "select_n")
        return read(jaxpr.outvars)

    def _add(self, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if name == "jit":
            return self._open(equation.params["jaxpr"], inputs)
        outputs = [self._new(variable.aval) for variable in equation.outvars]
        if name == "cond" and not equation.effects:
            # In a batch of worlds, JAX would run every branch and select anyway.
            branches = [self._open(branch, inputs[1:]) for branch in equation.params["branches"]]
            for output, *cases in zip(outputs, *branches, strict=True):
                self._append(Node("select_n", _select, [inputs[0], *cases], [output]))
        else:
            self._append(Node(name, partial(apply, equation), inputs, outputs))
        return outputs

    def _append(self, node: Node) -> None:
        if node.name == "select_n" and len(set(map(self._original, node.inputs[1:]))) == 1:
            # Selecting between whole states would otherwise tie a clock to the selection's flag.
            node = Node("copy", list, node.inputs[1:2], node.outputs)
        self.nodes.append(node)
        self.producer.update(dict.fromkeys(node.outputs, node))

    def _original(self, value: Value) -> Value:
        while (node := self.producer.get(value)) and node.name in ("copy", "convert_element_type"):
            if self.types[node.inputs[0]].dtype != self.types[value].dtype:
                break
            value = node.inputs[0]
        return value


def _select(inputs: Sequence[Any]) -> list[Any]:
    return [jax.lax.select_n(*inputs)]
