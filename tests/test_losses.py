"""Losses that a method adds, and the objectives and critics that plug into the one loop."""

from dataclasses import dataclass, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import (
    LEARNS,
    QUIET,
    SMALL,
    Clock,
    Secret,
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
from heedful.env.arrays import masked_mean
from heedful.experiment import method_checks
from heedful.layers import Linear, OutputLayer, jax_key
from heedful.methods import Heard, Message
from heedful.methods.commnet import CommNet
from heedful.methods.dial import DIAL
from heedful.training import critics, objectives
from heedful.xla.options import compiled


def with_losses(losses, base=CommNet, **members):
    return type("Mine", (base,), {"losses": losses, **members})


def test_a_batch_holds_each_agents_own_steps_and_only_those_that_count():
    def losses(self, weights, batch):
        secret = batch.observation[:, 1]
        return {
            "seen": secret,
            "paid": batch.reward,
            "acted": batch.action,
            "stays": jnp.where(batch.continues, batch.next_observation[:, 1] == secret, 0),
            "senders": batch.arrived.sum(1),
            "round": batch.round,
            "own": weights["say"].bias.sum(),
        }

    world = Secret(agents=4, dead=True, junk=1e6)
    team = team_of(world, with_losses(losses)(rounds=2), shared=False)
    team = replace(team, members=(True, True, False, True))
    learner, params = learner_of(world, team, learning_rate=0, minibatches=1), lively(team)

    def run():
        rollout = collected(learner, params, 8, 4)[1]
        state = learner.start(params, np.uint32(0))
        return rollout, learner.learn(state, rollout, 0)[1].terms

    rollout, terms = jax.device_get(compiled(run)())
    steps = rollout.transitions
    counts = steps.acts & [True, True, False, True]
    seen = np.concatenate([steps.inputs.observation, rollout.episodes.now.observation[None]])[
        ..., 1
    ]
    expected = {
        "seen": seen[:-1][counts].mean(),
        "paid": steps.reward[counts].mean(),
        "acted": steps.decision.action[counts].mean(),
        "stays": (seen[1:] == seen[:-1])[counts].mean(),
        "senders": 1,
        "round": 0.5,
        "own": params.network.method["say"].bias[[0, 3]].sum(1).mean(),
    }
    assert {name: terms[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("method", [CommNet(), DIAL(noise=0)], ids=["at once", "a step late"])
def test_a_batchs_message_is_the_one_made_from_its_thought(method):
    def losses(self, weights, batch):
        cues = heedful.methods.Cues(0, None, jax.random.key(0), True)
        again = jax.vmap(lambda thought: self.send(weights, thought, cues).payload)(batch.thought)
        return {"gap": jnp.abs(again - batch.message), "size": jnp.abs(batch.message)}

    mine = with_losses(losses, type(method))(**vars(method))
    team = team_of(Secret(), mine, {"noise": 0.5})
    terms = trained(learner_of(Secret(), team), lively(team), 1)[1].terms
    assert terms["gap"] < 1e-6 and terms["size"] > 0.1


@dataclass(frozen=True)
class Contrastive(CommNet):
    """The speaker learns from this loss alone to say different things of different sights."""

    width: int = 4
    weight: float = 1.0

    def build(self, sizes, rng):
        picture = eqx.nn.MLP(sizes.observation, self.width, 8, 1, key=jax_key(rng))
        return super().build(sizes, rng) | {"picture": picture, "warmth": 1.0}

    def receive(self, weights, thought, inbox):
        return Heard(jax.lax.stop_gradient(inbox.payloads.ravel()))

    def losses(self, weights, batch):
        match = batch.message @ jax.vmap(weights["picture"])(batch.observation).T
        return {
            "contrast": -self.weight * jnp.diagonal(jax.nn.log_softmax(match * weights["warmth"]))
        }


def test_a_contrastive_method_learns_and_is_logged_under_its_name():
    run = heedful.train(Secret, Contrastive, steps=40_000, settings=LEARNS, out="run", **QUIET)
    assert run.result["score"] > 3.7  # guessing gets 2
    # Half of a batch of 128 looks the same, so the best is ln 64.
    assert run.log[-1]["contrast"] == pytest.approx(np.log(64), abs=0.05)
    assert heedful.load("run", world=Secret, method=Contrastive).evaluate()["score"] > 3.7


def test_a_loss_that_cannot_reach_the_speaker_does_not_excuse_a_stopped_gradient():
    class Stopped(Contrastive):
        def send(self, weights, thought, cues):
            return Message(jax.lax.stop_gradient(super().send(weights, thought, cues).payload))

    (problem,) = method_checks.problems(team_of(Secret(), Stopped()), TrainSettings(), "mine")
    assert "No gradient reaches mine's speaker" in problem


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (lambda self, weights, batch: batch.reward, "a dict by name"),
        (lambda self, weights, batch: {"score": 0}, "cannot be called 'score'"),
        (lambda self, weights, batch: {"a": batch.message.mean(0)}, r"Its shape is \(32,\)"),
        (lambda self, weights, batch: {"a": batch.rewards}, "losses cannot be traced.*rewards"),
        (lambda self, batch: {}, "losses cannot be traced.*positional"),
    ],
)
def test_a_mistake_in_a_loss_is_named_before_training(losses, message):
    with pytest.raises(heedful.UsageError, match=message):
        heedful.train(Secret, with_losses(losses), settings=SMALL)


@dataclass(frozen=True)
class ByRound(CommNet):
    rounds: int = 2

    def build(self, sizes, rng):
        return {"say": [Linear(sizes.thought, self.width, rng) for _ in range(self.rounds)]}

    def send(self, weights, thought, cues):
        return Message(jnp.tanh(weights["say"][cues.round](thought)))


def test_each_round_speaks_with_its_own_weights():
    team = team_of(Secret(), ByRound())
    params = lively(team)
    second = params.network.method["say"][1]
    second.weight[:], second.bias[:] = 0, 0
    heard = converse(team, params, np.ones((1, 3, 2), "f")).talk.heard.content[0]
    assert heard[0].all() and not heard[1].any()


class Central(critics.Critic):
    """One layer on every agent's observation."""

    def build(self, rng):
        return OutputLayer(self.team.spec.agents * self.team.spec.observation_size, 1, rng)

    def values(self, params, inputs, output):
        return jnp.tile(params.critic(output.observation.ravel()), self.team.spec.agents)

    def head(self, params):
        return params.critic


class Windfall(Secret):
    """Everyone is paid the secret, which only agent 0 sees."""

    def step(self, state, actions, key):
        after, now = super().step(state, actions, key)
        return after, replace(now, reward=jnp.full(3, 1.0 * state[0]))


def test_a_critic_can_read_what_no_policy_can(monkeypatch):
    monkeypatch.setitem(critics.CRITICS, "separate", Central)
    team = team_of(Windfall(), "il", critic="separate")
    learner = learner_of(Windfall(), team, steps=6000, discount=0.0, learning_rate=0.05)
    state, _ = trained(learner, critics.initial_params(team, 0), 6000)
    seen = np.eye(2, dtype="f")[[[0, 1, 1], [1, 1, 1]]]
    values = state.objective.restore(valued(team, state.params, seen))
    np.testing.assert_allclose(values[:, 2], [0, 1], atol=0.05)


class QLearning(objectives.Objective):
    """One-step Q-learning on the action outputs, which acts at random."""

    def explore(self, policy, draws, progress):
        return policy.sample(draws, uniformly=True)

    def values(self, params, inputs, output):
        return output.heads.action.max(-1)

    def targets(self, state, rollout, rewards, updates):
        steps = rollout.transitions
        later = jnp.concatenate([steps.value[1:], rollout.last_value[None]])
        return rewards + self.settings.discount * steps.continues * later, state

    def loss(self, output, values, transitions, targets, progress):
        taken = jnp.take_along_axis(output.heads.action, transitions.decision.action[..., None], -1)
        error = masked_mean(jnp.square(taken[..., 0] - targets), transitions.acts)
        return error, {"error": error, "ones": transitions.decision.action.mean()}


class Wage(Clock):
    """Action 1 earns 1, for two steps."""

    def step(self, time, actions, key):
        after, now = super().step(time, actions, key)
        return after, replace(now, reward=1.0 * actions)


def test_value_learning_fits_the_same_loop(monkeypatch):
    monkeypatch.setitem(objectives.OBJECTIVES, "a2c", QLearning)
    world = Wage(steps=2, ends=True)
    team = team_of(world, "il")
    learner = learner_of(world, team, objective="a2c", steps=8000, discount=0.5, learning_rate=0.02)
    state, summary = trained(learner, team.build(0), 8000)
    values = converse(team, state.params, np.arange(2.0).reshape(2, 1, 1)).heads.action[:, 0]
    np.testing.assert_allclose(values, [[0.5, 1.5], [0, 1]], atol=0.05)
    assert summary.terms["ones"] / summary.updates == pytest.approx(0.5, abs=0.03)
