"""Lists of senders, their offsets, and links that a method closes."""

from dataclasses import dataclass, replace
from pathlib import Path

import deploy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import QUIET, SMALL, Secret, lively, team_of

import heedful
from heedful import UsageError
from heedful.adapters.checked import CheckedWorld
from heedful.adapters.to_pettingzoo import ParallelWorld
from heedful.config.settings import TrainSettings
from heedful.deployment.export import export
from heedful.deployment.policy import Policy
from heedful.env.arrays import make_key
from heedful.evaluation.audit import audit
from heedful.evaluation.episodes import EpisodeSource, Player
from heedful.evaluation.evaluation import Evaluator
from heedful.evaluation.recording import Recorder
from heedful.methods import Heard, Message
from heedful.methods.commnet import CommNet
from heedful.methods.samp import SAMP
from heedful.methods.symbol import Symbol
from heedful.methods.tarmac import TarMAC
from heedful.play.game import Game
from heedful.training.learner import Learner
from heedful.xla.options import compiled

AGENTS = 4
AT = np.array([[0, 0], [3, 0], [3, 4], [0, 1]], "f")


def lists_at(time):
    """Each agent hears the one 1, 2 or 3 places on, and agent 0 if that is another."""
    first = (jnp.arange(AGENTS) + 1 + time % 3) % AGENTS
    return jnp.stack([first, jnp.where(first == 0, -1, 0)], axis=1)


@dataclass(frozen=True)
class Ring(Secret):
    """Gives the same changing links as lists or, if not `listed`, as a matrix."""

    agents: int = AGENTS
    listed: bool = True

    def _show(self, state, named, key):
        now, lists = super()._show(state, named, key), lists_at(state[1])
        now = replace(now, positions=jnp.asarray(AT) * (1 + state[1]), distances=None)
        if self.listed:
            return replace(now, senders=lists)
        return replace(now, links=(lists[:, :, None] == jnp.arange(AGENTS)[None, None]).any(1))


def both_ways(method, channel=None, **model):
    worlds = [CheckedWorld(Ring(listed=listed), "ring") for listed in (True, False)]
    games = [Game(world, team_of(world, method, channel, **model)) for world in worlds]
    return games, lively(games[0].team)


def played(game, params, watch, greedy=True):
    player = Player(EpisodeSource(game, greedy), lambda _, step: watch(step), size=2)
    steps = [seen for _, seen in player.play(params, next(player.batches(0, 2)))]
    return jax.tree.map(lambda *each: np.stack(each), *steps)


@dataclass(frozen=True)
class Near(CommNet):
    """Weighs each message by where its sender is and who it is, in each round's own way."""

    width: int = 3
    needs_offsets = True

    def build(self, sizes, rng):
        gains = rng.normal(size=(self.rounds, sizes.offset)).astype("f")
        return super().build(sizes, rng) | {"gains": gains}

    def send(self, weights, thought, cues):
        payload = super().send(weights, thought, cues).payload * (-1) ** cues.round
        return Message(
            payload, to=(jnp.arange(AGENTS) != (cues.agent + 2) % AGENTS) | (thought[0] > 1)
        )

    def receive(self, weights, thought, inbox):
        attention = inbox.softmax(
            0.1 * inbox.offsets @ weights["gains"][inbox.round] + inbox.senders
        )
        return Heard(inbox.total(attention), attention)


@pytest.mark.parametrize(
    ("method", "channel"),
    [(SAMP(rounds=2), {"range": 9}), (TarMAC(), {"delay": 1}), (Near(), {"delay": 2, "bits": 3})],
    ids=["samp", "tarmac", "own"],
)
def test_a_team_acts_on_lists_as_on_the_same_links_in_a_matrix(method, channel):
    games, params = both_ways(method, channel)

    def watch(step):
        talk = step.output.talk
        return step.output.policy.probs, step.output.senders.as_matrix(talk.arrived[0]), talk.cost

    listed, whole = (played(game, params, watch) for game in games)
    assert listed[1].any()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), listed, whole)


