"""A PettingZoo environment, stepped in worker processes, that shows time steps as a world does."""

import itertools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cloudpickle
import loky
import numpy as np

from heedful.adapters import worker
from heedful.adapters.from_pettingzoo import RESET, STEP, WAIT, Arrays, Table, parallel
from heedful.core import AnyArray, Environment, Spec, TimeStep
from heedful.interface import MASK, Interface
from heedful.limits import LONGEST_OUTSIDE_EPISODE, TrainingError
from heedful.targets import GIVEN, TargetFunction

WORKER_DEFAULTS = {
    "OMP_NUM_THREADS": "1",
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}


class HostedWorld(Environment):
    kind = "PettingZoo"

    def __init__(self, env: Any, make: Callable[..., Any], target: TargetFunction | None):
        """`make(rendering)` makes another like `env`."""
        env = parallel(env)
        self._make, self._target = make, target
        self._renders = "rgb_array" in getattr(env, "metadata", {}).get("render_modes", ())
        self._workers: list[subprocess.Popen[bytes]] = []
        self._tables = itertools.count()
        self._interface = Interface.of(env, list(env.possible_agents))
        # One step here finds a misfit before any process starts, and shows whether it has masks.
        self._probe = Table([env], self._interface, target)
        self._first = self._probe.play(np.array([RESET]), np.zeros(1), np.zeros(1))
        legal = self._first.action_mask[0, :, : self.spec.picks * self.spec.actions]
        actions = np.zeros((self.spec.agents, self.spec.picks + self.spec.controls))
        if self.spec.picks:
            actions[:, : self.spec.picks] = legal.reshape(len(legal), self.spec.picks, -1).argmax(
                -1
            )
        self._probe.play(
            np.array([STEP]), np.zeros(1), self._interface.units.convert(actions)[None]
        )
        env.close()

    @cached_property
    def spec(self) -> Spec:
        return Spec.of(self._interface, LONGEST_OUTSIDE_EPISODE)

    @cached_property
    def interface(self) -> Interface:
        return replace(self._interface, cues=(MASK,) * self._probe.has_seen_mask)

    @cached_property
    def preview(self) -> TimeStep:
        return _time_step(Arrays._make(array[0] for array in self._first))

    def herd(self, size: int, rendering: bool = False) -> "Herd":
        """`size` new environments, spread over a process for each core."""
        count = min(size, loky.cpu_count())
        while len(self._workers) < count:
            # A new interpreter, because forking after JAX has started can hang.
            paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)  # noqa: PTH100
            self._workers.append(
                subprocess.Popen(
                    [sys.executable, "-m", worker.__name__, str(os.getpid())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=WORKER_DEFAULTS | dict(os.environ) | {"PYTHONPATH": paths},
                )
            )
        make, rendering = self._make, rendering and self._renders
        recipe = cloudpickle.dumps((lambda: make(rendering), self._interface, self._target))
        herd = Herd(self, next(self._tables), np.array_split(np.arange(size), count))
        self.ask([("open", herd.table, recipe, len(share)) for share in herd.shares])
        return herd

    def ask(self, requests: Sequence[tuple[Any, ...]]) -> list[Any]:
        """One request for each of the first workers, which they work on side by side."""
        workers: list[Any] = self._workers[: len(requests)]
        try:
            for process, request in zip(workers, requests, strict=True):
                pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
            replies = []
            for process in workers:
                replies.append(pickle.load(process.stdout))
                if isinstance(replies[-1], Exception):
                    raise replies[-1]
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise TrainingError(
                f"A process that was stepping the environment died, with status {process.wait()}."
            ) from None
        return replies

    def close(self) -> None:
        while self._workers:
            with suppress(BrokenPipeError), self._workers.pop() as process:
                process.kill()


@dataclass(frozen=True)
class Herd:
    world: HostedWorld
    table: int
    shares: list[np.ndarray]

    def reset(self, seeds: AnyArray, wanted: AnyArray = True) -> TimeStep:
        return self._play(np.broadcast_to(np.where(wanted, RESET, WAIT), len(seeds)), seeds, seeds)

    def step(self, actions: AnyArray, going: AnyArray, seeds: AnyArray = None) -> TimeStep:
        """Environments that are not `going` reset if they have `seeds`, and otherwise wait."""
        orders = np.where(going, STEP, WAIT if seeds is None else RESET)
        vectors = np.asarray(actions).reshape(len(orders), self.world.spec.agents, -1)
        actions = self.world.interface.units.convert(vectors)
        return self._play(orders, orders if seeds is None else seeds, actions)

    def picture(self) -> np.ndarray | None:
        """What the first environment renders, if it does."""
        return self.world.ask([("render", self.table)])[0]

    def _play(self, *arguments: AnyArray) -> TimeStep:
        arrays = [np.asarray(argument) for argument in arguments]
        requests = [("play", self.table, *(a[share] for a in arrays)) for share in self.shares]
        parts = zip(*self.world.ask(requests), strict=True)
        return _time_step(Arrays._make(map(np.concatenate, parts)))


def _time_step(arrays: Arrays) -> TimeStep:
    fields = arrays._asdict()
    target = fields.pop("target")
    targets = {GIVEN: target} if target.size else {}
    return TimeStep(**fields, terminated=np.zeros_like(arrays.truncated), targets=targets)
