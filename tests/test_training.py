"""The learner against numbers worked by hand and worlds whose true values are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import (
    LEARNS,
    METHODS,
    QUIET,
    SMALL,
    Clock,
    Gamble,
    Secret,
    Spoils,
    collected,
    converse,
    learner_of,
    lively,
    team_of,
    trained,
    valued,
)

import heedful
from heedful.config.settings import TrainSettings
from heedful.env.arrays import make_key
from heedful.methods.samp import SAMP
from heedful.methods.symbol import Symbol
from heedful.play.game import Game
from heedful.runs import checkpoints
from heedful.team.senders import Senders
from heedful.training import influence_reward, objectives, returns
from heedful.training.collection import rollout_keys
from heedful.training.critics import initial_params
from heedful.training.losses import recomputed
from heedful.xla import products
from heedful.xla.options import compiled


def first_rollout(world, team, length, worlds=1, change=lambda episodes: episodes):
    rollout = compiled(
        lambda params: collected(learner_of(world, team), params, length, worlds, change)
    )
    return jax.device_get(rollout(lively(team))[1].transitions._replace(key=None))


def test_advantages_by_hand():
    yes = np.ones(3, bool)
    found = returns.advantages(
        np.array([1.0, 0, 2]), np.array([1.0, 2, 3]), 4.0, yes, yes, 0.5, 0.5
    )
    # The errors are 1, -0.5 and 1, and each step back weighs the next advantage by 0.25.
    np.testing.assert_allclose(found, [0.9375, -0.25, 1])


def test_policy_losses_by_hand():
    log_ratio, advantage = jnp.log(jnp.array([2, 2, 0.5, 0.5])), jnp.array([1.0, -1, 1, -1])
    np.testing.assert_allclose(
        objectives.PPO(None, TrainSettings()).policy_loss(log_ratio, advantage),
        [-1.2, 2, -0.5, 0.8],
    )
    slope = jax.grad(
        lambda x: objectives.A2C(None, TrainSettings()).policy_loss(x, advantage).sum()
    )(log_ratio)
    np.testing.assert_allclose(slope, -advantage)


def test_team_reward_mixes_in_the_mean_of_those_that_acted():
    mixed = returns.share(jnp.array([4.0, 0, 0]), jnp.array([True, True, False]), 0.5)
    np.testing.assert_allclose(mixed[:2], [3, 1])


def test_a_goal_pays_more_to_the_agent_that_seldom_reaches_it():
    reached = np.array([[0, 0], [0, 1], [0, 1], [0, -1]])[:, None]
    bonus = returns.rarity(reached, np.ones((4, 1, 2), bool), goals=2)[:, 0]
    np.testing.assert_allclose(bonus, [[1, 2], [1, 2**0.5], [1, 2**0.5], [1, 0]], rtol=0.01)


def test_the_next_goal_stays_within_an_episode():
    reached, acts = np.array([-1, 1, -1, 0, -1, 0, -1]), np.array([1, 1, 1, 0, 1, 1, 1], bool)
    np.testing.assert_array_equal(returns.next_goals(reached, acts, acts), [1, 1, -1, -1, 0, 0, -1])


@pytest.mark.parametrize(("ends", "target"), [(False, 1 + 3 * 0.9), (True, 1)])
def test_only_a_truncated_episode_bootstraps_from_its_last_observation(ends, target):
    world = Clock(steps=3, ends=ends)
    rows = first_rollout(world, team_of(world, "il"), length=8)
    values, acts, continues = (
        rows.inputs.observation[:, 0, 0, 0],
        rows.acts[:, 0, 0],
        rows.continues[:, 0, 0],
    )
    np.testing.assert_array_equal(values, [0, 1, 2, 3, 0, 1, 2, 3])
    rewards = rows.reward[:, 0, 0]
    first = returns.advantages(rewards, values, 0.0, acts, continues, 0.9, 0.8)
    assert values[2] + first[2] == pytest.approx(target)

    second = returns.advantages(
        rewards + 1000 * (np.arange(8) > 3), values, 0.0, acts, continues, 0.9, 0.8
    )
    np.testing.assert_array_equal(first[:4], second[:4])


def test_memory_resets_after_a_time_limit():
    values = first_rollout(Clock(), team_of(Clock(), "il", memory="lstm"), length=12).value[:, 0, 0]
    np.testing.assert_array_equal(values[:6], values[6:])


def test_a_separate_critic_learns_the_value_of_each_step():
    world, steps = Clock(steps=3, ends=True), 10_000
    team = team_of(world, "il", critic="separate")
    learner = learner_of(world, team, discount=0.5, steps=steps, learning_rate=0.02)
    state, _ = trained(learner, initial_params(team, 0), steps)
    values = valued(team, state.params, np.arange(3.0).reshape(3, 1, 1))
    np.testing.assert_allclose(state.objective.restore(values[:, 0]), [1.75, 1.5, 1], atol=0.03)
    # The shared head's value is never read, so it stays as it began.
    np.testing.assert_array_equal(
        state.params.network.heads.weight[-1], team.build(0).network.heads.weight[-1]
    )


@pytest.mark.parametrize(("objective", "pay"), [("ppo", 1.0), ("a2c", 1e4)])
def test_a_time_limit_is_not_a_true_end(objective, pay):
    world = Clock(pay=pay, sees_time=False)
    team, steps = team_of(world, "il"), 30_000
    learner = learner_of(
        world, team, discount=0.9, steps=steps, objective=objective, learning_rate=0.02
    )
    state, _ = trained(learner, team.build(0), steps)
    value = state.objective.restore(valued(team, state.params, np.zeros((1, 1, 1))))
    assert value.item() == pytest.approx(10 * pay, rel=0.03)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "random"])
def test_a_recomputed_rollout_equals_the_one_that_was_played(name):
    world, memory = Secret(steps=3), ["gru", "lstm"][METHODS.index(name) % 2]
    team = team_of(world, name, {"noise": 0.3, "delay": 1, "drop": 0.3}, memory=memory)
    learner = learner_of(world, team, rollout=6)

    def ratios(params):
        def rollout(play, key):
            after, rows, *_ = learner.collector.collect(params, play, rollout_keys(key, 6, 4), 0.0)
            again = recomputed(learner.objective, params, play.team_state, rows)[0]
            return after, again.log_prob - rows.log_prob

        play = learner.start(params, np.uint32(0)).episodes
        return jnp.exp(jax.lax.scan(rollout, play, jax.random.split(make_key(0, 0)))[1])

    np.testing.assert_allclose(compiled(ratios)(lively(team)), 1, atol=1e-5)


def test_a_bfloat16_rollout_is_recomputed_alike():
    team = team_of(Secret(), "commnet", memory="gru", width=32)
    learner = learner_of(Secret(), team, precision="bfloat16")

    def gaps(params):
        play, (_, rows, *_) = collected(learner, params, 4, 16)

        def replay(params):
            return recomputed(learner.objective, params, play.team_state, rows)[0].log_prob

        replays = products.with_fast_products(replay, "bfloat16")(params), replay(params)
        return [jnp.abs(each - rows.log_prob).mean() for each in replays]

    narrow, wide = compiled(gaps)(lively(team))
    assert wide > 1e-3 and narrow < wide / 20


@pytest.mark.parametrize("delay", [0, 2])
def test_manipulation_is_paid_to_the_step_that_chose_the_word(delay):
    world, steps = Secret(agents=2, steps=20), 8
    team = team_of(world, Symbol(manipulation_reward=3), {"delay": delay})
    learner, params = learner_of(world, team), lively(team, seed=1)
    params.network.heads.weight[:2] *= 5  # so that each word moves the action

    def measured(params):
        play, (_, rows, *_) = collected(learner, params, steps)

        def listener(is_flipped):
            """Agent 1's chances on each step, had agent 0 chosen its other word on some."""
            words = rows.decision.choice ^ jnp.outer(is_flipped, jnp.array([1, 0]))[:, None]
            changed = rows._replace(decision=rows.decision._replace(choice=words))
            return recomputed(learner.objective, params, play.team_state, changed)[0].policy.probs[
                :, 0, 1
            ]

        chances = jax.vmap(listener)(jnp.eye(steps + 1, steps, dtype=int))
        bonus = influence_reward.measure(team, params, play.team_state, rows)[0]
        return bonus[:, 0, 0], rows.decision.choice[:, 0, 0], chances[-1], chances[:-1]

    bonus, words, real, others = jax.device_get(compiled(measured)(params))
    nats = (real * np.log(real / others)).sum((1, 2))  # whenever the word came to be heard
    heard = words[: steps - 1 - delay]
    rarity = (words[:, None] != heard).mean(1)
    assert (nats * rarity)[: len(heard)].min() > 1e-4
    np.testing.assert_allclose(bonus, 3 * np.minimum(nats, 1) * rarity, atol=1e-5)


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_minibatches_keep_rows_with_their_teams_and_memories(memory):
    team = team_of(Secret(), "samp", {"drop": 0.3}, memory=memory)
    _, summary = trained(learner_of(Secret(), team, learning_rate=0, epochs=2), lively(team), 100)
    assert summary.updates > 2 and abs(summary.terms["approx_kl"]) < 1e-9


