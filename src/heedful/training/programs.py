"""Keeps traced programs. JAX's own cache saves compiling, but not the seconds of tracing."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax import export

from heedful.play.game import Ended, Finished
from heedful.runs.files import write_atomically
from heedful.runs.fingerprint import libraries
from heedful.training.learner import Summary

KEPT = 100
CHECKSUM_BYTES = hashlib.sha256().digest_size

for kind in (Summary, Finished, Ended):
    export.register_namedtuple_serialization(kind, serialized_name=f"heedful.{kind.__name__}")


def remembered(function: Callable[..., Any], identity: str | None, *arguments: Any) -> Any:
    """`function`, for such arguments. `identity` must settle all that it closes over."""
    home = jax.config.values["jax_compilation_cache_dir"]
    if identity is None or not home or "://" in home:
        return function
    key = libraries(), identity, jax.default_backend(), sorted(jax.config.values.items())
    path = Path(home, "programs", hashlib.sha256(repr(key).encode()).hexdigest())
    with suppress(OSError):
        kept = path.read_bytes()
        checksum, program = kept[:CHECKSUM_BYTES], kept[CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(program).digest():  # or else it is traced and written anew
            return export.deserialize(bytearray(program)).call
    traced = export.export(jax.jit(function))(*arguments).serialize()
    with suppress(OSError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(traced).digest() + traced)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-KEPT]:
            old.unlink()
    return export.deserialize(traced).call
