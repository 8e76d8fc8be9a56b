"""What a world is: the types that worlds, teams and trainers share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from heedful.env.agent_layout import MASK, AgentLayout, Role
from heedful.env.spaces import Space
from heedful.limits import UsageError
from heedful.scene import Scene, ring

Tree = TypeVar("Tree")
AnyArray: TypeAlias = Any  # JAX's inside compiled code, NumPy's outside it


@dataclass(frozen=True)
class Spec:
    """A world's sizes: all that is needed to build a team for it."""

    agents: int
    observation_size: int
    #: The options in a discrete action. 0 if actions are only continuous.
    actions: int
    max_steps: int
    #: How many values at the end of an observation describe the agent rather than its view.
    attributes: int = 0
    goals: tuple[str, ...] = ()
    #: Discrete actions taken at once, and real ones between -1 and 1. Unless there is one pick
    #: and no control, an agent's action is a vector of its picks and then its controls.
    picks: int = 1
    controls: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "goals", tuple(self.goals))
        for name, size in vars(self).copy().items():
            if name != "goals":  # a run could not store NumPy's numbers
                object.__setattr__(self, name, _whole(name, size))
        if not self.actions:
            object.__setattr__(self, "picks", 0)

    @classmethod
    def of(cls, layout: AgentLayout, max_steps: int) -> "Spec":
        sizes = len(layout.agents), layout.observation_size, layout.options
        return cls(*sizes, max_steps, picks=layout.picks, controls=layout.controls)

    @property
    def is_plain(self) -> bool:
        """Whether an action is one whole number."""
        return self.picks == 1 and not self.controls

    @property
    def draws(self) -> int:
        """The uniform numbers from which an action is sampled."""
        return self.picks + 2 * self.controls

    @property
    def role(self) -> Role:
        shape, last = (self.picks,) * (not self.is_plain), self.actions - 1
        picks = Space("discrete", shape, "int64", (0,) * self.picks, (last,) * self.picks)
        ends = (-1,) * self.controls, (1,) * self.controls
        controls = Space("real", (self.controls,), "float32", *ends)
        both = Space("tuple", parts=((0, picks), (1, controls)))
        action = both if self.picks and self.controls else picks if self.picks else controls
        return Role(Space("real", (self.observation_size,)), action)


def _whole(name: str, size: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= int(size) == size:
            return int(size)
    raise UsageError(f"A Spec's {name} must be a whole number, not {size!r}.")


class TimeStep(eqx.Module):
    """What a world shows after a reset or a step. Matrices are [receiver, sender]."""

    observation: Float[Array, "agents values"]
    reward: Float[Array, " agents"]
    #: The episode is over and nothing more can be earned.
    terminated: Any = False
    #: The episode was cut short, so its last observation still has a value.
    truncated: Any = False
    #: [agents] Which slots hold an agent. An empty slot's observation is never read, and its
    #: reward counts only if it has held an agent in this episode.
    alive: Any = True
    #: [agents] Which slots have a new agent. It inherits no memory, and the slot's reward is its.
    joined: Any = False
    #: Which agents alone were cut short. Each is shown this once more, only for its value.
    leaving: Bool[Array, " agents"] | None = None
    #: Which options of each pick are legal, and then which controls are in use.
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

    @property
    def acts(self) -> Bool[Array, " agents"]:
        acts = self.alive & ~self.done
        return acts if self.leaving is None else acts & ~self.leaving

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


class Environment(ABC):
    """What a team plays in: a `World`, or an environment that is stepped outside JAX."""

    #: Changes whenever the results would.
    version = 1
    kind = "native"
    #: Whether a reward counts even for an agent that has not yet been in the episode.
    pays_absent_agents = False

    @property
    @abstractmethod
    def spec(self) -> Spec: ...

    @property
    @abstractmethod
    def preview(self) -> TimeStep:
        """The fields and shapes of a time step."""

    @cached_property
    def agent_layout(self) -> AgentLayout:
        first, agents = self.preview, self.spec.agents
        cues = {
            "alive": first.alive,
            "joined": first.joined,
            "leaving": first.leaving,
            MASK: first.action_mask,
            "links": first.links,
            "distances": first.distances,
            "signal": first.signals,
        }
        varying = tuple(name for name, cue in cues.items() if getattr(cue, "shape", ()))
        names = tuple(f"agent_{index}" for index in range(agents))
        return AgentLayout(names, (self.spec.role,), (0,) * agents, varying)

    @property
    def agent_names(self) -> tuple[str, ...]:
        """In the order of the rows."""
        return self.agent_layout.agents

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
        """A team's actions as the world takes them: shifted, scaled and clipped."""
        units = self.agent_layout.units
        if self.spec.controls:
            return units.convert(actions, jnp)
        return actions + units.offset.astype(np.int32).reshape(actions.shape)

    def scene(self, state: Any, now: TimeStep) -> Scene:
        """What a state looks like. It is traced, as `step` is."""
        return ring(self.spec.agents)

    def close(self) -> None:  # noqa: B027
        """End any processes that it has started."""

    def summarise(self, means: dict[str, float], score: float) -> dict[str, float]:
        """Add the metrics that are made from means over episodes, such as a ratio."""
        return means


class World(Environment):
    """One instance of a world, as pure functions. It never resets itself."""

    @abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[Any, TimeStep]: ...

    @abstractmethod
    def step(self, state: Any, actions: Array, key: PRNGKeyArray) -> tuple[Any, TimeStep]: ...

    @cached_property
    def preview(self) -> TimeStep:
        return jax.eval_shape(lambda: self.reset(make_key(0, 0))[1])

    def unwrapped(self, state: Any) -> Any:
        """The state as a user's target function gets it."""
        return state


def select(condition: Bool[Array, "..."], chosen: Tree, other: Tree) -> Tree:
    """`where` over two trees, with the condition on the leading axes."""

    def where(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, a.ndim)), a, b)

    return jax.tree.map(where, chosen, other)


def make_key(seed: ArrayLike, index: ArrayLike) -> PRNGKeyArray:
    """One of a seed's independent keys."""
    # Threefry is a slow loop on a CPU, but JAX 0.10 cannot compile Philox for several devices.
    generator = "philox4x32" if jax.local_device_count() == 1 else "threefry2x32"
    return jax.random.fold_in(jax.random.key(seed, impl=generator), index)


def default_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A key of JAX's default kind: slower than `make_key`'s, but all of `jax.random` takes it."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,)), impl="threefry2x32")


def seeds_of(keys: PRNGKeyArray) -> Array:
    """A seed for each key, for an environment that has its own generator."""
    return jax.vmap(jax.random.bits)(keys.ravel()).reshape(keys.shape) >> 1
