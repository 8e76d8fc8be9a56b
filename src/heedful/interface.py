"""How a world's agents, observations and actions map to the arrays that a team works on.

Row i is always agent i. Unequal agents are padded to one size. An action is a vector of discrete
*picks* and then real *controls*, which the team makes between -1 and 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from heedful.limits import MAX_AGENTS, UsageError
from heedful.spaces import Space

MASK = "action_mask"


@dataclass(frozen=True)
class Role:
    observation: Space
    action: Space

    def each(self, kind: str, field: str) -> list[Any]:
        """A field of the action's values of one kind, in order."""
        leaves = (leaf for _, leaf in self.action.leaves() if leaf.kind == kind)
        return [value for leaf in leaves for value in getattr(leaf, field)]


class Units(NamedTuple):
    """[agents, picks + controls]. The world gets `offset + scale * action`, clipped."""

    offset: np.ndarray
    scale: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def convert(self, action: Any, xp: Any = np) -> Any:
        offset, scale, low, high = self
        return xp.minimum(xp.maximum(offset + scale * action, low), high)


@dataclass(frozen=True)
class Interface:
    agents: tuple[str, ...]
    roles: tuple[Role, ...]
    role_of: tuple[int, ...]
    #: What a team is told besides its observations, by the names that these have in an `info`.
    cues: tuple[str, ...] = ()

    @classmethod
    def of(cls, env: Any, agents: Sequence[Any]) -> "Interface":
        """Of a PettingZoo or JaxMARL environment."""
        if not 1 <= len(agents) <= MAX_AGENTS:
            raise UsageError(f"A world has from 1 to {MAX_AGENTS:,} agents, not {len(agents):,}.")
        each = []
        for agent in agents:
            try:
                sees, does = env.observation_space(agent), env.action_space(agent)
                each.append(Role(Space.of(sees, is_action=False), Space.of(does, is_action=True)))
            except UsageError as error:
                raise UsageError(f"heedful cannot play {agent}: {error}.") from None
        roles = tuple(dict.fromkeys(each))
        return cls(tuple(map(str, agents)), roles, tuple(map(roles.index, each)))

    def role(self, agent: int) -> Role:
        return self.roles[self.role_of[agent]]

    @cached_property
    def observation_size(self) -> int:
        return max(role.observation.size for role in self.roles)

    @cached_property
    def picks(self) -> int:
        return max(len(role.each("discrete", "low")) for role in self.roles)

    @cached_property
    def options(self) -> int:
        """Of the widest pick."""
        return int(max((n for r in self.roles for n in r.each("discrete", "options")), default=0))

    @cached_property
    def controls(self) -> int:
        return max(len(role.each("real", "low")) for role in self.roles)

    def encode(self, agent: int, observation: Any, xp: Any = np) -> Any:
        try:
            return self.role(agent).observation.encode(observation, xp)
        except UsageError as error:
            raise UsageError(f"{self.agents[agent]}'s observation is wrong: {error}.") from None

    def decode(self, agent: int, action: Any, xp: Any = np) -> Any:
        """One agent's action in its own space, from one that is in the world's `units`."""
        starts = {"discrete": 0, "real": self.picks}
        return self.role(agent).action.decode(action.reshape(-1), starts, xp)

    @cached_property
    def units(self) -> Units:
        tables = np.zeros((len(self.roles), len(Units._fields), self.picks + self.controls))
        for role, table in zip(self.roles, tables, strict=True):
            for kind, first in (("discrete", 0), ("real", self.picks)):
                bounds = zip(role.each(kind, "low"), role.each(kind, "high"), strict=True)
                for column, (low, high) in enumerate(bounds, first):
                    table[:, column] = _unit(kind, low, high)
        return Units(*tables[list(self.role_of)].swapaxes(0, 1))

    def legal(self, agent: int, mask: Any = None, xp: Any = np) -> Any:
        """Which options and controls an agent may use, given the environment's mask, if any."""
        slots, count = self._slots[self.role_of[agent]]
        if mask is None or not count:
            return slots != count
        flat = xp.concatenate([xp.asarray(part).ravel() != 0 for part in _flattened(mask)])
        if flat.size != count:
            raise UsageError(
                f"{self.agents[agent]}'s action mask has {flat.size} values,"
                f" but its action space has {count} options."
            )
        # An agent with no legal action is waiting, and its world ignores what it does.
        return xp.concatenate([flat | ~flat.any(), np.array([False, True])])[slots]

    @cached_property
    def is_padded(self) -> bool:
        return any((slots == count).any() for slots, count in self._slots)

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


def mask_in(observation: Any, info: Any) -> Any:
    """An agent's action mask, from either of the places where PettingZoo allows one."""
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


def _flattened(mask: Any) -> list[Any]:
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask, key=str)]
    if isinstance(mask, (tuple, list)):
        return [leaf for part in mask if part is not None for leaf in _flattened(part)]
    return [mask]
