"""The measures on hand-built teams, whose true values are known."""

from dataclasses import dataclass, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import LEARNS, QUIET, Secret, learner_of, lively, team_of

import heedful
from heedful import Spec
from heedful.evaluation.audit import audit
from heedful.evaluation.episodes import EpisodeSource
from heedful.evaluation.signalling import mutual_information
from heedful.methods import Heard, Message, Method
from heedful.methods.commnet import CommNet
from heedful.methods.symbol import Symbol
from heedful.play.game import Game
from heedful.report.verdict import sentences
from heedful.team.senders import Senders
from heedful.training import influence_reward
from heedful.xla.options import compiled

K = 4


@dataclass(frozen=True)
class Tell(Method):
    """Says what it sees, and hears one sender."""

    heeded: int = 0
    has_words: bool = True

    @property
    def vocabulary(self):
        return np.eye(K, dtype="f") if self.has_words else None

    def send(self, weights, thought, cues):
        return Message(thought[:K])

    def receive(self, weights, thought, inbox):
        attention = (jnp.arange(len(inbox.arrived)) == self.heeded) * 1.0
        return Heard(inbox.total(attention), attention)


def blank(team):
    """A params that sees its observation in its first K values, and does nothing with it."""
    params = jax.tree.map(np.zeros_like, team.build(0))
    params.network.trunk.first.weight[:K, :K] = np.eye(K)
    return params


def obedient(team, strength=30.0):
    """Names what it hears."""
    params = blank(team)
    params.network.reader.other.weight[:K, :K] = np.eye(K)
    params.network.heads.weight[:K, :K] = strength * np.eye(K)
    return params


def audited(world, team, params, episodes=128):
    found = audit(EpisodeSource(Game(world, team), False), params, team.build(0), episodes, seed=0)
    of_run = {"benefit": None, "code_differs": [], "scores_cancel": False}
    return found | {"text": " ".join(sentences(found | of_run))}


def test_a_deaf_listener_gives_0_everywhere():
    world = Secret(secrets=K)
    team = team_of(world, Tell())
    params = eqx.tree_at(
        lambda b: b.network.reader.other.weight, obedient(team), np.zeros((8, K), "f")
    )
    params.network.reader.own.weight[:] = np.eye(8) / 10
    found = audited(world, team, params)
    assert not np.any([found["influence"], found["attention_manipulation"]])
    assert not any(found["delayed_influence"])
    assert (
        found["dependence"]["mute"] == found["dependence"]["shuffle"] == {"loss": 0, "ci": [0, 0]}
    )
    assert "No agent's next action moves" in found["text"]


def test_a_perfect_protocol_gives_ln_k_and_only_the_true_edge_in_a_team_of_6():
    world = Secret(agents=6, secrets=K)
    team = team_of(world, Tell(), shared=False)
    one = team_of(world, Tell(), names=False)
    params = jax.tree.map(lambda *each: np.stack(each), *[blank(one)] * 5, obedient(one))
    found = audited(world, team, params, episodes=300)
    influence = np.array(found["influence"])
    assert influence[5, 0] == pytest.approx(np.log(K), abs=0.05)
    assert np.count_nonzero(influence) == np.count_nonzero(found["attention_manipulation"]) == 1
    assert found["attention_manipulation"][5][0] == pytest.approx(30, abs=0.01)
    assert found["untrained_influence"] < 1e-3 and found["faithfulness"] > 0.3

    dependence = found["dependence"]
    for way in ("mute", "shuffle"):
        assert dependence[way]["loss"] == pytest.approx(4 * (1 - 1 / K), abs=0.3)
        assert [lost[way]["loss"] for lost in dependence["senders"]] == [
            dependence[way]["loss"],
            0,
            0,
            0,
            0,
            0,
        ]
    signalling = found["signalling"]
    assert signalling["entropy"] == pytest.approx([np.log(K)] * 6, abs=0.03)
    assert signalling["coordination"][5][0] == pytest.approx(np.log(K), abs=0.03)
    assert max(signalling["speaker_consistency"]) < 0.02
    assert (
        "agent_0 moves agent_5 most" in found["text"]
        and "it needs those of agent_0." in found["text"]
    )