def test_worlds_do_not_leak_into_each_other():
    def spoil_first(play):
        return play._replace(
            env_state=(play.env_state[0].at[0].set(7), play.env_state[1].at[0].set(2))
        )

    team = team_of(Secret(), "samp", memory="gru")
    plain, changed = (
        first_rollout(Secret(), team, 9, 3, change) for change in (lambda p: p, spoil_first)
    )
    assert (plain.value[:, 0] != changed.value[:, 0]).any()
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a[:, 1:], b[:, 1:]), plain, changed)


def test_dead_agents_count_for_nothing():
    team = team_of(Secret(), SAMP(target="knows"), memory="gru")

    @compiled
    def outcome(junk):
        learner = learner_of(Secret(dead=True, junk=junk), team, team_reward=0.5)
        state = learner.start(lively(team), np.uint32(0))
        state, summary = learner.run_until(state, np.uint32(50), learner.dynamic_settings)
        return state.params, state.objective, summary

    assert outcome(0.0)[2].non_finite[0] == 0
    for junk in (1e6, np.nan):
        jax.tree.map(np.testing.assert_array_equal, outcome(0.0), outcome(junk))


def test_the_joint_reward_target_marks_pairs_that_were_both_rewarded():
    after = heedful.TimeStep(None, jnp.array([1.0, -1, 2]))
    target = Game(Secret(), team_of(Secret(), "samp")).target(None, after, Senders())
    np.testing.assert_array_equal(target, [[1, 0, 1], [0, 0, 0], [1, 0, 1]])


