"""A scan that keeps in its loop only what must be there.

A product over all steps at once is several times faster than one for each step. Which products
those are depends on the method, so they are found in the traced step.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from heedful.xla.interpreter import Values, read, run


def scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any) -> Any:
    """Compute what `jax.lax.scan(step, carry, inputs)` does, with less work inside the loop.

    Operations that do not depend on the carry run before the loop, and those that the next carry
    does not depend on run after it. Both run on all steps at once.
    """
    one = jax.tree.map(lambda x: x[0], inputs)
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(carry, one)
    jaxpr, first = traced.jaxpr, jax.tree.leaves(carry)
    carry_in, carry_out = jaxpr.invars[: len(first)], jaxpr.outvars[: len(first)]
    outputs = jaxpr.outvars[len(first) :]
    given: Values = dict(zip(jaxpr.invars[len(first) :], jax.tree.leaves(inputs), strict=True))
    varying, unchanging = _following(jaxpr.eqns, jaxpr.invars)
    fixed = run(unchanging, dict(zip(jaxpr.constvars, traced.consts, strict=True)))
    from_carry, before = _following(varying, carry_in)
    inside, after = _leading_to(from_carry, carry_out)

    def over_time(equations: list[JaxprEqn], series: Values, wanted: list[Any]) -> list[Any]:
        def once(row: list[Any]) -> list[Any]:
            values = run(equations, fixed | dict(zip(series, row, strict=True)))
            return [read(values, variable) for variable in wanted]

        return jax.vmap(once)(list(series.values()))

    def needed(made: Iterable[Var], by: list[JaxprEqn], ends: Sequence[Any]) -> list[Var]:
        used = {*_variables(ends), *(v for equation in by for v in _variables(equation.invars))}
        return [variable for variable in made if variable in used]

    early = needed(_results(before), from_carry, jaxpr.outvars)
    given |= zip(early, over_time(before, given, early), strict=True)
    fed = needed(given, inside, carry_out)
    kept = needed([*carry_in, *_results(inside)], after, outputs)

    def loop(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        values = run(inside, fixed | dict(zip([*carry_in, *fed], [*carry, *row], strict=True)))
        next_carry = [read(values, variable) for variable in carry_out]
        return next_carry, [values[variable] for variable in kept]

    length = len(jax.tree.leaves(inputs)[0])
    last, series = jax.lax.scan(loop, first, [given[variable] for variable in fed], length)
    given |= zip(kept, series, strict=True)
    return jax.tree.unflatten(
        jax.tree.structure(shapes), [*last, *over_time(after, given, outputs)]
    )


def _following(equations: list[JaxprEqn], sources: Iterable[Any]) -> tuple[list[JaxprEqn], ...]:
    """Split equations into those that depend on the sources, and the rest."""
    reached, dependent, rest = set(sources), [], []
    for equation in equations:
        if reached.isdisjoint(_variables(equation.invars)):
            rest.append(equation)
        else:
            reached.update(equation.outvars)
            dependent.append(equation)
    return dependent, rest


def _leading_to(equations: list[JaxprEqn], ends: Sequence[Any]) -> tuple[list[JaxprEqn], ...]:
    """Split equations into those on which the ends depend, and the rest."""
    wanted, needed, rest = set(_variables(ends)), [], []
    for equation in reversed(equations):
        if wanted.isdisjoint(equation.outvars):
            rest.append(equation)
        else:
            wanted.update(_variables(equation.invars))
            needed.append(equation)
    return needed[::-1], rest[::-1]


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _results(equations: list[JaxprEqn]) -> list[Var]:
    return [variable for equation in equations for variable in equation.outvars]
