"""Observations keep their structure: pictures, sets, dicts, and encoders that users bring."""

import re
from dataclasses import replace
from pathlib import Path

import deploy
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pictures import Lookout
from probes import QUIET, SMALL, Secret, collected, converse, learner_of, lively, team_of
from scipy.signal import correlate

import heedful
from heedful import Spec, TimeStep, UsageError, World
from heedful.adapters.checked import CheckedWorld
from heedful.deployment.export import export
from heedful.env.agent_layout import AgentLayout, Role
from heedful.env.spaces import Space
from heedful.runs import checkpoints
from heedful.team.encoders import FILTERS, ConvEncoder, SetEncoder
from heedful.team.parts import default_encoder, sides
from heedful.training.critics import initial_params
from heedful.xla.convolutions import patches, with_plain_windows
from heedful.xla.options import compiled

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("shape", "picture"),
    [
        ((20, 20), (20, 20)),
        ((7, 7, 3), (7, 7)),
        ((3, 84, 80), (84, 80)),
        ((210, 160, 3), (210, 160)),
        ((5, 9, 26), (5, 9)),
        ((4, 36, 30, 1), (36, 30)),
        ((400,), None),
        ((27, 5), None),
        ((2, 3, 4), None),
    ],
)
def test_a_picture_is_known_by_its_shape_and_every_pixel_is_seen(shape, picture):
    assert default_encoder([Space("real", shape)]) == ("conv" if picture else "dense")
    if picture:
        assert sides(shape) == picture
        encoder = ConvEncoder(shape, 8, RNG)
        # In a blank picture every place ties for the maximum, and so has a gradient.
        slope = jax.jit(jax.grad(lambda x: encoder(x)[0]))(np.zeros(shape, "f"))
        assert slope.all()


def test_patches_times_a_kernel_are_a_correlation():
    picture, kernel = RNG.normal(size=(7, 8, 2)), RNG.normal(size=(3, 2, 2))
    ours = np.asarray(patches(jnp.asarray(picture), (3, 2), (2, 3))) @ kernel.ravel()
    np.testing.assert_allclose(ours, correlate(picture, kernel, "valid")[::2, ::3, 0], atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: eqx.nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=1, key=KEY),
        lambda: eqx.nn.Conv2d(4, 6, 2, dilation=2, groups=2, padding="SAME", key=KEY),
        lambda: eqx.nn.ConvTranspose2d(4, 3, 3, stride=2, key=KEY),
        lambda: jax.vmap(eqx.nn.Conv1d(7, 2, 3, key=KEY)),
        lambda: eqx.nn.MaxPool2d(3, 2, padding=1),
        lambda: eqx.nn.AvgPool2d((2, 3), 2, use_ceil=True),
    ],
)
def test_a_users_convolution_or_pooling_gives_the_same_by_plain_operations(make):
    layer, picture = make(), RNG.normal(size=(4, 7, 6)).astype("f")

    def ours(x):
        return with_plain_windows(lambda: layer(x))

    assert not re.search("conv_general|reduce_window", str(jax.make_jaxpr(ours)(picture)))
    np.testing.assert_allclose(jax.jit(ours)(picture), layer(picture), atol=1e-5)


def test_what_is_seen_does_not_depend_on_where_and_where_does():
    encoder, pictures = ConvEncoder((20, 20), 8, RNG), np.zeros((3, 20, 20), "f")
    pictures[0, 3:6, 4:7] = pictures[1, 12:15, 9:12] = np.eye(3)
    pictures[2, 3:6, 4:7] = np.eye(3)[::-1]
    what, where = np.split(jax.jit(jax.vmap(encoder))(pictures), [FILTERS], axis=1)
    np.testing.assert_allclose(what[0], what[1], atol=1e-5)
    assert np.abs(what[0] - what[2]).max() > 0.5 and np.abs(where[0] - where[1]).max() > 0.1


def test_a_set_is_the_mean_and_the_maximum_of_its_items():
    encoder, items = SetEncoder((4, 3), 5, RNG), RNG.normal(size=(4, 3)).astype("f")
    encoder.layers.layers[0].bias[:] = 1  # so that an empty row would show
    items[1] = 0
    each = items[[0, 2, 3]]
    for layer in encoder.layers.layers:
        each = np.maximum(each @ layer.weight.T + layer.bias, 0)
    np.testing.assert_allclose(encoder(items), [*each.mean(0), *each.max(0), 0.75], atol=1e-5)


class Yard(World):
    """Each agent has a camera, a list of things of which the last is empty, and a speed."""

    spec = Spec(agents=2, observation_size=6 * 6 * 2 + 4 * 3 + 1, actions=3, max_steps=3)

    def reset(self, key):
        return jnp.int32(0), TimeStep(self.seen(key), 0.0)

    def step(self, time, actions, key):
        return time + 1, TimeStep(self.seen(key), 1.0 * (actions == 0), truncated=time >= 2)

    def seen(self, key):
        camera = jax.random.randint(key, (2, 6, 6, 2), 0, jnp.array([256, 2])[None, None, None])
        things = jax.random.normal(key, (2, 4, 3)) + np.arange(4.0)[None, :, None]
        return {
            "camera": camera.astype(jnp.uint8),
            "things": things.at[:, -1].set(0),
            "speed": jax.random.uniform(key, (2,)),
        }


