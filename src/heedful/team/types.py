"""What goes into a team's step, and what comes out of it."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from heedful.env.base import TimeStep
from heedful.methods import Message
from heedful.team.distributions import Categorical, Distribution
from heedful.team.network import Memory

Mode = Literal["train", "sample", "greedy"]


class TeamInput(NamedTuple):
    """The part of a time step that a team may use."""

    observation: Float[Array, "agents values"]
    alive: Bool[Array, " agents"]
    fresh: Bool[Array, " agents"]  # agents that start from a blank memory
    action_mask: Bool[Array, "agents actions"] | None = None
    links: Bool[Array, "agents agents"] | None = None
    distances: Float[Array, "agents agents"] | None = None
    signals: Bool[Array, " agents"] | None = None

    @classmethod
    def of(cls, now: TimeStep) -> "TeamInput":
        fresh, links = now.joined | ~now.alive, now.links
        if now.leaving is not None:  # it listens once more, for its value, but has left the talk
            stays = jnp.tile(~now.leaving, (len(fresh), 1))
            links = stays if links is None else links & stays
        cues = now.action_mask, links, now.distances, now.signals
        return cls(now.observation, now.alive, fresh, *cues)


class AgentState(NamedTuple):
    """What each agent keeps from step to step. None where the team has no use for it."""

    memory: Memory
    said: Message | None
    choice: Int[Array, " agents"] | None


class TeamState(NamedTuple):
    mind: AgentState
    held: tuple[tuple[Any, ...], ...]  # by each channel, in each round


class Decision(NamedTuple):
    action: Array
    choice: Int[Array, " agents"] | None


class SamplingNoise(NamedTuple):
    """The randomness in an agent's conclusion."""

    action: Float[Array, "agents draws"]
    choice: Float[Array, "agents 1"]
    speech: PRNGKeyArray | None  # a key for each agent


class TeamOutput(NamedTuple):
    decision: Decision
    policy: Distribution
    choice_policy: Categorical | None
    value: Float[Array, " agents"]
    goal_logits: Float[Array, "agents goals"]
    # These three have a leading axis of rounds.
    sent: Any = None
    packets: Any = None  # as they were delivered
    heard: Any = None

    @property
    def log_prob(self) -> Float[Array, " agents"]:
        action, choice = self.decision
        if self.choice_policy is None or choice is None:
            return self.policy.log_prob(action)
        return self.policy.log_prob(action) + self.choice_policy.log_prob(choice)
