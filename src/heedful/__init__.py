"""Train teams of agents that learn to communicate, and see whether their messages matter."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from heedful.api import check, compare, load, parallel_env, train
    from heedful.env.base import World
    from heedful.env.spec import Spec
    from heedful.env.timestep import TimeStep
    from heedful.limits import TrainingError, UsageError
    from heedful.methods import Method
    from heedful.results import Comparison, Run
    from heedful.scene import Scene, Shapes

__all__ = [
    "Comparison",
    "Method",
    "Run",
    "Scene",
    "Shapes",
    "Spec",
    "TimeStep",
    "TrainingError",
    "UsageError",
    "World",
    "check",
    "compare",
    "load",
    "parallel_env",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `heedful --help` does not wait for JAX."""
    if name not in __all__:
        raise AttributeError(f"module 'heedful' has no attribute {name!r}")
    lightest_first = ("limits", "scene", "env.base", "methods", "api")
    homes = (import_module(f"heedful.{home}") for home in lightest_first)
    return next(getattr(home, name) for home in homes if hasattr(home, name))
