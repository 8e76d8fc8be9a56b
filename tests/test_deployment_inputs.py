"""What a deployed team is given: infos, masks, large offsets, corrupt packets and bad readings."""

from dataclasses import dataclass, replace

import deploy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from probes import Secret, lively, team_of

from heedful import Spec, TimeStep, UsageError, World
from heedful.adapters.checked import CheckedWorld
from heedful.adapters.to_pettingzoo import ParallelWorld
from heedful.deployment.export import export
from heedful.deployment.policy import Policy
from heedful.deployment.ranges import message_range
from heedful.env.agent_layout import MASK, AgentLayout
from heedful.env.arrays import make_key
from heedful.env.spec import spec_of
from heedful.methods import Message
from heedful.methods.commnet import CommNet
from heedful.methods.ic3net import IC3Net
from heedful.methods.symbol import Symbol
from heedful.methods.vain import VAIN
from heedful.play.game import Game
from heedful.training.collection import rollout_keys
from heedful.xla.options import compiled

STEPS = 8
SEEN = np.random.default_rng(0).normal(size=(STEPS + 1, 3, 2)).astype("f")
CLOCKS = (((0, 1.7e9),), ((0, -4e9), (1, 5e6)), ())  # each agent's origins


class Rota(World):
    """Agent 0 is replaced at step 2, agent 1 is away at 3, and agent 2 is cut short at 6.

    Only `step` says who is there. An action is a pick, of which one option is illegal, and a
    control, which shows the slightest change in what an agent knows.
    """

    spec = Spec(agents=3, observation_size=2, actions=3, controls=1, max_steps=STEPS)

    def reset(self, key):
        return jnp.int32(0), TimeStep(jnp.asarray(SEEN[0]), 0.0)

    def step(self, time, actions, key):
        time, no = time + 1, jnp.bool_(False)
        return time, TimeStep(
            observation=jnp.asarray(SEEN)[time],
            reward=0.0,
            truncated=time >= STEPS,
            alive=jnp.stack([~no, time != 3, time <= 6]),
            joined=jnp.stack([time == 2, no, no]),
            leaving=jnp.stack([no, no, time == 6]),
            action_mask=jnp.tile(jnp.arange(4) != time % 3, (3, 1)),
        )


@dataclass(frozen=True)
class Crew:
    """A team in `Rota` whose observations lie at `CLOCKS`, with the actions of a rollout."""

    world: World
    team: object
    params: object
    actions: np.ndarray
    acts: np.ndarray

    def episode(self):
        """Each step's observations and infos, as an environment gives them."""
        env = ParallelWorld(self.world, "rota")
        observations, infos = env.reset()
        for _ in range(STEPS):
            rows = zip(observations.items(), self.team.layout.origin, strict=True)
            yield {agent: seen + origin for (agent, seen), origin in rows}, infos
            observations, *_, infos = env.step({a: env.action_space(a).sample() for a in infos})


@pytest.fixture(scope="module")
def crew():
    world = CheckedWorld(Rota(), "rota")
    team = team_of(world, IC3Net(width=4), memory="gru", scaling=True)
    params, game = lively(team), Game(world, team)
    params.normalisers[0].moments.variance[:] = 1
    params.network.heads.weight[3] *= 0.2  # so that the control is not clipped
    params.network.heads.bias[6] = 50  # the gate is open

    def play():
        def step(play, key):
            state, output = team.step(params, play.team_state, team.inputs(play.now), key, "greedy")
            shown = world.step(play.env_state, world.in_units(output.decision.action), key)
            after = game.moved(play, state, *shown)
            return after, (output.decision.action, play.now.acts)

        keys = rollout_keys(make_key(0, 0), STEPS - 1, 1)[:, 0, 0]
        return jax.lax.scan(step, game.opened(*world.reset(keys[0])), keys)[1]

    actions, acts = jax.device_get(compiled(play)())
    assert np.abs(actions[..., 1]).max() < 1 and (~acts).sum() == 3
    return Crew(
        world, replace(team, layout=replace(team.layout, origins=CLOCKS)), params, actions, acts
    )


