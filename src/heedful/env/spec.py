"""A world's sizes."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from heedful.env.agent_layout import AgentLayout, Role
from heedful.env.spaces import Space
from heedful.limits import UsageError


@dataclass(frozen=True)
class Spec:
    """The sizes of a world, from which heedful builds a team for it.

    An agent's action is one whole number, unless `picks` is above 1 or there are `controls`. Then
    it is a vector of its picks followed by its controls.
    """

    #: The number of slots for agents.
    agents: int
    #: The number of values in one agent's observation, over all its parts: 400 for 20 x 20.
    observation_size: int
    #: The number of options in a discrete action. 0 if actions are only continuous.
    actions: int
    #: No episode may last longer.
    max_steps: int
    #: How many values at the end of a flat observation describe the agent rather than its view.
    attributes: int = 0
    #: The names of the aims that an agent can reach, for the audit of goals.
    goals: tuple[str, ...] = ()
    #: The number of discrete actions that an agent takes at once.
    picks: int = 1
    #: The number of continuous actions, each between -1 and 1.
    controls: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "goals", tuple(self.goals))
        for name, size in vars(self).copy().items():
            if name != "goals":  # a run could not store NumPy's numbers
                object.__setattr__(self, name, _whole(name, size))
        if not self.actions:
            object.__setattr__(self, "picks", 0)

    @property
    def is_plain(self) -> bool:
        """Whether an action is one whole number."""
        return self.picks == 1 and not self.controls

    @property
    def draws(self) -> int:
        """The number of uniform random numbers from which an action is sampled."""
        return self.picks + 2 * self.controls


def spec_of(layout: AgentLayout, max_steps: int) -> Spec:
    """Give the sizes that fit every agent of an environment with declared spaces."""
    sizes = len(layout.agents), layout.observation_size, layout.options
    return Spec(*sizes, max_steps, picks=layout.picks, controls=layout.controls)


def role_of(spec: Spec) -> Role:
    """Give the spaces that a spec implies, with a flat observation."""
    shape, last = () if spec.is_plain else (spec.picks,), spec.actions - 1
    picks = Space("discrete", shape, "int64", (0,) * spec.picks, (last,) * spec.picks)
    ends = (-1,) * spec.controls, (1,) * spec.controls
    controls = Space("real", (spec.controls,), "float32", *ends)
    both = Space("tuple", parts=((0, picks), (1, controls)))
    action = both if spec.picks and spec.controls else picks if spec.picks else controls
    return Role(Space("real", (spec.observation_size,)), action)


def _whole(name: str, size: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= int(size) == size:
            return int(size)
    is_shape = name == "observation_size" and isinstance(size, (tuple, list, dict))
    hint = " Count its values: heedful reads its shape from what reset gives." if is_shape else ""
    raise UsageError(f"A Spec's {name} must be a whole number, not {size!r}.{hint}")
