"""How a world describes what it looks like, once, for the report's page and for the GIF."""

from typing import Any, Literal, NamedTuple

import numpy as np

__all__ = [
    "BLACK",
    "BLUE",
    "GLOW",
    "GREEN",
    "GREY",
    "ORANGE",
    "PINK",
    "SKY",
    "VERMILION",
    "YELLOW",
    "Scene",
    "Shapes",
    "ring",
]

#: From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, VERMILION, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
#: From the same palette.
ORANGE, SKY, BLACK, YELLOW = "#E69F00", "#56B4E9", "#000000", "#F0E442"
#: For what belongs in the background, such as a grid's lines.
GREY = "#D5D9DE"
#: A see-through orange, for what an agent sees.
GLOW = "#E69F0038"


class Shapes(NamedTuple):
    """Describes how to draw the things of one kind, such as all the prey.

    There must be as many on every step, though some may not be `shown`.
    """

    #: What the legend calls them. "" leaves them out of it.
    name: str
    #: How each is drawn.
    form: Literal["disc", "square", "diamond", "line"]
    #: As "#RRGGBB", or as "#RRGGBBAA" to be see-through.
    colour: str
    #: [things, 2] Centres as x and y, with y growing downwards. For lines, [things, 4]: both ends.
    at: Any
    #: Half the width, as one number for all or as [things].
    size: Any = 0.5
    #: Which are drawn on this step, as one flag for all or as [things].
    shown: Any = True
    #: [things] Which agent sees each. Such shapes are drawn only while that agent is chosen.
    seen_by: np.ndarray | None = None


class Scene(NamedTuple):
    """Describes one moment of a world as shapes, for the report's replay and for the GIF.

    `World.scene` returns one.
    """

    #: The picture's width, in the units of the shapes' positions.
    width: float
    #: Its height, in the same units.
    height: float
    #: One shape for each agent, where its messages start and end.
    agents: Shapes
    #: Everything else, drawn in order beneath the agents.
    things: tuple[Shapes, ...] = ()
    #: The names of the discrete actions.
    actions: tuple[str, ...] = ()


def ring(agents: int) -> Scene:
    """Draw the agents on a circle, which is the scene of a world that describes none.

    Args:
        agents: How many there are.

    Returns:
        A scene of width and height 1, with a disc for each agent and nothing else.
    """
    angles = 2 * np.pi * np.arange(agents) / agents
    if agents == 2:  # side by side, not one above the other
        angles -= np.pi / 2
    radius = 0.38 if agents > 1 else 0.0
    at = 0.5 + radius * np.stack([np.sin(angles), -np.cos(angles)], axis=1)
    return Scene(1, 1, Shapes("agent", "disc", BLUE, at, min(0.05, 0.9 / agents)))
