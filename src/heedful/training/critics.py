"""Critics: each agent's value in a step. They stand outside the network with which agents act."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from heedful.layers import Linear, OutputLayer, Vector
from heedful.team.network import DenseReader, Params, Trunk
from heedful.team.step import Team
from heedful.team.types import TeamInput, TeamOutput
from heedful.training import learned_target


@dataclass(frozen=True)
class Critic(ABC):
    """A way to value a team's step. It sees the whole team, and nothing that it reads can act."""

    team: Team

    def build(self, rng: np.random.Generator) -> Any:
        """Draw one agent's `Params.critic`, if the critic has weights of its own."""
        return None

    @abstractmethod
    def values(
        self, params: Params, inputs: TeamInput, output: TeamOutput
    ) -> Float[Array, " agents"]:
        """Give each agent's value in one world, in the units of the objective's targets."""

    @abstractmethod
    def head(self, params: Params) -> Linear:
        """Find the layer whose last output is the value."""

    def rescaled(self, params: Params, gain: Array, shift: Array) -> Params:
        """Give the weights with which every value is `gain * value + shift`."""
        head = self.head(params)
        weight = jnp.asarray(head.weight).at[..., -1, :].multiply(gain)
        bias = jnp.asarray(head.bias).at[..., -1].multiply(gain).at[..., -1].add(shift)
        head = eqx.tree_at(lambda layer: (layer.weight, layer.bias), head, (weight, bias))
        return eqx.tree_at(self.head, params, head)


class SharedCritic(Critic):
    """Takes the spare output of each agent's own network, and so shapes all its layers."""

    def values(self, params: Params, inputs: TeamInput, output: TeamOutput) -> Array:
        return output.heads.spare[:, 0]

    def head(self, params: Params) -> Linear:
        return params.network.heads


class ValueNetwork(eqx.Module):
    """A separate critic's weights."""

    trunk: Trunk
    reader: DenseReader
    head: Linear


class SeparateCritic(Critic):
    """Has layers of its own. It reads, and does not shape, what an agent hears and remembers."""

    def build(self, rng: np.random.Generator) -> ValueNetwork:
        team, width = self.team, self.team.model.width
        context = team.message_shape.heard + (0 if team.model.memory == "none" else width)
        trunk = Trunk(team.whole_encoding, team.model, rng)
        return ValueNetwork(trunk, DenseReader(width, context, 0, rng), OutputLayer(width, 1, rng))

    def values(self, params: Params, inputs: TeamInput, output: TeamOutput) -> Array:
        def value(
            group: int, network: ValueNetwork, observation: Vector, agent: Array, context: Vector
        ) -> Array:
            hidden = network.trunk(self.team.whole_encoding, group, observation, agent)
            return network.head(network.reader(hidden, jax.lax.stop_gradient(context)))[0]

        agents = jnp.arange(self.team.spec.agents)
        return self.team.each_by_group(
            value, params.critic, output.observation, agents, output.context
        )

    def head(self, params: Params) -> Linear:
        return params.critic.head


CRITICS: dict[str, type[Critic]] = {"shared": SharedCritic, "separate": SeparateCritic}


def critic_of(team: Team) -> Critic:
    """Make the critic that `model.critic` names."""
    return CRITICS[team.model.critic](team)


def initial_params(team: Team, seed: int) -> Params:
    """Draw all the weights with which a run begins, the critic's and teacher's included."""
    return team.build(seed, critic_of(team).build, partial(learned_target.teacher_of, team))
