"""How much memory a run needs, and how much it may have."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jax
import psutil

from heedful.config.settings import TrainSettings
from heedful.team.step import Team

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
#: An update was measured to hold about this many copies of the messages in flight.
QUEUE_COPIES = 5


def bytes_needed(team: Team, train: TrainSettings) -> int:
    """Count roughly: the rollout, a minibatch's activations, the weights, and delayed messages."""
    agents, places = team.spec.agents, team.sizes.senders
    steps = train.worlds * train.rollout * agents
    activations, weights = floats_in_a_minibatch(team, train)
    floats = steps * 2 * places + activations + 6 * weights
    delayed = team.channel.delay * team.method.exchanges
    in_flight = delayed * agents * (places + 4 * team.payload_size)
    return 4 * floats + steps * team.encoding.stored_bytes + QUEUE_COPIES * train.worlds * in_flight


def floats_in_a_minibatch(team: Team, train: TrainSettings) -> tuple[int, int]:
    """Count roughly a minibatch's activations, and the weights."""
    agents, model, encoding = team.spec.agents, team.model, team.encoding
    layers = model.layers + 4 + (8 if model.memory != "none" else 0)
    heard = team.sizes.senders * team.payload_size * team.method.exchanges
    each = 3 * layers * model.width + 4 * heard + (0 if encoding.is_dense else encoding.activations)
    weights = (encoding.feature_size + layers * model.width) * model.width
    steps = train.worlds * train.rollout * agents // train.minibatches
    return steps * each, weights * (1 if model.shared else agents)


def memory_limit() -> int:
    """Give an accelerator's memory in bytes if there is one, and otherwise `host_limit`."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_limit()


def host_limit() -> int:
    """Give the machine's memory in bytes, or less if a container, SLURM or `ulimit` says so."""
    return int(min(machine_bytes(), _slurm_limit(), *_cgroup_limits(), *_ulimits()))


def machine_bytes() -> int:
    """Give the whole machine's memory."""
    return psutil.virtual_memory().total


def _slurm_limit() -> float:
    def number(name: str) -> int:
        text = os.environ.get(f"SLURM_{name}", "")
        return int(text) if text.isdecimal() else 0

    megabytes = number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE")
    return megabytes * 2**20 or math.inf


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's groups and of every group above them, in either version."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        own = Path(line.split(":", 2)[-1].lstrip("/"))
        for group in (own, *own.parents):
            for file in (group / "memory.max", "memory" / group / "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                    yield int((CGROUPS / file).read_text())


def _ulimits() -> Iterator[int]:
    if hasattr(psutil, "RLIMIT_AS"):
        limits = (
            psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)
        )
        yield from (limit for limit in limits if limit != psutil.RLIM_INFINITY)
