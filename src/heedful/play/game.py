"""A team in its environment, and the bookkeeping of one episode."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from heedful.env import timestep
from heedful.env.base import Environment, World
from heedful.env.targets import GIVEN, JOINT_REWARD, TargetFunction, given_by, is_given
from heedful.env.timestep import TimeStep
from heedful.methods.base import learns_target, overrides
from heedful.team.senders import Links, Senders
from heedful.team.step import Team
from heedful.team.types import TeamState

#: A "score", and the world's "metrics" by name.
Totals = dict[str, Any]


class EpisodeState(NamedTuple):
    """An episode in progress."""

    env_state: Any
    now: TimeStep
    team_state: TeamState
    totals: Totals  # so far
    has_lived: Bool[Array, " agents"]  # slots that have held an agent in this episode
    is_first: Bool[Array, ""]  # of its environment's episodes


@dataclass(frozen=True)
class Game:
    """A team in an environment. Each method here is for one episode, and is traced by JAX."""

    world: Environment
    team: Team
    target_function: TargetFunction | None = None

    def opened(self, env_state: Any, now: TimeStep) -> EpisodeState:
        """Begin an episode with what a reset gave."""
        now = self._completed(env_state, now)
        now = replace(now, joined=jnp.ones_like(now.joined))
        totals = {"score": jnp.zeros(()), "metrics": jax.tree.map(jnp.zeros_like, now.metrics)}
        return EpisodeState(env_state, now, self.team.start(), totals, now.alive, jnp.bool_(True))

    def moved(
        self, episode: EpisodeState, team_state: TeamState, env_state: Any, after: TimeStep
    ) -> EpisodeState:
        """Carry an episode on, with what the team's step and the environment's gave."""
        after = self._completed(env_state, after)
        score = jnp.where(self.team.is_member, self.earned(episode, after), 0).sum()
        totals = jax.tree.map(
            jnp.add, episode.totals, {"score": score, "metrics": dict(after.metrics)}
        )
        has_lived = episode.has_lived | after.alive
        return EpisodeState(env_state, after, team_state, totals, has_lived, episode.is_first)

    def earned(self, episode: EpisodeState, after: TimeStep) -> Float[Array, " agents"]:
        """Give what each agent gets for the step that led to `after`, even if it has left."""
        if self.world.pays_absent_agents:
            return after.reward
        return timestep.earned(after, episode.now.alive, episode.has_lived)

    def target(self, now: TimeStep, after: TimeStep, senders: Senders) -> Links | None:
        """Say which links deserved attention at `now`, by the method's target or the world's.

        A learned target is known only to training, so the world's stands in for it.
        """
        method = self.team.method
        name: Any = method.loss_target
        if learns_target(method):
            name = next(iter(now.targets), None)
        elif name is None:
            name = next(iter(now.targets), JOINT_REWARD if overrides(method, "loss") else None)
        if name is None:
            return None
        if callable(name) or is_given(name):
            matrix = now.targets.get(GIVEN)  # which a run that was opened again lacks
        elif not isinstance(name, str):
            matrix = jnp.asarray(np.array(name) != 0)
        elif name == JOINT_REWARD:
            is_paid = after.reward > 0
            return is_paid[:, None] & senders.gather(is_paid)
        else:
            matrix = now.targets.get(name)
        return None if matrix is None else senders.pick(matrix)

    def _completed(self, env_state: Any, now: TimeStep) -> TimeStep:
        now = timestep.canonical(now)
        if self.target_function is None or not self.world.in_jax:  # a worker has called it then
            return now
        state = cast(World, self.world).unwrapped(env_state)
        given = given_by(self.target_function, now.observation, state, jnp)
        return replace(now, targets={**now.targets, GIVEN: given})
