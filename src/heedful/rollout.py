"""Many worlds played side by side, each restarted when its episode ends.

The row after an episode's end shows its last observation. The team steps on it, because the
critic needs an exchange of messages to value it, but its action is dropped and it has no loss.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from heedful.brain import Brain
from heedful.core import TimeStep, World, select
from heedful.team import Carry, Decision, Outcome, Team, View

JOINT_REWARD = "joint_reward"


class Play(NamedTuple):
    """Episodes in progress."""

    state: Any
    now: TimeStep
    carry: Carry
    totals: dict[str, Array]  # the score and the metrics so far


class Row(NamedTuple):
    """One step, as the learner needs it."""

    view: View
    key: PRNGKeyArray
    decision: Decision
    log_prob: Float[Array, "... agents"]
    value: Float[Array, "... agents"]
    reward: Float[Array, "... agents"]
    acts: Bool[Array, "... agents"]  # false for an empty slot, and on an episode's last row
    continues: Bool[Array, "... agents"]  # the next row's value is this agent's
    target: Bool[Array, "... agents agents"] | None
    goal: Int[Array, "... agents"] | None


class Finished(NamedTuple):
    """Sums over some rows."""

    steps: Int[Array, ""]
    episodes: Int[Array, ""]
    totals: dict[str, Array]


@dataclass(frozen=True)
class Game:
    """A team in a world. Every method but `collect` is for a single instance."""

    world: World
    team: Team

    def begin(self, key: PRNGKeyArray) -> Play:
        state, now = self.world.reset(key)
        now = now.canonical()
        now = replace(now, joined=jnp.ones_like(now.joined))
        return Play(state, now, self.team.start(), jax.tree.map(jnp.zeros_like, now.tally(now)))

    def advance(self, play: Play, carry: Carry, outcome: Outcome, key: PRNGKeyArray) -> Play:
        state, after = self.world.step(play.state, outcome.decision.action, key)
        after = after.canonical()
        totals = jax.tree.map(jnp.add, play.totals, after.tally(play.now))
        return Play(state, after, carry, totals)

    def target(self, now: TimeStep, after: TimeStep) -> Bool[Array, "agents agents"] | None:
        """Who should have attended to whom at `now`: the method's target, or else the world's."""
        name = self.team.method.target_name or next(iter(now.targets), None)
        if name == JOINT_REWARD:
            return jnp.outer(after.reward > 0, after.reward > 0)
        return None if name is None else now.targets[name]

    def collect(
        self, brain: Brain, play: Play, key: PRNGKeyArray, length: int
    ) -> tuple[Play, Row, Float[Array, "worlds agents"], Finished]:
        """`length` rows from every world, and the value of the row that would come next."""

        def step(play: Play, keys: PRNGKeyArray) -> tuple[Play, Any]:
            over = play.now.done
            after, row = jax.vmap(self._row, (None, 0, 0, 0))(brain, play, keys[0], keys[1])
            ended = after.now.done & ~over
            totals = jax.tree.map(lambda x: jnp.where(ended, x, 0).sum(), after.totals)
            after = jax.lax.cond(
                over.any(),
                lambda: select(over, jax.vmap(self.begin)(keys[1]), after),
                lambda: after,
            )
            return after, (row, Finished((~over).sum(), ended.sum(), totals))

        def value(play: Play, key: PRNGKeyArray) -> Array:
            return self.team.step(brain, play.carry, View.of(play.now), key, "train")[1].value

        keys = jax.random.split(key, (length + 1, 2, len(play.now.reward)))
        play, (rows, finished) = jax.lax.scan(step, play, keys[:-1])
        return play, rows, jax.vmap(value)(play, keys[-1, 0]), jax.tree.map(jnp.sum, finished)

    def _row(
        self, brain: Brain, play: Play, team_key: PRNGKeyArray, world_key: PRNGKeyArray
    ) -> tuple[Play, Row]:
        now, view = play.now, View.of(play.now)
        carry, outcome = self.team.step(brain, play.carry, view, team_key, "train")
        play = self.advance(play, carry, outcome, world_key)
        acts = now.alive & ~now.done
        same_agent = acts & ~play.now.joined
        return play, Row(
            view=view,
            key=team_key,
            decision=outcome.decision,
            log_prob=outcome.log_prob,
            value=outcome.value,
            reward=jnp.where(same_agent, play.now.reward, 0),
            acts=acts,
            continues=same_agent & play.now.alive & ~play.now.terminated,
            target=self.target(now, play.now) if self.team.method.target_name else None,
            goal=play.now.goals,
        )
