"""A trained team that acts on PettingZoo's dicts."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from heedful.brain import Brain
from heedful.compiler import compiled
from heedful.core import stream
from heedful.interface import MASK, Interface, mask_in
from heedful.limits import UsageError, unknown
from heedful.team import Team
from heedful.turns import Mode, View

ByAgent = Mapping[Any, Any]
CENTRAL_STATE = "world_state"  # which JaxMARL puts among the agents' observations


class Policy:
    """It keeps each agent's memory and the messages in flight, over the link of its training."""

    def __init__(self, team: Team, brain: Brain, interface: Interface, mode: Mode, seed: int):
        self._interface, self._agents = interface, team.spec.agents
        self._index = {name: index for index, name in enumerate(interface.agents)}
        # All that a step reads goes in one table, because each argument costs as much as the step.
        # A row is an observation, whether its agent is alive and fresh, its mask, and the clock.
        size = self._size = interface.observation_size
        padding = np.stack([interface.legal(agent) for agent in range(self._agents)])
        self._empty = np.pad(padding.astype(np.float32), ((0, 0), (size + 2, 1)))
        self._clock = 0
        used = {
            "links": team.widths[0] > 0,
            "distances": team.channel.range is not None,
            "signal": team.method.needs_signals,
        }
        self._cues = [cue for cue in interface.cues if cue != MASK and used.get(cue, True)]
        self._blank, shape = jax.tree.flatten(team.start())

        def step(carry: list[Any], table: Any, cues: Any) -> Any:
            flags, clock = table[:, size:-1] != 0, table[0, -1].view(jnp.uint32)
            rest = (cues.get(name) for name in ("links", "distances", "signal"))
            view = View(table[:, :size], flags[:, 0], flags[:, 1], flags[:, 2:], *rest)
            weights, before = jax.tree.map(jnp.asarray, brain), jax.tree.unflatten(shape, carry)
            after, outcome = team.step(weights, before, view, stream(np.uint32(seed), clock), mode)
            return jax.tree.leaves(after), outcome.decision.action.reshape(len(table), -1)

        self._step = compiled(step)
        self.reset()

    def reset(self) -> None:
        """Call it as each episode begins. It clears memories and messages in flight."""
        self._carry, self._was_alive = self._blank, np.zeros(self._agents, bool)

    def act(self, observations: ByAgent, infos: ByAgent | None = None) -> dict[Any, Any]:
        """An action for each agent in `observations`. Those left out are absent."""
        interface = self._interface
        infos = infos or getattr(observations, "infos", None) or {}
        slots = {agent: self._slot(agent) for agent in observations if agent != CENTRAL_STATE}
        table, size, alive = self._empty.copy(), self._size, np.zeros(self._agents, bool)
        for agent, slot in slots.items():
            row = interface.encode(slot, observations[agent])
            table[slot, : len(row)], alive[slot] = row, True
            if (mask := mask_in(observations[agent], infos.get(agent))) is not None:
                table[slot, size + 2 : -1] = interface.legal(slot, mask)
            elif MASK in interface.cues and agent not in infos:
                raise _lacks(MASK, agent)
        cues = {cue: self._gathered(cue, slots, infos) for cue in self._cues}
        if "alive" in cues:
            alive &= cues.pop("alive")
            table[~alive, :size] = 0
        if not np.isfinite(table).all():
            agent = interface.agents[np.isfinite(table).all(1).argmin()]
            raise UsageError(f"{agent}'s observation is not finite.")
        table[:, size] = alive
        table[:, size + 1] = ~(alive & self._was_alive) | cues.pop("joined", False)
        self._clock, self._was_alive = (self._clock + 1) % 2**32, alive
        table.view(np.uint32)[0, -1] = self._clock
        self._carry, actions = self._step(self._carry, table, cues)
        actions = interface.units.convert(np.asarray(actions))
        return {agent: interface.decode(slot, actions[slot]) for agent, slot in slots.items()}

    def _slot(self, agent: Any) -> int:
        if str(agent) not in self._index:
            raise unknown("agent in this team called", str(agent), self._index)
        return self._index[str(agent)]

    def _gathered(self, cue: str, slots: dict[Any, int], infos: ByAgent) -> np.ndarray:
        shape = (self._agents,) * (2 if cue in ("links", "distances") else 1)
        values = np.zeros(shape, np.float32 if cue == "distances" else bool)
        for agent, slot in slots.items():
            if cue not in infos.get(agent, ()):
                raise _lacks(cue, agent)
            values[slot] = infos[agent][cue]
        return values


def _lacks(cue: str, agent: Any) -> UsageError:
    return UsageError(
        f"This team was trained with {cue!r} in each agent's info, and {agent} has none."
        " Call act(observations, infos)."
    )
