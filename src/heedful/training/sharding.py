"""Shares a run's worlds among several devices. Weights are copied to all of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from heedful.env.arrays import Tree
from heedful.training.transitions import Rollout

WORLDS = "worlds"


@dataclass(frozen=True)
class Devices:
    """The first `count` local devices. With one, every method here changes nothing."""

    count: int = 1

    @cached_property
    def replicated_sharding(self) -> NamedSharding | None:
        """The sharding that puts a copy on each device, or None on one device."""
        mesh = Mesh(np.array(jax.local_devices()[: self.count]), (WORLDS,))
        return NamedSharding(mesh, PartitionSpec()) if self.count > 1 else None

    def collecting(self, collect: Callable[..., Rollout]) -> Callable[..., Rollout]:
        """Have each device run `Collector.collect` on its own worlds."""
        if self.replicated_sharding is None:
            return collect

        def on_one_device(*arguments: Any) -> Rollout:
            rollout = collect(*arguments)
            return rollout._replace(tally=jax.lax.psum(rollout.tally, WORLDS))

        whole = PartitionSpec()
        return jax.shard_map(
            on_one_device,
            mesh=self.replicated_sharding.mesh,
            in_specs=(whole, _along(0), _along(2), whole),
            out_specs=Rollout._make([_along(0), _along(1), _along(0), whole]),
            check_vma=False,
        )

    def shared_out(self, tree: Tree, axis: int) -> Tree:
        """Split every array among the devices, along its axis of worlds or sequences."""
        if self.replicated_sharding is None:
            return tree
        sharding = NamedSharding(self.replicated_sharding.mesh, _along(axis))
        return jax.lax.with_sharding_constraint(tree, sharding)


def _along(axis: int) -> PartitionSpec:
    return PartitionSpec(*[None] * axis, WORLDS)
