"""The only path between agents. A link's faults and the audit's interventions are all channels."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from heedful.config.settings import ChannelSettings
from heedful.env.base import AnyArray, select
from heedful.methods import Message

Edges = Bool[AnyArray, "receivers senders"]


class Packets(NamedTuple):
    """One round of messages. `message` gains a receiver axis only if a channel needs one."""

    message: Message
    links: Edges

    @property
    def arrived(self) -> Edges:
        sent = self.message.sent
        return self.links & (sent if sent.ndim == self.links.ndim else sent[..., None, :])


class Conditions(NamedTuple):
    fresh: Bool[Array, " agents"]  # slots whose agent is new
    distances: Float[Array, "agents agents"] | None
    round: int
    key: PRNGKeyArray


class Channel(eqx.Module):
    """Passes packets on, perhaps changed. `held` is what it keeps from one step to the next."""

    def start(self, silence: Packets) -> Any:
        return None

    def __call__(self, packets: Packets, held: Any, now: Conditions) -> tuple[Packets, Any]:
        return self.change(packets, now), held

    def change(self, packets: Packets, now: Conditions) -> Packets:
        return packets


class Range(Channel):
    """Reaches only agents closer than `limit`."""

    limit: float

    def change(self, packets: Packets, now: Conditions) -> Packets:
        assert now.distances is not None
        return packets._replace(links=packets.links & (now.distances < self.limit))


class Drop(Channel):
    """Loses each message on each link with the same chance."""

    chance: float

    def change(self, packets: Packets, now: Conditions) -> Packets:
        lost = jax.random.bernoulli(now.key, self.chance, packets.links.shape)
        return packets._replace(links=packets.links & ~lost)


class Quantise(Channel):
    """Rounds each value to one of 2^bits levels in [-1, 1]. Gradients pass straight through."""

    bits: int

    def change(self, packets: Packets, now: Conditions) -> Packets:
        payload = self.rounded(packets.message.payload)
        return packets._replace(message=packets.message._replace(payload=payload))

    def rounded(self, payload: Array) -> Array:
        value, gaps = payload.clip(-1, 1), 2**self.bits - 1
        level = jnp.round((value + 1) / 2 * gaps) / gaps * 2 - 1
        return jax.lax.stop_gradient(level) + (value - jax.lax.stop_gradient(value))


class Noise(Channel):
    """Adds Gaussian noise to each broadcast."""

    deviation: float

    def change(self, packets: Packets, now: Conditions) -> Packets:
        payload = packets.message.payload
        payload += self.deviation * jax.random.normal(now.key, payload.shape)
        return packets._replace(message=packets.message._replace(payload=payload))


class Delay(Channel):
    """Delivers `steps` late. What is in flight to or from a slot is lost when it changes hands."""

    steps: int = eqx.field(static=True)

    def start(self, silence: Packets) -> Packets:
        return jax.tree.map(lambda x: jnp.stack([x] * self.steps), silence)

    def __call__(self, packets: Packets, held: Packets, now: Conditions) -> tuple[Packets, Packets]:
        stale = now.fresh[:, None] | now.fresh[None]
        held = held._replace(links=held.links & ~stale[None])
        queue = jax.tree.map(lambda old, new: jnp.concatenate([old[1:], new[None]]), held, packets)
        return jax.tree.map(lambda old: old[0], held), queue


class Mute(Channel):
    """As if the sender had kept silent to the receiver. The link itself stays."""

    edges: Edges

    def change(self, packets: Packets, now: Conditions) -> Packets:
        sent = jnp.atleast_2d(packets.message.sent) & ~self.edges
        return packets._replace(message=packets.message._replace(sent=sent))


class Replace(Channel):
    """Delivers other messages, one for each round and sender, in place of the real ones."""

    where: Bool[Array, " senders"] | Edges
    messages: Message

    def change(self, packets: Packets, now: Conditions) -> Packets:
        real = packets.message
        pairs = [(self.messages.payload, real.payload), (self.messages.sent, real.sent)]
        to_all = np.s_[None] if self.where.ndim == 2 else np.s_[...]  # gives receivers an axis
        payload, sent = (
            select(self.where, new[now.round][to_all], own[to_all]) for new, own in pairs
        )
        return packets._replace(message=real._replace(payload=payload, sent=sent))


class Chain(Channel):
    """Channels that hold nothing, one after another."""

    channels: tuple[Channel, ...]

    def change(self, packets: Packets, now: Conditions) -> Packets:
        for channel in self.channels:
            packets = channel.change(packets, now)
        return packets


def faults(settings: ChannelSettings, discrete: bool) -> tuple[Channel, ...]:
    """The link that the settings describe, in the order in which a message meets its parts."""
    channels: list[Channel] = []
    if settings.bits and not discrete:  # each value of a discrete message is one bit already
        channels.append(Quantise(settings.bits))
    if settings.noise:
        channels.append(Noise(settings.noise))
    if settings.range is not None:
        channels.append(Range(settings.range))
    if settings.drop:
        channels.append(Drop(settings.drop))
    if settings.delay:
        channels.append(Delay(settings.delay))
    return tuple(channels)