@pytest.fixture(scope="module")
def policy(crew):
    return Policy(crew.team, crew.params, "greedy", 0)


@pytest.fixture(scope="module")
def episode(crew):
    return list(crew.episode())


@pytest.fixture(scope="module")
def folder(crew, tmp_path_factory):
    out = tmp_path_factory.mktemp("export")
    export(crew.team, crew.params, "greedy", out)
    return out


def test_a_policy_acts_as_in_training_whoever_comes_and_goes(crew, policy, episode):
    policy.reset()
    found = np.array([[*map(np.hstack, policy.act(*shown).values())] for shown in episode])
    np.testing.assert_allclose(found[crew.acts], crew.actions[crew.acts], atol=1e-5)


def test_robots_act_as_in_training_whoever_comes_and_goes(crew, folder, episode):
    robots, found = [deploy.Robot(folder, agent) for agent in range(3)], []
    cues = robots[0].team["cues"]
    assert cues == ["alive", "joined", "leaving", MASK]
    for observations, infos in episode:
        senses = [{"observation": observations[a]} | {c: infos[a][c] for c in cues} for a in infos]
        found.append([output["action"] for output in deploy.step(robots, senses)])
    np.testing.assert_allclose(np.array(found)[crew.acts], crew.actions[crew.acts], atol=1e-5)


def test_an_agent_that_is_left_out_returns_with_no_memory(policy, episode):
    observations, infos = episode[0]
    alone = {"agent_1": observations["agent_1"]}
    policy.reset()
    first, second = (policy.act(alone, infos)["agent_1"][1] for _ in range(2))
    policy.act({"agent_0": observations["agent_0"]}, infos)
    assert policy.act(alone, infos)["agent_1"][1] == first != second


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alive": None}, "trained with 'alive' in agent_1's info"),
        ({"joined": [1, 0]}, "agent_1's 'joined' must be one value"),
        ({MASK: None}, "trained with 'action_mask' in agent_1's info"),
    ],
)
def test_a_policy_names_the_info_that_it_cannot_do_without(policy, episode, change, message):
    observations, infos = episode[0]
    info = {cue: value for cue, value in (infos["agent_1"] | change).items() if value is not None}
    with pytest.raises(UsageError, match=message):
        policy.act(observations, infos | {"agent_1": info})


def test_a_policy_refuses_a_bad_reading_and_keeps_its_memory(crew, policy, episode):
    policy.reset()
    policy.act(*episode[0])
    observations, infos = episode[1]
    with pytest.raises(UsageError, match="agent_2's observation is not finite"):
        policy.act(observations | {"agent_2": np.array([0, np.inf])}, infos)
    control = policy.act(observations, infos)["agent_2"][1]
    assert control == pytest.approx(crew.actions[1, 2, 1], abs=1e-5)


def masked_policy(masks_in_infos):
    layout = replace(AgentLayout.of(zoo.Masked(), "ab"), masks_in_infos=masks_in_infos)
    team = replace(team_of(Secret(), "random"), spec=spec_of(layout, 4), layout=layout)
    seen = {"a": {"observation": np.zeros(3), MASK: np.int8([0, 0, 1])}, "b": np.zeros(11)}
    return Policy(team, team.build(0), "sample", 0), seen


def chosen(policy, *given):
    actions = [policy.act(*given) for _ in range(60)]
    return {agent: {int(action[agent]) for action in actions} for agent in actions[0]}


def test_a_mask_in_one_agents_observation_asks_for_no_infos():
    assert chosen(*masked_policy(())) == {"a": {2}, "b": {0, 1, 2, 3, 4}}


