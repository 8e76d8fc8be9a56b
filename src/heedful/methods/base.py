"""What a communication method is. It is written for one agent; the team does the rest."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from pydantic import Field

from heedful.env.targets import LEARNED, Target, TargetFunction
from heedful.layers import Linear, Vector, tanh
from heedful.limits import Width
from heedful.methods.types import Batch, Cues, Heard, Inbox, Message, Sizes, Weights

Rounds = Annotated[int, Field(ge=1, le=8)]
_BUILT_IN: set[type] = set()


@dataclass(frozen=True)
class Method:
    """A way for agents to talk. Subclass it with `build`, `send` and `receive`, for one agent.

    heedful adds the team, the link, the audit, the report and the export. If the subclass is a
    dataclass, its fields are its `method.*` settings. This base neither speaks nor hears.
    """

    #: False: speak, then listen, within a step. True: hear the last step's messages, then speak.
    listens_first: ClassVar[bool] = False
    #: False for a baseline that acts at random and is never trained.
    learns: ClassVar[bool] = True
    #: Whether it reads `cues.signal`, which only some worlds raise.
    needs_signals: ClassVar[bool] = False
    # An annotation would put this in the fingerprint of every subclass, and stop paused runs.
    #: Whether it reads `inbox.offsets`, for which the world must give positions.
    needs_offsets = False

    @property
    def exchanges(self) -> int:
        """The number of rounds of talk in one step."""
        return 1

    @property
    def choices(self) -> int:
        """The number of options in a choice that is sampled with each action, or 0 for none.

        A gate or a symbol is such a choice. It is learnt from reward, as an action is.
        """
        return 0

    @property
    def vocabulary(self) -> Float[np.ndarray, "words width"] | None:
        """All its payloads, if they are few. With `choices`, choice k sends word k."""
        return None

    @property
    def discrete_bits(self) -> float | None:
        """The bits in a deployed message, if it is discrete. A `vocabulary` implies them."""
        return None if self.vocabulary is None else math.log2(len(self.vocabulary))

    @property
    def straight_through(self) -> bool:
        """Whether its sampled words first learn from their listeners' gradient.

        One whole word is still sent. The gradient at that word goes to the sender's chances. Over
        the course of training, it gives way to reward.
        """
        return False

    @property
    def intrinsic_weight(self) -> float:
        """A sender's reward for each nat of attention manipulation. It needs sampled words."""
        return 0.0

    @property
    def listening_weight(self) -> float:
        """A listener's loss for each nat of attention manipulation that it lacks, up to one."""
        return 0.0

    @property
    def loss_target(self) -> Target | TargetFunction | None:
        """What `loss` is given: the `method.target` setting, if it is a name, matrix or function.

        None stands for the world's first target or, if it has none, the joint reward.
        """
        target = getattr(self, "target", None) if overrides(self, "loss") else None
        is_target = callable(target) or isinstance(target, (str, list, tuple, np.ndarray))
        return target if is_target else None

    def build(self, sizes: Sizes, rng: np.random.Generator) -> Weights:
        """Make one agent's first weights.

        Args:
            sizes: The sizes of a thought, an inbox, an observation and so on.
            rng: The source of all randomness. `heedful.layers.jax_key(rng)` gives a JAX key.

        Returns:
            A dict of arrays, `heedful.layers` or any Equinox modules, or of lists of them.
        """
        return {}

    def send(self, weights: Weights, thought: Vector, cues: Cues) -> Message:
        """Make one agent's message. JAX traces it.

        Args:
            weights: What `build` made, as training has changed it.
            thought: [model.width] What the agent makes of all that it has seen and heard.
            cues: What else it has, such as its sampled choice and the round of talk.

        Returns:
            The message, whose payload has the same length every time.
        """
        return Message(jnp.zeros(0), sent=False)

    def receive(self, weights: Weights, thought: Vector, inbox: Inbox) -> Heard:
        """Make sense of the messages that reached one agent. JAX traces it.

        Args:
            weights: What `build` made, as training has changed it.
            thought: [model.width] The receiver's own.
            inbox: A row for each of its senders.

        Returns:
            A vector for the agent's network, and perhaps attention weights for the report.
        """
        return Heard(jnp.zeros(0))

    def loss(self, heard: Heard, target: Bool[Array, "... senders"]) -> Float[Array, "... senders"]:
        """Teach attention from a target. Optional: training uses it if a subclass defines it.

        Args:
            heard: What `receive` gave, with leading axes for steps, rounds and receivers.
            target: For each row of each inbox, whether the receiver ought to attend to it.

        Returns:
            A loss for each link, for each receiver, or one in all. Its mean over the links that
            exist is added to the training loss, and is logged as `target_loss`.
        """
        raise NotImplementedError

    def losses(self, weights: Weights, batch: Batch) -> dict[str, Array]:
        """Add losses of the method's own to training, such as a reconstruction. Optional.

        It is called for each agent of the team and each round of talk, and the results are
        averaged. JAX traces it.

        Args:
            weights: That agent's.
            batch: Its observations, thoughts, messages, actions and rewards over some steps.

        Returns:
            Each loss by the name under which it is logged, already weighted. An array with a
            first axis of steps is averaged over those on which the agent acted. A single number
            is taken as it is.
        """
        return {}


@dataclass(frozen=True)
class Broadcast(Method):
    """A base for methods that send a learned vector to everyone, and differ in how they listen."""

    #: The length of a message. With None, an agent sends its thought as it is.
    width: Width | None = 32
    #: The number of rounds of talk in one step.
    rounds: Rounds = 1

    @property
    def exchanges(self) -> int:
        return self.rounds

    def build(self, sizes: Sizes, rng: np.random.Generator) -> Weights:
        return {"say": Linear(sizes.thought, self.width, rng)} if self.width else {}

    def send(self, weights: Weights, thought: Vector, cues: Cues) -> Message:
        return Message(tanh(weights["say"](thought)) if self.width else thought)


def overrides(method: Method, member: str) -> bool:
    """Whether a method has its own `send`, `loss` or `losses`, in place of the base's."""
    return getattr(type(method), member) is not getattr(Method, member)


def samples_words(method: Method) -> bool:
    """Whether its messages are words that the agents sample along with their actions."""
    return method.listens_first and method.choices > 0 and method.vocabulary is not None


def learns_target(method: Method) -> bool:
    """Whether its `loss` is given a target that the team learns for itself."""
    return isinstance(method.loss_target, str) and method.loss_target == LEARNED


def built_in[MethodClass: type](method: MethodClass) -> MethodClass:
    """Mark one of heedful's own methods, which its tests show to read only what arrives.

    Such a method is spared the vetting, and the masked copy of its inbox. A subclass is not.
    """
    _BUILT_IN.add(method)
    return method


def is_built_in(method: Method) -> bool:
    """Whether its class is marked by `built_in`."""
    return type(method) in _BUILT_IN
