"""Users' worlds in JAX, and what the learner makes of any world's readings and rewards."""

from dataclasses import asdict, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import Secret, collected, learner_of, lively, team_of

import heedful
from heedful import Spec, TimeStep, UsageError, World
from heedful.config.recipe import Recipe
from heedful.env.arrays import make_key
from heedful.experiment import build
from heedful.team.normalisation import Normaliser
from heedful.team.parts import Part
from heedful.training import non_finite
from heedful.training.rewards import shared

KEY = make_key(0, 0)


class Pair(World):
    """Two agents see the time, for four steps. Only a step gives the fields in `more`."""

    spec = Spec(agents=2, observation_size=1, actions=2, max_steps=4)

    def reset(self, key):
        return 0, TimeStep(jnp.zeros((2, 1)), 0.0)

    def step(self, time, actions, key):
        now = TimeStep(jnp.full((2, 1), time + 1.0), 0.0, truncated=time + 1 >= 4)
        return time + 1, replace(now, **self.more(time + 1, key))

    def more(self, time, key):
        return {}


def pair(**members):
    return type("Pair", (Pair,), members)


def giving(**fields):
    return pair(more=lambda self, time, key: fields)


def checked(factory):
    return build.world_of(Recipe.named(factory, "il", 0).resolved(None, {}))


def episode(world):
    """The last state, and each step's time step."""

    def step(state, key):
        return world.step(state, jnp.zeros(2, int), key)

    return jax.jit(lambda: jax.lax.scan(step, world.reset(KEY)[0], jax.random.split(KEY, 4)))()


def test_fields_that_only_a_step_gives_are_known_from_the_start():
    factory = giving(
        alive=jnp.array([1, 0]), joined=jnp.array([0, 1]), action_mask=jnp.eye(2), metrics={"n": 1}
    )
    world = checked(factory)
    assert world.agent_layout.info_keys == ("alive", "joined", "action_mask")
    first = world.reset(KEY)[1]
    assert first.alive.all() and not first.joined.any() and first.action_mask.all()
    assert first.metrics == {"n": 0}
    assert heedful.parallel_env(factory).reset()[1]["agent_1"]["action_mask"].tolist() == [1, 1]
    assert checked(Pair).agent_layout.info_keys == ()


def test_its_keys_serve_any_sampler():
    world = checked(pair(more=lambda self, time, key: {"reward": jax.random.poisson(key, 100)}))
    rewards = episode(world)[1].reward
    assert len(set(rewards.tolist())) > 1 and (abs(rewards - 100) < 50).all()


def test_a_state_may_change_its_types_and_loses_nothing():
    def reset(self, key):
        return {"at": 0, "before": 0, "fuel": 0.5, "key": jax.random.key(0)}, Pair().reset(key)[1]

    def step(self, state, actions, key):
        after = {"at": state["at"] + 0.25, "before": state["at"], "fuel": 1, "key": key}
        return after, TimeStep(jnp.zeros((2, 1)), state["fuel"])

    state, steps = episode(checked(pair(reset=reset, step=step)))
    assert (state["at"], state["before"], steps.reward.tolist()) == (1, 0.75, [0.5, 1, 1, 1])


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (giving(observation=jnp.zeros(2)), r"observation of shape \(2,\).*must be \(2, 1\)"),
        (giving(reward=jnp.zeros((2, 1))), r"reward of shape \(2, 1\)"),
        (giving(reward=None), "step gives None for reward"),
        (giving(terminated=jnp.zeros(2)), "terminated of shape .* must be one value"),
        (giving(metrics={"n": jnp.zeros(2)}), "metric 'n' of shape"),
        (giving(distances=jnp.eye(2)), "distances from both reset and step"),
        (pair(more=lambda self, time, key: time > 1 or {}), r"traced.*test_own_worlds.py, line"),
        (pair(step=lambda self, time, actions, key: time), r"must return \(state, TimeStep\)"),
        (pair(step=lambda self, time, actions, key: ([], self.reset(key)[1])), "the same shapes"),
        (pair(spec=lambda self: Pair.spec), "spec must be a heedful.Spec"),
        (pair(spec=property(lambda self: Spec(2, (1,), 2, 4))), "observation_size must be a whole"),
    ],
)
def test_an_ordinary_mistake_gets_one_line(factory, message):
    with pytest.raises(UsageError, match=message) as caught:
        _ = checked(factory).agent_layout
    assert "\n" not in str(caught.value)


def test_a_tuple_of_rows_is_not_taken_for_an_observations_parts():
    def reset(self, key):
        return 0, TimeStep((jnp.array([1, 2]), jnp.array([3, 4])), 0.0)

    square = pair(spec=Spec(2, 2, 2, 4), reset=reset, step=lambda self, *given: self.reset(None))
    assert checked(square).reset(KEY)[1].observation.tolist() == [[1, 2], [3, 4]]