def test_continuous_messages_get_an_influence_but_no_attention_manipulation():
    world = Secret(agents=2, secrets=K)
    team = team_of(world, Tell(has_words=False))
    found = audited(world, team, obedient(team))
    # The real message is one of 16 in the mixture, and each of the other 15 equals it with 1/K.
    expected = -np.log((1 + np.random.default_rng(0).binomial(15, 1 / K, 10**5)) / 16).mean()
    assert found["influence"][1][0] == pytest.approx(expected, abs=0.08)
    assert found["attention_manipulation"] is None and found["signalling"] is None


def test_a_listener_who_reacts_to_no_purpose_shows_influence_but_no_dependence():
    world = Secret(secrets=K)
    team = team_of(world, Tell(heeded=1))
    found = audited(world, team, obedient(team), episodes=512)
    assert found["influence"][2][1] == pytest.approx(np.log(K), abs=0.05)
    for way in ("mute", "shuffle"):
        low, high = found["dependence"][way]["ci"]
        assert low < 0 < high < 0.3
    assert "shows no need" in found["text"]


def test_a_listener_who_reacts_3_steps_late_shows_that_lag():
    world = Secret(agents=2, secrets=K, steps=12)
    team = team_of(world, Tell(), memory="gru", width=4 * K)
    params, width = blank(team), 4 * K
    # What is heard enters the first of four blocks of memory, and moves on a block each step.
    params.network.reader.other.weight[:K] = np.eye(K)
    params.network.memory.from_input.bias[: 2 * width] = np.repeat([50, -50], width)
    params.network.memory.from_input.weight[2 * width :] = 9 * np.eye(width)
    params.network.memory.from_state.weight[2 * width :] = 9 * np.eye(width, k=-K)
    params.network.heads.weight[:K, -K:] = 5 * np.eye(K)
    found = audited(world, team, params)
    assert not np.any(found["influence"])
    assert np.flatnonzero(found["delayed_influence"]).tolist() == [3]
    assert "3 steps later" in found["text"]


def test_an_on_off_signal_gives_the_divergence_of_on_from_off_and_moves_goals():
    class Aims(Secret):
        spec = Spec(2, 2, 2, 4, goals=("rest", "hunt"))

    world = Aims(agents=2)
    team = team_of(world, "signal")
    params = jax.tree.map(np.zeros_like, team.build(0))
    params.network.reader.other.weight[0] = 1
    params.network.heads.weight[1, 0] = np.log(9)  # on: (0.1, 0.9); off: (0.5, 0.5)
    params.network.trunk.first.weight[1, 1] = params.network.reader.own.weight[1, 1] = 1
    params.network.goal_layer.layers[0].weight[:] = np.eye(8)
    # Whoever signals leans, barely, to hunting.
    params.network.goal_head.weight[1, :2] = np.log(3), 1e-4
    found = audited(world, team, params)
    by_hand = 0.1 * np.log(0.2) + 0.9 * np.log(1.8)
    np.testing.assert_allclose(
        found["attention_manipulation"], [[0, by_hand], [by_hand, 0]], atol=1e-4
    )
    goals = {name: matrix[1][0] for name, matrix in found["goals"].items()}
    on_goals = 0.75 * np.log(1.5) + 0.25 * np.log(0.5)
    assert goals == pytest.approx(
        {"with_message": 0.75, "without": 0.5, "manipulation": on_goals}, abs=1e-3
    )


def test_other_symbols_are_weighed_by_the_senders_odds():
    world = Secret(agents=2, secrets=K, steps=9)
    team = team_of(world, Symbol(symbols=3))
    params, odds = blank(team), np.array([0.6, 0.3, 0.1])
    params.network.heads.bias[K : K + 3] = np.log(odds)
    params.network.reader.other.weight[:3, :3] = np.eye(3)
    params.network.heads.weight[:3, :3] = 2 * np.eye(3)
    policies = np.exp(2 * np.eye(3, K)) / (np.exp(2) + 3)
    others = odds * (1 - np.eye(3)) / (1 - odds[:, None])
    expected = odds @ (policies * np.log(policies / (others @ policies))).sum(1)
    found = audited(world, team, params, episodes=512)
    assert found["attention_manipulation"][1][0] == pytest.approx(expected, abs=0.01)


