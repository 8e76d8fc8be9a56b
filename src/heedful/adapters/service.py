"""What a worker process does with PettingZoo environments. It loads no JAX."""

import os
import pickle
from contextlib import closing, suppress
from typing import Any

import numpy as np

from heedful.adapters.from_pettingzoo import Arrays, EnvBatch
from heedful.adapters.survey import INSTANCES, Survey, survey
from heedful.env.agent_layout import AgentLayout


class Environments:
    """A worker's environments, in numbered batches. Its methods are what a parent can ask.

    `code` is a cloudpickled pair: what makes an environment, and the user's target function.
    """

    title = "The environment"

    def __init__(self) -> None:
        self._batches: dict[int, EnvBatch] = {}
        with suppress(AttributeError, OSError):  # only Linux has this
            # Or a worker that wakes would take its parent's core, before the rest had their orders.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def survey(self, code: bytes, layout: AgentLayout) -> tuple[Survey, list[str]]:
        """Survey new environments, and give the order in which this process lists the agents."""
        make, target = pickle.loads(code)
        with closing(EnvBatch(layout, target)) as batch:
            batch.add(make, INSTANCES)
            return survey(batch), [*map(str, batch.envs[0].possible_agents)]

    def open(self, batch: int, code: bytes, layout: AgentLayout, count: int) -> None:
        """Make `count` environments, as the batch with this number."""
        make, target = pickle.loads(code)
        self._batches[batch] = EnvBatch(layout, target)
        self._batches[batch].add(make, count)

    def play(self, batch: int, *arguments: np.ndarray) -> Arrays:
        """Call a batch's `EnvBatch.play`, and give its observations in float32."""
        arrays, layout = self._batches[batch].play(*arguments), self._batches[batch].agent_layout
        return arrays._replace(observation=layout.centred(arrays.observation, arrays.alive))

    def render(self, batch: int) -> Any:
        """Give the picture that a batch's first environment draws, if it draws any."""
        env = self._batches[batch].envs[0]
        return env.render() if getattr(env, "render_mode", None) == "rgb_array" else None

    def close(self) -> None:
        """Close every environment."""
        for batch in self._batches.values():
            batch.close()
