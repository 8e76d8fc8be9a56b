"""A trained team that acts on PettingZoo's dicts."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from heedful.env.agent_layout import MASK, AgentLayout, mask_in
from heedful.env.base import TimeStep, make_key
from heedful.limits import UsageError, unknown
from heedful.team.network import AgentNetwork
from heedful.team.step import Team
from heedful.team.types import Mode, TeamInput
from heedful.xla.options import compiled

ByAgent = Mapping[Any, Any]
CENTRAL_STATE = "world_state"  # which JaxMARL puts among the agents' observations
#: The cues of which each agent has a value for every agent.
ROWS = ("links", "distances")


class Policy:
    """Acts for a trained team, one step at a time.

    It keeps each agent's memory and the messages in flight, over the link of its training.
    """

    def __init__(self, team: Team, brain: AgentNetwork, layout: AgentLayout, mode: Mode, seed: int):
        self._layout, self._agents = layout, team.spec.agents
        self._index = {name: index for index, name in enumerate(layout.agents)}
        # All that a step reads goes in one table, because each argument costs as much as the step.
        # A row is an observation, whether its agent is alive and new, its mask, and the clock.
        size = self._size = layout.observation_size
        self._empty = np.pad(layout.unpadded.astype(np.float32), ((0, 0), (size + 2, 1)))
        self._clock = 0
        hears = team.widths[1] > 0
        is_used = {
            MASK: False,  # as a cue: it may be in the observation
            "leaving": hears,
            "links": hears,
            "distances": team.channel.range is not None,
            "signal": team.method.needs_signals,
        }
        self._cues = [cue for cue in layout.info_keys if is_used.get(cue, True)]
        self._blank, shape = jax.tree.flatten(team.start())

        def step(carry: list[Any], table: Any, cues: Any) -> Any:
            flags, clock = table[:, size:-1] != 0, table[0, -1].view(jnp.uint32)
            now = TimeStep(
                observation=table[:, :size],
                reward=jnp.zeros(len(table)),
                alive=flags[:, 0],
                joined=flags[:, 1],
                action_mask=flags[:, 2:],
                signals=cues.get("signal"),
                **{name: cues.get(name) for name in ("leaving", *ROWS)},
            )
            weights, before = jax.tree.map(jnp.asarray, brain), jax.tree.unflatten(shape, carry)
            key = make_key(np.uint32(seed), clock)
            after, outcome = team.step(weights, before, TeamInput.of(now), key, mode)
            return jax.tree.leaves(after), outcome.decision.action.reshape(len(table), -1)

        self._step = compiled(step)
        self.reset()

    def reset(self) -> None:
        """Call it as each episode begins. It clears memories and messages in flight."""
        self._carry = self._blank

    def act(self, observations: ByAgent, infos: ByAgent | None = None) -> dict[Any, Any]:
        """An action for each agent in `observations`, in its own space.

        Args:
            observations: By agent, as the environment gave them. Agents left out are absent.
            infos: By agent. Needed only if training read something in them, such as a mask.

        Raises:
            UsageError: If something is missing or not finite. The team's memory is then unchanged.
        """
        layout, size = self._layout, self._size
        infos = infos or getattr(observations, "infos", infos)
        slots = self._slots(observations)
        cues = {cue: self._gathered(cue, slots, infos) for cue in self._cues}
        is_there = cues.pop("alive", None)
        table, alive = self._empty.copy(), np.zeros(self._agents, bool)
        seen = np.zeros((self._agents, size))  # in float64, until the origins are taken off
        for agent, slot in slots.items():
            if is_there is not None and not is_there[slot]:
                continue
            row = layout.encode(slot, observations[agent])
            seen[slot, : len(row)], alive[slot] = row, True
            if (mask := self._mask(agent, slot, observations[agent], infos)) is not None:
                table[slot, size + 2 : -1] = layout.legal(slot, mask)
        if not np.isfinite(seen).all():
            agent = layout.agents[np.isfinite(seen).all(1).argmin()]
            raise UsageError(f"{agent}'s observation is not finite.")
        table[:, :size] = layout.centred(seen, alive)
        table[:, size], table[:, size + 1] = alive, cues.pop("joined", False)
        self._clock = (self._clock + 1) % 2**32
        table.view(np.uint32)[0, -1] = self._clock
        self._carry, actions = self._step(self._carry, table, cues)
        actions = layout.units.convert(np.asarray(actions))
        return {agent: layout.decode(slot, actions[slot]) for agent, slot in slots.items()}

    def _slots(self, observations: ByAgent) -> dict[Any, int]:
        if not isinstance(observations, Mapping):
            kind = type(observations).__name__
            raise UsageError(f"act takes a dict of observations by agent, not {kind}.")
        slots = {}
        for agent in observations:
            if (slot := self._index.get(str(agent))) is not None:
                slots[agent] = slot
            elif agent != CENTRAL_STATE:
                raise unknown("agent in this team called", str(agent), self._index)
        return slots

    def _mask(self, agent: Any, slot: int, observation: Any, infos: ByAgent | None) -> Any:
        """The options that are legal, or None if all are."""
        layout, info = self._layout, _info(infos, agent)
        mask = mask_in(observation, info)
        if mask is None:
            is_always_given = MASK in layout.info_keys and layout.role(slot).action.mask_size > 0
            is_ever_given = layout.agents[slot] in layout.masks_in_infos
            if (is_always_given and MASK not in info) or (is_ever_given and infos is None):
                raise _lacks(MASK, agent)
        elif layout.controls and getattr(mask, "shape", None) == layout.unpadded[slot].shape:
            return mask[: -layout.controls]  # a `TimeStep`'s goes on to the controls
        return mask

    def _gathered(self, cue: str, slots: dict[Any, int], infos: ByAgent | None) -> np.ndarray:
        shape = (self._agents,) if cue in ROWS else ()
        values = np.zeros((self._agents, *shape), np.float32 if cue == "distances" else bool)
        for agent, slot in slots.items():
            if (value := _info(infos, agent).get(cue)) is None:
                raise _lacks(cue, agent)
            try:
                values[slot] = np.reshape(value, shape)
            except (TypeError, ValueError):
                wanted = f"{self._agents} values, one for each agent" if shape else "one value"
                raise UsageError(f"{agent}'s {cue!r} must be {wanted}.") from None
        return values


def _info(infos: ByAgent | None, agent: Any) -> Mapping[str, Any]:
    return (infos or {}).get(agent) or {}


def _lacks(cue: str, agent: Any) -> UsageError:
    return UsageError(
        f"This team was trained with {cue!r} in {agent}'s info, and was given none."
        " Call act(observations, infos)."
    )
