"""One agent's network: it perceives, reads what it hears, remembers and decides."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from heedful.config.settings import ModelSettings
from heedful.env.base import Spec
from heedful.layers import GRU, LSTM, RELU_GAIN, Linear, Stack, Vector, relu
from heedful.methods import Weights
from heedful.team.normalisation import Normaliser, row_of

Memory = tuple[Vector, ...]


class Features(NamedTuple):
    thought: Vector
    attributes: Vector  # empty unless the reader has a branch for them
    critic_hidden: Vector | None  # a separate critic's first layer


class Heads(NamedTuple):
    action: Float[Array, "... actions"]
    choice: Float[Array, "... choices"]
    value: Float[Array, "... 1"]
    goal: Float[Array, "... goals"]


class DenseReader(eqx.Module):
    """One ReLU layer joins the thought with what was heard, after an optional branch."""

    branch: Stack
    own: Linear
    other: Linear

    def __init__(self, width: int, side: int, depth: int, rng: np.random.Generator):
        self.branch = Stack(side, width, depth, rng)
        self.own = Linear(width, width, rng, RELU_GAIN)
        self.other = Linear(width if depth else side, width, rng)

    def __call__(self, thought: Vector, side: Vector) -> Vector:
        return relu(self.own(thought) + self.other(self.branch(side)))


class LSTMReader(eqx.Module):
    """The SAMP paper's actor: an LSTM run from zero on what was heard, then on the thought."""

    resize: Linear | None
    cell: LSTM

    def __init__(self, width: int, side: int, rng: np.random.Generator):
        self.resize = Linear(side, width, rng) if side != width else None
        self.cell = LSTM(width, rng)

    def __call__(self, thought: Vector, side: Vector) -> Vector:
        blank = (jnp.zeros_like(thought),) * 2
        return self.cell(thought, self.cell(self.resize(side) if self.resize else side, blank))[0]


class Encoder(eqx.Module):
    """ReLU layers on an observation and, perhaps, the agent's name."""

    first: Linear
    names: Float[ArrayLike, "agents width"] | None
    encoder: Stack

    def __init__(self, inputs: int, agents: int, model: ModelSettings, rng: np.random.Generator):
        self.first = Linear(inputs, model.width, rng, RELU_GAIN)
        # A row for each name is the same as a one-hot input, without a copy of the observation.
        named = model.names and model.shared
        self.names = Linear(model.width, agents, rng).weight if named else None
        self.encoder = Stack(model.width, model.width, model.layers - 1, rng)

    def encode(self, observation: Vector, name: Int[Array, ""]) -> Vector:
        first = self.first(observation)
        if self.names is not None:
            first += row_of(self.names, name)
        return self.encoder(relu(first))


class Critic(Encoder):
    """A value with layers of its own. It reads, and does not shape, what is heard and recalled."""

    reader: DenseReader
    head: Linear

    def __init__(self, spec: Spec, model: ModelSettings, side: int, rng: np.random.Generator):
        super().__init__(spec.observation_size, spec.agents, model, rng)
        self.reader = DenseReader(model.width, side, 0, rng)
        self.head = Linear(model.width, 1, rng, gain=0.01)

    def value(self, critic_hidden: Vector, side: Vector) -> Vector:
        return self.head(self.reader(critic_hidden, jax.lax.stop_gradient(side)))


class AgentNetwork(Encoder):
    recall: Linear | None
    method: Weights
    reader: DenseReader | LSTMReader
    memory: GRU | LSTM | None
    final: Stack
    heads: Linear
    goal_layer: Stack | None
    goal_head: Linear | None
    critic: Critic | None
    scaling: Normaliser | None
    view_size: int = eqx.field(static=True)
    actions: int = eqx.field(static=True)

    def __init__(
        self,
        spec: Spec,
        model: ModelSettings,
        method: Weights,
        heard_size: int,
        choices: int,
        rng: np.random.Generator,
    ):
        width, has_branch = model.width, model.reader == "branch"
        self.view_size = spec.observation_size - spec.attributes * has_branch
        self.actions = spec.picks * spec.actions + 2 * spec.controls
        super().__init__(self.view_size, spec.agents, model, rng)
        self.method = method
        side = heard_size + spec.observation_size - self.view_size
        if model.reader == "lstm":
            self.reader = LSTMReader(width, side, rng)
        else:
            self.reader = DenseReader(width, side, 2 * has_branch, rng)
        cell = {"none": None, "gru": GRU, "lstm": LSTM}[model.memory]
        self.memory = cell(width, rng) if cell else None
        self.recall = Linear(width, width, rng) if cell and model.recall else None
        self.final = Stack(width, width, model.final_layers, rng)
        self.heads = Linear(width, self.actions + choices + 1, rng, gain=0.01)
        self.goal_layer = Stack(width, width, 1, rng) if spec.goals else None
        self.goal_head = Linear(width, len(spec.goals), rng, gain=0.01) if spec.goals else None
        known = heard_size + width * bool(cell)
        self.critic = Critic(spec, model, known, rng) if model.critic == "separate" else None
        rows = 1 if self.names is None else spec.agents
        self.scaling = Normaliser.blank(rows, spec.observation_size) if model.scaling else None

    def perceive(self, observation: Vector, name: Int[Array, ""]) -> Features:
        if self.scaling is not None:
            observation = self.scaling(observation, name)
        view, attributes = observation[: self.view_size], observation[self.view_size :]
        critic_hidden = self.critic.encode(observation, name) if self.critic else None
        return Features(self.encode(view, name), attributes, critic_hidden)

    def recollect(self, thought: Vector, memory: Memory) -> Vector:
        """Mix in the past before speaking, so that an agent can say what it remembers."""
        return thought + self.recall(memory[0]) if self.recall else thought

    def read(self, thought: Vector, heard: Vector, attributes: Vector) -> Vector:
        return self.reader(thought, jnp.concatenate([attributes, heard]))

    def remember(self, thought: Vector, memory: Memory) -> tuple[Vector, Memory]:
        if self.memory is None:
            return thought, memory
        memory = self.memory(thought, memory)
        return thought + memory[0], memory

    def decide(self, features: Features, heard: Vector, memory: Memory) -> Heads:
        thought = self.final(features.thought)
        outputs = self.heads(thought)
        action, choice, value = jnp.split(outputs, [self.actions, len(outputs) - 1])
        if self.critic and features.critic_hidden is not None:
            value = self.critic.value(features.critic_hidden, jnp.concatenate([heard, *memory[:1]]))
        if self.goal_layer is None or self.goal_head is None:
            return Heads(action, choice, value, jnp.zeros(0))
        # The goal head is an instrument: it reads the agent without changing what it learns.
        goal = self.goal_head(self.goal_layer(jax.lax.stop_gradient(thought)))
        return Heads(action, choice, value, goal)
