"""The one training loop: collect a rollout, work out its targets, and descend on minibatches."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

from heedful.config.settings import TrainSettings
from heedful.env.arrays import make_key
from heedful.methods.base import overrides
from heedful.play.game import EpisodeState, Game
from heedful.team.counterfactual import has_words
from heedful.team.network import Params
from heedful.team.types import TeamState
from heedful.training import influence_reward, non_finite, optimisers, returns, rewards
from heedful.training.collection import Collector, rollout_keys
from heedful.training.losses import Sequences, loss
from heedful.training.objectives import OBJECTIVES, Objective, Terms, falling
from heedful.training.scaling import with_statistics
from heedful.training.transitions import Ended, Rollout, Tally, Transition
from heedful.xla import devices, products
from heedful.xla.devices import Devices


class TrainState(NamedTuple):
    """All that training depends on. A checkpoint holds exactly this."""

    params: Params
    optimiser: optax.OptState
    objective: Any  # the objective's own state
    episodes: EpisodeState
    seed: UInt32[Array, ""]
    updates: UInt32[Array, ""]
    steps: UInt32[Array, ""]
    firsts: Ended  # each world's first episode, as far as those have ended


class Summary(NamedTuple):
    """Sums over some updates, for the log."""

    updates: Int[Array, ""]
    tally: Tally
    terms: Terms
    non_finite: Int[Array, "3"]  # from `non_finite.find`
    #: Attention manipulation in the last rollout, as a sum and a count.
    manipulation: Array | None


@dataclass(frozen=True)
class Learner:
    """Trains a game's team, as pure functions of a `TrainState`."""

    game: Game
    settings: TrainSettings
    devices: Devices = field(default_factory=Devices)

    @cached_property
    def objective(self) -> Objective:
        """The learning rule that `train.objective` names."""
        return OBJECTIVES[self.settings.objective](self.game.team, self.settings)

    @cached_property
    def collector(self) -> Collector:
        """What plays the rollouts."""
        return Collector(self.game, self.objective)

    @cached_property
    def optimiser(self) -> optax.GradientTransformation:
        """The optimiser, at a learning rate of 1."""
        return optimisers.optimiser(self.settings)

    @cached_property
    def sequence_length(self) -> int:
        """The steps in a sequence. A team that carries nothing can learn from them in any order."""
        carried = jax.tree.leaves(jax.eval_shape(self.game.team.start))
        return self.settings.rollout if carried else 1

    @property
    def sequences(self) -> int:
        """The number of sequences in a rollout."""
        return self.settings.worlds * self.settings.rollout // self.sequence_length

    @property
    def dynamic_settings(self) -> dict[str, Any]:
        """The settings that are inputs to the compiled code, so one compilation serves them all."""
        floats = {name: value for name, value in self.settings if isinstance(value, float)}
        return jax.tree.map(np.float32, floats | {"steps": self.settings.steps})

    def with_settings(self, dynamic_settings: dict[str, Any]) -> Learner:
        """Give the same learner with those settings, which may be traced."""
        return replace(self, settings=self.settings.model_copy(update=dynamic_settings))

    def keys(self, seed: Array, updates: Array) -> tuple[PRNGKeyArray, PRNGKeyArray]:
        """Make the keys of an update's rollout, and one for the order of its minibatches."""
        play_key, shuffle_key = jax.random.split(make_key(seed, updates + 1))
        keys = rollout_keys(play_key, self.settings.rollout, self.settings.worlds)
        return devices.own_share(keys, axis=2), shuffle_key

    def progress(self, steps: Array) -> Array:
        """Give the share of `train.steps` that so many steps are."""
        return steps / jnp.float32(self.settings.steps)

    def start(
        self, params: Params, seed: UInt32[Array, ""], episodes: EpisodeState | None = None
    ) -> TrainState:
        """Give the state before any update. An environment outside JAX brings its own episodes."""
        if episodes is None:
            keys = jax.random.split(make_key(seed, 0), self.settings.worlds)
            episodes = self.collector.stepper(len(keys)).begin(keys)
        team, now, zero = self.game.team, episodes.now, jnp.uint32(0)
        params = with_statistics(team, params, team.encoding.packed(now.observation), now.alive)
        firsts = Ended(jnp.int32(0), jax.tree.map(lambda _: jnp.zeros(()), episodes.totals))
        states = self.optimiser.init(params), self.objective.start()
        return TrainState(params, *states, episodes, seed, zero, zero, firsts)

    def run_until(
        self, state: TrainState, steps: UInt32[Array, ""], dynamic_settings: dict[str, Any]
    ) -> tuple[TrainState, Summary]:
        """Update until `steps` have been taken in all, or a number is not finite.

        Under `Devices.compiled`, each device plays and learns from its own share of the worlds.
        """
        learner = self.with_settings(dynamic_settings)
        # Jitted so that it is traced once, though used twice.
        update = jax.jit(lambda state: learner.update(state, pause=steps))

        def again(carry: tuple[TrainState, Summary]) -> tuple[TrainState, Summary]:
            state, summary = update(carry[0])
            return state, jax.tree.map(jnp.add, carry[1], summary)

        def unfinished(carry: tuple[TrainState, Summary]) -> Array:
            return (carry[0].steps < steps) & (carry[1].non_finite[0] == non_finite.NOTHING)

        state = state._replace(episodes=devices.own_share(state.episodes))
        nothing = jax.tree.map(jnp.zeros_like, update.eval_shape(state)[1])
        state, summary = jax.lax.while_loop(unfinished, again, (state, nothing))
        return state._replace(episodes=devices.joined(state.episodes)), summary

    def update(self, state: TrainState, pause: Array) -> tuple[TrainState, Summary]:
        """Collect a rollout in a world in JAX, and `learn` from it."""
        keys = self.keys(state.seed, state.updates)[0]
        rollout = self.collector.collect(
            state.params, state.episodes, keys, self.progress(state.steps)
        )
        return self.learn(state, rollout, pause)

    def learn(
        self, state: TrainState, rollout: Rollout, pause: Array
    ) -> tuple[TrainState, Summary]:
        """Make one update. The one that reaches the step `pause` measures more, for the log."""
        team, transitions = self.game.team, rollout.transitions
        tally, flaws = devices.summed((rollout.tally, non_finite.count(team, rollout)))
        steps = state.steps + tally.steps.astype(jnp.uint32)
        intrinsic, manipulation = self._manipulation(state, transitions, is_logged=steps >= pause)
        paid = rewards.with_bonuses(
            self.game, self.settings, transitions, intrinsic, self.progress(state.steps)
        )
        targets, objective = self.objective.targets(state.objective, rollout, paid, state.updates)
        params = self.objective.carried_over(
            state.params, state.objective, objective, state.updates
        )
        params, optimiser, terms = self._fit(
            state._replace(params=params), self._sequences(rollout, targets)
        )
        # Only now, so that the update saw what the rollout saw.
        params = with_statistics(
            team, params, transitions.inputs.observation, transitions.inputs.alive
        )
        state = state._replace(
            params=params,
            optimiser=optimiser,
            objective=objective,
            episodes=rollout.episodes,
            updates=state.updates + 1,
            steps=steps,
            firsts=jax.tree.map(jnp.add, state.firsts, tally.firsts),
        )
        bad = non_finite.find(team, rollout, flaws, terms["gradient_norm"])
        return state, Summary(jnp.int32(1), tally, terms, bad, manipulation)

    def _manipulation(self, state: TrainState, transitions: Transition, is_logged: Array) -> Any:
        """The intrinsic reward, and a sum and a count for the log. Measured only when needed."""
        team = self.game.team
        if not has_words(team):
            return 0.0, None

        def measure() -> tuple[Array, Array]:
            began = state.episodes.team_state
            bonus, totals = influence_reward.measure(team, state.params, began, transitions)
            return bonus, totals * is_logged

        if team.method.intrinsic_weight:
            return measure()
        return jax.lax.cond(
            is_logged, measure, lambda: (jnp.zeros_like(transitions.reward), jnp.zeros(2))
        )

    def _sequences(self, rollout: Rollout, targets: Any) -> Sequences:
        team, transitions, after = self.game.team, rollout.transitions, None
        if transitions.goal is not None:  # the goal head predicts the next one
            goals = returns.next_goals(transitions.goal, transitions.acts, transitions.continues)
            transitions = transitions._replace(goal=goals)
        if overrides(team.method, "losses"):
            after = jax.tree.map(
                lambda seen, last: jnp.concatenate([seen[1:], last[None]]),
                transitions.inputs.observation,
                team.encoding.packed(rollout.episodes.now.observation),
            )
        shape = (self.sequence_length, self.sequences // devices.count())
        whole = Sequences(transitions, targets, after)
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[2:]), whole)

    def _fit(self, state: TrainState, sequences: Sequences) -> tuple[Params, optax.OptState, Terms]:
        settings, progress = self.settings, self.progress(state.steps)
        learning_rate = falling(
            settings.learning_rate, settings.final_learning_rate_share, progress
        )
        size = self.sequences // settings.minibatches // devices.count()

        def loss_of(params: Params, began: TeamState, minibatch: Sequences) -> tuple[Array, Any]:
            total, terms = loss(params, self.objective, began, minibatch, progress)
            # Each device counts for as much as its agents acted.
            acted = minibatch.transitions.acts.sum(dtype=jnp.float32)
            return total * acted, (jax.tree.map(lambda term: term * acted, terms), acted)

        gradient_of = products.with_fast_products(
            jax.grad(loss_of, has_aux=True), settings.precision
        )

        def descend(carry: tuple[Params, Any], index: Array) -> tuple[Any, Terms]:
            params, optimiser = carry
            # Neighbouring sequences come from different worlds, so a slice is as good as a shuffle.
            take = partial(jax.lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size)
            began = jax.tree.map(take, state.episodes.team_state)
            minibatch = jax.tree.map(partial(take, axis=1), sequences)
            gradient, (terms, acted) = devices.summed(gradient_of(params, began, minibatch))
            gradient, terms = jax.tree.map(lambda x: x / jnp.maximum(acted, 1), (gradient, terms))
            direction, optimiser = self.optimiser.update(gradient, optimiser, params)
            params = jax.tree.map(lambda w, d: w + learning_rate * d, params, direction)
            return (params, optimiser), terms | {"gradient_norm": optax.tree.norm(gradient)}

        key = self.keys(state.seed, state.updates)[1]
        order = jnp.argsort(jax.random.bits(key, (settings.epochs, settings.minibatches))).ravel()
        (params, optimiser), terms = jax.lax.scan(descend, (state.params, state.optimiser), order)
        return params, optimiser, jax.tree.map(jnp.mean, terms)
