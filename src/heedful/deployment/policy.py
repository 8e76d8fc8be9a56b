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
        self._padding = np.stack([interface.legal(agent) for agent in range(self._agents)])
        used = {
            "links": team.widths[0] > 0,
            "distances": team.channel.range is not None,
            "signal": team.method.needs_signals,
        }
        self._cues = [cue for cue in interface.cues if cue != MASK and used.get(cue, True)]
        self._blank, shape = jax.tree.flatten(team.start())
        self._clock = np.array([seed, 0], np.uint32)

        # The weights are constants and the arguments are flat, since passing a tree takes longer
        # than the step does.
        def step(carry: list[Any], clock: Any, observation: Any, flags: Any, cues: Any) -> Any:
            rest = (cues.get(name) for name in ("links", "distances", "signal"))
            view = View(observation, flags[:, 0], flags[:, 1], flags[:, 2:], *rest)
            weights, before = jax.tree.map(jnp.asarray, brain), jax.tree.unflatten(shape, carry)
            after, outcome = team.step(weights, before, view, stream(*clock), mode)
            return jax.tree.leaves(after), outcome.decision.action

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
        observation = np.zeros((self._agents, interface.observation_size), np.float32)
        alive, legal = np.zeros(self._agents, bool), self._padding.copy()
        for agent, slot in slots.items():
            row = interface.encode(slot, observations[agent])
            observation[slot, : len(row)], alive[slot] = row, True
            mask = mask_in(observations[agent], infos.get(agent))
            if mask is not None:
                legal[slot] = interface.legal(slot, mask)
            elif MASK in interface.cues and agent not in infos:
                raise _lacks(MASK, agent)
        cues = {cue: self._gathered(cue, slots, infos) for cue in self._cues}
        alive &= cues.pop("alive", True)
        fresh = ~alive | ~self._was_alive | cues.pop("joined", False)
        observation[~alive] = 0
        if not np.isfinite(observation).all():
            agent = interface.agents[np.isfinite(observation).all(1).argmin()]
            raise UsageError(f"{agent}'s observation is not finite.")
        flags = np.concatenate([alive[:, None], fresh[:, None], legal], axis=1)
        self._clock = self._clock + np.array([0, 1], np.uint32)
        self._carry, actions = self._step(self._carry, self._clock, observation, flags, cues)
        self._was_alive = alive
        actions = interface.units.convert(np.asarray(actions).reshape(self._agents, -1))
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