def test_with_two_rounds_a_relayed_message_is_not_a_direct_edge():
    class Line(Secret):
        def _show(self, *state):
            return eqx.tree_at(
                lambda t: t.links,
                super()._show(*state),
                np.eye(3, k=-1, dtype=bool),
                is_leaf=lambda x: x is None,
            )

    team = team_of(Line(), CommNet(rounds=2))
    influence = audited(Line(), team, lively(team))["influence"]
    np.testing.assert_array_equal(np.array(influence) > 0, np.eye(3, k=-1))


def test_one_legal_action_gives_no_influence():
    class Forced(Secret):
        def _show(self, *state):
            mask = np.tile(np.arange(K) == 2, (3, 1))
            return eqx.tree_at(
                lambda t: t.action_mask, super()._show(*state), mask, is_leaf=lambda x: x is None
            )

    team = team_of(Forced(secrets=K), Tell())
    found = audited(Forced(secrets=K), team, obedient(team))
    assert not np.any([found["influence"], found["attention_manipulation"]])


def test_only_the_teams_members_are_tried_and_counted():
    world = Secret(agents=12, secrets=K, steps=2)
    members = tuple(index in (0, 11) for index in range(12))
    team = replace(team_of(world, Tell(), names=False), members=members)
    params = jax.tree.map(lambda w: np.stack([w, w]), obedient(replace(team, members=None)))
    found = audited(world, team, params, episodes=32)
    assert found["team"] == ["agent_0", "agent_11"] and not found["skipped"]
    assert tuple(lost is not None for lost in found["dependence"]["senders"]) == members
    assert "on 1 of 2 links" in found["text"] and "it needs those of agent_0." in found["text"]
    assert not found["is_silent"]


def test_mutual_information_by_hand():
    assert mutual_information(np.array([[5, 0], [0, 5]])) == pytest.approx(np.log(2))
    assert mutual_information(np.array([[1, 3], [2, 6]])) == pytest.approx(0, abs=1e-12)


def test_the_intrinsic_reward_cannot_be_farmed():
    nats = np.zeros((3, 1, 2, 2))
    nats[1, 0, 1, 0] = 50  # on the second row, agent 0's word moves agent 1 without limit

    def paid(commonness):
        return influence_reward.reward(nats, Senders(), np.full((3, 1, 2), commonness), 1, 1)[:, 0]

    np.testing.assert_allclose(paid(0.25), [[0.75, 0], [0, 0], [0, 0]])
    assert not paid(1.0).any()


def test_attention_manipulation_is_logged_as_a_team_learns_to_heed_a_signal():
    settings = LEARNS | {"world.agents": 2}
    log = heedful.train(Secret, "signal", steps=60_000, settings=settings, **QUIET).log
    assert log[0]["attention_manipulation"] < 0.1 < 1 < log[-1]["attention_manipulation"]


def test_the_intrinsic_reward_is_paid_in_the_first_half_of_training_and_is_no_part_of_the_score():
    world = Secret(pay=0.0)
    team = team_of(world, Symbol(manipulation_reward=1.0))
    learner = learner_of(world, team, steps=1000, discount=0.0, learning_rate=0.0)

    @compiled
    def after_an_update(steps):
        state = learner.start(lively(team), np.uint32(0))._replace(steps=steps)
        state, summary = learner.update(state, pause=0)
        return state.objective.mean, summary.tally.ended.totals["score"]

    (early, score), (late, _) = after_an_update(np.uint32(0)), after_an_update(np.uint32(500))
    assert early > 1e-4 and abs(late) < 1e-6 and score == 0


def test_in_a_large_team_only_the_most_influential_senders_are_tried_alone():
    world = Secret(agents=12, steps=2)
    team = team_of(world, "commnet", shared=False)
    params = lively(team)
    say = params.network.method["say"]
    say.weight[[3, 7]] = 0  # so these two always say the same
    found = audit(EpisodeSource(Game(world, team), False), params, team.build(0), 8, seed=0)
    senders = found["dependence"]["senders"]
    assert [index for index, lost in enumerate(senders) if lost is None] == [3, 7]
    assert "10 most influential" in found["skipped"]["dependence_on_other_senders"]
    assert found["delayed_influence"][0] > 0
