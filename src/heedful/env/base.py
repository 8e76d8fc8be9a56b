"""What a team plays in: a world written in JAX, or an environment that is stepped outside it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from heedful.env.agent_layout import MASK, AgentLayout
from heedful.env.arrays import AnyArray, make_key
from heedful.env.spec import Spec, role_of
from heedful.env.timestep import TimeStep
from heedful.scene import Scene, ring

#: The states of some environments and their time steps, each with an axis of environments.
Shown = tuple[Any, TimeStep]


class VectorEnv(ABC):
    """Many instances of an environment, stepped together. Every array has an axis of them first."""

    @abstractmethod
    def seeds(self, keys: PRNGKeyArray) -> Any:
        """Turn a random key for each instance into the randomness that it takes. It is traced."""

    @abstractmethod
    def reset(self, seeds: Any, wanted: AnyArray = True) -> Shown:
        """Begin an episode in each instance. Those that are not `wanted` may show anything."""

    @abstractmethod
    def step(self, states: Any, actions: AnyArray, running: AnyArray, seeds: Any) -> Shown:
        """Step each instance by its team's actions, as the policy sampled them.

        What an instance that is not `running` shows is for `restarted` alone.
        """

    @abstractmethod
    def restarted(self, shown: Shown, seeds: Any) -> Shown:
        """Give the new episodes of the instances that were not running in a step. It is traced."""

    def picture(self) -> np.ndarray | None:
        """Give the first instance's own drawing of itself, if it makes one."""
        return None


class Environment(ABC):
    """What a team plays in. `World` is the kind that users write."""

    #: Raise it whenever the results would change, so that older runs are known as such.
    version = 1
    kind = "native"
    #: Whether its steps are traced by JAX. Only then can it be stored, forked or sharded.
    in_jax = False
    #: Whether it stands for another library's environment, which declares its own agents.
    is_adapter = False
    #: Whether a reward counts even for an agent that has not yet been in the episode.
    pays_absent_agents = False

    @property
    @abstractmethod
    def spec(self) -> Spec:
        """The world's sizes. It may be a property or a class attribute."""

    @property
    @abstractmethod
    def preview(self) -> TimeStep:
        """A time step that shows which fields are given, and their shapes."""

    @abstractmethod
    def vectorised(self, size: int, restarts: bool = False, renders: bool = False) -> VectorEnv:
        """Make `size` instances to step together. Finished ones begin again if it `restarts`."""

    @cached_property
    def agent_layout(self) -> AgentLayout:
        """The agents, their spaces, and what they are told besides their observations."""
        first, agents = self.preview, self.spec.agents
        fields = {
            "alive": first.alive,
            "joined": first.joined,
            "leaving": first.leaving,
            MASK: first.action_mask,
            "links": first.links,
            "distances": first.distances,
            "signal": first.signals,
            "senders": first.senders,
            "position": first.positions,
        }
        return AgentLayout(
            agents=tuple(f"agent_{index}" for index in range(agents)),
            roles=(role_of(self.spec),),
            role_of=(0,) * agents,
            info_keys=tuple(name for name, field in fields.items() if getattr(field, "shape", ())),
            list_length=None if first.senders is None else first.senders.shape[1],
            position_size=0 if first.positions is None else first.positions.shape[1],
        )

    @property
    def declared_layout(self) -> AgentLayout:
        """As much of `agent_layout` as is known without playing."""
        return self.agent_layout

    @property
    def agent_names(self) -> tuple[str, ...]:
        """The agents' names, in the order of their rows."""
        return self.declared_layout.agents

    @property
    def opponents(self) -> tuple[tuple[str, ...], ...]:
        """The groups of agents that the environment itself declares to play against each other."""
        return ()

    @property
    def has_masks(self) -> bool:
        """Whether it has ruled out any actions so far, padding aside."""
        return MASK in self.agent_layout.info_keys or any(
            MASK in dict(role.observation.parts) for role in self.agent_layout.roles
        )

    def in_units(self, actions: Array) -> Array:
        """Shift, scale and clip a team's sampled actions into the world's own units."""
        units = self.agent_layout.units
        if self.spec.controls:
            return units.convert(actions, jnp)
        return actions + units.offset.astype(np.int32).reshape(actions.shape)

    def require_fixed_order(self) -> None:  # noqa: B027
        """Refuse an environment whose agents come in another order in each process."""

    def scene(self, state: Any, now: TimeStep) -> Scene:
        """Say what a state looks like, for the report and the GIF. JAX traces it.

        Args:
            state: What `reset` or `step` gave.
            now: The time step that came with it.

        Returns:
            The shapes to draw. By default, the agents stand in a ring.
        """
        return ring(self.spec.agents)

    def summarise(self, means: dict[str, float], score: float) -> dict[str, float]:
        """Add metrics that are made from means over many episodes, such as a ratio.

        Args:
            means: Each of the time steps' `metrics`, summed over an episode and then averaged.
            score: The team's mean score.

        Returns:
            The metrics to report.
        """
        return means

    def close(self) -> None:  # noqa: B027
        """End any processes that it has started."""


class World(Environment):
    """An environment written in JAX. Subclass it with a `spec`, `reset` and `step`.

    It describes one instance, as pure functions, and never resets itself. If it is a dataclass,
    its fields are its `world.*` settings.
    """

    in_jax = True

    @abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]:
        """Begin an episode.

        Args:
            key: The source of all its randomness.

        Returns:
            The first state, which may be any tree of arrays, and what the agents are shown.
        """

    @abstractmethod
    def step(self, state: Any, actions: Array, key: PRNGKeyArray) -> tuple[Any, TimeStep]:
        """Play one step, in which all agents act at once.

        Args:
            state: What `reset` or the last step gave.
            actions: [agents] whole numbers or, if the spec has several picks or any controls,
                [agents, picks + controls].
            key: The source of all its randomness.

        Returns:
            The next state, with the same shapes as the last, and what the agents are shown.
        """

    @cached_property
    def preview(self) -> TimeStep:
        return jax.eval_shape(lambda: self.reset(make_key(0, 0))[1])

    def vectorised(self, size: int, restarts: bool = False, renders: bool = False) -> VectorEnv:
        return VectorWorld(self)

    def unwrapped(self, state: Any) -> Any:
        """Give the state as a user's target function gets it."""
        return state


@dataclass(frozen=True)
class VectorWorld(VectorEnv):
    """Any number of instances of a world, under `vmap`."""

    world: World

    def seeds(self, keys: PRNGKeyArray) -> PRNGKeyArray:
        return keys

    def reset(self, seeds: PRNGKeyArray, wanted: AnyArray = True) -> Shown:
        return jax.vmap(self.world.reset)(seeds)

    def step(self, states: Any, actions: Array, running: AnyArray, seeds: PRNGKeyArray) -> Shown:
        return jax.vmap(self.world.step)(states, jax.vmap(self.world.in_units)(actions), seeds)

    def restarted(self, shown: Shown, seeds: PRNGKeyArray) -> Shown:
        return self.reset(seeds)
