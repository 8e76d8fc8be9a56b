"""What a method is given, and what it gives back. Every shape here is for one agent."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from heedful.env.arrays import AnyArray
from heedful.layers import Vector
from heedful.limits import UsageError
from heedful.xla.options import barrier, on_cpu

#: A method's weights by name: arrays, `heedful.layers` or any Equinox modules.
Weights = dict[str, Any]


class Sizes(NamedTuple):
    """The sizes that a method may need to build its weights."""

    #: The length of an agent's thought, which is `model.width`.
    thought: int
    #: The number of agents in the world.
    agents: int
    #: The number of rows in an inbox. It is `agents`, unless the world lists senders.
    senders: int = 0
    #: The length of a flat observation, as a `Batch` holds it.
    observation: int = 0
    #: The length of a policy, as a `Batch` holds it.
    policy: int = 0
    #: The dimensions of a sender's offset.
    offset: int = 0


class Cues(NamedTuple):
    """What a sender has besides its thought."""

    #: Its latest sampled choice, if the method has `choices`. It is -1 before the first.
    choice: Int[Array, ""]
    #: Whether the world raises its signal, if the world has signals.
    signal: Bool[Array, ""] | None
    #: For noise in training. An export has none.
    key: PRNGKeyArray
    #: A plain truth value, so a method may branch on it.
    training: bool
    #: The sender's own index among the agents.
    agent: Any = 0
    #: The round of talk, from 0. It is a plain number, so it can pick that round's weights.
    round: int = 0


class Message(NamedTuple):
    """What one agent sends in one round."""

    #: All that a receiver may use. Keep its values within [-1, 1].
    payload: Float[AnyArray, "... width"]
    #: One truth value. If it is false, the agent keeps silent and spends no bits.
    sent: Any = True
    #: The sender's chance of sampling each word. heedful fills it in, for the audit alone.
    odds: Float[AnyArray, "... words"] | None = None
    #: Which agents it goes to, by index. A link that is closed here costs no bits.
    to: Bool[AnyArray, "... agents"] | None = None


class Inbox(NamedTuple):
    """What reached one agent in one round, with a row for each place in its list of senders.

    The list is the whole team in order, unless the world gives its own. An agent's own message
    never arrives.
    """

    #: Every payload, arrived or not, so that work on a broadcast is done once for all receivers.
    #: Whatever is made from this must pass through `total` or `softmax`. A method that lets it
    #: leak is refused. For any but the built-in ones, another agent's row is 0 here too unless it
    #: arrived.
    unmasked: Float[Array, "senders width"]
    #: Which rows hold a message.
    arrived: Bool[Array, " senders"]
    #: Whose message would have arrived, had it been sent.
    linked: Bool[Array, " senders"]
    #: What this agent said itself.
    own: Vector
    #: Each row's sender, as an index among the agents. It is -1 where nothing arrived.
    senders: Any = None
    #: Read these through `offsets`.
    known_offsets: Float[Array, "senders dimensions"] | None = None
    #: The round of talk, from 0. It is a plain number, so it can pick that round's weights.
    round: int = 0

    @property
    def payloads(self) -> Float[Array, "senders width"]:
        """Each sender's payload, or 0 where nothing arrived."""
        return jnp.where(self.arrived[:, None], self.unmasked, 0)

    @property
    def offsets(self) -> Float[Array, "senders dimensions"]:
        """Each sender's position less the receiver's as it spoke, or 0 where nothing arrived."""
        if self.known_offsets is None:
            raise UsageError("A method that reads inbox.offsets must set needs_offsets = True.")
        return self.known_offsets

    def total(self, weights: Float[Array, " senders"], values: Array | None = None) -> Vector:
        """Take a weighted sum over the messages that arrived.

        Args:
            weights: One for each row. Those of rows that did not arrive are ignored.
            values: [senders, size] What to sum. The default is the payloads.

        Returns:
            The sum, which is 0 if nothing arrived.
        """
        weights = jnp.where(self.arrived, weights, 0)
        values = self.unmasked if values is None else values
        if not on_cpu():  # a GPU's matrix units waste most of their width on so few senders
            return (weights[:, None] * values).sum(0)
        return jnp.matmul(*barrier((weights, values)))  # see `Linear` for why

    def softmax(self, scores: Float[Array, " senders"], own_score: Any = -1e9) -> Array:
        """Turn scores into attention weights over the messages that arrived.

        Args:
            scores: One for each row.
            own_score: The score of attending to oneself, which competes with the senders'.

        Returns:
            [senders] weights, which are 0 where nothing arrived. The agent's own weight is 1
            minus their sum.
        """
        rivals = jnp.append(jnp.where(self.arrived, scores, -1e9), own_score)
        return jax.nn.softmax(rivals)[:-1] * self.arrived


class Heard(NamedTuple):
    """What one agent makes of its inbox."""

    #: What joins the agent's thought. It has the same length on every step and in every round.
    content: Vector
    #: A weight from 0 to 1 for each row of the inbox, for the report and the audit.
    attention: Float[Array, "... senders"] | None = None
    #: Any array that the method's own losses need.
    scores: Float[Array, "... senders"] | None = None


class Batch(NamedTuple):
    """Some steps of one agent in training, for `Method.losses`. They come from many episodes.

    Gradients flow back from `thought`, `message`, `inbox`, `heard`, `policy` and `choice_policy`
    into the weights that made them, the other agents' too.
    """

    #: Whether the agent acted. Where it did not, its slot was empty or its episode was over.
    acts: Bool[Array, " steps"]
    #: Flat, and scaled as the network gets it.
    observation: Float[Array, "steps observation"]
    #: What it saw after the step, in the same form.
    next_observation: Float[Array, "steps observation"]
    #: Whether `next_observation` is this same agent's, in the same episode.
    continues: Bool[Array, " steps"]
    #: The thought from which `message` was made.
    thought: Float[Array, "steps thought"]
    #: The payload that it made on this step, before the link changed it.
    message: Float[Array, "steps width"]
    #: Whether it sent that payload.
    sent: Bool[Array, " steps"]
    #: The payloads that it was given on this step, or 0 where nothing arrived.
    inbox: Float[Array, "steps senders width"]
    #: Which of them arrived.
    arrived: Bool[Array, "steps senders"]
    #: What `receive` made of them, with an axis of steps first.
    heard: Heard
    #: Its chance of each option, and then the mean of each control.
    policy: Float[Array, "steps policy"]
    #: [steps] or [steps, picks + controls], as it was sampled.
    action: Array
    #: Its chance of each of the method's `choices`, if there are any.
    choice_policy: Float[Array, "steps choices"] | None
    #: The choice that it sampled, if there are any.
    choice: Int[Array, " steps"] | None
    #: What the world paid it for the step.
    reward: Float[Array, " steps"]
    #: The round of talk that `thought`, `message`, `inbox` and `heard` are from.
    round: int = 0
