"""The predators' sensors: a fan of rays, each of which reports the wall and one disc.

What a ray makes of a disc is packed into one integer, a *sighting*, so that the greatest is the one
to report. An agent has few discs within reach, so a CPU lists those and casts rays at them alone.
"""

import operator
from dataclasses import dataclass
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from heedful.worlds.batch_last import worlds_last
from heedful.xla.options import barrier, on_cpu

WALL, PREY, TOXIN, PREDATOR = range(4)
# A sighting's bits, from the top: the kind's rank (0 for a miss), closeness, the predator's name.
CLOSENESS_BITS, NAME_BITS = 19, 10
TOXIN_RANK, PREY_RANK, PREDATOR_RANK = 1, 2, 3
CASTS_AT_ONCE = 3

Points = Float[Array, "discs 2 worlds"]
Sightings = Int[Array, "agents rays worlds"]
BitSet = UInt32[Array, "words agents worlds"]


@dataclass(frozen=True)
class RaySensors:
    """Turns the positions of all discs into what each predator sees.

    A reading is 1 at touching distance, and falls to 0 at full reach.

    Attributes:
        rays: How many each predator has, evenly spaced. The four along the axes also see walls.
        reach: A ray's length, from the predator's centre.
        radius: The radius of every disc.
        arena: The width of the square arena.
        named: Whether each predator shows in a channel of its own.
        predators: How many of the discs are predators.
        prey: How many are prey. The rest are toxins.
    """

    rays: int
    reach: float
    radius: float
    arena: float
    named: bool
    predators: int
    prey: int

    @property
    def channels(self) -> int:
        """The number of values in one ray: the wall, prey, toxins and then the predators."""
        return PREDATOR + (self.predators if self.named else 1)

    @property
    def directions(self) -> Float[np.ndarray, "2 rays"]:
        """The rays' unit vectors. The first points up and the rest follow clockwise.

        As in a scene, y grows downwards.
        """
        angles = np.arange(self.rays) * 2 * np.pi / self.rays
        return np.array([np.sin(angles), -np.cos(angles)]).round(12).astype(np.float32)

    def read(
        self, discs: Float[Array, "discs 2"], extras: Float[Array, "agents extras"]
    ) -> Float[Array, "agents values"]:
        """Make each predator's observation: its readings, ray by ray, and then its `extras`.

        Args:
            discs: The positions of the predators, then the prey, then the toxins.
            extras: Values to append, which saves copying the observation to join them on.
        """
        return worlds_last(self._read)(discs, extras)

    def _read(self, discs: Points, extras: Array) -> Float[Array, "agents values worlds"]:
        x, y = discs[: self.predators, 0], discs[: self.predators, 1]
        walls = self._reading(jnp.stack([y, self.arena - x, self.arena - y, x], axis=1))
        # A CPU gains by skipping work, and a GPU by doing all of it at once.
        if on_cpu():
            cast, assemble = self._cast_at_nearby, self._write_hits
        else:
            cast, assemble = self._cast_at_all, self._choose_values
        distance, channel = self._unpack(cast(discs))
        return assemble(self._reading(distance), channel, walls, extras)

    def _choose_values(self, hits: Array, channel: Array, walls: Array, extras: Array) -> Array:
        """Assemble the observations by computing every value, as suits a GPU."""
        hits, channel, walls, extras = (
            jnp.moveaxis(x, -1, 0) for x in (hits, channel, walls, extras)
        )
        ray, own = np.divmod(np.arange(self.rays * self.channels), self.channels)
        is_wall = (own == WALL) & (ray % (self.rays // 4) == 0)
        hits, channel, walls = (
            jnp.repeat(x, len(ray) // x.shape[-1], axis=-1) for x in (hits, channel, walls)
        )
        values = jnp.where(is_wall[None, None], walls, hits * (channel == own[None, None]))
        return jnp.moveaxis(jnp.concatenate([values, extras], axis=-1), 0, -1)

    def _write_hits(self, hits: Array, channel: Array, walls: Array, extras: Array) -> Array:
        """Assemble the observations by scattering into zeros, as suits a CPU."""
        agents, worlds = self.predators, hits.shape[-1]
        ray_starts = np.arange(self.rays) * self.channels
        width = self.rays * self.channels + extras.shape[1]
        fixed = np.r_[ray_starts[:: self.rays // 4] + WALL, self.rays * self.channels : width]
        rows = jnp.arange(worlds * agents).reshape(worlds, 1, agents).T * width
        # Most values are 0, so on a CPU writing the few others beats choosing each one.
        flat = jnp.zeros(worlds * agents * width)
        for slots, values in (
            (ray_starts[None, :, None] + channel, hits),
            (fixed[None, :, None], jnp.concatenate([walls, extras], axis=1)),
        ):
            slots, values = barrier((rows + slots, values))
            flat = flat.at[slots.ravel()].set(values.ravel(), wrap_negative_indices=False)
        return jnp.moveaxis(flat.reshape(worlds, agents, width), 0, -1)

    def _cast_at_all(self, discs: Points) -> Sightings:
        x, y = (discs[:, None, axis] - discs[None, : self.predators, axis] for axis in range(2))
        index = jnp.arange(len(discs))[:, None, None]
        return jax.vmap(self._cast)(x, y, index).max(0)  # no ray leads towards an agent's own disc

    def _cast_at_nearby(self, discs: Points) -> Sightings:
        def cast_at_next(carry: tuple[BitSet, Sightings]) -> tuple[BitSet, Sightings]:
            waiting, best = carry
            sightings = []
            for _ in range(CASTS_AT_ONCE):
                waiting, index = barrier(_pop(waiting, len(discs)))
                sightings.append(self._cast_at(discs, index))
            # Apart, because XLA may not vectorise a loop that writes over its input.
            seen = barrier(reduce(jnp.maximum, sightings))
            return waiting, jnp.maximum(best, seen)

        at = discs[: self.predators]
        others = ~np.eye(len(discs), self.predators, dtype=bool)[..., None]
        near = (squared_distances(discs, at) < (self.reach + self.radius) ** 2) & others
        nothing = jnp.zeros((self.predators, self.rays, discs.shape[-1]), int)
        return jax.lax.while_loop(lambda c: c[0].any(), cast_at_next, (_pack(near), nothing))[1]

    @partial(jax.jit, static_argnums=0)  # traced once, however often it is called
    def _cast_at(self, discs: Points, index: Int[Array, "agents worlds"]) -> Sightings:
        """What each agent's rays make of the disc at its `index`, or nothing if past the last."""
        worlds = discs.shape[-1]
        slot = jnp.minimum(index, len(discs) - 1) * 2 * worlds + jnp.arange(worlds)[None]
        x, y = (
            discs.ravel().at[slot + axis * worlds].get(wrap_negative_indices=False)
            - discs[: self.predators, axis]
            for axis in range(2)
        )
        return self._cast(jnp.where(index < len(discs), x, jnp.nan), y, index)

    def _cast(self, x: Array, y: Array, index: Array) -> Sightings:
        """Cast each agent's rays at one disc, which lies `x` and `y` away and has this `index`."""
        is_predator, is_prey = index < self.predators, index < self.predators + self.prey
        rank = jnp.where(is_predator, PREDATOR_RANK, jnp.where(is_prey, PREY_RANK, TOXIN_RANK))
        label = rank << (CLOSENESS_BITS + NAME_BITS) | jnp.where(is_predator, index, 0)
        x, y, label = (value[:, None] for value in barrier((x, y, label)))

        ray_x, ray_y = self.directions[:, None, :, None]
        along, across = x * ray_x + y * ray_y, x * ray_y - y * ray_x
        half_chord = jnp.sqrt(self.radius**2 - across**2)  # NaN on a miss, which compares false
        closeness = (self.reach - (along - half_chord)) / self._resolution
        hit = (along > 0) & (closeness > 0)  # from inside a disc, only rays towards its centre
        # Adding 2^23 leaves the rounded value in a float's low bits: far cheaper than a cast.
        rounded = jax.lax.bitcast_convert_type(closeness + 2.0**23, jnp.int32) & (2**23 - 1)
        return jnp.where(hit, label | rounded << NAME_BITS, 0)

    def _unpack(self, sightings: Sightings) -> tuple[Array, Array]:
        """Each ray's distance to the disc that it reports, and that disc's channel."""
        rank = sightings >> (CLOSENESS_BITS + NAME_BITS)
        closeness = (sightings >> NAME_BITS) & (2**CLOSENESS_BITS - 1)
        predator = PREDATOR + (sightings & (2**NAME_BITS - 1)) if self.named else PREDATOR
        channel = jnp.where(rank == PREY_RANK, PREY, TOXIN)
        return self.reach - closeness * self._resolution, jnp.where(
            rank == PREDATOR_RANK, predator, channel
        )

    @property
    def _resolution(self) -> float:
        """The unit of closeness. From inside a disc, the distance is as low as -radius."""
        return (self.reach + self.radius) / (2**CLOSENESS_BITS - 2)

    def _reading(self, distance: Float[Array, "..."]) -> Float[Array, "..."]:
        return ((self.reach - distance) / (self.reach - self.radius)).clip(0, 1)


def squared_distances(a: Float[Array, "a 2 ..."], b: Float[Array, "b 2 ..."]) -> Array:
    """Give the squared distance from each point of `a` to each of `b`, with shape [a, b, ...]."""
    return (a[:, None, 0] - b[None, :, 0]) ** 2 + (a[:, None, 1] - b[None, :, 1]) ** 2


def _pack(members: Array) -> BitSet:
    """Pack flags of shape [discs, agents, worlds] into words of 32 bits."""
    words = barrier(members).astype(jnp.uint32)
    words = jnp.pad(words, ((0, -len(words) % 32), (0, 0), (0, 0))).reshape(
        -1, 32, *words.shape[1:]
    )
    return reduce(operator.or_, [words[:, bit] << bit for bit in range(32)])


def _pop(members: BitSet, none: int) -> tuple[BitSet, Int[Array, "agents worlds"]]:
    """Take a member out of each set. An empty set gives `none`."""
    word = jnp.arange(len(members))[:, None, None]
    lowest = 32 * word + jax.lax.population_count(~members & (members - 1)).astype(int)
    index = reduce(jnp.minimum, list(jnp.where(members == 0, none, lowest)))
    return jnp.where(lowest == index[None], members & (members - 1), members), index
