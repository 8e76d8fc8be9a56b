"""Many worlds played side by side, each restarted when its episode ends.

The row after an episode's end shows its last observation. The team steps on it, because the
critic needs an exchange of messages to value it, but its action is dropped and it has no loss.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from heedful.env.base import Environment, TimeStep, World, select
from heedful.env.targets import GIVEN, JOINT_REWARD, TargetFunction, given_by, is_given
from heedful.team.network import AgentNetwork
from heedful.team.step import Team
from heedful.team.types import Decision, TeamInput, TeamOutput, TeamState
from heedful.xla import hoisting, products

#: A "score", and the world's "metrics" by name.
Totals = dict[str, Any]


class EpisodeState(NamedTuple):
    """Episodes in progress."""

    state: Any
    now: TimeStep
    carry: TeamState
    totals: Totals  # so far
    has_lived: Bool[Array, " agents"]  # slots that have held an agent in this episode
    is_first: Bool[Array, ""]  # of its world's episodes


class Transition(NamedTuple):
    """One step, as the learner needs it."""

    view: TeamInput
    key: PRNGKeyArray
    decision: Decision
    log_prob: Float[Array, "... agents"]
    value: Float[Array, "... agents"]
    reward: Float[Array, "... agents"]  # also of an agent that has left
    acts: Bool[Array, "... agents"]  # false for an empty slot, and on an episode's last row
    continues: Bool[Array, "... agents"]  # the next row's value is this agent's
    target: Bool[Array, "... agents agents"] | None
    goal: Int[Array, "... agents"] | None


class Ended(NamedTuple):
    """Some episodes: their number, and the sum of their totals."""

    episodes: Int[Array, ""]
    totals: Totals


class Finished(NamedTuple):
    """Sums over some rows."""

    steps: Int[Array, ""]
    episodes: Int[Array, ""]
    totals: Totals
    firsts: Ended  # those of the episodes that were their worlds' first


class Rollout(NamedTuple):
    play: EpisodeState  # as it ended
    rows: Transition
    last_value: Float[Array, "worlds agents"]  # of the row that would come next
    finished: Finished


@dataclass(frozen=True)
class Game:
    """A team in a world. `begin`, `respond` and `collect` need a `World`; the rest serve any."""

    world: Environment
    team: Team
    target_function: TargetFunction | None = None
    precision: str = "float32"  # of the products in training

    def begin(self, key: PRNGKeyArray) -> EpisodeState:
        return self.opened(*self._pure.reset(key))

    def opened(self, state: Any, now: TimeStep) -> EpisodeState:
        now = self._shown(state, now)
        now = replace(now, joined=jnp.ones_like(now.joined))
        totals = {"score": jnp.zeros(()), "metrics": jax.tree.map(jnp.zeros_like, now.metrics)}
        return EpisodeState(state, now, self.team.start(), totals, now.alive, jnp.bool_(True))

    def respond(
        self, play: EpisodeState, outcome: TeamOutput, key: PRNGKeyArray
    ) -> tuple[Any, TimeStep]:
        return self._pure.step(play.state, self.world.in_units(outcome.decision.action), key)

    def moved(
        self, play: EpisodeState, carry: TeamState, state: Any, after: TimeStep
    ) -> EpisodeState:
        after = self._shown(state, after)
        totals = jax.tree.map(jnp.add, play.totals, self.tally(play, after))
        return EpisodeState(
            state, after, carry, totals, play.has_lived | after.alive, play.is_first
        )

    def earned(self, play: EpisodeState, after: TimeStep) -> Float[Array, " agents"]:
        """What each agent gets for the step from `play` to `after`, even if it has left."""
        if self.world.pays_absent_agents:
            return after.reward
        has_left = play.has_lived & jnp.isfinite(after.reward)
        return jnp.where(play.now.alive | after.alive | has_left, after.reward, 0)

    def tally(self, play: EpisodeState, after: TimeStep) -> Totals:
        """What that step adds to the team's score and to the metrics."""
        score = jnp.where(self.team.is_member, self.earned(play, after), 0).sum()
        return {"score": score, "metrics": dict(after.metrics)}

    def target(self, now: TimeStep, after: TimeStep) -> Bool[Array, "agents agents"] | None:
        """Who should have attended to whom at `now`: the method's target, or else the world's."""
        method = self.team.method
        name: Any = method.loss_target
        if name is None:
            name = next(iter(now.targets), JOINT_REWARD if method.has_loss else None)
        if callable(name):
            return now.targets[GIVEN]
        if name is not None and not isinstance(name, str):
            return jnp.asarray(np.array(name) != 0)
        if name == JOINT_REWARD:
            return jnp.outer(after.reward > 0, after.reward > 0)
        return None if name is None else now.targets.get(GIVEN if is_given(name) else name)

    def act(
        self, brain: AgentNetwork, play: EpisodeState, keys: PRNGKeyArray
    ) -> tuple[TeamState, TeamOutput]:
        """In a batch of worlds."""
        step: Callable[..., Any] = jax.vmap(partial(self.team.step, mode="train"), (None, 0, 0, 0))
        if self.precision != "float32":
            step = products.with_fast_products(step, self.precision)
        return step(brain, play.carry, jax.vmap(TeamInput.of)(play.now), keys)

    def record(
        self, play: EpisodeState, key: PRNGKeyArray, outcome: TeamOutput, after: TimeStep
    ) -> Transition:
        now = play.now
        same_agent, earned = now.acts & ~after.joined, self.earned(play, after)
        # A reward that is not finite is kept whoever gets it, so that the learner finds it.
        is_paid = ~now.done & (play.has_lived & ~after.joined | ~jnp.isfinite(earned))
        return Transition(
            view=TeamInput.of(now),
            key=key,
            decision=outcome.decision,
            log_prob=outcome.log_prob,
            value=outcome.value,
            reward=jnp.where(is_paid, earned, 0),
            acts=now.acts,
            continues=same_agent & after.alive & ~after.terminated,
            target=self.target(now, after) if self.team.method.has_loss else None,
            goal=after.goals,
        )

    def collect(self, brain: AgentNetwork, play: EpisodeState, keys: PRNGKeyArray) -> Rollout:
        """A row from every world for each of `rollout_keys` but the last."""

        def step(play: EpisodeState, keys: PRNGKeyArray) -> tuple[EpisodeState, Any]:
            carry, outcome = self.act(brain, play, keys[0])
            shown = jax.vmap(self.respond)(play, outcome, keys[1])
            after = jax.vmap(self.moved)(play, carry, *shown)
            row = jax.vmap(self.record)(play, keys[0], outcome, after.now)
            after, finished = restarted(play, after, lambda: jax.vmap(self.begin)(keys[1]))
            return after, (row, finished)

        play, (rows, finished) = hoisting.scan(step, play, keys[:-1])
        return self.closed(brain, play, keys[-1, 0], rows, finished)

    def closed(
        self,
        brain: AgentNetwork,
        play: EpisodeState,
        keys: PRNGKeyArray,
        rows: Transition,
        finished: Finished,
    ) -> Rollout:
        last_value = self.act(brain, play, keys)[1].value
        return Rollout(play, rows, last_value, jax.tree.map(jnp.sum, finished))

    @property
    def _pure(self) -> World:
        assert isinstance(self.world, World)
        return self.world

    def _shown(self, state: Any, now: TimeStep) -> TimeStep:
        now = now.canonical()
        if self.target_function is None or not isinstance(self.world, World):
            return now
        given = given_by(self.target_function, now.observation, self.world.unwrapped(state), jnp)
        return replace(now, targets={**now.targets, GIVEN: given})


def rollout_keys(key: PRNGKeyArray, length: int, worlds: int) -> PRNGKeyArray:
    """[length + 1, the team's or the world's, worlds]"""
    return jax.random.split(key, (length + 1, 2, worlds))


def restarted(
    before: EpisodeState, after: EpisodeState, begin: Callable[[], EpisodeState]
) -> tuple[EpisodeState, Finished]:
    """For a batch: count what a step finished, and begin again where an episode was over."""
    over = before.now.done
    ended = after.now.done & ~over

    def among(which: Array) -> Ended:
        return Ended(
            which.sum(), jax.tree.map(lambda x: jnp.where(which, x, 0).sum(), after.totals)
        )

    finished = Finished((~over).sum(), *among(ended), among(ended & before.is_first))
    after = jax.lax.cond(over.any(), lambda: select(over, begin(), after), lambda: after)
    return after._replace(is_first=before.is_first & ~over), finished
