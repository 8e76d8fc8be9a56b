"""A scan that keeps in its loop only what must be there.

A product over all steps at once is several times faster than one for each step, and can use every
core. Which products those are depends on the method, so they are found in the traced step.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Var

Values = dict[Var, Any]


def scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any) -> Any:
    """Gives what `jax.lax.scan` does."""
    one = jax.tree.map(lambda x: x[0], inputs)
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(carry, one)
    jaxpr, first = traced.jaxpr, jax.tree.leaves(carry)
    old, new = jaxpr.invars[: len(first)], jaxpr.outvars[: len(first)]
    outputs = jaxpr.outvars[len(first) :]
    given: Values = dict(zip(jaxpr.invars[len(first) :], jax.tree.leaves(inputs), strict=True))
    varying, unchanging = _following(jaxpr.eqns, jaxpr.invars)
    fixed = _run(unchanging, dict(zip(jaxpr.constvars, traced.consts, strict=True)))
    late, before = _following(varying, old)
    inside, after = _leading_to(late, new)

    def over_time(equations: list[JaxprEqn], series: Values, wanted: list[Any]) -> list[Any]:
        def once(row: list[Any]) -> list[Any]:
            values = _run(equations, fixed | dict(zip(series, row, strict=True)))
            return [read(values, variable) for variable in wanted]

        return jax.vmap(once)(list(series.values()))

    def needed(made: Iterable[Var], by: list[JaxprEqn], ends: Sequence[Any]) -> list[Var]:
        used = {*_variables(ends), *(v for equation in by for v in _variables(equation.invars))}
        return [variable for variable in made if variable in used]

    early = needed(_results(before), late, jaxpr.outvars)
    given |= zip(early, over_time(before, given, early), strict=True)
    fed, kept = needed(given, inside, new), needed([*old, *_results(inside)], after, outputs)

    def loop(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        values = _run(inside, fixed | dict(zip([*old, *fed], [*carry, *row], strict=True)))
        return [read(values, variable) for variable in new], [values[variable] for variable in kept]

    length = len(jax.tree.leaves(inputs)[0])
    last, series = jax.lax.scan(loop, first, [given[variable] for variable in fed], length)
    given |= zip(kept, series, strict=True)
    return jax.tree.unflatten(
        jax.tree.structure(shapes), [*last, *over_time(after, given, outputs)]
    )


def read(values: Values, variable: Any) -> Any:
    return variable.val if isinstance(variable, Literal) else values[variable]


def apply(equation: JaxprEqn, arguments: Sequence[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    result = primitive.bind(*arguments, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def _run(equations: list[JaxprEqn], values: Values) -> Values:
    for equation in equations:
        results = apply(equation, [read(values, variable) for variable in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return values


def _following(equations: list[JaxprEqn], sources: Iterable[Any]) -> tuple[list[JaxprEqn], ...]:
    """Those that depend on the sources, and the rest."""
    reached, parts = set(sources), (list[JaxprEqn](), list[JaxprEqn]())
    for equation in equations:
        if is_reached := not reached.isdisjoint(_variables(equation.invars)):
            reached.update(equation.outvars)
        parts[not is_reached].append(equation)
    return parts


def _leading_to(equations: list[JaxprEqn], ends: Sequence[Any]) -> tuple[list[JaxprEqn], ...]:
    """Those on which the ends depend, and the rest."""
    wanted, parts = set(_variables(ends)), (list[JaxprEqn](), list[JaxprEqn]())
    for equation in reversed(equations):
        if is_wanted := not wanted.isdisjoint(equation.outvars):
            wanted.update(_variables(equation.invars))
        parts[not is_wanted].insert(0, equation)
    return parts


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _results(equations: list[JaxprEqn]) -> list[Var]:
    return [variable for equation in equations for variable in equation.outvars]
