"""A trained team that acts on PettingZoo's dicts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from heedful.env.agent_layout import MASK, mask_in
from heedful.env.arrays import make_key
from heedful.env.timestep import TimeStep
from heedful.limits import UsageError, unknown
from heedful.team.network import Params
from heedful.team.step import Team
from heedful.team.types import Mode
from heedful.xla.options import compiled

ByAgent = Mapping[Any, Any]
CENTRAL_STATE = "world_state"  # which JaxMARL puts among the agents' observations


class Policy:
    """Acts for a trained team, one step at a time. `Run.policy` makes one.

    It keeps each agent's memory and the messages in flight, over the link of its training.
    """

    def __init__(self, team: Team, params: Params, mode: Mode, seed: int):
        layout = replace(team.layout, is_exact=not team.encoding.is_dense)
        self._layout, self._agents = layout, team.spec.agents
        self._index = {name: index for index, name in enumerate(layout.agents)}
        # All that a step reads goes in one array, because each argument costs as much as the step.
        # A row is an observation, whether its agent is alive and new, its mask, and the clock.
        size = self._size = layout.observation_size
        self._empty = np.pad(layout.unpadded.astype(np.float32), ((0, 0), (size + 2, 1)))
        self._clock = 0
        # A mask is read apart, since it may be in the observation.
        self._info_keys = [key for key in team.info_keys if key != MASK]
        self._blank_infos = {
            "links": np.zeros((self._agents,) * 2, bool),
            "distances": np.zeros((self._agents,) * 2, np.float32),
            "senders": np.full((self._agents, team.sizes.senders), -1, np.int32),
            "position": np.zeros((self._agents, layout.position_size), np.float32),
        }
        self._blank, shape = jax.tree.flatten(team.start())

        def step(state: list[Any], packed: Any, told: Any) -> Any:
            if layout.list_length is not None:  # a silent team is told none
                told = {"senders": self._blank_infos["senders"]} | told
            flags, clock = packed[:, size:-1] != 0, packed[0, -1].view(jnp.uint32)
            now = TimeStep(
                observation=packed[:, :size],
                reward=jnp.zeros(len(packed)),
                alive=flags[:, 0],
                joined=flags[:, 1],
                action_mask=flags[:, 2:],
                signals=told.get("signal"),
                positions=told.get("position"),
                **{name: told.get(name) for name in ("leaving", "links", "distances", "senders")},
            )
            weights, before = jax.tree.map(jnp.asarray, params), jax.tree.unflatten(shape, state)
            key = make_key(np.uint32(seed), clock)
            after, output = team.step(weights, before, team.inputs(now), key, mode)
            return jax.tree.leaves(after), output.decision.action.reshape(len(packed), -1)

        self._step = compiled(step)
        self.reset()

    def reset(self) -> None:
        """Clear the memories and the messages in flight. Call it as each episode begins."""
        self._state = self._blank

    def act(self, observations: ByAgent, infos: ByAgent | None = None) -> dict[Any, Any]:
        """Talk for one step, and choose every present agent's action.

        Args:
            observations: By agent, as the environment gave them. Agents left out are absent.
            infos: By agent. Needed only if training read something in them, such as a mask.

        Returns:
            An action for each agent in `observations`, in its own space.

        Raises:
            UsageError: If something is missing or not finite. The team's memory is then unchanged.
        """
        layout, size = self._layout, self._size
        infos = infos or getattr(observations, "infos", infos)
        slots = self._slots(observations)
        told = {key: self._gathered(key, slots, infos) for key in self._info_keys}
        is_there = told.pop("alive", None)
        packed, alive = self._empty.copy(), np.zeros(self._agents, bool)
        seen = np.zeros((self._agents, size))  # in float64, until the origins are taken off
        for agent, slot in slots.items():
            if is_there is not None and not is_there[slot]:
                continue
            row = layout.flattened(slot, observations[agent])
            seen[slot, : len(row)], alive[slot] = row, True
            if (mask := self._mask(agent, slot, observations[agent], infos)) is not None:
                packed[slot, size + 2 : -1] = layout.legal(slot, mask)
        if not np.isfinite(seen).all():
            agent = layout.agents[np.isfinite(seen).all(1).argmin()]
            raise UsageError(f"{agent}'s observation is not finite.")
        packed[:, :size] = layout.centred(seen, alive)
        packed[:, size], packed[:, size + 1] = alive, told.pop("joined", False)
        self._clock = (self._clock + 1) % 2**32
        packed.view(np.uint32)[0, -1] = self._clock
        self._state, actions = self._step(self._state, packed, told)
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

    def _gathered(self, key: str, slots: dict[Any, int], infos: ByAgent | None) -> np.ndarray:
        values: np.ndarray = self._blank_infos.get(key, np.zeros(self._agents, bool)).copy()
        shape = values.shape[1:]
        for agent, slot in slots.items():
            if (value := _info(infos, agent).get(key)) is None:
                raise _lacks(key, agent)
            try:
                values[slot] = np.reshape(value, shape)
            except TypeError, ValueError:
                wanted = f"{shape[0]} values" if shape else "one value"
                raise UsageError(f"{agent}'s {key!r} must be {wanted}.") from None
        if key == "position" and not np.isfinite(values).all():
            raise UsageError("A position is not finite.")
        return values


def _info(infos: ByAgent | None, agent: Any) -> Mapping[str, Any]:
    return (infos or {}).get(agent) or {}


def _lacks(key: str, agent: Any) -> UsageError:
    return UsageError(
        f"This team was trained with {key!r} in {agent}'s info, and was given none."
        " Call act(observations, infos)."
    )