def test_sizes_may_be_computed_with_numpy():
    assert repr(asdict(Spec(np.int64(2), np.prod([1]), 2, 4.0))) == repr(asdict(Pair.spec))


def rolled_out(world, team, **train):
    learner = learner_of(world, team, worlds=1, rollout=10, minibatches=1, **train)

    def run(params):
        rollout = collected(learner, params, 10)[1]
        return rollout.tally.ended, shared(learner.game, learner.settings, rollout.transitions)[
            :, 0
        ]

    return jax.jit(run)(lively(team))


def test_a_late_reward_is_scored_and_is_credited_to_the_last_action():
    def more(self, time, key):
        """Agent 1 leaves on the second step, and is paid 100 on the fourth."""
        return {"alive": jnp.array([True, time < 2]), "reward": jnp.array([1, 100 * (time == 4)])}

    world = checked(pair(more=more))
    finished, rewards = rolled_out(world, team_of(world, "il"), discount=0.5)
    assert (finished.episodes, finished.totals["score"]) == (2, 2 * 104)
    assert rewards.T.tolist() == [[1, 1, 1, 1, 0] * 2, [0, 25, 0, 0, 0] * 2]


def test_only_the_team_makes_the_score_and_shares_rewards():
    class Trio(Pair):
        spec = replace(Pair.spec, agents=3)

        def reset(self, key):
            return 0, TimeStep(jnp.zeros((3, 1)), 0.0)

        def more(self, time, key):
            return {"observation": jnp.zeros((3, 1)), "reward": jnp.array([1, -50, 3])}

    recipe = Recipe.named(Trio, "il", 0).resolved(None, {"train.team": "agent_[02]"})
    game = build.game_of(recipe)
    finished, rewards = rolled_out(game.world, game.team, team_reward=1)
    assert finished.totals["score"] == 2 * 4 * (1 + 3) and rewards[0].tolist() == [2, -50, 2]


def test_a_slot_that_never_held_an_agent_earns_nothing_through_pettingzoo():
    env = heedful.parallel_env(Secret, dead=True, junk=7)
    env.reset()
    assert env.step(dict.fromkeys(env.agents, 0))[1]["agent_1"] == 0


def test_one_infinite_reading_stops_training_though_the_scaling_would_clip_it():
    def more(self, time, key):
        return {"observation": jnp.array([[0], [jnp.where(time == 2, jnp.inf, 0)]])}

    world = checked(pair(more=more))
    team = team_of(world, "il", scaling=True)
    learner = learner_of(world, team, worlds=1, rollout=4, minibatches=1)
    update = jax.jit(
        lambda params: learner.update(learner.start(params, np.uint32(0)), 0)[1].non_finite
    )
    assert (
        non_finite.described(update(team.build(0)).tolist(), "ab")
        == "an observation for b in world 0"
    )


@jax.jit
def standardised(batches, readings):
    """Some readings of one value, under a scaling that has seen `batches`."""

    def include(scaling, batch):
        return scaling.including(batch[:, None, None], jnp.ones((len(batch), 1), bool)), None

    scaling = jax.lax.scan(include, Normaliser.blank(1, 1), batches)[0]
    part = Part(0, "", 0, (1,), "vector", False)
    return jax.vmap(lambda reading: scaling.standardise(part, reading[None], 0)[0])(readings)


def bits():
    return np.random.default_rng(0).integers(2, size=(10, 500)).astype("f")


@pytest.mark.parametrize("offset", [0, 1e5, 5e6])
def test_a_value_far_from_zero_keeps_its_spread(offset):
    low, high = standardised(bits() + offset, np.float32([0, 1]) + offset)
    assert high - low == pytest.approx(2, rel=0.2) and abs(low) < 2.5


@pytest.mark.parametrize("wild", [1e4, -1e12, np.finfo("f").max])
@pytest.mark.parametrize("where", [np.s_[0, 0], np.s_[5, 9], np.s_[:, ::50]])
def test_rare_wild_readings_do_not_blind_an_agent(wild, where):
    batches = bits()
    batches[where] = wild
    np.testing.assert_allclose(standardised(batches, np.float32([0, 1])), [-1, 1], atol=0.05)


def test_rare_large_readings_are_told_apart_where_nothing_else_varies():
    batches = np.zeros((10, 500), "f")
    batches[:, 1::25] = np.random.default_rng(0).uniform(300, 500, (10, 20))
    readings = np.float32([300, 500])
    expected = (readings - batches.mean()) / batches.std()
    np.testing.assert_allclose(standardised(batches, readings), expected, rtol=0.01)
