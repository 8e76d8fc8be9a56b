"""Keeps traced programs. JAX's own cache saves compiling, but not the seconds of tracing."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
from jax import export

from heedful.runs.files import write_atomically
from heedful.runs.fingerprint import libraries
from heedful.training.learner import Learner, Summary
from heedful.training.transitions import Ended, Tally

KEPT = 100
CHECKSUM_BYTES = hashlib.sha256().digest_size

for kind in (Summary, Tally, Ended):
    export.register_namedtuple_serialization(kind, serialized_name=f"heedful.{kind.__name__}")


def identity_of(learner: Learner, runs: int) -> str | None:
    """Describe all that a training program depends on, or give None if some is a user's code."""
    if not learner.is_built_in or jax.local_device_count() > 1:
        return None
    fixed = {name: v for name, v in learner.settings if name not in learner.dynamic_settings}
    return repr((runs, learner.game, fixed))


def remembered(function: Callable[..., Any], identity: str | None, *arguments: Any) -> Any:
    """Give `function` for such arguments, kept from before if its `identity` was traced then."""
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
