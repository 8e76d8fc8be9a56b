"""How a world's agents, observations and actions map to the arrays that a team works on.

Row i is always agent i. Unequal agents are padded to one size. An action is a vector of discrete
*picks* and then real *controls*, which the team makes between -1 and 1.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from heedful.env.spaces import Space
from heedful.limits import MAX_AGENTS, UsageError, blaming

MASK = "action_mask"
EVERYONE = "__all__"  # the key for a whole team, in a dict by agent
FALSE_AND_TRUE = np.array([False, True])
LARGEST_FLOAT = float(np.finfo(np.float32).max)
#: For each agent, the index and the origin of each observed value that has one.
Origins = tuple[tuple[tuple[int, float], ...], ...]


@dataclass(frozen=True)
class Role:
    """What one kind of agent sees and does."""

    observation: Space
    action: Space

    def each(self, kind: str, field: str) -> list[Any]:
        """List a field of the action's values of one kind, in order."""
        leaves = (leaf for _, leaf in self.action.leaves() if leaf.kind == kind)
        return [value for leaf in leaves for value in getattr(leaf, field)]


class Units(NamedTuple):
    """How sampled actions map to the world's own. Each array is [agents, picks + controls]."""

    offset: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def convert(self, action: Any, xp: Any = np) -> Any:
        """Give `offset + scale * action`, clipped to the world's bounds."""
        offset, scale, low, high = self
        return xp.minimum(xp.maximum(offset + scale * action, low), high)


