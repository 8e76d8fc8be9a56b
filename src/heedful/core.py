"""What a world is: the types that worlds, teams and trainers share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

Tree = TypeVar("Tree")
AnyArray: TypeAlias = Any  # JAX's inside compiled code, NumPy's outside it


@dataclass(frozen=True)
class Spec:
    """A world's sizes: all that is needed to build a team for it."""

    agents: int
    observation_size: int
    actions: int
    max_steps: int
    #: How many values at the end of an observation describe the agent rather than its view.
    attributes: int = 0
    goals: tuple[str, ...] = ()


class TimeStep(eqx.Module):
    """What a world shows after a reset or a step. Matrices are [receiver, sender]."""

    observation: Float[Array, "agents values"]
    reward: Float[Array, " agents"]
    #: The episode is over and nothing more can be earned.
    terminated: Any = False
    #: The episode was cut short, so its last observation still has a value.
    truncated: Any = False
    #: [agents] Which slots hold an agent. An empty slot's observation is never read.
    alive: Any = True
    #: [agents] Which slots have a new agent. It inherits no memory, and the slot's reward is its.
    joined: Any = False
    #: [agents, actions] Which actions are legal.
    action_mask: Bool[Array, "agents actions"] | None = None
    #: Who can hear whom.
    links: Bool[Array, "agents agents"] | None = None
    #: How far apart the agents are, for `channel.range`.
    distances: Float[Array, "agents agents"] | None = None
    #: Signals that the world raises for each agent, for the `signal` method.
    signals: Bool[Array, " agents"] | None = None
    #: The goal that each agent reached on this step, as an index into `Spec.goals`, or -1.
    goals: Int[Array, " agents"] | None = None
    #: Who ought to attend to whom, by name. Used in training only.
    targets: Mapping[str, Bool[Array, "agents agents"]] = eqx.field(default_factory=dict)
    #: Scalars that are summed over an episode.
    metrics: Mapping[str, ArrayLike] = eqx.field(default_factory=dict)

    @property
    def done(self) -> Bool[Array, "..."]:
        return self.terminated | self.truncated

    def tally(self, before: "TimeStep") -> dict[str, Array]:
        """What this step adds to an episode's score and metrics."""
        earned = jnp.where(before.alive | self.alive, self.reward, 0)
        return {"score": earned.sum(-1)} | jax.tree.map(jnp.asarray, dict(self.metrics))

    def canonical(self) -> "TimeStep":
        """The same, with the shapes and types that the trainer counts on."""
        agents = self.observation.shape[:1]
        alive = jnp.broadcast_to(jnp.asarray(self.alive, bool), agents)
        observation = jnp.asarray(self.observation, jnp.float32)
        if self.alive is not True:
            observation = jnp.where(alive[:, None], observation, 0)
        return replace(
            self,
            observation=observation,
            reward=jnp.broadcast_to(jnp.asarray(self.reward, jnp.float32), agents),
            terminated=jnp.asarray(self.terminated, bool),
            truncated=jnp.asarray(self.truncated, bool),
            alive=alive,
            joined=jnp.broadcast_to(jnp.asarray(self.joined, bool), agents),
            metrics={name: jnp.asarray(value, jnp.float32) for name, value in self.metrics.items()},
        )


class World(ABC):
    """One instance of a world, as pure functions. It never resets itself."""

    #: Changes whenever the world's results would.
    version = 1

    @property
    @abstractmethod
    def spec(self) -> Spec: ...

    @abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]: ...

    @abstractmethod
    def step(
        self, state: Any, actions: Int[Array, " agents"], key: PRNGKeyArray
    ) -> tuple[Any, TimeStep]: ...

    def summarise(self, means: dict[str, float], score: float) -> dict[str, float]:
        """Add the metrics that are made from means over episodes, such as a ratio."""
        return means


def select(condition: Bool[Array, "..."], chosen: Tree, other: Tree) -> Tree:
    """`where` over two trees, with the condition on the leading axes."""

    def where(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, a.ndim)), a, b)

    return jax.tree.map(where, chosen, other)


def stream(seed: ArrayLike, index: ArrayLike) -> PRNGKeyArray:
    """One of a seed's independent keys. Philox, because Threefry is a slow loop on a CPU."""
    return jax.random.fold_in(jax.random.key(seed, impl="philox4x32"), index)
