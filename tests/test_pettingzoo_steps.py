"""How a worker reads and surveys PettingZoo environments, tested in this process."""

import copy
import itertools
import random
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import zoo
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper

from heedful import UsageError
from heedful.adapters.from_pettingzoo import RESET, STEP, EnvBatch
from heedful.adapters.survey import INSTANCES, survey
from heedful.env.agent_layout import AgentLayout

AGENTS = ("a", "b")


def kind(**members):
    return type("Probe", (zoo.Base,), members)


def table_of(make, count=1, target=None):
    table = EnvBatch(AgentLayout.of(make(), AGENTS), target)
    table.add(make, count)
    return table


def surveyed(make):
    with closing(table_of(make, INSTANCES)) as table:
        return survey(table)


def first_step(table):
    for order in (RESET, STEP):
        arrays = table.play(np.array([order]), np.zeros(1), np.zeros((1, 2, 1)))
    return arrays


def changed(index, change):
    def step(self, actions):
        results = list(zoo.Base.step(self, actions))
        results[index] = change(results[index])
        return tuple(results)

    return kind(step=step)


def seeing(see, **members):
    return kind(see=lambda self, agent: np.array([see(self, agent)]), **members)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (kind(reset=lambda self: None), "reset must take a seed"),
        (kind(reset=lambda self, seed: {"a": 0, "b": 0}), r"must return \(observations, infos\)"),
        (kind(reset=lambda self, seed: ({}, {})), "must list the agents that are in play"),
        (kind(step=lambda self, actions: ({},) * 4), "step must return .*truncations"),
        (kind(action_space=spaces.Discrete(2)), r"action_space\('a'\) must be spaces"),
        (kind(action_space=lambda self, agent: 2), "int is not one of Gymnasium's spaces"),
        (changed(0, lambda seen: {"a": seen["a"]}), "b is among .* but lacks an observation"),
        (changed(0, lambda seen: seen | {"b": None}), "b's observation is wrong: it is None"),
        (changed(1, lambda paid: paid | {"B": 1}), "reward for 'B', which is not in possible"),
        (changed(1, lambda paid: paid | {"b": np.eye(2)}), "b's reward must be one number"),
        (changed(1, lambda paid: paid | {"b": None}), "b's reward must be one number"),
        (changed(2, lambda ended: False), "terminations .* must be a dict by agent, not bool"),
        (changed(3, lambda cut: {0: True}), "truncation for 0, which is not in possible"),
        (changed(4, lambda infos: None), "infos .* must be a dict by agent"),
    ],
)
def test_an_ordinary_mistake_gets_one_line(make, message):
    with pytest.raises(UsageError, match=message) as caught:
        first_step(table_of(make))
    assert "\n" not in str(caught.value)


def test_a_reward_may_be_any_kind_of_number_or_be_left_out():
    make = changed(1, lambda paid: {"b": np.array([2], np.int8)})
    assert first_step(table_of(make)).reward.tolist() == [[0, 2]]


def test_a_target_function_has_its_own_environments_order():
    def b_hears_a(observations, env):
        assert observations[:, 0].tolist() == ["ab".index(a) for a in env.possible_agents]
        return [[i + j == "ba" for j in env.possible_agents] for i in env.possible_agents]

    table = table_of(partial(zoo.Elsewhere, home=None), target=b_hears_a)
    assert first_step(table).target[0].tolist() == [[False, False], [True, False]]


def test_an_environment_that_cannot_close_keeps_no_other_open(caplog):
    closed = []

    def close(self):
        closed.append(self)
        raise OSError("stuck")

    table_of(kind(close=close), 3).close()
    assert len(closed) == 3 and "could not be closed: OSError: stuck" in caplog.text


def test_one_object_is_refused_as_several_environments_even_in_new_wrappers():
    env = zoo.Base()
    for make in (lambda: env, lambda: BaseParallelWrapper(env)):
        with pytest.raises(UsageError, match="the same environment twice"):
            surveyed(make)


class Goals(zoo.Base):
    """Every instance keeps its goal in the same dict."""

    goal = {}  # noqa: RUF012

    def shuffle(self):
        if not self.time:
            self.goal["at"] = self.rng.random()

    def see(self, agent):
        return np.array([self.goal["at"]])


class Queue(zoo.Base):
    """Its copies empty the same list, and so fail."""

    def __init__(self):
        self.left = []

    def shuffle(self):
        if not self.time:
            self.left[:] = range(self.steps + 1)
        self.left.remove(self.time)


@pytest.mark.parametrize("make", [Goals, partial(copy.copy, Queue())])
def test_environments_that_share_state_are_refused(make):
    with pytest.raises(UsageError, match="changed what another showed"):
        surveyed(make)


def test_chance_and_clocks_do_not_pass_for_shared_state():
    def reset(self, seed=None, options=None):
        self.coin = coins.integers(2)
        return zoo.Base.reset(self, seed)

    for seed in range(30):
        coins = np.random.default_rng(seed)
        surveyed(seeing(lambda self, agent: self.coin, reset=reset, steps=99))
    for calls_a_second in range(20, 100, 10):
        calls = itertools.count()
        surveyed(seeing(lambda self, agent, n=calls_a_second, calls=calls: next(calls) // n))


def test_environments_may_draw_from_the_global_generators():
    def reset(self, seed=None, options=None):
        np.random.seed(seed)
        random.seed(seed)
        return zoo.Base.reset(self, seed)

    surveyed(seeing(lambda self, agent: np.random.rand() + random.random(), reset=reset))


def test_a_fault_on_another_seed_is_not_blamed_on_sharing():
    def reset(self, seed=None, options=None):
        self.size = 1 if seed < 8 else 2
        return zoo.Base.reset(self, seed)

    with pytest.raises(UsageError, match="observation is wrong"):
        surveyed(kind(reset=reset, see=lambda self, agent: np.zeros(self.size)))


@pytest.mark.parametrize(
    ("see", "origins"),
    [
        (lambda self, agent: 5e6 + self.time, [5e6, 5e6]),
        (lambda self, agent: {"a": 1e9, "b": -3e9}[agent] + self.time, [1e9, -3e9]),
        (lambda self, agent: 100 + self.time, None),
        (lambda self, agent: 1e30, None),
    ],
)
def test_only_values_that_move_far_from_zero_get_an_origin(see, origins):
    expected = tuple(((0, origin),) for origin in origins or ())
    assert surveyed(seeing(see)).origins == expected


def test_a_reading_too_large_for_float32_stays_finite_and_an_infinite_one_does_not():
    seen = np.array([[-1e300], [np.inf]])
    narrow = AgentLayout.of(zoo.Base(), AGENTS).centred(seen, np.ones(2, bool))
    assert narrow.ravel().tolist() == [np.finfo("f").min, np.inf]
