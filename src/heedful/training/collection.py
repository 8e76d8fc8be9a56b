"""Collects rollouts from many worlds side by side, each restarted when its episode ends."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from heedful.methods.base import learns_target, overrides
from heedful.play.game import EpisodeState, Game
from heedful.play.stepper import Acted, PlayedStep, Stepper
from heedful.team.network import Params
from heedful.training.objectives import Objective
from heedful.training.transitions import Ended, Rollout, Tally, Transition
from heedful.xla import products


def rollout_keys(key: PRNGKeyArray, length: int, worlds: int) -> PRNGKeyArray:
    """Make keys of shape (length + 1, 2, worlds): index 0 is the team's, 1 the environment's."""
    return jax.random.split(key, (length + 1, 2, worlds))


@dataclass(frozen=True)
class Collector:
    """Plays a game as an objective would have it played, and keeps what learning needs."""

    game: Game
    objective: Objective

    def stepper(self, worlds: int) -> Stepper:
        """Make the environments. Its steps take one row of `rollout_keys`, and the progress."""
        return Stepper(self.game, worlds, self._act, self._record, restarts=True)

    def collect(
        self, params: Params, episodes: EpisodeState, keys: PRNGKeyArray, progress: Array
    ) -> Rollout:
        """Play a whole rollout inside compiled code, which only a world in JAX allows."""
        stepper = self.stepper(keys.shape[-1])

        def step(episodes: EpisodeState, keys: PRNGKeyArray) -> tuple[EpisodeState, Any]:
            episodes, (transition, tally) = stepper.step(params, episodes, True, keys, progress)
            return episodes, (transition, jax.tree.map(jnp.sum, tally))

        episodes, steps = jax.lax.scan(step, episodes, keys[:-1])
        return self.closed(params, episodes, keys, progress, *steps)

    def closed(
        self,
        params: Params,
        episodes: EpisodeState,
        keys: PRNGKeyArray,
        progress: Array,
        transitions: Transition,
        tally: Tally,
    ) -> Rollout:
        """Make a rollout of a stepper's stacked steps, and the episodes as they then stand."""
        last_value = self._act(params, episodes, keys[-1], progress).value
        assert last_value is not None
        transitions = transitions._replace(key=keys[:-1, 0])
        return Rollout(episodes, transitions, last_value, jax.tree.map(jnp.sum, tally))

    def _act(
        self, params: Params, episodes: EpisodeState, keys: PRNGKeyArray, progress: Array
    ) -> Acted:
        objective = self.objective
        explore = partial(objective.explore, progress=progress)
        step: Any = jax.vmap(partial(objective.step, explore=explore), (None, 0, 0, 0))
        if objective.settings.precision != "float32":
            step = products.with_fast_products(step, objective.settings.precision)
        inputs = jax.vmap(self.game.team.inputs)(episodes.now)
        team_state, output, value = step(params, episodes.team_state, inputs, keys[0])
        # Each array that leaves compiled code costs time, and the update recomputes these.
        output = output._replace(talk=None, observation=None)
        return Acted(keys[0], keys[1], team_state, output, value)

    def _record(self, params: Params, played: PlayedStep) -> tuple[Transition, Tally]:
        game, team, output = self.game, self.game.team, played.output
        before, now, after = played.before, played.before.now, played.after.now
        earned = game.earned(before, after)
        has_target = overrides(team.method, "loss") and not learns_target(team.method)
        # A reward that is not finite is kept whoever gets it, so that the learner finds it.
        is_paid = ~now.done & (before.has_lived & ~after.joined | ~jnp.isfinite(earned))
        assert played.value is not None
        transition = Transition(
            inputs=team.inputs(now)._replace(observation=team.encoding.packed(now.observation)),
            key=jnp.zeros(()),  # `closed` adds the keys, which NumPy could not stack
            decision=output.decision,
            log_prob=output.log_prob,
            value=played.value,
            reward=jnp.where(is_paid, earned, 0),
            acts=now.acts,
            continues=now.acts & ~after.joined & after.alive & ~after.terminated,
            target=game.target(now, after, output.senders) if has_target else None,
            goal=after.goals,
        )

        def ended_if(condition: Array) -> Ended:
            totals = jax.tree.map(lambda x: jnp.where(condition, x, 0), played.after.totals)
            return Ended(condition.astype(int), totals)

        ends = after.done & ~now.done
        tally = Tally((~now.done).astype(int), ended_if(ends), ended_if(ends & before.is_first))
        return transition, tally
