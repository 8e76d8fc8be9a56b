"""What `check` finds before training, and `train` refuses: leaks, mute speakers and rivals."""

import json
import time
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from probes import LEARNS, QUIET, SMALL, TALKERS, Secret, team_of

import heedful
from heedful.config import registry
from heedful.config.settings import TrainSettings
from heedful.experiment import check as inspection
from heedful.experiment import method_checks, rivalry
from heedful.methods import Heard, Message
from heedful.methods.commnet import CommNet
from heedful.methods.dial import DIAL
from heedful.methods.symbol import Symbol


class Eavesdrops(CommNet):
    def receive(self, weights, thought, inbox):
        return Heard(inbox.unmasked.mean(0))


class LeaksWhenAlone(CommNet):
    def receive(self, weights, thought, inbox):
        return Heard(jax.nn.softmax(jnp.where(inbox.arrived, 0, -1e9)) @ inbox.unmasked)


class Rounds(CommNet):
    def send(self, weights, thought, cues):
        return Message(jnp.sign(super().send(weights, thought, cues).payload))


class ClaimsOneBit(CommNet):
    discrete_bits = 1


class ClaimsManyBits(CommNet):
    discrete_bits = 32


class Mumbles(Symbol):
    def send(self, weights, thought, cues):
        return Message(super().send(weights, thought, cues).payload * jnp.tanh(thought[0]))


@dataclass(frozen=True)
class Forgets(DIAL):
    rounds: int = 2


def problems(method, channel=None, **train):
    team = team_of(Secret(), method, channel)
    return " ".join(method_checks.problems(team, TrainSettings(**train), "mine"))


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (Eavesdrops, "leaks past the channel"),
        (LeaksWhenAlone, "leaks past the channel"),
        (Rounds, "No gradient reaches mine's speaker"),
        (ClaimsOneBit, "leaks past its bits"),
        (ClaimsManyBits, "leaks past its bits"),
        (Mumbles, "not in its vocabulary"),
        (Forgets, "never reads method.rounds"),
    ],
)
def test_a_faulty_method_is_found(method, cause):
    assert cause in problems(method())


@pytest.mark.parametrize("name", TALKERS)
def test_every_built_in_method_passes_as_a_users_own(name):
    assert not problems(type("Mine", (registry.load("method", name),), {})())


@pytest.mark.parametrize(
    ("method", "delay", "shortest"),
    [
        (DIAL(), 0, 2),
        (CommNet(), 2, 3),
        (Symbol(), 2, 4),
        (Symbol(gradient=False), 2, 1),
        (Symbol(gradient=False, manipulation_reward=1), 2, 4),
    ],
)
def test_a_message_must_arrive_within_the_rollout_that_teaches_it(method, delay, shortest):
    assert not problems(method, {"delay": delay}, rollout=shortest)
    if shortest > 1:
        assert "Raise train.rollout" in problems(method, {"delay": delay}, rollout=shortest - 1)


def test_check_reports_what_train_refuses(cli):
    job = [f"{Path(__file__).with_name('probes.py')}:Secret", f"--method={__file__}:Eavesdrops"]
    status, output, errors = cli("check", *job, "--json")
    (problem,) = json.loads(output)["problems"]
    assert status == 2 and "leaks past the channel" in problem
    assert cli("train", *job) == (2, "", errors) and not Path("runs").exists()


def rewards_of(game, episodes=96, steps=25):
    rng = np.random.default_rng(0)
    shape = (episodes, steps)
    walks = rng.normal(size=(3, *shape)).cumsum(-1)
    events = rng.random((3, *shape)) < 0.01
    winner = rng.integers(2, size=episodes)[:, None]
    is_last = np.arange(steps) == steps - 1
    each = {
        "tag": [10 * events[0], 10 * events[0], -10 * events[0] - np.abs(walks[0])],
        "keep-away": [np.abs(walks[0]) - np.abs(walks[1]), -np.abs(walks[0])],
        "zero-sum": [walks[0], walks[1], -walks[0] - walks[1]],
        "one winner": [is_last * winner, is_last * (1 - winner)],
        "apart": walks,
        "right or wrong": np.sign(rng.normal(size=(3, *shape))),
        "shared": [walks[0]] * 3,
        "own finds, common costs": events - 0.1,
        "one pays, one earns": [np.ones(shape), -0.5 * np.ones(shape)],
    }[game]
    steps = np.stack(each, -1).reshape(episodes * steps, -1).astype(float)
    return rivalry.Rewards(steps, np.indices(shape)[0].ravel(), np.ones(episodes, bool))


