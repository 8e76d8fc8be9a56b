"""PettingZoo environments read into arrays. Workers run this, so it loads no JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from heedful.interface import Interface, mask_in
from heedful.limits import UsageError
from heedful.targets import TargetFunction, given_by

WAIT, STEP, RESET = range(3)


class Arrays(NamedTuple):
    """What some environments showed, [environments, agents, ...]."""

    observation: np.ndarray
    reward: np.ndarray
    alive: np.ndarray
    joined: np.ndarray
    leaving: np.ndarray
    action_mask: np.ndarray
    target: np.ndarray
    truncated: np.ndarray  # [environments]


def parallel(env: Any) -> Any:
    from pettingzoo import AECEnv
    from pettingzoo.utils.conversions import aec_to_parallel

    if isinstance(env, AECEnv):
        if not getattr(env, "metadata", {}).get("is_parallelizable"):
            raise UsageError(
                f"{env} is turn-based, and PettingZoo cannot convert it: its metadata does not say"
                " is_parallelizable. A team needs all its agents to act at once."
            )
        env = aec_to_parallel(env)
    if not hasattr(env, "possible_agents"):
        raise UsageError(f"{env} has no possible_agents, so the size of its team is unknown.")
    return env


@dataclass
class Table:
    """Some environments, each of which waits, steps or resets as it is told."""

    envs: Sequence[Any]
    interface: Interface
    target: TargetFunction | None

    @classmethod
    def of(cls, make: Callable[[], Any], count: int, *rest: Any) -> "Table":
        return cls([parallel(make()) for _ in range(count)], *rest)

    def __post_init__(self) -> None:
        agents = self.envs[0].possible_agents
        self._index = {agent: index for index, agent in enumerate(agents)}
        self._padding = np.stack([self.interface.legal(index) for index in range(len(agents))])
        self._present: list[list[Any]] = [[] for _ in self.envs]
        self.has_seen_mask = False

    def play(self, orders: np.ndarray, seeds: np.ndarray, actions: np.ndarray) -> Arrays:
        shape = (len(self.envs), len(self._index))
        arrays = Arrays(
            np.zeros((*shape, self.interface.observation_size), np.float32),
            np.zeros(shape, np.float32),
            np.zeros(shape, bool),
            np.zeros(shape, bool),
            np.zeros(shape, bool),
            np.tile(self._padding, (len(self.envs), 1, 1)),
            np.zeros((*shape, shape[1] * bool(self.target)), bool),
            np.ones(len(self.envs), bool),
        )
        for slot in np.flatnonzero(orders != WAIT).tolist():
            if orders[slot] == RESET:
                self._reset(slot, int(seeds[slot]), arrays)
            else:
                self._step(slot, actions[slot], arrays)
            if self.target:
                arrays.target[slot] = given_by(
                    self.target, arrays.observation[slot], self.envs[slot]
                )
        return arrays

    def _reset(self, slot: int, seed: int, arrays: Arrays) -> None:
        env = self.envs[slot]
        results = env.reset(seed=seed)
        if not isinstance(results, tuple) or len(results) != 2:
            raise UsageError("The environment's reset must return (observations, infos).")
        if not env.agents:
            raise UsageError("The environment has no agents after a reset.")
        self._present[slot] = list(env.agents)
        self._show(slot, self._present[slot], *results, arrays)
        arrays.truncated[slot] = False

    def _step(self, slot: int, actions: np.ndarray, arrays: Arrays) -> None:
        env, before, index = self.envs[slot], self._present[slot], self._index
        results = env.step({a: self.interface.decode(index[a], actions[index[a]]) for a in before})
        if len(results) != 5:
            raise UsageError(
                "The environment's step must return"
                " (observations, rewards, terminations, truncations, infos)."
            )
        observations, rewards, ended, cut, infos = results
        present = [a for a in env.agents if not ended.get(a) and not cut.get(a)]
        leaving = [a for a in before if cut.get(a) and not ended.get(a) and a in observations]
        self._show(slot, present + leaving, observations, infos, arrays)
        for agent in {*before, *present}:
            arrays.reward[slot, index[agent]] = np.asarray(rewards.get(agent, 0)).item()
            arrays.joined[slot, index[agent]] = agent not in before
        # The episode as a whole is always "cut": an agent that ended has no row left to value.
        arrays.truncated[slot] = not present
        for agent in leaving if present else ():
            arrays.leaving[slot, index[agent]] = True
        self._present[slot] = present

    def _show(
        self, slot: int, agents: list[Any], observations: Any, infos: Any, arrays: Arrays
    ) -> None:
        for agent in agents:
            if agent not in self._index or agent not in observations:
                lack = "an observation" if agent in self._index else "a place in possible_agents"
                raise UsageError(f"{agent} is among the environment's agents, but lacks {lack}.")
            index = self._index[agent]
            row = self.interface.encode(index, observations[agent])
            arrays.observation[slot, index, : len(row)] = row
            arrays.alive[slot, index] = True
            if (mask := mask_in(observations[agent], infos.get(agent))) is not None:
                arrays.action_mask[slot, index] = self.interface.legal(index, mask)
                self.has_seen_mask = True