YARD = CheckedWorld(Yard(), "yard")


def test_a_rollout_stores_pictures_as_bytes_and_loses_nothing():
    team = team_of(YARD, "il")
    began, rollout = compiled(lambda: collected(learner_of(YARD, team), team.build(0), 2))()
    stored = rollout.transitions.inputs.observation
    assert (stored.bytes.dtype, stored.bytes.shape[-1], stored.reals.shape[-1]) == ("uint8", 72, 13)
    np.testing.assert_array_equal(team.encoding.unpacked(stored)[0], began.now.observation)


def test_pixels_and_items_share_their_statistics_so_order_is_still_nothing_to_a_set():
    team = team_of(YARD, "il", encoder="set", scaling=True, names=False)
    assert [part.kind for part in team.encoding.parts] == ["picture", "vector", "set"]
    learner = learner_of(YARD, team, worlds=64)
    state = compiled(learner.start)(lively(team)._replace(normalisers=team.build(0).normalisers), 0)
    camera, _, things = (it.moments.mean[0] for it in state.params.normalisers)
    np.testing.assert_allclose(camera, [127.5, 0.5], rtol=0.05)
    np.testing.assert_allclose(things, 0.75, atol=0.15)
    seen = np.repeat(np.asarray(state.episodes.now.observation[:1]), 3, axis=0)
    seen[1, :, -12:] = np.roll(seen[0, :, -12:], 3, axis=1)
    seen[2, :, -12:] = np.roll(seen[0, :, -12:], 1, axis=1)
    first, reordered, other = compiled(lambda: converse(team, state.params, seen).policy.probs)()
    np.testing.assert_allclose(first, reordered, atol=1e-5)
    assert np.abs(first - other).max() > 1e-3


class Mine(eqx.Module):
    """It holds functions, a dropout's chance and random whole numbers, and takes a dict."""

    conv: eqx.nn.Conv2d
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    order: jax.Array

    def __init__(self, shape, width, *, key):
        self.conv = eqx.nn.Conv2d(shape["camera"][-1], 3, 3, key=key)
        self.mlp = eqx.nn.MLP(3 + 12, width, 8, 1, activation=lambda x: x * (x > 0), key=key)
        self.dropout, self.order = eqx.nn.Dropout(0.3), jax.random.permutation(key, 12)

    def __call__(self, seen, *, key=None):
        camera = eqx.nn.MaxPool2d(2, 2)(self.conv(seen["camera"].transpose(2, 0, 1))).mean((1, 2))
        things = seen["things"].ravel()[self.order]
        return self.dropout(self.mlp(jnp.concatenate([camera, things])), key=key) + seen["speed"]


@pytest.mark.parametrize(
    "model",
    [
        {"encoder": {"things": "set"}, "scaling": True},
        {"encoder": Mine, "shared": False, "critic": "separate"},
    ],
    ids=["built-in", "own"],
)
def test_robots_read_observations_as_the_team_does(model):
    team = team_of(YARD, "commnet", **model)
    params = lively(team)
    params = params._replace(normalisers=jax.tree.map(np.abs, params.normalisers))
    seen = np.asarray(jax.jit(jax.vmap(YARD.reset))(jax.random.split(KEY, 2))[1].observation)
    export(team, params, "greedy", Path("export"))
    robots = [deploy.Robot(Path("export"), agent) for agent in range(2)]
    whole = compiled(lambda: converse(team, params, seen, "greedy").policy.probs)()
    ours = [deploy.step(robots, [{"observation": row} for row in rows]) for rows in seen]
    np.testing.assert_allclose([[o["policy"] for o in step] for step in ours], whole, atol=1e-4)


def test_dropout_is_on_in_training_alone():
    team, seen = team_of(YARD, "il", encoder=Mine), np.ones((2, 2, 85), "f")
    for mode, is_noisy in (("train", True), ("sample", False)):
        first, second = jax.jit(lambda m=mode: converse(team, lively(team), seen, m).policy.probs)()
        assert (first != second).any() == is_noisy


def test_a_users_encoder_trains_resumes_and_is_run_only_when_named(cli):
    name = f"{__file__}:Mine"
    settings = SMALL | {"model.encoder": name, "train.team": "*", "train.optimiser": "muon"}
    job = {"steps": 200, "settings": settings, "out": "run", **QUIET}
    run = heedful.train(Yard, "commnet", **job)
    assert max(abs(row["approx_kl"]) for row in run.log) < 0.01  # so the same units were dropped
    last = checkpoints.newest(run.path / "checkpoints")
    team = team_of(YARD, "commnet", encoder=Mine)
    first = initial_params(team, 0).network.trunk.encoders[0].conv.weight
    assert 0 < np.abs(last.arrays["brain.features.0.conv.weight"] - first).max() < 0.1
    max(run.path.glob("checkpoints/*")).unlink()
    heedful.train(Yard, "commnet", **job)
    assert checkpoints.newest(run.path / "checkpoints").digest == last.digest

    status, _, errors = cli("eval", "run", f"--world={__file__}:Yard")
    assert status == 2 and "--encoder" in errors
    loaded = heedful.load("run", world=Yard, encoder=name)
    assert loaded.evaluate()["score"] == run.result["score"]
    with pytest.raises(UsageError, match=r"set model\.encoder"):
        heedful.train(Yard, "commnet", start_from=run, settings={"train.team": "*"})