@pytest.mark.parametrize("game", ["tag", "keep-away", "zero-sum", "one winner"])
def test_opposed_rewards_are_found(game):
    rewards = rewards_of(game)
    assert min(rivalry.evidence(rewards, "abc"[: rewards.of_steps.shape[1]]))[0] < rivalry.FINDING


@pytest.mark.parametrize(
    "game", ["apart", "right or wrong", "shared", "own finds, common costs", "one pays, one earns"]
)
def test_other_rewards_raise_no_alarm(game):
    rewards = rewards_of(game)
    assert min(rivalry.evidence(rewards, "abc"[: rewards.of_steps.shape[1]]))[0] > rivalry.HINT


class Duel(Secret):
    """Agent 1 pays for whatever the last agent earns."""

    def _show(self, state, named, key):
        now = super()._show(state, named, key)
        return replace(now, reward=now.reward.at[1].set(-named))


def test_a_game_with_two_sides_asks_for_a_team_and_then_scores_it():
    (problem,) = heedful.check(Duel)["problems"]
    assert "Set train.team" in problem
    with pytest.raises(heedful.UsageError, match=r"Set train\.team"):
        heedful.train(Duel, "commnet")
    with pytest.raises(heedful.UsageError, match="Did you mean agent_"):
        heedful.train(Duel, "commnet", settings={"train.team": "agent0"})
    settings = LEARNS | {"train.team": "agent_[02]"}
    run = heedful.train(Duel, "commnet", steps=40_000, settings=settings, **QUIET)
    score = run.result["score"]
    assert score > 3.7  # chance is 2
    assert run.result["agent_scores"] == {"agent_0": 0, "agent_1": -score, "agent_2": score}
    audit = run.audit(episodes=64)
    assert "The team needs its messages" in " ".join(audit["sentences"])
    assert audit["trained_steps"] == run.result["steps"]


def test_rivals_that_random_play_missed_never_get_a_score_of_0(monkeypatch):
    monkeypatch.setattr(rivalry, "problem", lambda world: None)
    with pytest.raises(heedful.UsageError, match="add up to 0 in every episode"):
        heedful.train(Duel, "random", out="run")
    assert heedful.load("run").result is None


class Posts(ParallelEnv):
    """Each agent earns 1 for the action that belongs to its name."""

    def __init__(self, names="ab", hangs=False):
        self.possible_agents, self.hangs, self.metadata = list(names), hangs, {}

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {agent: np.zeros(1) for agent in self.agents}, {}

    def step(self, actions):
        while self.hangs:
            time.sleep(1)
        self.agents = []
        rewards = {agent: float(action == (agent == "a")) for agent, action in actions.items()}
        return {}, rewards, dict.fromkeys(actions, True), {}, {}


def test_agents_keep_their_weights_by_name():
    settings = SMALL | {"train.learning_rate": 0.05, "train.greedy": True}
    run = heedful.train(Posts, "il", steps=600, settings=settings, **QUIET)
    assert run.evaluate(settings={"world.names": "ba"})["agent_scores"] == {"a": 1, "b": 1}
    with pytest.raises(heedful.UsageError, match="no weights for c"):
        run.evaluate(settings={"world.names": "ac"})


def test_check_gives_up_on_an_environment_that_hangs(monkeypatch):
    monkeypatch.setattr(inspection, "PATIENT_SECONDS", 2)
    with pytest.raises(heedful.UsageError, match="first reset and steps: it did not return in 2"):
        heedful.check(Posts, {"world.hangs": True})
