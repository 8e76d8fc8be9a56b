"""Taking a team away: as a policy, as ONNX, and as the start of another run."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import deploy
import jax
import numpy as np
import pytest
import zoo
from probes import METHODS, QUIET, SMALL, Secret, converse, lively, team_of

import heedful
from heedful.config.recipe import Recipe
from heedful.deployment.conversion import converted
from heedful.deployment.export import export
from heedful.deployment.policy import Policy
from heedful.evaluation.episodes import EpisodeSource, Player
from heedful.experiment import build
from heedful.methods.commnet import CommNet
from heedful.methods.tarmac import TarMAC
from heedful.play.game import Game
from heedful.team.normalisation import Moments
from heedful.worlds.traffic_junction import TrafficJunction
from heedful.xla.options import compiled

SHAPES = [
    {"memory": "gru", "scaling": True, "critic": "separate"},
    {"memory": "lstm", "shared": False, "scaling": True, "reader": "lstm"},
    {"names": False, "critic": "separate", "channel": {"bits": 3}},
]


def scaled(team):
    params = lively(team)
    normalisers = [
        it._replace(moments=Moments(it.moments.mean, 0.3 + np.abs(it.moments.variance)))
        for it in params.normalisers
    ]
    return params._replace(normalisers=tuple(normalisers))


@dataclass(frozen=True)
class Prying(CommNet):
    """Sends its unbounded thought, and reads every row, its own too."""

    def receive(self, weights, thought, inbox):
        return heedful.methods.Heard(inbox.unmasked.sum(0))


EXPORTED = [*METHODS[1:], TarMAC(rounds=3), Prying(width=None)]


@pytest.mark.parametrize("method", EXPORTED, ids=str)
def test_robots_that_share_only_messages_choose_as_the_team_does(method):
    world, index = Secret(secrets=5), EXPORTED.index(method)
    team = team_of(world, method, **SHAPES[index % 3])
    if index % 2:  # so that each shape is tried with and without an outsider
        team = replace(team, members=(True, False, True))
    params, seen = scaled(team), np.random.default_rng(0).normal(size=(6, 3, 5)).astype("f")
    manifest = export(team, params, "greedy", Path("export"))
    assert ("agent_1" in manifest["team"]) == (team.members is None)
    robots = [deploy.Robot(Path("export"), agent) for agent in range(3)]
    whole = compiled(lambda params: converse(team, params, seen, "greedy"))(params)
    for time, rows in enumerate(seen):
        outputs = deploy.step(robots, [{"observation": row, "signal": row[0] > 0} for row in rows])
        policy = [output["policy"] for output in outputs]
        np.testing.assert_allclose(policy, whole.policy.probs[time], atol=1e-4)
        assert [output["action"][0] for output in outputs] == whole.decision.action[time].tolist()
        assert team.is_member[1] or not robots[1].run("speak")["sent"]


def test_an_export_samples_only_legal_actions_in_the_worlds_own_units():
    for env in (zoo.Masked, zoo.Odd):
        game = build.game_of(Recipe.named(env, "random", 0).resolved(None, {}))
        layout, folder = game.world.agent_layout, Path(env.__name__)
        export(game.team, game.team.build(0), "sample", folder)
        for index, agent in enumerate(layout.agents):
            robot = deploy.Robot(folder, index)
            news = {"action_mask": [0, 1, 1, 1, 1]} if env is zoo.Masked else {}
            drawn = [robot.run("act", **news)["action"] for _ in range(60)]
            actions = [layout.decode(index, action) for action in drawn]
            if env is zoo.Masked:
                options = env().action_space(agent).n
                assert set(actions) == set(range(1, options))
                # With nothing legal, it takes any of its own options and none of the padding.
                chances = robot.run("act", action_mask=False)["policy"]
                np.testing.assert_array_equal(chances > 0, np.arange(5) < options)
            elif agent != "tuple":  # whose bounds a float32 cannot hold
                assert all(map(env().action_space(agent).contains, actions))


def test_a_method_that_draws_its_own_noise_is_refused():
    @dataclass(frozen=True)
    class Noisy(CommNet):
        def send(self, weights, thought, cues):
            return heedful.methods.Message(jax.random.normal(cues.key, (self.width,)))

    team = team_of(Secret(), Noisy())
    with pytest.raises(heedful.UsageError, match=r"must not use `cues.key`"):
        export(team, team.build(0), "greedy", Path("export"))
    assert not Path("export").exists()


def test_a_users_method_that_is_converted_wrongly_is_refused(monkeypatch):
    monkeypatch.setattr(
        "heedful.deployment.export.converted",
        lambda half, inputs: converted(
            lambda given: half(given | {"messages": -given["messages"]}), inputs
        ),
    )
    team = team_of(Secret(), Prying())
    with pytest.raises(heedful.UsageError, match="act gives other numbers"):
        export(team, lively(team), "greedy", Path("export"))


def test_a_policy_repeats_recorded_episodes_and_forgets_at_a_reset():
    world = TrafficJunction(arrival_chance=0.9)
    team = team_of(world, "tarmac", {"delay": 1, "range": 4.0}, memory="gru")
    params = lively(team, seed=3)

    def watch(params, played):
        return replace(played.before.now, metrics={}, targets={}), played.output.decision.action

    player = Player(EpisodeSource(Game(world, team), greedy=True), watch, size=3)
    steps = [seen for _, seen in player.play(params, next(player.batches(0, 3)))]
    policy, names = Policy(team, params, "greedy", 0), world.agent_layout.agents
    for episode in range(3):
        policy.reset()
        for now, actions in jax.tree.map(lambda x, e=episode: x[e], steps):
            cues = zip(names, now.alive, now.joined, now.distances, strict=True)
            infos = {a: {"alive": x, "joined": y, "distances": z} for a, x, y, z in cues}
            chosen = policy.act(dict(zip(names, now.observation, strict=True)), infos)
            np.testing.assert_array_equal(
                np.array([*chosen.values()])[now.alive], actions[now.alive]
            )
    assert 0.1 < np.mean([actions[now.alive].mean() for now, actions in steps[1:]]) < 0.9
    with pytest.raises(heedful.UsageError, match="Did you mean agent_1"):
        policy.act({"agent1": np.zeros(world.spec.observation_size)})


@pytest.fixture
def stored():
    return shutil.copytree(Path(__file__).parent / "stored" / "format-1", "stored")


def test_three_lines_play_a_stored_team(stored):
    policy, env, rewards = heedful.load(stored).policy(), heedful.parallel_env("switch-riddle"), []
    for seed in range(300):
        observations, _ = env.reset(seed=seed)
        policy.reset()
        while env.agents:
            observations, reward, *_ = env.step(policy.act(observations))
        rewards.append(reward["agent_0"])
    expected = heedful.load(stored).result["metrics"]["reward_per_agent"]
    assert np.mean(rewards) == pytest.approx(expected, abs=0.1)


def test_a_new_run_starts_from_an_old_ones_weights_and_logs_to_tensorboard(stored, cli):
    job = ["train", "switch-riddle", f"--start-from={stored}", "--steps=1", "--tensorboard"]
    sets = [f"--set=train.{s}" for s in ("learning_rate=0", "optimiser=adam", "eval_episodes=2000")]
    result = json.loads(cli(*job, *sets, "--out=new", "--json")[1])
    assert result["score"] == heedful.load(stored).evaluate(2000, seed=0)["score"] > 1.5
    (events,) = Path("new/tensorboard").iterdir()
    assert b"metrics/reward_per_agent" in events.read_bytes()
    status, _, errors = cli(*job, "--set=model.width=7", "--out=other")
    assert status == 2 and "does not fit" in errors and not Path("other").exists()


def test_samp_says_when_it_falls_back_and_refuses_a_target_that_cannot_fit(caplog):
    def train(**settings):
        return heedful.train(Secret, "samp", steps=1, settings=SMALL | settings, **QUIET)

    for target, message in [
        ([[0, 1], [1, 0]], "3 rows of 3"),
        (lambda observations: 0, "two arguments"),
        (lambda observations, state: observations, r"gave shape \(3, 2\), and must give \(3, 3\)"),
    ]:
        with pytest.raises(heedful.UsageError, match=message):
            train(**{"method.target": target})
    assert "joint-reward" not in caplog.text
    train()
    assert "joint-reward" in caplog.text
