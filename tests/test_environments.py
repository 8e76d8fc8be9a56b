"""PettingZoo environments, through worker processes."""

import json
import os
import signal
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
import zoo
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.utils import parallel_to_aec
from probes import LEARNS, QUIET, SMALL, weights
from scipy import stats

import heedful
from heedful.config.recipe import Recipe
from heedful.env.arrays import make_key
from heedful.env.spaces import Space
from heedful.experiment import build
from heedful.processes import waiting
from heedful.team.distributions import Compound
from heedful.training.drivers import PoolDriver

ZOO = zoo.__file__


def hosted(env):
    return closing(build.world_of(Recipe.named(env, "il", 0).resolved(None, {})))


def rollout(env, length, method="il"):
    """The first world's rows, as the learner gets them."""
    settings = SMALL | {"train.rollout": length, "train.worlds": 2}
    learner = build.learner_of(Recipe.named(env, method, 0).resolved(None, settings))
    with closing(learner.game.world):
        driver = PoolDriver(learner)
        rows = driver.collect(driver.begin(learner.game.team.build(0), 0, None))[0]
    return jax.tree.map(lambda x: x[:, 0], rows._replace(key=None))


def test_row_i_is_agent_i_and_each_step_keeps_its_own_values():
    rows = rollout(zoo.Dozen, 5)
    np.testing.assert_array_equal(rows.inputs.observation[..., 0], np.tile(np.arange(12), (5, 1)))
    np.testing.assert_array_equal(rows.inputs.observation[:, 11, 1], np.arange(5))
    np.testing.assert_array_equal(rows.reward[0], np.arange(12))


def test_agents_leave_and_join():
    rows = rollout(zoo.Shifts, 9)

    def when(flags):
        return [np.flatnonzero(column).tolist() for column in flags.T]

    assert when(rows.acts) == [[0, 1, 8], [3, 4, 5, 6], [0, 1, 2, 3, 4, 8], [*range(7), 8]]
    assert when(rows.reward) == when(rows.acts)
    # Of the agents' last steps, only that of the one that was cut short looks at what follows.
    assert when(rows.acts & ~rows.continues) == [[1], [6], [], [6]]
    assert when(rows.inputs.alive & rows.inputs.fresh) == [[0, 8], [3], [0, 8], [0, 8]]
    assert rows.inputs.alive[5, 2] and not rows.inputs.links[5, :, 2].any()


def test_a_dict_gives_one_vector_in_any_order():
    parts = [("z", spaces.Discrete(3, start=1)), ("a", spaces.Box(0, 9, (2,)))]
    for order in (parts, parts[::-1]):
        space = Space.of(spaces.Dict(order), is_action=False)
        for value in ({"z": 3, "a": [7, 8]}, {"a": [7, 8], "z": 3}):
            assert space.flattened(value).tolist() == [7, 8, 0, 0, 1]
    with pytest.raises(heedful.UsageError, match="0 is outside the declared space"):
        space.flattened({"z": 0, "a": [7, 8]})


def test_every_kind_of_space_trains_and_plays_once_loaded():
    heedful.train(zoo.Odd, "commnet", steps=64, settings=SMALL, out="run", **QUIET)
    policy, env = heedful.load("run").policy(), zoo.Odd()
    chosen = [policy.act(env.reset(seed)[0]) for seed in range(100)]
    for agent, space in zoo.ODD_SPACES.items():
        assert all(space.contains(actions[agent]) for actions in chosen)
    assert {actions["start"] for actions in chosen} == {-5, -4, -3}
    assert isinstance(chosen[0]["start"], np.int64)
    assert {actions["box"][0] for actions in chosen} > {10, 10.5}


