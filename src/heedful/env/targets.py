"""The forms that `method.target` takes: a name, a matrix, or a user's function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from heedful.limits import UsageError, blaming

JOINT_REWARD, LEARNED = "joint_reward", "learned"
#: The targets that need nothing of a world.
GENERAL_TARGETS = (JOINT_REWARD, LEARNED)
GIVEN = "given"  # the name under which a time step holds what a user's function gave
Target = str | list[list[bool]]
#: Takes the observations, [agents, values], and the state. Gives [receivers, senders].
TargetFunction = Callable[[Any, Any], Any]


def is_given(target: Any) -> bool:
    """Whether a target is the name of a user's function, as `file.py:function`."""
    return isinstance(target, str) and ":" in target


def is_matrix(target: Any) -> bool:
    """Whether a target is a fixed matrix of who should attend to whom."""
    return not (target is None or isinstance(target, str) or callable(target))


def given_by(function: TargetFunction, observations: Any, state: Any, xp: Any = np) -> Any:
    """Call a user's target function, and check that it gives [receivers, senders]."""
    with blaming("The target function failed"):
        target, agents = xp.asarray(function(observations, state)) != 0, len(observations)
    if target.shape != (agents, agents):
        raise UsageError(
            f"The target function gave shape {target.shape}, and must give {(agents, agents)}."
        )
    return target
