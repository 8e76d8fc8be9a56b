"""One agent's network: it encodes what it sees, reads what it hears, remembers and decides."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from heedful.config.settings import ModelSettings
from heedful.env.spec import Spec
from heedful.layers import GRU, LSTM, RELU_GAIN, Linear, OutputLayer, Stack, Vector, relu
from heedful.methods import Weights
from heedful.team.encoding import Encoding
from heedful.team.normalisation import Normaliser, row_of

Memory = tuple[Vector, ...]


class Heads(NamedTuple):
    """The outputs of an agent's network."""

    action: Float[Array, "... actions"]  # logits, and then each control's mean and spread
    choice: Float[Array, "... choices"]
    spare: Float[Array, "... 1"]  # for a shared critic, which so needs no product of its own
    goal: Float[Array, "... goals"]


class Trunk(eqx.Module):
    """From an observation to a hidden vector: an encoder, and then ReLU layers."""

    encoders: tuple[Any, ...]  # one for each group of agents, or none if the encoding is dense
    first: Linear
    names: Float[ArrayLike, "agents width"] | None
    layers: Stack

    def __init__(self, encoding: Encoding, model: ModelSettings, rng: np.random.Generator):
        self.encoders = encoding.build(rng)
        self.first = Linear(encoding.feature_size, model.width, rng, RELU_GAIN)
        # A row for each name is the same as a one-hot input, without a copy of the observation.
        is_named = model.names and model.shared
        self.names = Linear(model.width, len(encoding.group_of), rng).weight if is_named else None
        self.layers = Stack(model.width, model.width, model.layers - 1, rng)

    def __call__(
        self,
        encoding: Encoding,
        group: int,
        observation: Vector,
        agent: Int[Array, ""],
        key: PRNGKeyArray | None = None,
    ) -> Vector:
        first = self.first(encoding.encode(self.encoders, group, observation, key))
        if self.names is not None:
            first += row_of(self.names, agent)
        return self.layers(relu(first))


class DenseReader(eqx.Module):
    """One ReLU layer joins the thought with what was heard, after an optional branch."""

    branch: Stack
    own: Linear
    other: Linear

    def __init__(self, width: int, heard_size: int, depth: int, rng: np.random.Generator):
        self.branch = Stack(heard_size, width, depth, rng)
        self.own = Linear(width, width, rng, RELU_GAIN)
        self.other = Linear(width if depth else heard_size, width, rng)

    def __call__(self, thought: Vector, heard: Vector) -> Vector:
        return relu(self.own(thought) + self.other(self.branch(heard)))


class LSTMReader(eqx.Module):
    """The SAMP paper's actor: an LSTM run from zero on what was heard, then on the thought."""

    resize: Linear | None
    cell: LSTM

    def __init__(self, width: int, heard_size: int, rng: np.random.Generator):
        self.resize = Linear(heard_size, width, rng) if heard_size != width else None
        self.cell = LSTM(width, rng)

    def __call__(self, thought: Vector, heard: Vector) -> Vector:
        blank = (jnp.zeros_like(thought),) * 2
        heard = self.resize(heard) if self.resize else heard
        return self.cell(thought, self.cell(heard, blank))[0]


class AgentNetwork(eqx.Module):
    """All the layers with which one agent acts. A *thought* is its hidden vector at any depth."""

    trunk: Trunk
    recall: Linear | None
    method: Weights
    reader: DenseReader | LSTMReader
    memory: GRU | LSTM | None
    final: Stack
    heads: Linear
    goal_layer: Stack | None
    goal_head: Linear | None
    action_outputs: int = eqx.field(static=True)

    def __init__(
        self,
        spec: Spec,
        model: ModelSettings,
        encoding: Encoding,
        method: Weights,
        heard_size: int,
        choices: int,
        rng: np.random.Generator,
    ):
        width, reader_inputs = model.width, heard_size + encoding.attributes
        self.action_outputs = spec.picks * spec.actions + 2 * spec.controls
        self.trunk, self.method = Trunk(encoding, model, rng), method
        if model.reader == "lstm":
            self.reader = LSTMReader(width, reader_inputs, rng)
        else:
            self.reader = DenseReader(
                width, reader_inputs, 2 if model.reader == "branch" else 0, rng
            )
        cell = {"none": None, "gru": GRU, "lstm": LSTM}[model.memory]
        self.memory = cell(width, rng) if cell else None
        self.recall = Linear(width, width, rng) if cell and model.recall else None
        self.final = Stack(width, width, model.final_layers, rng)
        self.heads = OutputLayer(width, self.action_outputs + choices + 1, rng)
        self.goal_layer = Stack(width, width, 1, rng) if spec.goals else None
        self.goal_head = OutputLayer(width, len(spec.goals), rng) if spec.goals else None

    def recollect(self, thought: Vector, memory: Memory) -> Vector:
        """Mix in the past before speaking, so that an agent can say what it remembers."""
        return thought + self.recall(memory[0]) if self.recall else thought

    def read(self, thought: Vector, heard: Vector, attributes: Vector) -> Vector:
        """Give the thought that follows from hearing one round of messages."""
        return self.reader(thought, jnp.concatenate([attributes, heard]))

    def remember(self, thought: Vector, memory: Memory) -> tuple[Vector, Memory]:
        """Step the recurrent cell, if there is one, and give the new thought and memory."""
        if self.memory is None:
            return thought, memory
        memory = self.memory(thought, memory)
        return thought + memory[0], memory

    def decide(self, thought: Vector) -> Heads:
        """Give the network's outputs, from the step's last thought."""
        thought = self.final(thought)
        outputs = self.heads(thought)
        action, choice, spare = jnp.split(outputs, [self.action_outputs, len(outputs) - 1])
        if self.goal_layer is None or self.goal_head is None:
            return Heads(action, choice, spare, jnp.zeros(0))
        # The goal head is an instrument: it reads the agent without changing what it learns.
        goal = self.goal_head(self.goal_layer(jax.lax.stop_gradient(thought)))
        return Heads(action, choice, spare, goal)


class Params(NamedTuple):
    """All that a team has learnt.

    Each array has a first axis of agents if they do not share their weights, and one of two sides
    if they do but are not all in the team.
    """

    network: AgentNetwork
    critic: Any  # a critic's own weights, if it has any. Nothing but training reads them.
    normalisers: tuple[Normaliser, ...]  # one for each part of the encoding, with `model.scaling`
    teacher: Any = None  # of a learned target. Nothing but training reads it.