@dataclass(frozen=True)
class AgentLayout:
    """A world's agents and their spaces, as plain data. With it, a team acts without its world."""

    agents: tuple[str, ...]
    roles: tuple[Role, ...]
    #: For each agent, an index into `roles`.
    role_of: tuple[int, ...]
    #: What a team is told besides its observations, by the names that these have in an `info`.
    info_keys: tuple[str, ...] = ()
    #: Agents whose info holds a mask, though perhaps only on steps when something is illegal.
    masks_in_infos: tuple[str, ...] = ()
    #: Taken from values far from 0, such as clock times, before float32 would round them.
    origins: Origins = ()
    #: The places in each receiver's list of senders. None if each list is the whole team.
    list_length: int | None = None
    #: The dimensions of an agent's position. 0 if the world gives none.
    position_size: int = 0
    #: Whether observations must match their spaces exactly, as a network reads their structure.
    is_exact: bool = False

    @classmethod
    def of(cls, env: Any, agents: Sequence[Any]) -> AgentLayout:
        """Read the spaces that a PettingZoo or JaxMARL environment declares for `agents`."""
        if not 1 <= len(agents) <= MAX_AGENTS:
            raise UsageError(f"A world has from 1 to {MAX_AGENTS:,} agents, not {len(agents):,}.")
        if len(set(map(str, agents))) < len(agents):
            raise UsageError(f"Two agents have the same name, among {[*agents]}.")
        each = []
        for agent in agents:
            with blaming(
                f"observation_space({agent!r}) and action_space({agent!r}) must be spaces"
            ):
                sees, does = env.observation_space(agent), env.action_space(agent)
            try:
                each.append(Role(Space.of(sees, is_action=False), Space.of(does, is_action=True)))
            except UsageError as error:
                raise UsageError(f"heedful cannot play {agent}: {error}.") from None
        roles = tuple(dict.fromkeys(each))
        return cls(tuple(map(str, agents)), roles, tuple(map(roles.index, each)))

    def rows_of(self, agents: Iterable[Any]) -> dict[Any, int]:
        """Find each agent's row, by its name, in whatever order an environment lists them."""
        agents = in_order(agents, self.agents)
        if tuple(map(str, agents)) != self.agents:
            raise UsageError(
                f"One environment's possible_agents are {agents}, and another's {[*self.agents]}."
            )
        return {agent: row for row, agent in enumerate(agents)}

    def role(self, agent: int) -> Role:
        """Give the spaces of the agent in a row."""
        return self.roles[self.role_of[agent]]

    @cached_property
    def observation_size(self) -> int:
        """The length of the longest flat observation, to which the others are padded."""
        return max(role.observation.size for role in self.roles)

    @cached_property
    def picks(self) -> int:
        """The most discrete actions that any agent takes at once."""
        return max(len(role.each("discrete", "low")) for role in self.roles)

    @cached_property
    def options(self) -> int:
        """The number of options in the widest pick."""
        return int(max((n for r in self.roles for n in r.each("discrete", "options")), default=0))

    @cached_property
    def controls(self) -> int:
        """The most continuous actions that any agent takes at once."""
        return max(len(role.each("real", "low")) for role in self.roles)

    def flattened(self, agent: int, observation: Any, xp: Any = np) -> Any:
        """Turn an agent's observation into a flat vector, without padding."""
        try:
            return self.role(agent).observation.flattened(observation, xp, self.is_exact)
        except UsageError as error:
            raise UsageError(f"{self.agents[agent]}'s observation is wrong: {error}.") from None

    @cached_property
    def origin(self) -> np.ndarray:
        """What is subtracted from each observed value, as [agents, values] in float64."""
        matrix = np.zeros((len(self.agents), self.observation_size))
        for row, origins in zip(matrix, self.origins, strict=False):
            for index, origin in origins:
                row[index] = origin
        return matrix

    def with_origins(self, origins: Origins) -> AgentLayout:
        """Give the layout these origins, or as many of them as its structure allows.

        An encoder treats the rows of a set, or the pixels of a picture, alike. So they get one
        origin for each column, or none.
        """
        layout = replace(self, origins=origins)
        if not self.is_exact or not origins:
            return layout
        kept = []
        for agent, origin in enumerate(layout.origin):
            start = 0
            for _, leaf in self.role(agent).observation.leaves():
                part = origin[start : (start := start + leaf.size)]
                if len(leaf.network_shape) > 1:
                    columns = part.reshape(-1, leaf.shape[-1])
                    is_far = columns.all(0) & (leaf.dtype != "uint8")
                    columns[:] = np.where(is_far, columns.min(0), 0)
            kept.append(tuple((int(i), float(origin[i])) for i in np.flatnonzero(origin)))
        return replace(self, origins=tuple(kept) if any(kept) else ())

    def origins_for(self, other: AgentLayout) -> Origins:
        """Carry its origins over to the same world made again. A new agent takes its like's."""
        if not self.origins or other.observation_size != self.observation_size:
            return ()
        by_name = dict(zip(self.agents, self.origins, strict=True))
        by_space = {self.role(row).observation: own for row, own in enumerate(self.origins)}
        return tuple(
            by_name.get(name, by_space.get(other.role(row).observation, ()))
            for row, name in enumerate(other.agents)
        )

    def centred(self, observations: np.ndarray, alive: np.ndarray) -> np.ndarray:
        """Subtract the origins from flat observations, [..., agents, values], and give float32."""
        if self.origins:
            observations = np.where(alive[..., None], observations - self.origin, 0)
        with np.errstate(over="ignore"):
            narrow = observations.astype(np.float32)
        if not np.isfinite(narrow).all():  # what was huge but finite stays so
            np.clip(narrow, -LARGEST_FLOAT, LARGEST_FLOAT, narrow, where=np.isfinite(observations))
        return narrow

    def decode(self, agent: int, action: Any, xp: Any = np) -> Any:
        """Put one agent's action, which is already in the world's `units`, into its own space."""
        starts = {"discrete": 0, "real": self.picks}
        return self.role(agent).action.decode(action.reshape(-1), starts, xp)

    @cached_property
    def units(self) -> Units:
        """How each agent's sampled action maps to its own space."""
        by_role = np.zeros((len(self.roles), len(Units._fields), self.picks + self.controls))
        for role, units in zip(self.roles, by_role, strict=True):
            for kind, first in (("discrete", 0), ("real", self.picks)):
                bounds = zip(role.each(kind, "low"), role.each(kind, "high"), strict=True)
                for column, (low, high) in enumerate(bounds, first):
                    units[:, column] = _unit(kind, low, high)
        return Units(*by_role[list(self.role_of)].swapaxes(0, 1))

    def legal(self, agent: int, mask: Any = None, xp: Any = np) -> Any:
        """Say which options and controls an agent may use, given the environment's mask."""
        slots, count = self._slots[self.role_of[agent]]
        if mask is None or not count:
            return slots != count
        try:
            flat = self.role(agent).action.flat_mask(mask, xp)
        except UsageError as error:
            raise UsageError(f"{self.agents[agent]}'s action mask {error}.") from None
        legal = xp.concatenate([flat, FALSE_AND_TRUE])[slots]
        if xp is np and self.picks == 1 and np.count_nonzero(flat):  # the commonest, done quickly
            return legal
        return self.or_any(legal, agent, xp)

    def or_any(self, legal: Any, agent: Any, xp: Any = np) -> Any:
        """Open up each pick that has no legal option: it is waiting, and may take any."""
        if not self.picks:
            return legal
        count = self.picks * self.options
        has_option = legal[:count].reshape(self.picks, self.options).any(1)
        if xp is np and np.count_nonzero(has_option) == self.picks:
            return legal
        waits = ~has_option[np.arange(len(legal)).clip(max=count - 1) // self.options]
        return legal | (xp.asarray(self.unpadded)[agent] & waits)

    @cached_property
    def unpadded(self) -> np.ndarray:
        """What each agent may use when no mask forbids it, as [agents, options and controls]."""
        return np.stack([self.legal(agent) for agent in range(len(self.agents))])

    @cached_property
    def is_padded(self) -> bool:
        """Whether some agent has fewer options or controls than the others."""
        return not self.unpadded.all()

    @cached_property
    def _slots(self) -> list[tuple[np.ndarray, int]]:
        """For each role, indices into its own mask followed by a False and a True."""
        each = []
        for role in self.roles:
            options = role.each("discrete", "options")
            count = int(sum(options))
            picks = np.full((self.picks, self.options), count)
            picks[:, :1] = count + 1  # a pick that this role lacks has one option
            for pick, (size, end) in enumerate(zip(options, np.cumsum(options), strict=True)):
                picks[pick, :size] = np.arange(end - size, end)
            controls = count + (np.arange(self.controls) < len(role.each("real", "low")))
            each.append((np.concatenate([picks.ravel(), controls]), count))
        return each


def in_order(agents: Iterable[Any], names: Sequence[str] | None) -> list[Any]:
    """Put agents in the order of `names`, if those are their names, or leave them as they are."""
    agents = list(agents)
    by_name = {str(agent): agent for agent in agents}
    if names is None or len(names) != len(agents) or by_name.keys() != set(names):
        return agents
    return [by_name[name] for name in names]


def mask_in(observation: Any, info: Any) -> Any:
    """Find an agent's action mask, in either of the places where PettingZoo allows one."""
    for place in (observation, info):
        if hasattr(place, "get") and place.get(MASK) is not None:
            return place[MASK]
    return None


def _unit(kind: str, low: float | None, high: float | None) -> tuple[Any, ...]:
    if low is None or high is None:
        ends = -np.inf if low is None else low, np.inf if high is None else high
        return low or high or 0, 1, *ends
    return (
        (low, 1, low, high)
        if kind == "discrete"
        else ((low + high) / 2, (high - low) / 2, low, high)
    )
