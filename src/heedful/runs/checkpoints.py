"""Checkpoints: named arrays in safetensors files. The newest two are kept."""

import hashlib
import logging
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from heedful.limits import UsageError
from heedful.runs.files import write_atomically
from heedful.runs.folder import CHECKPOINT, RunFolder
from heedful.runs.migrations import FORMAT, checkpoint_from_format_1

log = logging.getLogger(__name__)
KEPT = 2
#: How the name of each weight begins.
WEIGHTS = "brain"


class Checkpoint(NamedTuple):
    """A training's state, as arrays by name."""

    arrays: dict[str, np.ndarray]

    @property
    def steps(self) -> int:
        """The steps that had been trained."""
        return int(self.arrays["steps"])

    @property
    def updates(self) -> int:
        """The updates that had been made."""
        return int(self.arrays["updates"])

    @property
    def seconds(self) -> float:
        """The time that had been spent on training, without compilation."""
        return float(self.arrays["seconds"])

    @property
    def format(self) -> int:
        """The format that it was stored in."""
        return int(self.arrays.get("format", 1))

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """Those of the arrays that are the team's weights."""
        return {name: it for name, it in self.arrays.items() if name.startswith(f"{WEIGHTS}.")}

    @property
    def digest(self) -> str:
        """A digest of the weights."""
        content = b"".join(array.tobytes() for _, array in sorted(self.weights.items()))
        return hashlib.sha256(content).hexdigest()[:16]

    def array(self, name: str, like: Any) -> Any:
        """Read one array or random key, which must have the shape of `like`, in its type."""
        array = self.arrays.get(name)
        if array is not None and _is_key(like):
            return jax.random.wrap_key_data(jax.numpy.asarray(array), dtype=like.dtype)
        if array is None or array.shape != like.shape:
            found = "missing" if array is None else array.shape
            raise UsageError(
                f"The stored team does not fit these settings: {name} is {found}"
                f" and would have to be {like.shape}."
            )
        return array.astype(like.dtype, copy=False)


def save(folder: Path, state: Mapping[str, Any], seconds: float) -> int:
    """Store a state's arrays as the newest checkpoint, and give their size in bytes."""
    arrays = {
        name: np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf, order="C")
        for name, leaf in state.items()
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
    """Read the newest checkpoint that is whole, if there is one."""
    for path in reversed(_oldest_first(folder)):
        try:
            arrays = safetensors.numpy.load(path.read_bytes())
            if arrays.pop("checksum", None) == _checksum(arrays):
                return Checkpoint(
                    arrays if "format" in arrays else checkpoint_from_format_1(arrays)
                )
        except SafetensorError, FileNotFoundError, KeyError:
            pass
        log.warning("%s is damaged, so it is passed over.", path)
    return None


def required(run: RunFolder) -> Checkpoint:
    """Read a run's newest whole checkpoint, or say what to do if it has none."""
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


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