def test_a_mask_that_comes_on_some_steps_asks_for_infos_on_all():
    policy, seen = masked_policy(("b",))
    with pytest.raises(UsageError, match="'action_mask' in b's info"):
        policy.act(seen)
    assert chosen(policy, {"a": seen["a"]}) == {"a": {2}}
    assert chosen(policy, seen, {"b": {MASK: np.int8([0, 1, 0, 1, 0])}})["b"] == {1, 3}
    for infos in ({"a": {}, "b": {}}, {}):
        assert chosen(policy, seen, infos)["b"] == {0, 1, 2, 3, 4}


def conclusion(folder, observation=(0.5, -0.5), agent=2, **radio):
    """A robot's policy and memory after one step in which the two others sent 0.5s."""
    robot = deploy.Robot(folder, agent)
    said = robot.run("speak", observation=observation)["message"]
    outputs = robot.run("act", **{"messages": 0.5, "arrived": True} | radio)
    found = np.concatenate([said, outputs["action"], outputs["policy"], outputs["next_memory"]])
    assert np.isfinite(found).all()
    return found.tolist()


def packets(value):
    messages = np.full((3, 4), 0.5)
    messages[0, 2] = value
    return messages


@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf])
def test_a_corrupt_packet_counts_as_lost(folder, junk):
    lost = conclusion(folder, arrived=[0, 1, 1], linked=[0, 1, 1])
    unsent = conclusion(folder, arrived=[0, 1, 1])
    assert conclusion(folder, messages=packets(junk)) == lost != unsent
    assert conclusion(folder, messages=packets(junk), arrived=[0, 1, 1]) == unsent


@pytest.mark.parametrize("end", [-1, 1])
def test_a_wild_value_is_held_to_its_range(folder, end):
    wild, edge, inside = (conclusion(folder, messages=packets(end * x)) for x in (3e38, 1, 0.99))
    assert wild == edge != inside


def test_a_bad_reading_counts_as_the_usual_one(crew, folder):
    usual = conclusion(folder, (crew.params.normalisers[0].moments.mean[2, 0], 1))
    for junk in (np.nan, np.inf):
        assert conclusion(folder, (junk, 1)) == usual
    # Beyond float32, but finite: as in training, it is the most that the scaling lets through.
    assert conclusion(folder, (1e300, 1)) == conclusion(folder, (99, 1)) != usual


def test_nothing_overflows_with_unbounded_messages_and_no_scaling(tmp_path):
    team = team_of(Rota(), CommNet(width=None), memory="gru")
    export(team, lively(team), "sample", tmp_path)
    assert conclusion(tmp_path, (np.nan, 1)) == conclusion(tmp_path, (0, 1))
    conclusion(tmp_path, (3.4e38, -3.4e38), messages=3.4e38)
    assert conclusion(tmp_path, messages=1e6) != conclusion(tmp_path, messages=1e7)


@dataclass(frozen=True)
class Loud(CommNet):
    def send(self, weights, thought, cues):
        return Message(5 * super().send(weights, thought, cues).payload + 2)


@pytest.mark.parametrize(
    ("method", "channel", "ends"),
    [
        ("dial", {}, (0, 1)),
        (Symbol(symbols=200), {}, (0, 1)),
        (Loud(), {}, (-3, 7)),
        (CommNet(width=None), {"bits": 4}, (-1, 1)),
        ("tarmac", {"noise": 0.5}, (-5, 5)),
    ],
    ids=str,
)
def test_the_range_of_a_message_is_found(method, channel, ends):
    team = team_of(Secret(), method, channel)
    found = message_range(team, lively(team), "sample")
    np.testing.assert_allclose(found.T, np.tile(ends, (team.payload_size, 1)), atol=1.1e-3)


def test_each_value_of_a_message_has_its_own_range():
    team = team_of(Secret(), VAIN(width=None, key_width=2))
    low, high = message_range(team, lively(team), "sample")
    assert high[:2].tolist() == [1, 1] and (high[2:] > 1e15).all() and (low[2:] < -1e15).all()
