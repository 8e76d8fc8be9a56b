"""Tiny worlds whose true values are known, and shortcuts for building teams."""

from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from heedful import Spec, TimeStep, World
from heedful.config import registry
from heedful.config.settings import ChannelSettings, ModelSettings, TrainSettings
from heedful.env.arrays import make_key
from heedful.play.game import Game
from heedful.runs import checkpoints
from heedful.team.step import Team
from heedful.team.types import TeamInput
from heedful.training.collection import rollout_keys
from heedful.training.critics import critic_of, initial_params
from heedful.training.learner import Learner
from heedful.xla.options import compiled

METHODS = list(registry.BUILT_IN["method"])
TALKERS = [name for name in METHODS if name not in ("random", "il")]
QUIET = {"progress": False, "report": False}
SMALL = {
    "model.width": 8,
    "train.worlds": 4,
    "train.rollout": 8,
    "train.minibatches": 2,
    "train.eval_episodes": 16,
}
# Enough to learn `Secret` in 60,000 steps.
LEARNS = SMALL | {
    "model.width": 16,
    "train.worlds": 32,
    "train.discount": 0.5,
    "train.eval_episodes": 256,
}


@dataclass(frozen=True)
class Clock(World):
    """Sees the step count and earns `pay` a step, until it is cut short or, if `ends`, ends."""

    steps: int = 5
    pay: float = 1.0
    ends: bool = False
    sees_time: bool = True

    @property
    def spec(self):
        return Spec(agents=1, observation_size=1, actions=2, max_steps=self.steps)

    def reset(self, key):
        return jnp.int32(0), self._show(jnp.int32(0))

    def step(self, time, actions, key):
        return time + 1, self._show(time + 1)

    def _show(self, time):
        over = time >= self.steps
        observation = jnp.full((1, 1), time * self.sees_time)
        return TimeStep(observation, self.pay, over & self.ends, over & (not self.ends))


@dataclass(frozen=True)
class Secret(World):
    """Agent 0 sees a secret, and the last agent earns 1 for naming it. The rest see noise.

    The secret holds for a whole episode. With `dead`, agent 1's slot is empty and holds `junk`.
    """

    agents: int = 3
    secrets: int = 2
    steps: int = 4
    pay: float = 1.0
    dead: bool = False
    junk: float = 0.0

    @property
    def spec(self):
        return Spec(self.agents, self.secrets, self.secrets, self.steps)

    def reset(self, key):
        state = jax.random.randint(key, (), 0, self.secrets), jnp.int32(0)
        return state, self._show(state, jnp.float32(0), key)

    def step(self, state, actions, key):
        secret, time = state
        state = secret, time + 1
        return state, self._show(state, (actions[-1] == secret) * 1.0, key)

    def _show(self, state, named, key):
        secret, time = state
        agent = jnp.arange(self.agents)
        noise = jax.random.randint(jax.random.fold_in(key, 1), (self.agents,), 0, self.secrets)
        shown = jnp.where(agent == 0, secret, noise)
        alive = (agent != 1) | (not self.dead)
        return TimeStep(
            observation=jnp.where(alive[:, None], jax.nn.one_hot(shown, self.secrets), self.junk),
            reward=jnp.where(alive, (agent == self.agents - 1) * named * self.pay, self.junk),
            truncated=time >= self.steps,
            alive=alive,
            distances=jnp.abs(agent[:, None] - agent[None]) * 1.0,
            signals=shown == 1,
            targets={"knows": jnp.outer(agent == self.agents - 1, agent == 0)},
            metrics={"named": named},
        )


@dataclass(frozen=True)
class Gamble(World):
    """Lasts 1 step or 100, at equal odds, and pays 1 a step."""

    spec = Spec(agents=1, observation_size=1, actions=2, max_steps=100)

    def reset(self, key):
        return jnp.where(jax.random.bernoulli(key), 1, 100), TimeStep(jnp.zeros((1, 1)), 0.0)

    def step(self, left, actions, key):
        return left - 1, TimeStep(jnp.zeros((1, 1)), 1.0, terminated=left == 1)


@dataclass(frozen=True)
class Spoils(Clock):
    """Gives a NaN on its 21st step."""

    steps: int = 50
    what: str = "reward"

    def _show(self, time):
        poison = {self.what: jnp.where(time == 21, jnp.nan, 1.0)}
        observation = jnp.full((1, 1), poison.get("observation", 1.0))
        return TimeStep(observation, poison.get("reward", 1.0), truncated=time >= self.steps)


def team_of(world, method="samp", channel=None, **model):
    method = registry.load("method", method)() if isinstance(method, str) else method
    code = model.pop("encoder") if callable(model.get("encoder")) else None
    model = ModelSettings(**{"width": 8, "encoder": code and "mine:Encoder"} | model)
    channel = ChannelSettings(**channel or {})
    return Team(world.spec, world.declared_layout, method, model, channel, encoder=code)


def lively(team, seed=0):
    """Weights with which every input moves the policy, as it hardly does in a new team."""
    rng = np.random.default_rng(seed)
    params = initial_params(team, seed)
    return jax.tree.map(lambda w: w + rng.normal(0, 0.3, w.shape).astype("f"), params)


def weights(folder):
    """Those of the last run under a folder, as one vector."""
    arrays = checkpoints.newest(max(Path(folder).rglob("step-*")).parent).weights
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)])


def learner_of(world, team, **train):
    return Learner(
        Game(world, team), TrainSettings(**{"worlds": 4, "rollout": 8, "minibatches": 2} | train)
    )


def trained(learner, params, steps):
    def run(params):
        return learner.run_until(
            learner.start(params, np.uint32(0)), np.uint32(steps), learner.dynamic_settings
        )

    return compiled(run)(params)


def collected(learner, params, length, worlds=1, change=lambda episodes: episodes):
    """The episodes as they began, and a rollout from them. It is to be compiled."""
    began = change(
        learner.collector.stepper(worlds).begin(jax.random.split(make_key(0, 0), worlds))
    )
    keys = rollout_keys(make_key(0, 1), length, worlds)
    return began, learner.collector.collect(params, began, keys, 0.0)


def _steps(team, params, observations, mode="sample", intervention=None, **given):
    everyone = jnp.ones(team.spec.agents, bool)

    def step(state, each):
        time, observation = each
        extras = {"distances": jnp.ones((len(everyone),) * 2), "signals": observation[:, 0] > 0}
        inputs = TeamInput(observation, everyone, everyone & (time == 0), **extras)._replace(
            **given
        )
        key = make_key(0, time)
        state, output = team.step(params, state, inputs, key, mode, intervention=intervention)
        return state, (output, critic_of(team).values(params, inputs, output))

    return jax.lax.scan(step, team.start(), (jnp.arange(len(observations)), observations))[1]


def converse(*args, **given):
    """The outputs of a few steps, from observations of shape [steps, agents, values]."""
    return _steps(*args, **given)[0]


def valued(*args, **given):
    """The critic's values on the steps of `converse`."""
    return _steps(*args, **given)[1]