BY_REWARD = {"method.gradient": False, "train.discount": 0.9, "train.learning_rate": 0.01}


@pytest.mark.parametrize(
    ("method", "settings", "least", "most"),
    [
        ("il", {}, 1.6, 2.4),
        ("samp", {"method.target": "knows", "model.shared": False}, 3.7, 4),
        ("amp", {"train.objective": "a2c", "model.reader": "lstm"}, 3.7, 4),
        ("vain", {"train.optimiser": "muon", "model.shared": False}, 3.7, 4),
        # These two listen first, and so must guess on the first step.
        ("dial", {"method.bits": 2, "method.noise": 0.5}, 3.2, 3.7),
        ("tarmac", {}, 3.2, 3.7),
        # A gate or a word is learnt from the sender's reward. A gate left to chance gets 3.25.
        ("ic3net", {"train.team_reward": 1, "model.critic": "separate"}, 3.7, 4),
        ("symbol", {"train.team_reward": 1, "world.agents": 2} | BY_REWARD, 3.2, 3.7),
    ],
)
def test_talkers_learn_to_pass_a_secret_and_silent_teams_cannot(method, settings, least, most):
    run = heedful.train(Secret, method, steps=60_000, settings=LEARNS | settings, **QUIET)
    assert least <= run.result["score"] <= most
    if method == "samp":
        assert run.result["attention"] == {"precision": 1, "recall": 1}


