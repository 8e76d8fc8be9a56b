"""`train.team`: those outside it are silent and deaf, learn apart, and do not count."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import LEARNS, QUIET, collected, converse, learner_of, lively, team_of, valued

import heedful
from heedful import Spec, TimeStep, World
from heedful.training import rewards
from heedful.xla.options import compiled

MEMBERS = np.array([True, False, True, False])
SEEN = np.random.default_rng(0).normal(size=(3, 4, 2)).astype("f")


@dataclass(frozen=True)
class Rivals(World):
    """Agents 0 and 1 see a secret, and 2 and 3 earn 1 for naming it, so 3 can only guess.

    Agent 0 also earns 1 for naming it, and agent 1 earns 10 for naming the other.
    """

    spec = Spec(agents=4, observation_size=2, actions=2, max_steps=1)

    def reset(self, key):
        secret = jax.random.randint(key, (), 0, 2)
        seen = jnp.outer(jnp.arange(4) < 2, jax.nn.one_hot(secret, 2))
        return secret, TimeStep(seen, 0.0)

    def step(self, secret, actions, key):
        is_right = (actions == secret) ^ (jnp.arange(4) == 1)
        return secret, TimeStep(jnp.zeros((4, 2)), is_right * jnp.array([1, 10, 1, 1]), True)


def sided(method="commnet", **model):
    return replace(team_of(Rivals(), method, **model), members=tuple(MEMBERS.tolist()))


@pytest.mark.parametrize(("method", "shared"), [("commnet", True), ("tarmac", False)])
def test_outsiders_neither_send_nor_hear(method, shared):
    team = sided(method, shared=shared, memory="gru")
    play = jax.jit(lambda seen: converse(team, lively(team), seen, "greedy"))
    usual = play(SEEN)
    np.testing.assert_array_equal(usual.talk.cost[-1, 0], MEMBERS)
    np.testing.assert_array_equal(usual.talk.heard.content.any((0, 1, 3)), MEMBERS)
    for agent in range(4):
        changed = play(SEEN + np.eye(4)[agent][None, :, None])
        is_moved = (changed.policy.log_probs != usual.policy.log_probs).any((0, 2))
        np.testing.assert_array_equal(is_moved, MEMBERS if MEMBERS[agent] else np.eye(4)[agent])


def test_each_side_acts_as_a_team_with_that_sides_weights_would():
    team = sided("il", memory="gru", scaling=True, critic="separate")
    params, whole = lively(team), replace(team, members=None)

    def played(team, params):
        return valued(team, params, SEEN), converse(team, params, SEEN).policy.probs

    both = jax.jit(lambda: played(team, params))()
    alone = jax.jit(jax.vmap(lambda params: played(whole, params)))(params)
    for ours, theirs in zip(both, alone, strict=True):
        np.testing.assert_allclose(ours[:, MEMBERS], theirs[0][:, MEMBERS], atol=1e-5)
        np.testing.assert_allclose(ours[:, ~MEMBERS], theirs[1][:, ~MEMBERS], atol=1e-5)
        assert not np.allclose(theirs[0], theirs[1], atol=1e-2)


class Steady(World):
    """Agent i sees, and earns, 10 to the power of i."""

    spec = Spec(agents=4, observation_size=2, actions=2, max_steps=2)

    def reset(self, key):
        return (), TimeStep(jnp.outer(10.0 ** jnp.arange(4), jnp.ones(2)), 0.0)

    def step(self, state, actions, key):
        return (), replace(self.reset(key)[1], reward=10.0 ** jnp.arange(4))


@pytest.mark.parametrize(
    ("model", "means"),
    [
        ({"names": False}, [[50.5], [505]]),
        ({}, [[1, 0, 100, 0], [0, 10, 0, 1000]]),
        ({"shared": False}, [[1], [10], [100], [1000]]),
    ],
    ids=["a row for each side", "and for each name", "separate weights"],
)
def test_each_side_is_scaled_by_what_it_sees(model, means):
    team = sided("il", scaling=True, **model)
    start = compiled(lambda: learner_of(Steady(), team).start(team.build(0), np.uint32(0)))
    np.testing.assert_allclose(start().params.normalisers[0].moments.mean[..., 0], means, rtol=1e-5)


def test_rewards_are_shared_within_a_side_and_only_the_teams_make_the_score():
    learner = learner_of(Steady(), sided("il"), team_reward=0.5)
    game = learner.game

    def rollout():
        episodes, transitions, *_ = collected(learner, game.team.build(0), 1)[1]
        return episodes.totals["score"][0], rewards.shared(game, learner.settings, transitions)[
            0, 0
        ]

    score, paid = compiled(rollout)()
    assert score == pytest.approx(101)
    np.testing.assert_allclose(paid, [25.75, 257.5, 75.25, 752.5], rtol=1e-5)


def test_both_sides_learn_and_only_the_team_is_counted():
    settings = LEARNS | {
        "train.team": "agent_[02]",
        "train.team_reward": 0.5,
        "model.names": False,  # so that agents 0 and 1 can differ only by their weights
        "model.critic": "separate",
        "method.width": 4,
    }
    result = heedful.train(Rivals, "commnet", steps=40_000, settings=settings, **QUIET).result
    scores = [*result["agent_scores"].values()]
    assert min(scores[0], scores[1] / 10, scores[2]) > 0.9
    assert scores[3] == pytest.approx(0.5, abs=0.12)
    assert result["score"] == pytest.approx(scores[0] + scores[2])
    assert result["bits_per_step"] == 4 * 32
