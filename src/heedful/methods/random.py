"""Uniform legal actions, with no training."""

from dataclasses import dataclass

from heedful.methods import Method
from heedful.methods.base import built_in


@built_in
@dataclass(frozen=True)
class Random(Method):
    """Acts at random, as a floor for every comparison."""

    learns = False
