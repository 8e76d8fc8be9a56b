"""The roads of Traffic Junction, and every route along them. Cars drive on the right."""

from collections.abc import Iterator
from typing import NamedTuple

Cell = tuple[int, int]
DOWN, UP, LEFT, RIGHT = (1, 0), (-1, 0), (0, -1), (0, 1)


class Level(NamedTuple):
    """The road map and the default settings of one level of difficulty."""

    size: int
    cars: int
    steps: int
    arrival_chance: float
    turns: int  # at how many junctions a route may choose
    entries: list[Cell]  # where cars come onto the grid

    def heading(self, entry: Cell) -> Cell:
        """Give the direction in which cars drive from an entry, as a step in row and column."""
        row, column = entry
        return DOWN if row == 0 else UP if row == self.size - 1 else RIGHT if column == 0 else LEFT

    def lanes_through(self, cell: Cell) -> list[Cell]:
        """List the heading of each lane through a cell. A junction's cells have two."""
        headings = zip(self.entries, map(self.heading, self.entries), strict=True)
        return [
            heading
            for entry, heading in headings
            if (entry[1] == cell[1] if heading in (DOWN, UP) else entry[0] == cell[0])
        ]

    def routes(self, entry: Cell) -> list[list[Cell]]:
        """List every route from an entry, as the cells that it passes in order."""
        return list(self._drive([entry], self.heading(entry), self.turns))

    def _drive(self, path: list[Cell], heading: Cell, choices: int) -> Iterator[list[Cell]]:
        """Every way on from the end of `path`: straight on, then right, then left."""
        ahead = _next(path[-1], heading)
        if not all(0 <= axis < self.size for axis in ahead):
            yield path
        elif not choices or len(self.lanes_through(ahead)) == 1:
            yield from self._drive([*path, ahead], heading, choices)
        else:
            second = _next(ahead, heading)
            right, left = (heading[1], -heading[0]), (-heading[1], heading[0])
            yield from self._drive([*path, ahead, second], heading, choices - 1)
            yield from self._drive([*path, ahead], right, choices - 1)
            yield from self._drive([*path, ahead, second, _next(second, left)], left, choices - 1)


def _next(cell: Cell, heading: Cell) -> Cell:
    return cell[0] + heading[0], cell[1] + heading[1]


HARD_ENTRIES = [(0, 4), (0, 12), (5, 0), (13, 0), (17, 5), (17, 13), (4, 17), (12, 17)]
LEVELS = {
    "easy": Level(7, 5, 20, 0.3, 0, [(0, 3), (3, 0)]),
    "medium": Level(14, 10, 40, 0.2, 1, [(0, 6), (13, 7), (7, 0), (6, 13)]),
    "hard": Level(18, 20, 60, 0.05, 2, HARD_ENTRIES),
}
