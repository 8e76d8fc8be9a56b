"""Uniform legal actions, with no training."""

from dataclasses import dataclass

from heedful.methods import Method


@dataclass(frozen=True)
class Random(Method):
    learns = False