class Unequal(ParallelEnv):
    """A watcher sees a picture with one bright row, and a blind agent is paid for naming it."""

    def __init__(self, turned=False, scale=1):
        self.possible_agents, self.metadata = ["watcher", "blind"], {}
        self.turned, self.scale = turned, scale

    def observation_space(self, agent):
        picture = spaces.Box(0, 255, (3, 5, 6), np.uint8)
        return spaces.Dict(eye=picture) if agent == "watcher" else spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.row = self.possible_agents, np.random.default_rng(seed).integers(2)
        picture = np.zeros((3, 5, 6), np.uint8)
        picture[1, 4 * self.row] = 201
        picture = picture.T if self.turned else picture * self.scale
        return {"watcher": {"eye": picture}, "blind": 1}, {}

    def step(self, actions):
        self.agents, paid = [], float(actions["blind"] == self.row)
        return {}, {"blind": paid, "watcher": 0}, dict.fromkeys(actions, True), {}, {}


def test_agents_with_unequal_spaces_each_get_their_own_encoder():
    settings = {"model.width": 16, "train.eval_episodes": 32}
    run = heedful.train(Unequal, "commnet", steps=2500, settings=settings, **QUIET)
    assert run.settings["model.encoder"] == "conv" and run.result["score"] > 0.9
    assert run.audit(episodes=32)["influence"][1][0] > 0.3
    run.export("export", greedy=True)
    policy, env = run.policy(greedy=True), Unequal()
    robots = [deploy.Robot(Path("export"), agent) for agent in range(2)]
    for seed in range(6):
        seen = env.reset(seed)[0]
        flat = seen["watcher"]["eye"].ravel(), np.eye(90)[1]
        robot = deploy.step(robots, [{"observation": row} for row in flat])[1]["action"][0]
        assert policy.act(seen)["blind"] == robot == env.row
    with pytest.raises(UsageError, match=r"shape is \(6, 5, 3\), but the declared"):
        policy.act(Unequal(turned=True).reset(0)[0])


@pytest.mark.parametrize(
    ("setting", "message"),
    [({"world.turned": True}, "but the declared shape"), ({"world.scale": 0.5}, "holds 100.5")],
)
def test_a_picture_that_breaks_its_space_is_refused(setting, message):
    with pytest.raises(UsageError, match=message):
        heedful.check(Unequal, setting)


def test_the_items_of_a_set_share_an_origin():
    parts = (("a", Space("real", (2, 2))), ("b", Space("real", (1, 2), "uint8")))
    layout = AgentLayout(("x",), (Role(Space("dict", parts=parts), Space("real")),), (0,))
    found = (((0, 1e9), (1, 5e8), (2, 2e9), (4, 200), (5, 200)),)
    assert layout.with_origins(found).origins == found
    assert replace(layout, is_exact=True).with_origins(found).origins == (((0, 1e9), (2, 1e9)),)


def test_a_native_worlds_structure_reaches_pettingzoo():
    env = heedful.parallel_env(Yard)
    seen = env.reset(seed=0)[0]["agent_0"]
    assert env.observation_space("agent_0").contains(seen) and seen["camera"].dtype == np.uint8


def test_a_team_learns_to_pass_on_a_shape_that_is_anywhere_in_a_picture():
    settings = {"world.side": 8, "train.team": "*"}
    run = heedful.train(Lookout, steps=40_000, settings=settings, **QUIET)
    assert run.result["agent_scores"]["agent_1"] > 7  # guessing gets 2


@pytest.mark.parametrize(
    ("world", "encoder", "message"),
    [
        (Secret, "cnn", "no encoder 'cnn'"),
        (Secret, "conv", "needs a picture"),
        (Secret, "set", "needs a matrix"),
        (Yard, {"thing": "set"}, "Did you mean things"),
        (Yard, {"speed": "conv"}, "conv cannot read 'speed'"),
        (Secret, lambda size: None, r"could not be made as factory\(\(2,\), 64, key=key\)"),
        (Secret, lambda shape, width, key: jnp.tanh, "not an Equinox module"),
        (Secret, lambda shape, width, key: eqx.nn.Linear(5, 3, key=key), "cannot be traced"),
        (Secret, lambda shape, width, key: eqx.nn.BatchNorm(2, "n", mode="ema"), "Use LayerNorm"),
        (Secret, eqx.nn.Lambda(lambda x: (x, x)), "must give one array"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(world, encoder, message):
    with pytest.raises(UsageError, match=message) as caught:
        heedful.train(world, settings={"model.encoder": encoder})
    assert "\n" not in str(caught.value) and not Path("runs").exists()
