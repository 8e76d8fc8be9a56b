"""A native world as a PettingZoo parallel environment."""

from typing import Any

import jax
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from heedful.adapters.checked import CheckedWorld
from heedful.env import timestep
from heedful.env.arrays import make_key
from heedful.env.base import World
from heedful.env.spaces import Space
from heedful.env.spec import Spec
from heedful.env.timestep import TimeStep
from heedful.limits import UsageError
from heedful.xla.options import compiled

ByAgent = dict[str, Any]


class Observations(dict[str, Any]):
    """Carries the step's infos too, so that `policy.act` needs nothing else."""

    infos: ByAgent


class ParallelWorld(ParallelEnv):
    """Every slot is an agent for the whole episode. An empty one sees 0 and its action is ignored.

    Each agent's `info` holds the world's metrics for the step, and its own part of the rest of
    the time step: `alive`, `joined` and, where the world has them, `action_mask`, `signal`,
    `leaving`, `links`, `distances`, `senders`, `position` and `targets`.
    """

    render_mode = None

    def __init__(self, world: World, name: str):
        world = CheckedWorld(world, name)
        spec = world.spec
        self.metadata = {"name": name, "render_modes": []}
        self.possible_agents = [f"agent_{index}" for index in range(spec.agents)]
        self.agents: list[str] = []
        self._seen = world.agent_layout.role(0).observation
        self.observation_spaces = {a: _observation_space(self._seen) for a in self.possible_agents}
        self.action_spaces: ByAgent = {a: _action_space(spec) for a in self.possible_agents}
        self._spec = spec
        self._rng = np.random.default_rng()

        def canonical(state: Any, now: TimeStep) -> tuple[Any, TimeStep]:
            return state, timestep.canonical(now)

        self._reset = compiled(lambda noise: canonical(*world.reset(make_key(*noise))))
        self._step = compiled(
            lambda state, actions, noise: canonical(*world.step(state, actions, make_key(*noise)))
        )

    def observation_space(self, agent: str) -> spaces.Space:
        """Give an agent's space, which has the structure of the world's own observations."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        """Give an agent's space: its picks, its controls, or a tuple of both."""
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        """Begin an episode, and give the observations and the infos."""
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._state, now = self._reset(self._noise())
        self._has_lived = self._was_alive = np.zeros(self._spec.agents, bool)
        observations, *_, infos = self._by_agent(now)
        return observations, infos

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        """Give the observations, rewards, terminations, truncations and infos after a step."""
        if not self.agents:
            raise UsageError("No episode is in progress: call reset first.")
        for agent in self.agents:
            if agent not in actions or not self.action_spaces[agent].contains(actions[agent]):
                raise UsageError(f"{agent} needs an action in {self.action_spaces[agent]}.")
        dtype = np.float32 if self._spec.controls else np.int32
        parts = (a if isinstance(a, tuple) else (a,) for a in map(actions.get, self.agents))
        chosen = np.array([np.hstack(part) for part in parts], dtype)
        chosen = chosen[:, 0] if self._spec.is_plain else chosen
        self._state, now = self._step(self._state, chosen, self._noise())
        results = self._by_agent(now)
        if any(results[2].values()) or any(results[3].values()):
            self.agents = []
        return results

    def _noise(self) -> np.ndarray:
        return self._rng.integers(2**32, size=2, dtype=np.uint32)

    def _by_agent(self, now: TimeStep) -> tuple[ByAgent, ...]:
        now = jax.tree.map(np.array, now)
        rewards = timestep.earned(now, self._was_alive, self._has_lived, np).tolist()
        self._has_lived, self._was_alive = self._has_lived | now.alive, now.alive.copy()
        own = {"alive": now.alive, "joined": now.joined, "signal": now.signals}
        own |= {"leaving": now.leaving, "senders": now.senders, "position": now.positions}
        own |= {"links": now.links, "distances": now.distances, "targets": dict(now.targets)}
        if now.action_mask is not None:
            own["action_mask"] = now.action_mask.astype(np.int8)
        own = {name: value for name, value in own.items() if value is not None}
        metrics = {name: float(value) for name, value in now.metrics.items()}
        count = len(self.possible_agents)
        infos = [
            jax.tree.map(lambda x, i=i: x[i], own) | {"metrics": metrics} for i in range(count)
        ]
        ends = [bool(now.terminated)] * count, [bool(now.truncated)] * count
        each = [self._seen.unflattened(flat, own_types=True) for flat in now.observation]
        columns = each, rewards, *ends, infos
        seen, *rest = (dict(zip(self.possible_agents, column, strict=True)) for column in columns)
        observations = Observations(seen)
        observations.infos = rest[-1]
        return observations, *rest


def _observation_space(space: Space) -> spaces.Space:
    parts = {key: _observation_space(part) for key, part in space.parts}
    if space.kind != "real":
        return spaces.Dict(parts) if space.kind == "dict" else spaces.Tuple(parts.values())  # type: ignore[arg-type]
    if space.dtype == "uint8":
        return spaces.Box(0, 255, space.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, space.shape, np.float32)


def _action_space(spec: Spec) -> spaces.Space:
    if spec.is_plain:
        return spaces.Discrete(spec.actions)
    parts: list[spaces.Space] = (
        [spaces.MultiDiscrete([spec.actions] * spec.picks)] if spec.picks else []
    )
    parts += [spaces.Box(-1, 1, (spec.controls,))] if spec.controls else []
    return spaces.Tuple(parts) if len(parts) > 1 else parts[0]
