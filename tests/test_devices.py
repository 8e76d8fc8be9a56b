"""One run on several devices. Cores stand as devices, and eight are simulated on any machine."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import LEARNS, QUIET, SMALL, Clock, Secret, learner_of, lively, team_of, weights

import heedful
from heedful import TimeStep
from heedful.config.recipe import Recipe
from heedful.experiment import build, defaults, local_pool
from heedful.experiment.jobs import Job
from heedful.methods.commnet import CommNet
from heedful.methods.symbol import Symbol
from heedful.training.drivers import driver_of
from heedful.training.stored_state import arrays_of
from heedful.xla import devices

EIGHT = SMALL | {"train.worlds": 16, "train.precision": "float32"}
ODDS = jnp.array([0.3, 0.6, 0.9])  # on JAX's own device, as a user's constants are


@pytest.fixture
def cores(monkeypatch):
    """Sets the machine's cores, and has even a tiny run use them all."""
    monkeypatch.setattr(build, "floats_in_a_minibatch", lambda team, train: (10**9, 0))
    return lambda count: monkeypatch.setattr(build, "cores", lambda: count)


@dataclass(frozen=True)
class Patchy(Secret):
    """Has agents in some episodes only, so that devices hold unequal numbers. It keeps a key."""

    def reset(self, key):
        state, now = super().reset(key)
        return (state, key), self._patchy(now, key)

    def step(self, state, actions, key):
        inner, now = super().step(state[0], actions, key)
        return (inner, state[1]), self._patchy(now, state[1])

    def _patchy(self, now, key):
        draws = jax.random.uniform(key, (3,))
        seen = now.observation + 100 + draws[0]
        return replace(now, observation=seen, alive=draws < ODDS, reward=now.reward + draws)


@dataclass(frozen=True)
class Spread(CommNet):
    """Has a loss that is no mean over steps."""

    def losses(self, weights, batch):
        return {"spread": -batch.message.var(0).sum()}


def after_updates(team, world, count):
    learner = learner_of(world, team, worlds=16, epochs=2, learning_rate=1e-3, goal_bonus=0.5)
    driver = driver_of(replace(learner, devices=devices.Devices(count)), params := lively(team))
    driver.compile(states := [driver.begin(params, 0, None)])
    assert ("all-reduce" in driver.program.as_text()) == (count > 1)
    ((state, summary),) = driver.run_until(states, [300])
    copies = [np.asarray(s.data) for s in jax.tree.leaves(state.params)[0].addressable_shards]
    assert len(copies) == count and all((copy == copies[0]).all() for copy in copies)
    arrays = {name: x for name, x in arrays_of(state).items() if name != "play.state.1"}
    return jax.device_get((arrays, summary))


@pytest.mark.parametrize(
    ("world", "method", "model"),
    [
        (Patchy(), Spread(), {"scaling": True}),
        (Secret(), "samp", {"memory": "gru", "critic": "separate"}),
        (Secret(), Symbol(manipulation_reward=1.0), {}),
    ],
)
def test_eight_devices_make_the_same_updates_as_one(world, method, model):
    team = team_of(world, method, **model)
    one, eight = (after_updates(team, world, count) for count in (1, 8))
    for (path, expected), found in zip(
        jax.tree.leaves_with_path(one), jax.tree.leaves(eight), strict=True
    ):
        np.testing.assert_allclose(found, expected, 1e-3, 1e-4, err_msg=str(path))


def test_a_team_learns_on_eight_devices_and_leaves_the_users_jax_alone(cores):
    cores(8)
    run = heedful.train(Secret, "commnet", steps=60_000, settings=LEARNS, **QUIET)
    assert build.learner_of(run.recipe).devices.count == 8
    assert run.result["score"] > 3.7  # chance is 2
    assert jax.device_count() == 1


def test_a_run_resumes_to_the_same_weights_and_on_any_number_of_cores(cores):
    def train(out, count, stop=np.inf):
        cores(count)
        job = {"steps": 600, "settings": EIGHT | {"train.log_every": 100}, "out": out, **QUIET}
        heedful.train(Patchy, "commnet", callback=lambda row: row["steps"] > stop, **job)
        return weights(out)

    whole = train("whole", 2)
    assert np.abs(train("same", 2, stop=200) - whole).max() > 1e-3
    np.testing.assert_array_equal(train("same", 2), whole)
    train("moved", 2, stop=200)
    np.testing.assert_allclose(train("moved", 1), whole, atol=1e-3)


def test_a_bad_number_on_one_device_stops_them_all_and_names_its_world(cores):
    @dataclass(frozen=True)
    class Rare(Clock):
        def step(self, time, actions, key):
            time, now = super().step(time, actions, key)
            return time, replace(now, reward=jnp.where(jax.random.uniform(key) < 0.01, jnp.nan, 1))

    def error(count):
        cores(count)
        with pytest.raises(heedful.TrainingError, match=r"a reward for \S+ in world") as caught:
            heedful.train(Rare, "il", steps=5000, settings=EIGHT, **QUIET)
        return str(caught.value)

    assert error(4) == error(1)


def test_code_that_calls_back_into_python_keeps_to_one_device(cores, caplog):
    @dataclass(frozen=True)
    class Chatty(Clock):
        def step(self, time, actions, key):
            pay = jax.pure_callback(np.ones_like, time, time, vmap_method="expand_dims")
            return time + 1, TimeStep(jnp.zeros((1, 1)), pay, truncated=time >= 4)

    cores(2)
    assert heedful.train(Chatty, "il", steps=100, settings=EIGHT, **QUIET).result["score"] == 5
    assert "keeps to one device" in caplog.text


def test_a_run_takes_as_many_cores_as_divide_it_and_have_enough_to_do(monkeypatch):
    def count(cores, preset=None, **given):
        monkeypatch.setattr(build, "cores", lambda: cores)
        recipe = defaults.resolved(Recipe.named("predator-prey-toxin", "samp", 0), preset, given)
        return build.learner_of(recipe).devices.count

    assert [count(cores) for cores in (1, 2, 6, 8)] == [1, 2, 4, 8]
    assert count(6, **{"train.worlds": 96}) == 6
    assert count(128) < 32 < count(128, **{"train.worlds": 4096})
    assert count(8, "paper") == 1  # whose weights far outnumber its batch


def test_devices_that_jax_already_has_are_used_as_gpus_would_be():
    code = f"""
import heedful, jax, probes
from heedful.experiment.build import learner_of
run = heedful.train(probes.Secret, "samp", steps=300, settings={EIGHT}, out="many")
assert learner_of(run.recipe).devices.placed(0.0).devices() == set(jax.devices())
"""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": str(Path(__file__).parent)}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)
    heedful.train(Secret, "samp", steps=300, settings=EIGHT, out="one", **QUIET)
    np.testing.assert_allclose(weights("many"), weights("one"), atol=1e-3)


@pytest.mark.parametrize(("seeds", "shares"), [(1, [8]), (3, [2] * 3), (9, [1] * 8)])
def test_a_comparison_spends_its_spare_cores_on_the_runs_that_learn(seeds, shares, monkeypatch):
    found = []
    monkeypatch.setattr(local_pool.loky, "cpu_count", lambda: 8)
    monkeypatch.setattr(local_pool, "PROCESS_BYTES", 1)
    monkeypatch.setattr(local_pool._Pool, "serve", lambda pool, _: found.append(pool._share))
    recipes = [Recipe.named(Secret, name, 0).resolved(None, {}) for name in ("il", "random")]
    local_pool.train_all([Job(recipe, Path()) for recipe in recipes] * seeds, 1, lambda: None)
    assert found == shares
