"""Independent learners: the silent control."""

from dataclasses import dataclass

from heedful.methods import Method


@dataclass(frozen=True)
class Independent(Method):
    pass
