"""Reads from a traced step why an episode ended, and what was seen before any restart.

A JaxMARL step has one flag for both a true ending and a time limit, and may swap the last
observation for the next episode's first. A learner needs both. No attribute gives them, but the
step's own operations do:

- A *clock* is a part of the state that moves on whatever the actions and the key are. A *limit* is
  a test of clocks that is enough to end the episode. The ending is true if the flag is still
  raised with the limits turned off.
- A *restart* is a selection between the old episode's value and a new one's. Taking the old
  side gives the last observation.

Only what follows from those operations is computed again, so neither costs a second step. Where
they cannot be found, the ending counts as true, so that nothing is bootstrapped from a restart.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from heedful.adapters.graph import Changes, Fact, Graph, Node, Value

COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
#: These are true if all their inputs are, and false if all are false.
GATHERINGS = {"reduce_or", "reduce_and", "slice", "concatenate", "stack", "unstack"}


class StepResult(NamedTuple):
    """What one step of an environment gives, with the agents in row order."""

    observations: Any
    state: Any
    rewards: Any
    done: Any


def last_step(
    step: Callable[[Any, Any, Any], StepResult],
    lengths: Collection[int],
    may_restart: bool,
    time: Any,
    *arguments: Any,
) -> tuple[StepResult, Any]:
    """Take a step without any restart, and say whether a time limit alone ended the episode.

    Args:
        step: A function of a state, actions and a key.
        lengths: The numbers of steps at which a time limit may lie.
        may_restart: Whether `step` is of the kind that is expected to restart.
        time: The episode's steps so far, with this one.
        *arguments: The state, actions and key for `step`.

    Returns:
        The step's result, with the observations and the state from before any restart, and whether
        the episode was truncated.
    """
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(*arguments)
    graph = Graph(traced)
    out = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
    finder = EndingFinder(graph, out)
    limits = finder.clock_tests() or finder.tests_against(lengths, time)
    restarts = finder.restarts(limits, may_restart)
    given = graph.constants | dict(zip(graph.inputs, jax.tree.leaves(arguments), strict=True))
    values = graph.run(given)
    done = values[out.done]

    # Rewards and the flag stay the step's own, even if it worked them out after a restart.
    kept = graph.run(values, {value: finder.undoing(value, done) for value in restarts})
    seen, state = jax.tree.map(kept.__getitem__, (out.observations, out.state))
    result = StepResult(seen, state, values[out.rewards], done)
    if not limits or finder.hides_restart(limits, restarts):
        return result, jnp.zeros_like(done)
    return result, done & ~graph.run(values, limits, out.done)[out.done]


class EndingFinder:
    """Finds the limits and restarts in the graph of a step, whose first inputs are the state.

    Args:
        graph: The traced step.
        out: The graph's outputs, arranged as the step returns them.
    """

    def __init__(self, graph: Graph, out: StepResult):
        self._graph, self._out = graph, out
        #: Each part of the state, and what it is after the step.
        self._next = dict(zip(graph.inputs, jax.tree.leaves(out.state), strict=False))
        self._known: dict[Fact, set[Fact] | None] = {}
        self._causes = self._enough_for(out.done, True) or set()
        #: Selections that change sides only at an end: on which fact, and from which side.
        self._switch: dict[Value, Fact] = {}
        self._old: dict[Value, Value] = {}
        for node in graph.nodes:
            if node.name == "select_n" and len(node.inputs) == 3:
                flag, is_true = graph.flag(node.inputs[0])
                for truth, old in zip((is_true, not is_true), node.inputs[1:], strict=True):
                    if self._is_only_at_end((flag, truth)):
                        self._switch[node.outputs[0]] = flag, truth
                        self._old[node.outputs[0]] = old
        self._stock = {v: graph.producer[v].inputs[1] for v in graph.stock_restarts}
        #: Parts of the state that record the end, and so never change within an episode.
        flags = {
            part: graph.flag(self._within_episode(after)) for part, after in self._next.items()
        }
        self._records = {part: flag for part, flag in flags.items() if self._is_only_at_end(flag)}
        self._reads = self._inputs_of_each()

    def clock_tests(self) -> Changes:
        """Find each test of clocks that ends an episode, with a stand-in that turns it off."""
        graph, reads, clocks = self._graph, self._reads, set(self._next)
        while others := {part for part in clocks if not reads[self._next[part]] <= clocks}:
            clocks -= others
        moving = {part for part in clocks if self._within_episode(self._next[part]) != part}
        return {
            value: partial(_filled, graph.types[value].shape, not is_true)
            for value, is_true in self._causes
            if value in graph.producer and graph.producer[value].name in COMPARISONS
            if reads[value] <= clocks and reads[value] & moving
        }

    def tests_against(self, lengths: Collection[int], time: Any) -> Changes:
        """Find comparisons with an episode's length, each with a stand-in that turns it off.

        This serves where `clock_tests` finds no clock, as when the count is one entry of an array.
        The stand-in acts only if the count equals `time`, or is one behind it.
        """
        graph, found = self._graph, {}
        numbers = {length - early for length in lengths for early in (0, 1)} - {0}
        for value in graph.sources([self._out.done]):
            node = graph.producer.get(value)
            if node and node.name in COMPARISONS and self._reads[value] & self._next.keys():
                for side, bound in enumerate(node.inputs):
                    if graph.number(bound) in numbers:
                        found[value] = partial(_out_of_reach, node, side, time)
        return found

    def restarts(self, limits: Changes, may_restart: bool) -> dict[Value, Value]:
        """Find each selection that begins a new episode, with its input from the old episode."""
        # An end that winds the clock back is a restart, whoever wrote it.
        counted = {part for value in limits for part in self._reads[value] if part in self._next}
        clocks = [self._next[part] for part in counted - self._records.keys()]
        winding = self._graph.sources(clocks, self._stock) - self._stock.keys()
        facts = {self._switch[value] for value in winding & self._switch.keys()}
        # Brax winds it back on the next step, from a record of the end.
        read = self._graph.sources(limits, self._old)
        facts |= {self._records[part] for part in read & self._records.keys()}
        if may_restart and not self._stock and not limits:
            facts.add(self._graph.flag(self._out.done))
        own = {value: self._old[value] for value, fact in self._switch.items() if fact in facts}
        return self._stock | own

    def undoing(self, restart: Value, done: Any) -> Callable[..., Any]:
        """Make a stand-in for a restart that keeps the old episode's value when it is `done`."""
        if restart in self._old:
            index = self._graph.producer[restart].inputs.index(self._old[restart], 1)
            return lambda *inputs: inputs[index]
        # A wrapper may play on past its environment's end, and then that restart must stay.
        return lambda flag, *sides: jax.lax.select_n(flag & ~done, *sides)

    def hides_restart(self, limits: Changes, undone: Mapping[Value, Value]) -> bool:
        """Say whether a restart remains that is no selection, such as a product with `1 - done`.

        The sign is that a limit still changes both its own clock and the observations, even with
        the known restarts `undone`.
        """
        counted = self._graph.sources(limits, undone) & self._next.keys()
        clocks, seen = [self._next[part] for part in counted], self._out.observations
        return all(
            self._graph.sources(jax.tree.leaves(values), undone) & limits.keys()
            for values in (clocks, seen)
        )

    def _is_only_at_end(self, fact: Fact) -> bool:
        return fact in self._causes and self._graph.types[fact[0]].size == 1

    def _within_episode(self, value: Value) -> Value:
        """Look behind any selections that an end switches, unless the value itself marks an end."""
        while value in self._old and self._graph.flag(value) not in self._causes:
            value = self._old[value]
        return value

    def _inputs_of_each(self) -> dict[Value, frozenset[Value]]:
        """Find the inputs on which each value depends while an episode goes on."""
        graph, nothing = self._graph, frozenset[Value]()
        reads = {value: frozenset([value]) for value in graph.inputs}
        reads |= dict.fromkeys([*graph.constants, *self._records], nothing)
        for node in graph.nodes:
            inputs = [self._old[v] for v in node.outputs if v in self._old] or node.inputs
            reads.update(dict.fromkeys(node.outputs, nothing.union(*(reads[v] for v in inputs))))
        return reads

    def _enough_for(self, value: Value, is_true: bool) -> set[Fact] | None:
        """Find the facts of which any one makes `value` equal `is_true`. None if it always does."""
        if (value, is_true) not in self._known:
            found = self._enough_among_inputs(value, is_true)
            self._known[value, is_true] = None if found is None else found | {(value, is_true)}
        return self._known[value, is_true]

    def _enough_among_inputs(self, value: Value, is_true: bool) -> set[Fact] | None:
        graph, node = self._graph, self._graph.producer.get(value)
        if (number := graph.number(value)) is not None:
            return None if bool(number) == is_true else set()
        if node is None:
            return set()
        if graph.is_cast(node) or node.name == "not":
            return self._enough_for(node.inputs[0], is_true != (node.name == "not"))
        if node.name == "select_n" and len(node.inputs) == 3:
            low, high = (self._enough_for(side, is_true) for side in node.inputs[1:])
            down, up = (self._enough_for(node.inputs[0], truth) for truth in (False, True))
            return _any([_all([down, low]), _all([up, high]), _all([low, high])])
        if node.name == ("reduce_or" if is_true else "reduce_and") and graph.types[value].size == 1:
            joined = graph.producer.get(node.inputs[0])
            if joined and joined.name in ("concatenate", "stack"):
                return _any([self._enough_for(part, is_true) for part in joined.inputs])
        if node.name in GATHERINGS | {"or", "and"}:
            each = [self._enough_for(part, is_true) for part in node.inputs]
            return _any(each) if node.name == ("or" if is_true else "and") else _all(each)
        return set()


def _any(each: Sequence[set[Fact] | None]) -> set[Fact] | None:
    known = [facts for facts in each if facts is not None]
    return set().union(*known) if len(known) == len(each) else None


def _all(each: Sequence[set[Fact] | None]) -> set[Fact] | None:
    known = [facts for facts in each if facts is not None]
    return reduce(operator.and_, known) if known else None


def _filled(shape: tuple[int, ...], is_true: bool, *_: Any) -> Any:
    return jnp.full(shape, is_true)


def _out_of_reach(comparison: Node, side: int, time: Any, *inputs: Any) -> Any:
    """Run a comparison with its bound raised, if what it bounds has kept pace with the time."""
    count, kind = inputs[1 - side], jnp.result_type(inputs[side])
    most = jnp.iinfo(kind).max if jnp.issubdtype(kind, jnp.integer) else jnp.inf
    is_time = (count == time) | (count == time - 1)
    bound = jnp.where(is_time, jnp.array(most, kind), inputs[side])
    return comparison.run([count, bound] if side else [bound, count])[0]
