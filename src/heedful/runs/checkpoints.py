"""Checkpoints: named arrays in safetensors files. The newest two are kept."""

import hashlib
import logging
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from heedful.env.base import Tree
from heedful.limits import UsageError
from heedful.runs.files import write_atomically
from heedful.runs.folder import CHECKPOINT, RunFolder
from heedful.runs.migrations import FORMAT, checkpoint_from_format_1

log = logging.getLogger(__name__)
KEPT = 2


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]

    @property
    def steps(self) -> int:
        return int(self.arrays["steps"])

    @property
    def seconds(self) -> float:
        """Spent on training so far, without compilation."""
        return float(self.arrays["seconds"])

    @property
    def is_migrated(self) -> bool:
        return "format" not in self.arrays

    @property
    def digest(self) -> str:
        """Of the weights."""
        names = sorted(name for name in self.arrays if name.startswith("brain."))
        return hashlib.sha256(b"".join(self.arrays[n].tobytes() for n in names)).hexdigest()[:16]

    def weights(self, like: Tree) -> Tree:
        """The team's, in the structure of `like`, which must have a place for every one."""
        places = {f"brain.{_name(path)}" for path, _ in jax.tree.leaves_with_path(like)}
        for name in sorted(self.arrays.keys() - places):
            if name.startswith("brain."):
                raise UsageError(
                    f"The stored team does not fit these settings, which have no place for {name}."
                )
        return self.restore(like, "brain.")

    def restore(self, like: Tree, prefix: str = "") -> Tree:
        """The arrays whose names start with `prefix`, in the structure of `like`."""

        def fill(path: Any, leaf: Any) -> Any:
            name = prefix + _name(path)
            array = self.arrays.get(name)
            if array is not None and _is_key(leaf):
                return jax.random.wrap_key_data(jax.numpy.asarray(array), dtype=leaf.dtype)
            if array is None or array.shape != leaf.shape:
                found = "missing" if array is None else array.shape
                raise UsageError(
                    f"The stored team does not fit these settings: {name} is {found}"
                    f" and would have to be {leaf.shape}."
                )
            return array.astype(leaf.dtype, copy=False)

        return jax.tree.map_with_path(fill, like)


def save(folder: Path, state: Any, seconds: float) -> int:
    """Gives its size in bytes."""
    arrays = {
        _name(path): np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf, order="C")
        for path, leaf in jax.tree.leaves_with_path(state)
    } | {"seconds": np.asarray(seconds), "format": np.asarray(FORMAT)}
    arrays["checksum"] = np.asarray(_checksum(arrays), np.uint32)
    folder.mkdir(exist_ok=True)
    path = folder / f"step-{int(arrays['steps']):010}.safetensors"
    write_atomically(path, safetensors.numpy.save(arrays))
    for old in [other for other in _oldest_first(folder) if other <= path][:-KEPT]:
        with suppress(PermissionError):  # on Windows, while it is read; the next save removes it
            old.unlink()
    return sum(array.nbytes for array in arrays.values())


def newest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    for path in reversed(_oldest_first(folder)):
        try:
            arrays = safetensors.numpy.load(path.read_bytes())
            if arrays.pop("checksum", None) == _checksum(arrays):
                return Checkpoint(
                    arrays if "format" in arrays else checkpoint_from_format_1(arrays)
                )
        except (SafetensorError, FileNotFoundError, KeyError):
            pass
        log.warning("%s is damaged, so it is passed over.", path)
    return None


def required(run: RunFolder) -> Checkpoint:
    checkpoint = newest(run.checkpoints)
    if checkpoint is None:
        elsewhere = ", with another --out" if run.result() else ""
        raise UsageError(
            f"{run.path} has no whole checkpoint. Run its train command again{elsewhere}."
        )
    return checkpoint


def _oldest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob(CHECKPOINT))


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
