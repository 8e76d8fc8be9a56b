"""A PettingZoo environment, stepped in worker processes, that shows time steps as a world does."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import cloudpickle
import jax
import loky
import numpy as np

from heedful.adapters import from_pettingzoo
from heedful.adapters.from_pettingzoo import IN_INFO, RESET, STEP, WAIT, Arrays
from heedful.adapters.service import Environments
from heedful.env.agent_layout import AgentLayout, in_order
from heedful.env.arrays import AnyArray
from heedful.env.base import Environment, Shown, VectorEnv
from heedful.env.spec import Spec, spec_of
from heedful.env.targets import GIVEN, TargetFunction
from heedful.env.timestep import TimeStep
from heedful.limits import LONGEST_OUTSIDE_EPISODE, UsageError, blaming
from heedful.processes.parent import CLOSING_SECONDS, Worker, close_all
from heedful.processes.waiting import waiting_for

WORKER_DEFAULTS = {
    "OMP_NUM_THREADS": "1",
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}
AWAITED = {
    "survey": "the environment's first reset and steps",
    "open": "new environments to be made",
    "play": "the environment's reset or step",
    "render": "the environment's render",
}


class PooledWorld(Environment):
    """A PettingZoo environment. Its processes start on first use, so close it afterwards.

    Args:
        env: One environment, which is only asked for its spaces, and then closed.
        make: `make(rendering)` makes another like it.
        target: A user's function for `method.target`.
        like: An earlier run's layout, whose order of agents and origins to keep.
        is_exact: As for `AgentLayout`.
    """

    kind = "PettingZoo"
    is_adapter = pays_absent_agents = True

    def __init__(
        self,
        env: Any,
        make: Callable[..., Any],
        target: TargetFunction | None = None,
        like: AgentLayout | None = None,
        is_exact: bool = False,
    ):
        try:
            played = from_pettingzoo.parallel(env)
            self._listed = [*map(str, played.possible_agents)]
            agents = in_order(played.possible_agents, like.agents if like else None)
            self._spaces = replace(AgentLayout.of(played, agents), is_exact=is_exact)
            self._renders = "rgb_array" in getattr(env, "metadata", {}).get("render_modes", ())
        finally:
            with waiting_for("the environment's close"):
                from_pettingzoo.close(env)
        self._make, self._target, self._like = make, target, like
        self._mask_source = np.zeros(len(agents), np.int8)
        self._workers: list[Worker] = []
        self._batches = itertools.count()
        weakref.finalize(self, close_all, self._workers)

    @cached_property
    def spec(self) -> Spec:
        return spec_of(self._spaces, LONGEST_OUTSIDE_EPISODE)

    @property
    def agent_layout(self) -> AgentLayout:
        """It grows to list each agent whose info has held a mask so far."""
        layout = self._surveyed[0]
        sources = zip(layout.agents, self._mask_source, strict=True)
        known = self._like.masks_in_infos if self._like else ()
        masked = tuple(agent for agent, source in sources if source == IN_INFO or agent in known)
        return replace(layout, masks_in_infos=masked)

    @property
    def declared_layout(self) -> AgentLayout:
        return self._spaces

    @property
    def has_masks(self) -> bool:
        return bool(self._mask_source.any())

    @cached_property
    def preview(self) -> TimeStep:
        blank = Arrays.blank(1, self._spaces, bool(self._target))
        blank = blank._replace(observation=blank.observation.astype(np.float32))
        return _time_step(Arrays._make(array[0] for array in blank))

    def require_fixed_order(self) -> None:
        if self._surveyed[1] != self._listed:
            raise UsageError(
                "method.target takes agents in the order of possible_agents, which differs from"
                " one process to the next. Was it made from a set? Give it a fixed order."
            )

    def vectorised(self, size: int, restarts: bool = False, renders: bool = False) -> EnvPool:
        count = min(size, loky.cpu_count())
        self._start(count)  # first, so that they start up while one surveys
        code, layout = self._code(renders and self._renders), self._surveyed[0]
        pool = EnvPool(self, next(self._batches), np.array_split(np.arange(size), count), restarts)
        self.ask([("open", pool.batch, code, layout, len(share)) for share in pool.shares])
        return pool

    def ask(self, requests: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Send one request to each of the first workers. If one fails, all of them are closed."""
        try:
            self._start(len(requests))
            workers = self._workers[: len(requests)]
            with waiting_for(AWAITED[requests[0][0]]):
                for worker, request in zip(workers, requests, strict=True):
                    worker.send(*request)
                return [worker.receive() for worker in workers]
        except BaseException:  # a reply that is left unread would pass for the next request's
            self.close()
            raise

    def close(self) -> None:
        workers, self._workers[:] = list(self._workers), []
        close_all(workers)

    @cached_property
    def _surveyed(self) -> tuple[AgentLayout, list[str]]:
        ((found, listed),) = self.ask([("survey", self._code(rendering=False), self._spaces)])
        self._mask_source = np.maximum(self._mask_source, found.mask_source)
        origins = self._like.origins_for(self._spaces) if self._like else found.origins
        return self._spaces.with_origins(origins), listed

    def _start(self, count: int) -> None:
        while len(self._workers) < count:
            self._workers.append(Worker(Environments, CLOSING_SECONDS, WORKER_DEFAULTS))

    def _code(self, rendering: bool) -> bytes:
        with blaming("The environment's factory cannot be sent to other processes"):
            return cloudpickle.dumps((partial(self._make, rendering), self._target))


@dataclass(frozen=True)
class EnvPool(VectorEnv):
    """PettingZoo environments spread over a process for each core, which keeps their states."""

    world: PooledWorld
    batch: int  # its number in every worker
    shares: list[np.ndarray]  # each worker's environments
    restarts: bool

    def seeds(self, keys: Any) -> AnyArray:
        return jax.vmap(jax.random.bits)(keys) >> 1

    def reset(self, seeds: AnyArray, wanted: AnyArray = True) -> Shown:
        orders = np.broadcast_to(np.where(wanted, RESET, WAIT), len(seeds))
        return None, self._play(orders, seeds, seeds)

    def step(self, states: None, actions: AnyArray, running: AnyArray, seeds: AnyArray) -> Shown:
        orders = np.where(running, STEP, RESET if self.restarts else WAIT)
        vectors = np.asarray(actions).reshape(len(orders), self.world.spec.agents, -1)
        return None, self._play(orders, seeds, self.world.declared_layout.units.convert(vectors))

    def restarted(self, shown: Shown, seeds: AnyArray) -> Shown:
        return shown  # they were reset in place of a step

    def picture(self) -> np.ndarray | None:
        return self.world.ask([("render", self.batch)])[0]

    def _play(self, *arguments: AnyArray) -> TimeStep:
        world, arrays = self.world, [np.asarray(argument) for argument in arguments]
        requests = [("play", self.batch, *(a[share] for a in arrays)) for share in self.shares]
        shown = Arrays._make(map(np.concatenate, zip(*world.ask(requests), strict=True)))
        world._mask_source = np.maximum(world._mask_source, shown.mask_source.max(0))
        return _time_step(shown)


def _time_step(arrays: Arrays) -> TimeStep:
    fields = arrays._asdict()
    target, _ = fields.pop("target"), fields.pop("mask_source")
    targets = {GIVEN: target} if target.size else {}
    return TimeStep(**fields, terminated=np.zeros_like(arrays.truncated), targets=targets)
