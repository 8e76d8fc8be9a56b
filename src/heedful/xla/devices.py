"""Shares one computation among devices: GPUs, or a CPU's cores, which each stand as a device.

Every device runs the same code on its own worlds. The functions after `Devices` are for that code,
and on a single device each of them changes nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import jax.numpy as jnp
import loky
import numpy as np
import psutil
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import xla_client

from heedful.xla.options import ONE_THREAD, compiled, on_cpu

AXIS = "heedful_devices"


def cores() -> int:
    """Count the cores that this process may use. Two threads of one core count once."""
    return min(loky.cpu_count(), psutil.cpu_count(logical=False) or loky.cpu_count())


@contextmanager
def unqueued() -> Iterator[None]:
    """Have this thread run its compiled code itself, so that several threads can at once.

    JAX's own CPU device queues the work of all threads. On a GPU this changes nothing.
    """
    with jax.default_device(_cores_as_devices(1, False)[0]) if on_cpu() else nullcontext():
        yield


@dataclass(frozen=True)
class Devices:
    """The first `count` of JAX's devices or, if it has too few, as many of the CPU's cores."""

    count: int = 1

    def placed[Tree](self, tree: Tree) -> Tree:
        """Put a copy of a tree on each device."""
        return tree if self.count == 1 else jax.device_put(tree, self._everywhere)

    def compiled(self, function: Callable[..., Any]) -> Any:
        """Compile a function that each device calls with the same arguments, to the same result."""
        if self.count == 1:
            return compiled(function)
        mesh, whole = self._everywhere.mesh, self._everywhere.spec
        each = jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        return compiled(each, ONE_THREAD, in_shardings=self._everywhere)

    @cached_property
    def _everywhere(self) -> NamedSharding:
        devices = jax.local_devices()
        if len(devices) < self.count:
            devices = _cores_as_devices(self.count, True)
        return NamedSharding(Mesh(np.array(devices[: self.count]), (AXIS,)), PartitionSpec())


def count() -> int:
    """Count the devices that will run the code that is being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[AXIS] if AXIS in mesh.manual_axes else 1


def own_share[Tree](tree: Tree, axis: int = 0) -> Tree:
    """Take this device's part of an axis, which is dealt out as cards are.

    So the devices' first slices together make the first slice of the whole, and so on.
    """

    def share(whole: Any) -> Any:
        before, length, after = whole.shape[:axis], whole.shape[axis], whole.shape[axis + 1 :]
        hands = whole.reshape(*before, length // count(), count(), *after)
        return jax.lax.dynamic_index_in_dim(hands, jax.lax.axis_index(AXIS), axis + 1, False)

    return tree if count() == 1 else jax.tree.map(share, tree)


def joined[Tree](tree: Tree, axis: int = 0) -> Tree:
    """Undo `own_share`, so that every device has the whole."""

    def whole(share: Any) -> Any:
        if jnp.issubdtype(share.dtype, jax.dtypes.prng_key):  # which `all_gather` cannot take
            bits = whole(jax.random.key_data(share))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(share))
        before, length, after = share.shape[:axis], share.shape[axis], share.shape[axis + 1 :]
        hands = jax.lax.all_gather(share, AXIS, axis=axis + 1)
        return hands.reshape(*before, length * count(), *after)

    return tree if count() == 1 else jax.tree.map(whole, tree)


def summed[Tree](tree: Tree) -> Tree:
    """Add up a small tree over the devices. It goes as one array, since each exchange is a wait."""
    if count() == 1:
        return tree
    flat, unflatten = ravel_pytree(tree)
    return unflatten(jax.lax.psum(flat, AXIS))


def from_each[Tree](tree: Tree) -> list[Tree]:
    """List every device's value of a small tree, in the same order on all of them."""
    if count() == 1:
        return [tree]
    flat, unflatten = ravel_pytree(tree)
    return [unflatten(row) for row in jax.lax.all_gather(flat, AXIS)]


@cache
def _cores_as_devices(count: int, queued: bool) -> list[Any]:
    """JAX fixes its number of CPU devices as it starts, so these belong to a client of our own.

    That leaves the JAX of a user's process as it was, whether or not it has started.
    """
    client: Any = xla_client.make_cpu_client(asynchronous=queued, num_devices=count)
    return client.devices()
