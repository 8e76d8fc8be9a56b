"""What a communication method is. It is written for one agent; the team does the rest."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field

from heedful.env.base import AnyArray
from heedful.env.targets import Target, TargetFunction
from heedful.layers import Linear, Vector, tanh
from heedful.limits import Width
from heedful.xla.options import barrier, on_cpu

Weights = dict[str, Any]
Rounds = Annotated[int, Field(ge=1, le=8)]


class Sizes(NamedTuple):
    thought: int
    agents: int


class Cues(NamedTuple):
    """What a sender has besides its thought."""

    choice: Int[Array, ""]  # sampled on the last step; -1 on an agent's first
    signal: Bool[Array, ""] | None  # raised by the world
    key: PRNGKeyArray
    training: bool


class Message(NamedTuple):
    """All that a receiver may use must be in the payload. Keep its values within [-1, 1]."""

    payload: Float[AnyArray, "... width"]
    sent: Any = True
    #: For the audit, never for a receiver: the sender's chance of sampling each word.
    odds: Float[AnyArray, "... words"] | None = None


class Inbox(NamedTuple):
    """What reached one agent, with a row for each sender. Its own row never arrives."""

    #: Every payload, arrived or not, so that work on a broadcast is done once for all receivers.
    #: Whatever is made from this must pass through `total` or `softmax`. A method that lets it
    #: leak is refused. For any but the built-in ones, another agent's row is 0 here too unless it
    #: arrived.
    unmasked: Float[Array, "senders width"]
    arrived: Bool[Array, " senders"]
    linked: Bool[Array, " senders"]  # whose message would have arrived, had it been sent
    own: Vector  # what this agent said itself

    @property
    def payloads(self) -> Float[Array, "senders width"]:
        """0 where nothing arrived."""
        return jnp.where(self.arrived[:, None], self.unmasked, 0)

    def total(self, weights: Float[Array, " senders"], values: Array | None = None) -> Vector:
        """A weighted sum over what arrived: of the payloads, or of `values` made from them."""
        weights = jnp.where(self.arrived, weights, 0)
        values = self.unmasked if values is None else values
        if not on_cpu():  # a GPU's matrix units waste most of their width on so few senders
            return (weights[:, None] * values).sum(0)
        return jnp.matmul(*barrier((weights, values)))  # see `Linear` for why

    def softmax(self, scores: Float[Array, " senders"], own_score: Any = -1e9) -> Array:
        """Weights over what arrived. With an `own_score`, the rest of 1 is the agent's own."""
        rivals = jnp.append(jnp.where(self.arrived, scores, -1e9), own_score)
        return jax.nn.softmax(rivals)[:-1] * self.arrived


class Heard(NamedTuple):
    content: Vector
    attention: Float[Array, "... senders"] | None = None
    scores: Float[Array, "... senders"] | None = None  # whatever `Method.loss` needs


@dataclass(frozen=True)
class Method:
    """A method's fields are its `method.*` settings. This base neither speaks nor hears."""

    #: False: speak, then listen, within a step. True: hear the last step's messages, then speak.
    listens_first: ClassVar[bool] = False
    learns: ClassVar[bool] = True
    needs_signals: ClassVar[bool] = False

    @property
    def exchanges(self) -> int:
        """Rounds of talk in one step."""
        return 1

    @property
    def has_loss(self) -> bool:
        return type(self).loss is not Method.loss

    @property
    def loss_target(self) -> Target | TargetFunction | None:
        """What `loss` is given: `method.target`, if that is a name, a matrix or a function.

        None stands for the world's first target or, if it has none, the joint reward.
        """
        target = getattr(self, "target", None) if self.has_loss else None
        is_target = callable(target) or isinstance(target, (str, list, tuple, np.ndarray))
        return target if is_target else None

    @property
    def intrinsic_weight(self) -> float:
        """A sender's reward for each nat of attention manipulation. It needs sampled words."""
        return 0.0

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith(f"{__package__}.")

    @property
    def choices(self) -> int:
        """How many options a sampled choice has, such as a gate or a symbol. 0: there is none."""
        return 0

    @property
    def discrete_bits(self) -> float | None:
        """The bits in a deployed message, if it is discrete."""
        return None if self.vocabulary is None else math.log2(len(self.vocabulary))

    @property
    def vocabulary(self) -> Float[np.ndarray, "words width"] | None:
        """Every payload, if they are few. With `choices`, choice k sends word k."""
        return None

    @property
    def samples_words(self) -> bool:
        return self.listens_first and self.choices > 0 and self.vocabulary is not None

    def build(self, sizes: Sizes, rng: np.random.Generator) -> Weights:
        return {}

    def send(self, weights: Weights, thought: Vector, cues: Cues) -> Message:
        return Message(jnp.zeros(0), sent=False)

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        return Heard(jnp.zeros(0))

    def loss(self, heard: Heard, target: Bool[Array, "... senders"]) -> Float[Array, "... senders"]:
        """A loss for each link, for each receiver, or in all. Its mean is added in training."""
        raise NotImplementedError


@dataclass(frozen=True)
class Broadcast(Method):
    """Sends a learned vector. With no `width`, it sends its thought as it is."""

    width: Width | None = 32
    rounds: Rounds = 1

    @property
    def exchanges(self) -> int:
        return self.rounds

    def build(self, sizes: Sizes, rng: np.random.Generator) -> Weights:
        return {"say": Linear(sizes.thought, self.width, rng)} if self.width else {}

    def send(self, weights: Weights, thought: Vector, cues: Cues) -> Message:
        return Message(tanh(weights["say"](thought)) if self.width else thought)