def test_the_chance_of_a_compound_action_is_that_of_the_unclipped_sample():
    outputs = np.float32([0, 1, 2, 0, 0, 0, 0.9, 5, 3, 0])  # 2 picks of 3; 2 means; 2 spreads
    legal = np.array([1, 0, 1, 1, 0, 0, 1, 0], bool)
    policy = Compound.of(np.tile(outputs, (4000, 1)), np.tile(legal, (4000, 1)), 2, 3)
    actions = np.asarray(policy.sample(jax.random.uniform(make_key(0, 0), (4000, 6))))
    gaussian = stats.norm(0.9, np.exp(policy.log_deviation[0, 0]))
    assert set(actions[:, 0]) == {0, 2} and not actions[:, 1].any() and actions[:, 2].max() > 2
    assert stats.kstest(actions[:, 2], gaussian.cdf).pvalue > 0.01
    expected = actions[:, 0] - np.logaddexp(0, 2) + gaussian.logpdf(actions[:, 2])
    np.testing.assert_allclose(policy.log_prob(actions), expected, atol=1e-4)
    assert policy.entropy()[0] == pytest.approx(-expected.mean(), abs=0.03)
    other = policy._replace(mean=policy.mean + 0.5)
    exact = 0.5**2 / 2 / gaussian.var()
    sampled = -np.log(
        other.on_shared_points(policy, make_key(0, 1))
        / policy.on_shared_points(policy, make_key(0, 1))
    )
    assert policy.kl(other)[0] == pytest.approx(exact, rel=1e-4)
    assert sampled.mean() == pytest.approx(exact, rel=1e-3)


def test_masks_and_padding_hold_everywhere(cli):
    run = heedful.train(zoo.Masked, "ic3net", steps=200, settings=SMALL, out="run", **QUIET)
    audit = run.audit(episodes=4)
    assert run.result["score"] == audit["score"] == 8 and audit["agents"] == ["a", "b"]
    assert audit["delayed_influence"] is None and "forked" in audit["skipped"]["delayed_influence"]
    policy, env = heedful.load("run").policy(), zoo.Masked()
    for seed in range(30):
        env.step(policy.act(*env.reset(seed)))
    assert cli("eval", "run")[0] == 2
    with pytest.raises(heedful.UsageError, match="action_mask"):
        policy.act(env.reset(0)[0])


def test_unscaled_values_are_learnt_with_a_users_target_and_the_scaling_is_kept():
    settings = LEARNS | {"method.target": f"{ZOO}:b_hears_a", "train.eval_episodes": 32}
    job = {"settings": settings, **QUIET}
    # About one seed in four gets stuck with an action beyond its bound, where no gradient reaches.
    run = heedful.train(zoo.Whisper, steps=25_000, seed=1, out="run", **job)
    assert run.result["score"] > 3e4  # a silent team can get 2e4, and a perfect one 4e4
    assert run.result["attention"] == {"precision": 1, "recall": 1}
    loaded = heedful.load("run", world=zoo.Whisper)
    assert loaded.evaluate()["score"] == run.result["score"]
    policy = loaded.policy(greedy=True)
    for secret in (-0.5, 0.5) * 50:  # which would move the scaling, were it not frozen
        action = policy.act({"a": [1000 + secret], "b": [1000]})["b"]
        assert action == pytest.approx(5 + secret, abs=0.2)


def test_a_stopped_run_goes_on_with_the_worlds_own_score_and_every_environment_is_closed():
    job = {"steps": 100, "settings": SMALL, "out": "run", **QUIET}
    first = heedful.train(zoo.Pension, "il", **job)
    log = first.log
    assert first.result["agent_scores"] == {"a": 4, "b": 102}
    assert {first.result["score"], log[-1]["score"]} == {106}
    max(first.path.glob("checkpoints/*")).unlink()
    steps = [row["steps"] for row in heedful.train(zoo.Pension, "il", **job).log]
    assert steps == sorted(set(steps)) and steps[-1] >= 100
    assert first.log[: len(log) - 1] == log[:-1]
    assert len(list(Path().glob("*.closed"))) > 20 and not list(Path().glob("*.open"))


def test_a_hung_step_is_named_and_ctrl_c_closes_every_environment(monkeypatch, caplog):
    def interrupt():
        deadline = time.monotonic() + 30
        while "Still waiting" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = set(psutil.Process().children())
    with hosted(zoo.Hangs) as world:
        pool = world.vectorised(3)
        pool.reset(np.array([0, 1, zoo.Hangs.seed]))
        assert len(list(Path().glob("*.open"))) == 3
        monkeypatch.setattr(waiting, "PATIENT_SECONDS", 0.1)
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a CI job may ignore it
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            pool.step(None, np.zeros((3, 2)), np.ones(3, bool), np.zeros(3))
        signal.signal(signal.SIGINT, handler)
        assert not list(Path().glob("*.open")) and set(psutil.Process().children()) <= before
    assert "Still waiting for the environment's reset or step" in caplog.text