def test_training_the_audit_and_the_replay_find_the_same_on_lists(monkeypatch):
    monkeypatch.setattr("heedful.evaluation.audit.FORKS", 0)  # which draw a number for each link
    games, params = both_ways(SAMP(target="knows"), {"delay": 1})

    def findings(game):
        source = EpisodeSource(game, greedy=True)
        found, arrays = audit(source, params, params, 16, 0), Recorder(source)(params, 0, 0).arrays
        learner = Learner(game, TrainSettings(worlds=4, rollout=8, minibatches=2))
        update = compiled(lambda: learner.update(learner.start(params, np.uint32(0)), 0)[1].terms)
        return {
            "influence": np.array(found["influence"]),
            "linked": np.array(found["samples"]["linked"]),
            "losses": [
                [way["loss"] for way in it.values()] for it in found["dependence"]["senders"]
            ],
            "terms": update(),
        } | {name: 1.0 * arrays[name] for name in ("arrived", "attention", "target", "without")}

    listed, whole = map(findings, games)
    assert listed["influence"].max() > 1e-3 and listed["target"].any()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), listed, whole)


def test_words_on_lists_are_counted_and_paid_by_sender():
    game = both_ways(Symbol(manipulation_reward=1))[0][0]
    params, learner = lively(game.team), Learner(game, TrainSettings(worlds=4, minibatches=2))
    found = audit(EpisodeSource(game, greedy=False), params, params, 32, 0)
    assert np.array(found["samples"]["raised"])[[1, 2, 3], 0].all()
    assert not np.diagonal(found["signalling"]["coordination"]).any()
    summary = compiled(lambda: learner.update(learner.start(params, np.uint32(0)), 0)[1])()
    assert summary.manipulation[0] > 0


@dataclass(frozen=True)
class Echo(CommNet):
    needs_offsets = True

    def receive(self, weights, thought, inbox):
        return Heard(jnp.concatenate([inbox.offsets.ravel(), inbox.senders]))


@pytest.mark.parametrize("drop", [0, 1])
def test_a_receiver_knows_who_and_where_each_sender_is_only_if_its_message_arrives(drop):
    (game, _), params = both_ways(Echo(), {"drop": drop})
    heard = played(game, params, lambda step: step.output.talk.heard.content[0])[0, 0]
    expected = [[0, 4, -3, 0, 2, 0], [0, -1, 0, 0, 0, -1]] if not drop else [[0] * 4 + [-1] * 2] * 2
    np.testing.assert_array_equal(heard[[1, 3]], expected)


def test_a_policy_and_robots_act_on_lists_as_the_team_does():
    (game, _), params = both_ways(Near(rounds=3), memory="gru")
    team, world = game.team, game.world
    manifest = export(team, params, "greedy", Path("export"))
    assert manifest["inputs"]["messages"]["shape"] == [2, 3]
    robots = [deploy.Robot(Path("export"), agent) for agent in range(AGENTS)]
    policy, env = Policy(team, params, "greedy", 0), ParallelWorld(world.world, "ring")
    (observations, infos), state = env.reset(seed=0), team.start()
    step = jax.jit(
        lambda state, now: team.step(params, state, team.inputs(now), make_key(0, 0), "greedy")
    )
    for time in range(4):
        seen, everyone = np.stack([*observations.values()]), np.ones(AGENTS, bool)
        now = heedful.TimeStep(
            seen,
            0,
            alive=everyone,
            joined=~everyone,
            senders=lists_at(time),
            positions=AT * (1 + time),
        )
        state, output = step(state, now)
        senses = [
            {"observation": observations[a]} | {c: infos[a][c] for c in manifest["cues"]}
            for a in infos
        ]
        chances = [each["policy"] for each in deploy.step(robots, senses)]
        np.testing.assert_allclose(chances, output.policy.probs, atol=1e-4)
        actions = policy.act(observations, infos)
        assert [*actions.values()] == output.decision.action.tolist()
        observations, *_, infos = env.step(actions)


