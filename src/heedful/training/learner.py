"""One update, and a compiled stretch of them."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

from heedful.config.settings import TrainSettings
from heedful.env.base import Tree, make_key
from heedful.play.game import Ended, EpisodeState, Finished, Game, Rollout, Transition, rollout_keys
from heedful.team.counterfactual import has_words
from heedful.team.network import AgentNetwork
from heedful.team.normalisation import Moments, Normaliser
from heedful.training import influence_reward, optimisers, returns
from heedful.training.objectives import Batch, loss
from heedful.xla import products

FAULTS = ("a reward", "an observation", "the gradient")
WORLDS = "worlds"


class TrainState(NamedTuple):
    """All that training depends on. A checkpoint holds exactly this."""

    brain: AgentNetwork
    optimiser: optax.OptState
    scale: Moments
    play: EpisodeState
    seed: UInt32[Array, ""]
    updates: UInt32[Array, ""]
    steps: UInt32[Array, ""]
    firsts: Ended  # each world's first episode, as far as those have ended


class Summary(NamedTuple):
    """Sums over some updates."""

    updates: Int[Array, ""]
    finished: Finished
    terms: dict[str, Array]
    #: If a number was not finite: 1 + an index into FAULTS, then the world and the agent.
    fault: Int[Array, "3"]
    #: Attention manipulation in the last rollout, as a sum and a count.
    manipulation: Array | None


@dataclass(frozen=True)
class Learner:
    game: Game
    settings: TrainSettings
    devices: int = 1
    is_built_in: bool = False

    @property
    def identity(self) -> str | None:
        """All that its compiled code depends on, unless some of that is a user's own code."""
        fixed = {name: value for name, value in self.settings if name not in self.dynamic_settings}
        return (
            repr((self.game, fixed)) if self.is_built_in and jax.local_device_count() == 1 else None
        )

    @cached_property
    def replicated_sharding(self) -> NamedSharding | None:
        """A copy on each device, if there are several. Only the work on worlds is shared out."""
        mesh = Mesh(np.array(jax.local_devices()[: self.devices]), (WORLDS,))
        return NamedSharding(mesh, PartitionSpec()) if self.devices > 1 else None

    @cached_property
    def optimiser(self) -> optax.GradientTransformation:
        return optimisers.optimiser(self.settings)

    @cached_property
    def sequence_length(self) -> int:
        """A team that carries nothing between steps can learn from its rows in any order."""
        carries = jax.tree.leaves(jax.eval_shape(self.game.team.start))
        return self.settings.rollout if carries else 1

    @property
    def sequences(self) -> int:
        return self.settings.worlds * self.settings.rollout // self.sequence_length

    def start(
        self, brain: AgentNetwork, seed: UInt32[Array, ""], play: EpisodeState | None = None
    ) -> TrainState:
        keys = jax.random.split(make_key(seed, 0), self.settings.worlds)
        play, zero = play or jax.vmap(self.game.begin)(keys), jnp.uint32(0)
        brain, scale = self._rescaled(brain, play.now), Moments(jnp.float32(0), jnp.float32(1))
        firsts = Ended(jnp.int32(0), jax.tree.map(lambda _: jnp.zeros(()), play.totals))
        return TrainState(brain, self.optimiser.init(brain), scale, play, seed, zero, zero, firsts)

    @property
    def dynamic_settings(self) -> dict[str, Any]:
        """Settings passed in to the compiled code, so that one compilation serves them all."""
        floats = {name: value for name, value in self.settings if isinstance(value, float)}
        return jax.tree.map(np.float32, floats | {"steps": self.settings.steps})

    def with_settings(self, dynamic_settings: dict[str, Any]) -> "Learner":
        return replace(self, settings=self.settings.model_copy(update=dynamic_settings))

    def keys(self, seed: Array, updates: Array) -> tuple[PRNGKeyArray, PRNGKeyArray]:
        """For an update's rollout, and for the order of its minibatches."""
        play_key, shuffle_key = jax.random.split(make_key(seed, updates + 1))
        return rollout_keys(play_key, self.settings.rollout, self.settings.worlds), shuffle_key

    def run_until(
        self, state: TrainState, steps: UInt32[Array, ""], dynamic_settings: dict[str, Any]
    ) -> tuple[TrainState, Summary]:
        """Update until `steps` have been taken in all, or a number is not finite."""
        learner = self.with_settings(dynamic_settings)
        # Jitted so that it is traced once, though used twice.
        update = jax.jit(lambda state: learner.update(state, pause=steps))

        def again(carry: tuple[TrainState, Summary]) -> tuple[TrainState, Summary]:
            state, summary = update(carry[0])
            return state, jax.tree.map(jnp.add, carry[1], summary)

        def unfinished(carry: tuple[TrainState, Summary]) -> Array:
            return (carry[0].steps < steps) & (carry[1].fault[0] == 0)

        nothing = jax.tree.map(jnp.zeros_like, update.eval_shape(state)[1])
        return jax.lax.while_loop(unfinished, again, (state, nothing))

    def update(self, state: TrainState, pause: Array) -> tuple[TrainState, Summary]:
        keys = self.keys(state.seed, state.updates)[0]
        return self.learn(state, self._collect(state.brain, state.play, keys), pause)

    def learn(
        self, state: TrainState, rollout: Rollout, pause: Array
    ) -> tuple[TrainState, Summary]:
        play, rows, last_value, finished = rollout
        steps = state.steps + finished.steps.astype(jnp.uint32)
        bonus, measured = self._manipulation(state, rows, is_logged=steps >= pause)
        batch, scale = self._prepare(state, rows, last_value, bonus)
        brain, optimiser, terms = self._fit(state, batch, self.keys(state.seed, state.updates)[1])
        brain = self._rescaled(brain, rows.view)  # only now, so the replay saw what the rollout saw
        # An observation that is not finite spoils the gradient, unless the scaling clips it.
        numbers = [terms["gradient_norm"], rows.reward, play.now.observation]
        numbers += [] if brain.scaling is None else [rows.view.observation]
        is_sound = jnp.stack([jnp.isfinite(each).all() for each in numbers]).all()
        fault = jax.lax.cond(is_sound, lambda: jnp.zeros(3, int), lambda: _find_fault(rows, play))
        firsts, updates = jax.tree.map(jnp.add, state.firsts, finished.firsts), state.updates + 1
        state = TrainState(brain, optimiser, scale, play, state.seed, updates, steps, firsts)
        return state, Summary(jnp.int32(1), finished, terms, fault, measured)

    def _collect(self, brain: AgentNetwork, play: EpisodeState, keys: PRNGKeyArray) -> Rollout:
        if self.replicated_sharding is None:
            return self.game.collect(brain, play, keys)

        def share(*arguments: Any) -> Rollout:
            rollout = self.game.collect(*arguments)
            return rollout._replace(finished=jax.lax.psum(rollout.finished, WORLDS))

        whole, along = PartitionSpec(), [PartitionSpec(*[None] * axis, WORLDS) for axis in range(3)]
        return jax.shard_map(
            share,
            mesh=self.replicated_sharding.mesh,
            in_specs=(whole, along[0], along[2]),
            out_specs=Rollout._make([along[0], along[1], along[0], whole]),
            check_vma=False,
        )(brain, play, keys)

    def _shared_out(self, tree: Tree, axis: int) -> Tree:
        if self.replicated_sharding is None:
            return tree
        along = NamedSharding(self.replicated_sharding.mesh, PartitionSpec(*[None] * axis, WORLDS))
        return jax.lax.with_sharding_constraint(tree, along)

    def _manipulation(
        self, state: TrainState, rows: Transition, is_logged: Array
    ) -> tuple[Any, Any]:
        """The intrinsic reward, and a sum and a count for the log. Measured only when needed."""
        team = self.game.team
        if not has_words(team):
            return 0.0, None

        def measure() -> tuple[Array, Array]:
            bonus, totals = influence_reward.measure(team, state.brain, state.play.carry, rows)
            return bonus, totals * is_logged

        if team.method.intrinsic_weight:
            return measure()
        return jax.lax.cond(is_logged, measure, lambda: (jnp.zeros_like(rows.reward), jnp.zeros(2)))

    def _prepare(
        self, state: TrainState, rows: Transition, last_value: Array, bonus: Any
    ) -> tuple[Batch, Moments]:
        settings, scale = self.settings, state.scale
        if rows.goal is not None:
            goals = len(self.game.team.spec.goals)
            bonus += settings.goal_bonus * returns.rarity(rows.goal, rows.acts, goals)
        rewards = self._rewards(rows)
        # Bonuses fade out, so that the world's reward has the last word.
        rewards += bonus * jnp.maximum(1 - self._progress(state) / settings.bonus_until, 0)
        values, last_value = scale.restore(rows.value), scale.restore(last_value)
        flags = rows.acts, rows.continues
        advantages = returns.advantages(
            rewards, values, last_value, *flags, settings.discount, settings.gae_lambda
        )
        targets = values + advantages
        if settings.normalise:
            rate = jnp.maximum(1 / (state.updates + 2), 0.01) * rows.acts.any()
            scale = scale.towards(Moments.of(targets, rows.acts), rate)
            advantages = Moments.of(advantages, rows.acts).standardise(advantages)
        if rows.goal is not None:
            rows = rows._replace(goal=returns.next_goals(rows.goal, *flags))
        return Batch(state.play.carry, rows, advantages, scale.standardise(targets)), scale

    def _rewards(self, rows: Transition) -> Array:
        """What each agent learns from: its own rewards, mixed with those of its side."""
        settings, team, rewards = self.settings, self.game.team, rows.reward
        shown = self.game.world.preview
        if np.ndim(shown.alive) or shown.leaving is not None:  # so agents can leave
            rewards = returns.with_late_rewards(rewards, rows.acts, settings.discount)
        shared = [
            returns.share(jnp.where(side, rewards, 0), rows.acts & side, settings.team_reward)
            for side in team.sides[:, None, None]
        ]
        return jnp.where(team.is_member[None, None], shared[0], shared[-1])

    def _rescaled(self, brain: AgentNetwork, seen: Any) -> AgentNetwork:
        team, scaling = self.game.team, brain.scaling
        if scaling is None:
            return brain
        if team.has_weights_by_side:
            counted = jax.vmap(lambda side: seen.alive & jnp.broadcast_to(side, seen.alive.shape))
            scaling = jax.vmap(Normaliser.including, (0, None, 0))(
                scaling, seen.observation, counted(team.sides)
            )
        else:
            scaling = scaling.including(seen.observation, seen.alive)
        return eqx.tree_at(lambda brain: brain.scaling, brain, scaling)

    def _progress(self, state: TrainState) -> Array:
        return state.steps / jnp.float32(self.settings.steps)

    def _fit(
        self, state: TrainState, batch: Batch, key: PRNGKeyArray
    ) -> tuple[AgentNetwork, optax.OptState, dict[str, Array]]:
        settings, progress = self.settings, self._progress(state)
        learning_rate = _falling(
            settings.learning_rate, settings.final_learning_rate_share, progress
        )
        explored = jnp.minimum(progress / settings.entropy_until, 1)
        entropy_weight = _falling(
            settings.entropy_weight, settings.final_entropy_weight_share, explored
        )
        shape = (self.sequence_length, self.sequences)
        series = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[2:]), batch[1:])
        size = self.sequences // settings.minibatches

        slope = jax.grad(
            lambda brain, batch: loss(brain, self.game.team, batch, settings, entropy_weight),
            has_aux=True,
        )
        slope = products.with_fast_products(slope, self.game.precision)

        def descend(carry: tuple[AgentNetwork, Any], index: Array) -> tuple[Any, dict[str, Array]]:
            brain, optimiser = carry
            # Neighbouring sequences come from different worlds, so a slice is as good as a shuffle.
            take = partial(jax.lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size)
            minibatch = Batch(
                self._shared_out(jax.tree.map(take, batch.carry), axis=0),
                *self._shared_out(jax.tree.map(partial(take, axis=1), series), axis=1),
            )
            gradient, terms = slope(brain, minibatch)
            direction, optimiser = self.optimiser.update(gradient, optimiser, brain)
            brain = jax.tree.map(lambda w, d: w + learning_rate * d, brain, direction)
            return (brain, optimiser), terms | {"gradient_norm": optax.tree.norm(gradient)}

        order = jnp.argsort(jax.random.bits(key, (settings.epochs, settings.minibatches))).ravel()
        (brain, optimiser), terms = jax.lax.scan(descend, (state.brain, state.optimiser), order)
        return brain, optimiser, jax.tree.map(jnp.mean, terms)


def _falling(start: float, final_share: float, progress: Array) -> Array:
    return start * (1 + (final_share - 1) * progress)


def _find_fault(rows: Transition, play: EpisodeState) -> Int[Array, "3"]:
    """The earliest bad number that the world gave, or else the gradient."""
    seen = jnp.concatenate([rows.view.observation, play.now.observation[None]])
    rewards = jnp.concatenate([jnp.zeros_like(rows.reward[:1]), rows.reward])
    bad = jnp.stack([~jnp.isfinite(rewards), ~jnp.isfinite(seen).all(-1)], axis=1)
    _, kind, world, agent = jnp.unravel_index(bad.argmax(), bad.shape)
    return jnp.stack([1 + jnp.where(bad.any(), kind, 2), world, agent])
