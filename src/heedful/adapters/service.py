"""What a worker process does with PettingZoo environments. It loads no JAX."""

import pickle
from contextlib import closing
from typing import Any

import numpy as np

from heedful.adapters.from_pettingzoo import Arrays, EnvBatch
from heedful.adapters.survey import INSTANCES, Survey, survey
from heedful.env.agent_layout import AgentLayout


class Environments:
    """Its methods are the requests that a parent can make. Users' code comes cloudpickled."""

    title = "The environment"

    def __init__(self) -> None:
        self._tables: dict[int, EnvBatch] = {}

    def survey(self, code: bytes, layout: AgentLayout) -> tuple[Survey, list[str]]:
        """With the order in which this process lists the agents."""
        make, target = pickle.loads(code)
        with closing(EnvBatch(layout, target)) as table:
            table.add(make, INSTANCES)
            return survey(table), [*map(str, table.envs[0].possible_agents)]

    def open(self, table: int, code: bytes, layout: AgentLayout, count: int) -> None:
        make, target = pickle.loads(code)
        self._tables[table] = EnvBatch(layout, target)
        self._tables[table].add(make, count)

    def play(self, table: int, *arguments: np.ndarray) -> Arrays:
        arrays, layout = self._tables[table].play(*arguments), self._tables[table].agent_layout
        return arrays._replace(observation=layout.centred(arrays.observation, arrays.alive))

    def render(self, table: int) -> Any:
        env = self._tables[table].envs[0]
        return env.render() if getattr(env, "render_mode", None) == "rgb_array" else None

    def close(self) -> None:
        for table in self._tables.values():
            table.close()
