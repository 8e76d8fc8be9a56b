"""Keeps traced programs. JAX's own cache saves compiling, but not the seconds of tracing."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax import export

from heedful.learning.learner import Summary
from heedful.rollout import Finished
from heedful.runs.files import write_atomically
from heedful.runs.folder import PACKAGES

KEPT = 100

for kind in (Summary, Finished):
    export.register_namedtuple_serialization(kind, serialized_name=f"heedful.{kind.__name__}")


def remembered(function: Callable[..., Any], identity: str | None, *arguments: Any) -> Any:
    """`function`, for such arguments. `identity` must settle all that it closes over."""
    home = jax.config.values["jax_compilation_cache_dir"]
    if identity is None or not home or "://" in home:
        return function
    key = _code(), identity, jax.default_backend(), sorted(jax.config.values.items())
    path = Path(home, "programs", hashlib.sha256(repr(key).encode()).hexdigest())
    with suppress(OSError):
        return export.deserialize(bytearray(path.read_bytes())).call
    traced = export.export(jax.jit(function))(*arguments).serialize()
    with suppress(OSError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, bytes(traced))
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-KEPT]:
            old.unlink()
    return export.deserialize(traced).call


@cache
def _code() -> tuple[Any, ...]:
    source = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
    return hashlib.sha256(source).hexdigest(), [version(name) for name in PACKAGES]
