"""Runs a traced function an equation at a time, so that some equations can be run another way."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

Values = dict[Var, Any]
#: Gives an equation's results, from its arguments.
Rule = Callable[[JaxprEqn, list[Any]], Sequence[Any]]


def read(values: Values, variable: Any) -> Any:
    """Look up the value of a jaxpr's variable or literal."""
    return variable.val if isinstance(variable, Literal) else values[variable]


def apply(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    """Run one equation of a jaxpr on these arguments, and give its results as a list."""
    primitive = equation.primitive
    result = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def run(equations: Iterable[JaxprEqn], values: Values, rule: Rule = apply) -> Values:
    """Add the results of some equations to `values`, and give them all."""
    for equation in equations:
        results = rule(equation, [read(values, variable) for variable in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return values


def bound(traced: ClosedJaxpr, arguments: Sequence[Any]) -> Values:
    """Give the values with which a traced function begins: its constants and flat arguments."""
    variables = [*traced.jaxpr.constvars, *traced.jaxpr.invars]
    return dict(zip(variables, [*traced.consts, *arguments], strict=True))


def call(traced: ClosedJaxpr, arguments: Sequence[Any], rule: Rule) -> list[Any]:
    """Run a whole traced function by a rule, and give its flat results."""
    values = run(traced.jaxpr.eqns, bound(traced, arguments), rule)
    return [read(values, variable) for variable in traced.jaxpr.outvars]


def calls_python(traced: Any) -> bool:
    """Say whether a jaxpr calls back into Python as it runs, as `jax.debug.print` does."""
    return any(
        equation.primitive.name.endswith(("callback", "debug_print"))
        or any(map(calls_python, jaxprs_in_params(equation.params)))
        for equation in traced.eqns
    )
