"""Independent learners: the silent control."""

from dataclasses import dataclass

from heedful.methods import Method
from heedful.methods.base import built_in


@built_in
@dataclass(frozen=True)
class Independent(Method):
    """Neither speaks nor hears."""
