"""From the messages that agents send to the inboxes that they read, through the channel."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from heedful.methods import Inbox, Message
from heedful.methods.base import is_built_in
from heedful.team.channels import Conditions, Packets, Quantise, Range
from heedful.team.senders import Senders
from heedful.team.shape import TeamShape
from heedful.team.types import TeamInput


def in_talk(team: TeamShape, inputs: TeamInput) -> Array:
    """Say which agents may send and hear on this step."""
    return inputs.alive if team.members is None else inputs.alive & team.is_member


def silence(team: TeamShape, count: int) -> Message:
    """Give the messages of `count` agents that send nothing."""
    to = jnp.zeros((count, team.spec.agents), bool) if team.message_shape.is_addressed else None
    return Message(jnp.zeros((count, team.payload_size)), jnp.zeros(count, bool), to=to)


def nothing_in_flight(team: TeamShape, message: Message) -> Packets:
    """Give packets of the shape that the team sends, on links that are all down."""
    shape = (team.spec.agents, team.sizes.senders)
    index = None if team.layout.list_length is None else jnp.zeros(shape, int)
    offsets = jnp.zeros((*shape, team.sizes.offset)) if team.method.needs_offsets else None
    return Packets(message, jnp.zeros(shape, bool), Senders(index, offsets))


def on_links(team: TeamShape, inputs: TeamInput, message: Message) -> Packets:
    """Put each agent's message on the links that the world allows."""
    talks, senders = in_talk(team, inputs), inputs.senders
    links = talks[:, None] & senders.gather(talks) & senders.is_other(team.spec.agents)
    return Packets(message, links if inputs.links is None else links & inputs.links, senders)


def transmitted(
    team: TeamShape, packets: Packets, held: tuple[Any, ...], now: Conditions
) -> tuple[Packets, tuple[Any, ...]]:
    """Pass packets through the link's impairments. Give what comes out, and what each holds."""
    kept = []
    for index, (channel, state) in enumerate(zip(team.impairments, held, strict=True)):
        packets, state = channel(
            packets, state, now._replace(key=jax.random.fold_in(now.key, index))
        )
        kept.append(state)
    return packets, tuple(kept)


def cost(team: TeamShape, packets: Packets, now: Conditions) -> Float[Array, " agents"]:
    """Give the share of a message's bits that each sender spends: that of its links left open."""
    message = packets.message
    if message.to is None:
        return message.sent.astype(float)
    for channel in team.impairments:
        if isinstance(channel, Range):  # closing a link that is out of range saves nothing
            packets = channel.change(packets, now)
    used, links = (packets.senders.total_by_sender(x) for x in (packets.arrived, packets.links))
    return jnp.where(links > 0, used / jnp.maximum(links, 1), message.sent & message.to.any(1))


def rounded(team: TeamShape, payload: Array) -> Array:
    """Give a payload as it leaves its sender: rounded to `channel.bits`, if that applies."""
    for channel in team.impairments:
        if isinstance(channel, Quantise):
            return channel.rounded(payload)
    return payload


def inboxes(team: TeamShape, own: Message, packets: Packets, reaches_all: bool) -> Inbox:
    """Give every receiver's inbox. If all share their `unmasked`, its first axis has length 1.

    `reaches_all` promises that whatever was sent arrived everywhere as it was sent.
    """
    payloads, arrived, senders = packets.payloads, packets.arrived, packets.senders
    if not is_built_in(team.method):  # so that nothing can be read that did not arrive
        payloads = _where(packets.sent if reaches_all else arrived, payloads)
        if senders.index is None and not reaches_all:
            # A shared inbox cannot leave out the receiver's own row, so these hold it too.
            # Otherwise a method that reads that row would act differently in an audit.
            is_own = np.eye(len(arrived), dtype=bool)[..., None]
            payloads = jnp.where(is_own, _where(own.sent, own.payload)[None], payloads)
    return Inbox(
        unmasked=payloads,
        arrived=arrived,
        linked=packets.links,
        own=own.payload,
        senders=jnp.where(arrived, senders.gather(np.arange(team.spec.agents)), -1),
        known_offsets=None if senders.offsets is None else _where(arrived, senders.offsets),
    )


def _where(is_kept: Array, vectors: Array) -> Array:
    return jnp.where(is_kept[..., None], vectors, 0)
