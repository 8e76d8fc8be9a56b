"""How a world describes what it looks like, once, for the report's page and for the GIF."""

from typing import Any, Literal, NamedTuple

import numpy as np

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, VERMILION, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, BLACK, GREY = "#E69F00", "#56B4E9", "#000000", "#D5D9DE"
YELLOW = "#F0E442"
GLOW = "#E69F0038"  # for what an agent sees. A colour's last two digits can make it see-through.


class Shapes(NamedTuple):
    """Things of one kind. There are as many on every step, though some may not be `shown`."""

    name: str  # for the legend; "" leaves them out of it
    form: Literal["disc", "square", "diamond", "line"]
    colour: str
    #: [things, 2] Centres as x and y, with y growing downwards. For lines, [things, 4]: both ends.
    at: Any
    size: Any = 0.5  # half the width, for all or for each
    shown: Any = True
    #: [things] Which agent sees each. Such shapes are drawn only while that agent is chosen.
    seen_by: np.ndarray | None = None


class Scene(NamedTuple):
    width: float
    height: float
    agents: Shapes  # one for each agent, where its messages start and end
    things: tuple[Shapes, ...] = ()  # drawn in order, beneath the agents
    actions: tuple[str, ...] = ()  # the names of the discrete ones


def ring(agents: int) -> Scene:
    """The agents as a graph, for a world that describes no scene."""
    angles = 2 * np.pi * np.arange(agents) / agents - np.pi / 2 * (agents == 2)
    at = 0.5 + 0.38 * (agents > 1) * np.stack([np.sin(angles), -np.cos(angles)], axis=1)
    return Scene(1, 1, Shapes("agent", "disc", BLUE, at, min(0.05, 0.9 / agents)))