def test_a_silent_teams_policy_asks_for_no_lists():
    (game, _), params = both_ways("il", {"delay": 1})
    actions = Policy(game.team, params, "greedy", 0).act(
        {"agent_0": [0, 1]}, {"agent_0": {"alive": 1}}
    )
    assert actions["agent_0"] in (0, 1)


@dataclass(frozen=True)
class Whisper(CommNet):
    """Speaks to the last agent alone."""

    width: int = 3

    def send(self, weights, thought, cues):
        return super().send(weights, thought, cues)._replace(to=[False, False, False, True])

    def receive(self, weights, thought, inbox):
        return Heard(inbox.unmasked.sum(0) - inbox.own)


def test_a_closed_link_carries_nothing_and_costs_nothing():
    world = Secret(agents=4)
    game = Game(world, team_of(world, Whisper()))
    params = lively(game.team)
    heard = played(game, params, lambda step: step.output.talk.heard.content[0])
    np.testing.assert_array_equal(np.abs(heard).max((0, 1, 3)) > 1e-6, [0, 0, 0, 1])
    # Three of the twelve links are open, and a whole message is 96 bits.
    assert Evaluator(game, False)(params, 4, 0)["bits_per_step"] == pytest.approx(96 / 4)
    # Within a range of 1.5 only agent 2 reaches agent 3, by one of its two links.
    near = replace(game, team=team_of(world, Whisper(), {"range": 1.5}))
    assert Evaluator(near, False)(params, 4, 0)["bits_per_step"] == pytest.approx(96 / 2 / 4)


def test_an_audit_finds_what_is_said_by_the_choice_of_links_alone():
    @dataclass(frozen=True)
    class Knock(heedful.Method):
        def send(self, weights, thought, cues):
            return Message(jnp.ones(1), to=jnp.full(2, thought[1] > 0.5))

        def receive(self, weights, thought, inbox):
            return Heard(inbox.payloads.sum(0))

    world = Secret(agents=2)
    team = team_of(world, Knock(), names=False)
    params = jax.tree.map(np.zeros_like, team.build(0))
    network = params.network
    network.trunk.first.weight[1, 1] = network.reader.other.weight[0, 0] = 1
    network.heads.weight[1, 0], network.heads.bias[0] = 60, 30
    found = audit(EpisodeSource(Game(world, team), False), params, params, 128, 0)
    assert found["score"] == 4 and found["influence"][1][0] == pytest.approx(np.log(2), abs=0.08)
    assert found["dependence"]["shuffle"]["loss"] == pytest.approx(2, abs=0.5)


def giving(**fields):
    def show(self, *state):
        return replace(Secret._show(self, *state), **fields)

    return type("Odd", (Secret,), {"_show": show})


def sending(**fields):
    def send(self, weights, thought, cues):
        return CommNet.send(self, weights, thought, cues)._replace(**fields)

    return type("Odd", (CommNet,), {"send": send})


@pytest.mark.parametrize(
    ("world", "method", "message"),
    [
        (giving(senders=np.zeros(3, int)), "il", r"must be \(3, places\)"),
        (giving(senders=np.eye(3, dtype=bool)), "il", "For a mask, give links"),
        (Secret, Echo, "needs the agents' positions"),
        (Ring, type("Forgets", (Echo,), {"needs_offsets": False}), "must set needs_offsets"),
        (Secret, sending(sent=np.ones(3, bool)), "To close single links, give `to`"),
        (Secret, sending(to=1), "a value for each of 3 agents"),
    ],
)
def test_a_mistake_names_its_cause(world, method, message):
    with pytest.raises(UsageError, match=message):
        heedful.train(world, method, settings=SMALL, **QUIET)
