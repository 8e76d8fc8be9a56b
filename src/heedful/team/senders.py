"""Who can hear whom, as a list of senders for each receiver. It is the one form of a link.

Whatever belongs to a link is an array of [receivers, places], with a column for each place in a
receiver's list. If every list is the whole team in order, no indices are kept, and a sender's
message is shared by all its links and never copied.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from heedful.env.arrays import AnyArray

Links = Bool[AnyArray, "... receivers places"]


class Senders(NamedTuple):
    """Each receiver's list of senders, with what the receiver knows of them."""

    #: Each place's sender. An empty place holds the receiver itself. None lists everyone.
    index: Int[AnyArray, "... receivers places"] | None = None  # type: ignore[assignment]
    #: Each sender's position less its receiver's, if the method reads that.
    offsets: Float[AnyArray, "... receivers places dimensions"] | None = None

    @classmethod
    def of(cls, listed: Int[Array, "receivers places"] | None) -> Senders:
        """Read a world's lists, in which any number that is no agent's index is an empty place."""
        if listed is None:
            return cls()
        is_agent = (listed >= 0) & (listed < len(listed))
        return cls(jnp.where(is_agent, listed, np.arange(len(listed))[:, None]))

    def gather(self, by_sender: AnyArray) -> AnyArray:
        """Give each link its sender's value. For everyone, the axis of receivers has length 1."""
        return by_sender[None] if self.index is None else jnp.asarray(by_sender)[self.index]

    def pick(self, matrix: AnyArray) -> AnyArray:
        """Give each link its entry in a matrix of [receivers, agents]."""
        return matrix if self.index is None else jnp.take_along_axis(matrix, self.index, axis=1)

    def is_other(self, agents: int) -> Links:
        """Say which places hold an agent other than the receiver."""
        return self.gather(np.arange(agents)) != np.arange(agents)[:, None]

    def displacements(self, positions: Float[Array, "agents dimensions"]) -> Array:
        """Give each sender's position less its receiver's."""
        return self.gather(positions) - positions[:, None]

    def as_matrix(self, by_link: Array) -> Array:
        """Lay the links' values out as [receivers, agents], with 0 for an unlisted sender."""
        if self.index is None:
            return by_link
        blank = jnp.zeros((len(by_link),) * 2, by_link.dtype)
        entries = blank.at[np.arange(len(by_link))[:, None], self.index]
        return entries.max(by_link) if by_link.dtype == bool else entries.add(by_link)

    def total_by_sender(self, by_link: Array) -> Float[Array, " agents"]:
        """Add up the values on each sender's links."""
        if self.index is None:
            return by_link.sum(0, dtype=float)
        return jnp.zeros(len(by_link)).at[self.index].add(by_link.astype(float))

    def sender_at(self, *where: Any) -> np.ndarray:
        """Look up senders in NumPy, by any leading indices, then the receiver, then the place."""
        return where[-1] if self.index is None else self.index[where]
