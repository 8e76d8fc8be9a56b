"""A team's sizes and weights, and how a function for one agent is run for all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from heedful.config.settings import ChannelSettings, ModelSettings
from heedful.env.agent_layout import AgentLayout
from heedful.env.arrays import stacked
from heedful.env.spec import Spec
from heedful.limits import UsageError
from heedful.methods import Cues, Heard, Inbox, Message, Method, Sizes, Weights
from heedful.team import constants
from heedful.team.channels import Channel, impairments
from heedful.team.encoding import EncoderFactory, Encoding
from heedful.team.network import AgentNetwork, Params
from heedful.team.normalisation import Normaliser

#: Draws some weights for one agent.
Drawing = Callable[[np.random.Generator], Any]


class MessageShape(NamedTuple):
    """What tracing a method shows of its messages."""

    payload: int  # the length of a payload
    heard: int  # the length of what a receiver makes of its inbox
    is_addressed: bool  # whether a sender can close single links


@dataclass(frozen=True)
class TeamShape:
    """All about a team but its weights, with any other agents that learn beside it."""

    spec: Spec
    layout: AgentLayout
    method: Method
    model: ModelSettings
    channel: ChannelSettings
    #: Which agents use the channel and make the score. None if all do.
    members: tuple[bool, ...] | None = None
    #: The user's code that `model.encoder` names, if it names any.
    encoder: EncoderFactory | None = None

    @cached_property
    def is_member(self) -> np.ndarray:
        """Whether each agent is in the team."""
        return np.array(self.members or [True] * self.spec.agents)

    @cached_property
    def sides(self) -> np.ndarray:
        """Who is in the team and then, if there are any, who is not, as [sides, agents]."""
        return np.stack([self.is_member, ~self.is_member][: 2 if self.members else 1])

    @property
    def has_weights_by_side(self) -> bool:
        """Whether the weights have a first axis of two sides."""
        return self.model.shared and self.members is not None

    @property
    def lag(self) -> int:
        """The steps from the thought behind a message to the action that it can first change."""
        waits = self.method.listens_first and self.method.exchanges == 1
        return self.channel.delay + (1 if waits else 0)

    @cached_property
    def encoding(self) -> Encoding:
        """How the agents' networks read observations."""
        model = self.model
        attributes = self.spec.attributes if model.reader == "branch" else 0
        return Encoding.of(self.layout, model.encoder, model.width, self.encoder, attributes)

    @cached_property
    def whole_encoding(self) -> Encoding:
        """The same, for a network that has no branch for attributes."""
        return replace(self.encoding, attributes=0) if self.encoding.attributes else self.encoding

    @property
    def sizes(self) -> Sizes:
        """The sizes that the method is told."""
        spec = self.spec
        return Sizes(
            thought=self.model.width,
            agents=spec.agents,
            senders=spec.agents if self.layout.list_length is None else self.layout.list_length,
            observation=spec.observation_size,
            policy=spec.picks * spec.actions + spec.controls,
            offset=self.layout.position_size,
        )

    @cached_property
    def message_shape(self) -> MessageShape:
        """The sizes of the method's messages, which must be the same in every round."""
        weights = constants.unwrapped(self._first_weights)
        shapes = {self._traced(weights, round_) for round_ in range(self.method.exchanges)}
        if len(shapes) > 1:
            raise UsageError(
                "In every round, a method must send a payload of one length, hear a content of one"
                " length, and either give `to` or leave it out."
            )
        return shapes.pop()

    @property
    def payload_size(self) -> int:
        """The length of a payload. It is 0 for a silent team."""
        return self.message_shape.payload

    @property
    def message_bits(self) -> float:
        """The bits in one message: at least 1, since even an empty one tells that it was sent."""
        return max(self.method.discrete_bits or self.payload_size * (self.channel.bits or 32), 1)

    @cached_property
    def impairments(self) -> tuple[Channel, ...]:
        """The channels that every message passes through."""
        return impairments(self.channel, is_discrete=self.method.discrete_bits is not None)

    @property
    def info_keys(self) -> tuple[str, ...]:
        """Those of the layout's `info_keys` that change what this team does."""
        hears, has_range = self.message_shape.heard > 0, self.channel.range is not None
        ranges_by_position = has_range and "distances" not in self.layout.info_keys
        is_used = {
            "leaving": hears,
            "links": hears,
            "senders": hears,
            "distances": has_range,
            "position": self.method.needs_offsets or ranges_by_position,
            "signal": self.method.needs_signals,
        }
        return tuple(key for key in self.layout.info_keys if is_used.get(key, True))

    def build(
        self, seed: int, critic: Drawing = lambda rng: None, teacher: Drawing = lambda rng: None
    ) -> Params:
        """Draw the first weights. `critic` and `teacher` draw those that only training has."""
        rng = np.random.default_rng(seed)

        def one() -> Params:
            weights = self.method_weights(rng)
            sizes = self.message_shape.heard, self.method.choices
            network = AgentNetwork(self.spec, self.model, self.encoding, weights, *sizes, rng)
            rows = 1 if network.trunk.names is None else self.spec.agents
            parts = self.encoding.parts if self.model.scaling else ()
            normalisers = tuple(Normaliser.blank(rows, part.columns) for part in parts)
            return Params(network, critic(rng), normalisers, teacher(rng))

        if self.model.shared and self.members is None:
            return one()
        copies = len(self.sides) if self.model.shared else self.spec.agents
        return stacked([one() for _ in range(copies)], np)

    def method_weights(self, rng: np.random.Generator) -> Weights:
        """Draw one agent's weights for the method, wrapped by `constants`."""
        return constants.like(
            self._first_weights, constants.wrapped(self.method.build(self.sizes, rng))
        )

    def each_agent(self, function: Callable[..., Any], params: Any, *args: Any) -> Any:
        """Run `function(params, *args)`, written for one agent, for all. `args` are by agent."""
        return self._in_blocks([function], 0, params, args)

    def each_by_group(self, function: Callable[..., Any], params: Any, *args: Any) -> Any:
        """As `each_agent`, for a function whose first argument is the group of its encoding."""
        functions = [partial(function, group) for group in range(len(self.encoding.spaces))]
        return self._in_blocks(functions, np.array(self.encoding.group_of), params, args)

    def _in_blocks(
        self,
        functions: Sequence[Callable[..., Any]],
        group_of: Any,
        params: Any,
        args: tuple[Any, ...],
    ) -> Any:
        """Agents of one side and one group run together, under `vmap`."""
        axes = (None if self.model.shared else 0,) + (0,) * len(args)
        if len(functions) == 1 and not self.has_weights_by_side:
            return jax.vmap(functions[0], axes)(params, *args)
        sides = self.sides if self.has_weights_by_side else np.ones((1, self.spec.agents), bool)
        order, results = [], []
        for side, is_on_side in enumerate(sides):
            for group, function in enumerate(functions):
                if not len(rows := np.flatnonzero(is_on_side & (group_of == group))):
                    continue
                own = params
                if self.has_weights_by_side or not self.model.shared:
                    own = jax.tree.map(itemgetter(side if self.model.shared else rows), params)
                results.append(jax.vmap(function, axes)(own, *jax.tree.map(itemgetter(rows), args)))
                order.append(rows)
        places = np.argsort(np.concatenate(order))
        return jax.tree.map(lambda *blocks: jnp.concatenate(blocks)[places], *results)

    @cached_property
    def _first_weights(self) -> Weights:
        with jax.ensure_compile_time_eval():
            return constants.wrapped(self.method.build(self.sizes, np.random.default_rng(0)))

    def _traced(self, weights: Weights, round_: int) -> MessageShape:
        method, sizes = self.method, self.sizes

        def exchange() -> tuple[Message, Array]:
            thought, zero = jnp.zeros(sizes.thought), jnp.int32(0)
            cues = Cues(zero, jnp.bool_(False), jax.random.key(0), False, zero, round_)
            message = method.send(weights, thought, cues)
            _require_message(message, sizes.agents)
            everyone = jnp.ones(sizes.senders, bool)
            offsets = jnp.zeros((sizes.senders, sizes.offset)) if method.needs_offsets else None
            inbox = Inbox(
                unmasked=jnp.tile(message.payload, (sizes.senders, 1)),
                arrived=everyone,
                linked=everyone,
                own=message.payload,
                senders=jnp.arange(sizes.senders),
                known_offsets=offsets,
                round=round_,
            )
            heard = method.receive(weights, thought, inbox)
            if not isinstance(heard, Heard) or jnp.ndim(heard.content) != 1:
                raise UsageError("A method's receive must return Heard(vector).")
            return message, heard.content

        message, content = jax.eval_shape(exchange)
        return MessageShape(message.payload.size, content.size, message.to is not None)


def _require_message(message: Any, agents: int) -> None:
    if not isinstance(message, Message) or jnp.ndim(message.payload) != 1:
        raise UsageError("A method's send must return Message(vector).")
    if jnp.ndim(message.sent):
        raise UsageError("A Message's `sent` is one truth value. To close single links, give `to`.")
    if message.to is not None and (shape := jnp.asarray(message.to).shape) != (agents,):
        raise UsageError(f"A Message's `to` has a value for each of {agents} agents, not {shape}.")