def test_workers_match_agents_by_name_and_keep_a_clocks_small_changes():
    with hosted(partial(zoo.Elsewhere, home=os.getpid())) as world:
        pool = world.vectorised(2)
        first = pool.reset(np.arange(2))[1]
        later = pool.step(None, np.array([[1, 0], [0, 1]]), np.ones(2, bool), np.zeros(2))[1]
        assert world.agent_layout.agents == ("a", "b")
        assert first.observation[..., 0].tolist() == [[0, 1]] * 2
        assert later.reward.tolist() == [[1, 0], [0, 10]]
        assert (later.observation - first.observation)[..., 1].tolist() == [[0.25, 0.25]] * 2
        with pytest.raises(heedful.UsageError, match="differs from one process to the next"):
            world.require_fixed_order()


def test_a_mask_that_first_comes_late_in_an_episode_is_obeyed_and_remembered():
    with hosted(zoo.RunsDry) as world:
        pool = world.vectorised(1)
        pool.reset(np.arange(1))
        assert not world.has_masks and world.agent_layout.masks_in_infos == ()
        for _ in range(12):
            now = pool.step(None, np.zeros((1, 2)), np.ones(1, bool), np.zeros(1))[1]
        assert now.action_mask[0].tolist() == [[True, True], [True, False]]
        assert world.has_masks and world.agent_layout.masks_in_infos == ("b",)


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("raises", 1, 'raise KeyError("my own mistake")'),
        ("dies", 1, "died, with status 7"),
        ("shape", 2, "b's observation is wrong: its shape is (5,), but the declared shape is (1,)"),
        ("nan", 2, "b saw a value that is not finite at step 4"),
        ("unseeded", 2, "The same seed and actions gave different episodes"),
    ],
)
def test_check_names_the_fault_and_leaves_no_process(cli, fault, status, message):
    before = set(psutil.Process().children())
    found, _, errors = cli("check", f"{ZOO}:Faulty", f"--set=world.fault={fault}")
    assert found == status and message in errors
    assert set(psutil.Process().children()) <= before


def test_training_stops_with_the_users_traceback():
    before = set(psutil.Process().children())
    with pytest.raises(heedful.TrainingError, match=r"(?s)zoo.py.*in see.*my own mistake"):
        heedful.train(zoo.Faulty, "il", settings=SMALL | {"world.fault": "raises"}, **QUIET)
    assert set(psutil.Process().children()) <= before


def test_check_says_what_it_found(cli):
    status, output, _ = cli("check", f"{ZOO}:Masked", "--json")
    found = json.loads(output)
    assert status == 0 and found["action_masks"] and found["steps_per_second"] > 0
    assert found["action_spaces"] == ["one of 3", "one of 5"]
    assert (found["score"], found["episode_steps"], found["problems"]) == (8, 4, [])
    assert "one of 4" in cli("check", "predator-prey-toxin", "--set=world.max_steps=3")[1]


def test_a_turn_based_environment_is_converted_or_refused():
    def turns(parallelizable=True):
        env = zoo.Masked()
        env.metadata = env.metadata | {"is_parallelizable": parallelizable}
        turn_based = parallel_to_aec(env)
        turn_based.metadata["is_parallelizable"] = parallelizable
        assert isinstance(turn_based, AECEnv)
        return turn_based

    assert heedful.check(turns)["score"] == 8
    with pytest.raises(heedful.UsageError, match=r"masked is turn-based.*is_parallelizable"):
        heedful.check(turns, {"world.parallelizable": False})


def test_a_space_with_no_fixed_size_is_refused():
    class Chat(zoo.Base):
        def action_space(self, agent):
            return spaces.Text(9)

    with pytest.raises(heedful.UsageError, match="cannot play a: a Text space has no fixed size"):
        heedful.check(Chat)


def test_environments_step_on_during_an_update_and_a_pause_changes_nothing(monkeypatch):
    played, play = [], PoolDriver._play

    def watched(driver, state, length):
        first = len(driver._steps)
        play(driver, state, length)
        played.append((first, length, float(jax.tree.leaves(state.params)[0].sum())))

    monkeypatch.setattr(PoolDriver, "_play", watched)
    for every in (1, 1000):
        settings = SMALL | {"train.log_every": every}
        heedful.train(zoo.Dozen, "il", steps=100, settings=settings, out=f"{every}", **QUIET)
    whole, early, rest = played[:3]
    assert [each[:2] for each in played[:3]] == [(0, 8), (0, 2), (2, 8)]
    assert whole[2] == early[2] != rest[2]
    np.testing.assert_array_equal(weights("1"), weights("1000"))
