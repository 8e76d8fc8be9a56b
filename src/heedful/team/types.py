"""What goes into a team's step, and what comes out of it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from heedful.methods import Heard, Message
from heedful.team.channels import Packets
from heedful.team.distributions import Categorical, Distribution
from heedful.team.network import Heads, Memory
from heedful.team.senders import Links, Senders

#: In "train", methods and encoders may add noise. In "greedy", nothing is sampled.
Mode = Literal["train", "sample", "greedy"]
#: Gives each agent's action, from the policy and [agents, draws] uniform numbers.
Exploration = Callable[[Distribution, Array], Array]


class TeamInput(NamedTuple):
    """The part of a time step that a team may use."""

    observation: Float[Array, "agents values"]
    alive: Bool[Array, " agents"]
    fresh: Bool[Array, " agents"]  # agents that start from a blank memory
    action_mask: Bool[Array, "agents actions"] | None = None
    senders: Senders = Senders()
    links: Links | None = None  # None if all are up
    distances: Float[Array, "receivers places"] | None = None
    signals: Bool[Array, " agents"] | None = None
    #: Which agents the rows are, if they are not all of them in order.
    agents: Int[Array, " agents"] | None = None


class Features(NamedTuple):
    """What each agent has made of a step so far."""

    thought: Float[Array, "agents width"]
    attributes: Float[Array, "agents attributes"]  # empty unless the reader has a branch for them
    observation: Any = None  # [agents, values], normalised


class AgentState(NamedTuple):
    """What each agent keeps from step to step. None where the team has no use for it."""

    memory: Memory
    said: Message | None  # the message that waits for the next step
    choice: Int[Array, " agents"] | None


class TeamState(NamedTuple):
    """What a team carries from one step to the next."""

    agents: AgentState
    held: tuple[tuple[Any, ...], ...]  # by each channel, in each round


class Decision(NamedTuple):
    """What each agent sampled."""

    action: Array
    choice: Int[Array, " agents"] | None


class SamplingNoise(NamedTuple):
    """The randomness with which the agents decide."""

    action: Float[Array, "agents draws"]
    choice: Float[Array, "agents 1"]
    speech: PRNGKeyArray | None  # a key for each agent


class Speech(NamedTuple):
    """Each agent's message as it was made, with the thought behind it."""

    thought: Float[Array, "... agents width"]
    message: Message


class Talk(NamedTuple):
    """What was said and heard in a step. Every array has a first axis of rounds."""

    speech: Speech  # made on this step, though a method that listens first sends it a round later
    cost: Float[Array, "rounds agents"]  # the share of a whole message's bits that each spent
    packets: Packets  # as they were delivered
    arrived: Links
    heard: Heard


class TeamOutput(NamedTuple):
    """What a team did in a step, and what a critic or a loss may need of it."""

    decision: Decision
    policy: Distribution
    choice_policy: Categorical | None
    heads: Heads
    #: The last round's heard content, and then the memory: all that is known beyond observation.
    context: Float[Array, "agents context"]
    observation: Any  # [agents, values], normalised
    senders: Senders = Senders()  # of the messages that were delivered
    talk: Any = None  # a `Talk`

    @property
    def log_prob(self) -> Float[Array, " agents"]:
        """The log of each agent's chance of its whole decision."""
        action, choice = self.decision
        if self.choice_policy is None or choice is None:
            return self.policy.log_prob(action)
        return self.policy.log_prob(action) + self.choice_policy.log_prob(choice)
