"""A PettingZoo environment of your own. A lookout sees which door is safe, and a runner picks one.

heedful compare examples/own_environment.py:Doors --steps 5e4
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

ByAgent = dict[str, Any]


class Doors(ParallelEnv):
    def __init__(self, doors: int = 4, rounds: int = 10):  # settings: --set world.doors=8
        self.possible_agents, self.doors, self.rounds = ["lookout", "runner"], doors, rounds

    def observation_space(self, agent: str) -> Discrete:
        return Discrete(self.doors if agent == "lookout" else 1)

    def action_space(self, agent: str) -> Discrete:
        return Discrete(self.doors if agent == "runner" else 1)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self.agents, self.rng, self.time = self.possible_agents, np.random.default_rng(seed), 0
        return self.next_round(), self.to_all({})

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        reward, self.time = float(actions["runner"] == self.safe), self.time + 1
        is_over = self.time == self.rounds
        self.agents = [] if is_over else self.agents
        return self.next_round(), *map(self.to_all, (reward, is_over, False, {}))

    def next_round(self) -> ByAgent:
        self.safe = self.rng.integers(self.doors)
        return {"lookout": self.safe, "runner": 0}

    def to_all(self, value: Any) -> ByAgent:
        return dict.fromkeys(self.possible_agents, value)