def test_odd_sizes_train_and_report_their_true_steps():
    one = {"train.worlds": 1, "train.rollout": 1, "train.minibatches": 1}
    run = heedful.train(Secret, steps=9, settings=SMALL | one, **QUIET)
    assert run.result["steps"] == 9
    assert all(np.isfinite(row["value_loss"]) for row in run.log)
    # Eight rows of four worlds, less the one row of each that shows a last observation.
    assert heedful.train(Secret, steps=1, settings=SMALL, **QUIET).result["steps"] == 28
    with pytest.raises(
        heedful.UsageError, match=r"minibatches \(2\) must divide train.worlds \(3\)"
    ):
        heedful.train(Secret, settings=SMALL | {"train.worlds": 3, "model.memory": "gru"})


@pytest.mark.parametrize("what", ["reward", "observation"])
def test_a_nan_stops_training_and_spares_the_last_checkpoint(what, tmp_path):
    settings = SMALL | {"world.what": what, "train.log_every": 32}
    with pytest.raises(heedful.TrainingError, match=f"step 96: an? {what} for agent_0 in world 0"):
        heedful.train(Spoils, "il", steps=500, settings=settings, out=tmp_path, **QUIET)
    last = checkpoints.newest(tmp_path / "checkpoints")
    assert last.steps == 64
    assert all(np.isfinite(array).all() for array in last.arrays.values())


def test_evaluation_does_not_favour_short_episodes():
    result = heedful.train(Gamble, "random", **QUIET).evaluate(episodes=1001)
    long_ones = (result["score"] - 1) / 99 * 1001
    assert result["episodes"] == 1001
    assert long_ones == pytest.approx(round(long_ones))
    assert result["score"] == pytest.approx(50.5, abs=5)


def test_nothing_grows_or_compiles_twice_over_2000_updates(tmp_path, caplog):
    from heedful.config.recipe import Recipe
    from heedful.experiment import run as training

    marks = []
    settings = SMALL | {"train.steps": 2000 * 32, "train.eval_every": 1}
    with jax.log_compiles():
        training.train(
            [
                training.Job(
                    Recipe.named(Secret, "samp", 0).resolved(None, settings), tmp_path, replay=False
                )
            ],
            lambda row: marks.append((len(caplog.records), len(jax.live_arrays()))),
        )
    compilations, arrays = np.array(marks).T
    assert len(marks) == 50 and compilations[0] > 0
    assert compilations[-1] == compilations[0] and arrays[-1] <= arrays[1]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize("model", [{"shared": False}, {"critic": "separate"}])
def test_a_critic_that_does_not_learn_keeps_its_values_as_their_units_move(model):
    world, seen = Secret(pay=50), np.eye(2, dtype="f")[np.array([[0, 1, 1]])]
    team = team_of(world, "commnet", **model)
    learner = learner_of(world, team, learning_rate=0)

    def run(params):
        before = learner.start(params, np.uint32(0))._replace(updates=np.uint32(500))
        after = learner.run_until(before, np.uint32(2000), learner.dynamic_settings)[0]
        values = [s.objective.restore(valued(team, s.params, seen)) for s in (before, after)]
        policies = [converse(team, s.params, seen).policy.probs for s in (before, after)]
        return values, policies, after.objective.deviation

    values, policies, unit = compiled(run)(lively(team))
    assert unit > 5
    np.testing.assert_allclose(*values, atol=1e-3)
    np.testing.assert_array_equal(*policies)
