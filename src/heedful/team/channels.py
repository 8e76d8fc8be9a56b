"""The only path between agents. A link's impairments and an audit's interventions are channels."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from heedful.config.settings import ChannelSettings
from heedful.env.arrays import select
from heedful.methods import Message
from heedful.team.senders import Links, Senders


class Packets(NamedTuple):
    """One round of messages in one world, on their way."""

    #: One for each sender, which all its links share.
    message: Message
    #: Which links are up, whether or not anything is sent on them.
    links: Links
    senders: Senders = Senders()
    #: What an intervention has made of single links. Each stands in for `message`, if it is given.
    link_payloads: Float[Array, "receivers places width"] | None = None
    link_sent: Links | None = None

    @property
    def payloads(self) -> Float[Array, "#receivers places width"]:
        """The payload on each link, whether or not it arrives."""
        if self.link_payloads is not None:
            return self.link_payloads
        return self.senders.gather(self.message.payload)

    @property
    def sent(self) -> Bool[Array, "#receivers places"]:
        """Whether a message was sent on each link."""
        if self.link_sent is not None:
            return self.link_sent
        sent = self.senders.gather(self.message.sent)
        return sent if self.message.to is None else sent & self.senders.pick(self.message.to.T)

    @property
    def arrived(self) -> Links:
        """Whether a message gets through on each link."""
        return self.links & self.sent


class Conditions(NamedTuple):
    """What a channel may know of the step."""

    fresh: Bool[Array, " agents"]  # slots whose agent is new
    distances: Float[Array, "receivers places"] | None
    round: int
    key: PRNGKeyArray


class Channel(eqx.Module):
    """Passes packets on, perhaps changed. Most define only `change`."""

    def start(self, silence: Packets) -> Any:
        """Give what it holds as an episode begins, if it holds anything from step to step."""
        return None

    def __call__(self, packets: Packets, held: Any, now: Conditions) -> tuple[Packets, Any]:
        return self.change(packets, now), held

    def change(self, packets: Packets, now: Conditions) -> Packets:
        """Give the packets as they leave it."""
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
        """Round a payload of any shape."""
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
    """Delivers `steps` late, to those who could hear the sender as it spoke.

    What is in flight to or from a slot is lost when the slot changes hands.
    """

    steps: int = eqx.field(static=True)

    def start(self, silence: Packets) -> Packets:
        return jax.tree.map(lambda x: jnp.stack([x] * self.steps), silence)

    def __call__(self, packets: Packets, held: Packets, now: Conditions) -> tuple[Packets, Packets]:
        def surviving(queued: Packets) -> Links:
            return queued.links & ~(now.fresh[:, None] | queued.senders.gather(now.fresh))

        held = held._replace(links=jax.vmap(surviving)(held))
        queue = jax.tree.map(lambda old, new: jnp.concatenate([old[1:], new[None]]), held, packets)
        return jax.tree.map(lambda old: old[0], held), queue


class Mute(Channel):
    """As if some senders had kept silent, to everyone or on some links. The links stay up."""

    where: Bool[Array, " agents"] | Links

    def change(self, packets: Packets, now: Conditions) -> Packets:
        muted = packets.senders.gather(self.where) if self.where.ndim == 1 else self.where
        return packets._replace(link_sent=packets.sent & ~muted)


class Replace(Channel):
    """Delivers other messages in place of some senders' own, to everyone or on some links."""

    where: Bool[Array, " agents"] | Links
    messages: Message  # [rounds, agents]

    def change(self, packets: Packets, now: Conditions) -> Packets:
        real = packets.message
        new = jax.tree.map(lambda by_round: by_round[now.round], self.messages)
        other = Message(new.payload, new.sent, real.odds, real.to if new.to is None else new.to)
        if self.where.ndim == 1:
            return packets._replace(message=select(self.where, other, real))
        changed = Packets(other, packets.links, packets.senders)
        return packets._replace(
            link_payloads=select(self.where, changed.payloads, packets.payloads),
            link_sent=select(self.where, changed.sent, packets.sent),
        )


class Chain(Channel):
    """Channels that hold nothing, one after another."""

    channels: tuple[Channel, ...]

    def change(self, packets: Packets, now: Conditions) -> Packets:
        for channel in self.channels:
            packets = channel.change(packets, now)
        return packets


def impairments(settings: ChannelSettings, is_discrete: bool) -> tuple[Channel, ...]:
    """Make the link that the settings describe, in the order in which a message meets its parts."""
    channels: list[Channel] = []
    if settings.bits and not is_discrete:  # each value of a discrete message is one bit already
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
