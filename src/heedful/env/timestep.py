"""What a world shows after a reset or a step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from heedful.env.arrays import AnyArray


class TimeStep(eqx.Module):
    """What a world shows after a reset or a step.

    Only `observation` and `reward` are needed. Every matrix is [receiver, sender].
    """

    #: [agents, ...] A vector or a picture for each agent, or a dict or a tuple of such arrays.
    observation: Any
    #: What each agent earned by the step, or one number that each of them earned.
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
    #: Who can hear whom. For a large team, give `senders` instead.
    links: Bool[Array, "agents agents"] | None = None
    #: How far apart the agents are, for `channel.range`. Without it, `positions` decide.
    distances: Float[Array, "agents agents"] | None = None
    #: Signals that the world raises for each agent, for the `signal` method.
    signals: Bool[Array, " agents"] | None = None
    #: The goal that each agent reached on this step, as an index into `Spec.goals`, or -1.
    goals: Int[Array, " agents"] | None = None
    #: Who ought to attend to whom, by name. Used in training only.
    targets: Mapping[str, Bool[Array, "agents agents"]] = eqx.field(default_factory=dict)
    #: Scalars that are summed over an episode.
    metrics: Mapping[str, ArrayLike] = eqx.field(default_factory=dict)
    #: For each receiver, the indices of the agents that it can hear, with -1 in an empty place.
    #: Without it, every receiver's list is the whole team, in order.
    senders: Int[Array, "agents places"] | None = None
    #: Where each agent is. A method can then be told each sender's offset from its receiver.
    positions: Float[Array, "agents dimensions"] | None = None

    @property
    def done(self) -> Bool[Array, "..."]:
        """Whether the episode has ended, in either way."""
        return self.terminated | self.truncated

    @property
    def acts(self) -> Bool[Array, " agents"]:
        """Which agents' next actions count."""
        acts = self.alive & ~self.done
        return acts if self.leaving is None else acts & ~self.leaving


def canonical(now: TimeStep) -> TimeStep:
    """Give a time step with a flat observation the shapes and types that training counts on."""
    agents = now.observation.shape[:1]
    alive = jnp.broadcast_to(jnp.asarray(now.alive, bool), agents)
    observation = jnp.asarray(now.observation, jnp.float32)
    if now.alive is not True:
        observation = jnp.where(alive[:, None], observation, 0)
    return replace(
        now,
        observation=observation,
        reward=jnp.broadcast_to(jnp.asarray(now.reward, jnp.float32), agents),
        terminated=jnp.asarray(now.terminated, bool),
        truncated=jnp.asarray(now.truncated, bool),
        alive=alive,
        joined=jnp.broadcast_to(jnp.asarray(now.joined, bool), agents),
        metrics={name: jnp.asarray(value, jnp.float32) for name, value in now.metrics.items()},
    )


def earned(after: TimeStep, was_alive: AnyArray, has_lived: AnyArray, xp: Any = jnp) -> AnyArray:
    """Give the rewards of a step that count: those of slots that have held an agent.

    Args:
        after: What the step showed.
        was_alive: [agents] Which slots held an agent before it.
        has_lived: [agents] Which had held one at any time in the episode.
        xp: NumPy or `jax.numpy`.
    """
    has_left = has_lived & xp.isfinite(after.reward)
    return xp.where(was_alive | after.alive | has_left, after.reward, 0)
