"""A room whose frames do not show the position, and cannot be predicted without it."""

import numpy as np

from worldprobe.dreamer.environments.interface import Step

NAME = "dark-room"
FRAMES = 100  # In each episode.
# A wall is "#", and a letter is a landmark of that colour. An outer wall runs around all of it.
PLAN = (
    "...#.....",
    "...#..G..",
    ".R.......",
    ".......##",
    "....#....",
    "##.......",
    ".......Y.",
    "..B..#...",
    ".....#...",
)
# Steps (x, y), where y grows downwards.
MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}

_COLOURS = {
    ".": (40, 40, 40),
    "#": (180, 180, 180),
    "R": (215, 40, 40),
    "G": (40, 215, 40),
    "B": (40, 40, 215),
    "Y": (215, 215, 40),
}
# The tiles, with the outer wall. The one at (x, y) is in row y + 1 and column x + 1.
_TILES = np.pad(np.array([list(row) for row in PLAN]), 1, constant_values="#")
_STEPS = np.array(list(MOVES.values()))
# The frame is 4 x 4 cells, as is the map that the agent's decoder starts from, so even the smallest learns to draw it.
_CELL = 16
_MIDDLE = slice(1, 3)
_SIDES: dict[str, tuple[int | slice, int | slice]] = {
    "left": (_MIDDLE, 0),
    "right": (_MIDDLE, 3),
    "up": (0, _MIDDLE),
    "down": (3, _MIDDLE),
}

PLACES = np.argwhere(_TILES != "#")[:, ::-1] - 1  # Every position (x, y) that is no wall: (places, 2).


def _tiles_at(positions: np.ndarray) -> np.ndarray:
    return _TILES[positions[..., 1] + 1, positions[..., 0] + 1]


def moved(positions: np.ndarray, actions: np.ndarray | int) -> np.ndarray:
    """The room's rule: the `positions` (..., 2) after the `actions` (...). A move into a wall does nothing."""
    ahead = positions + _STEPS[actions]
    return np.where(np.expand_dims(_tiles_at(ahead) == "#", -1), positions, ahead)


def frame_at(position: np.ndarray) -> np.ndarray:
    """Draws a uint8 frame (64, 64, 3): the tile underfoot in the middle, and a bar on each side with a wall."""
    cells = np.full((4, 4, 3), _COLOURS["."], np.uint8)
    cells[_MIDDLE, _MIDDLE] = _COLOURS[_tiles_at(position).item()]
    for side, step in MOVES.items():
        if _tiles_at(position + step) == "#":
            cells[_SIDES[side]] = _COLOURS["#"]
    return cells.repeat(_CELL, axis=0).repeat(_CELL, axis=1)


class DarkRoom:
    """The plan is always the same, and an episode starts anywhere on it.

    There is no reward, so an agent's policy stays random, and its world model meets every part of the room.
    """

    actions: tuple[str, ...] = tuple(MOVES)

    def __init__(self) -> None:
        self.position = PLACES[0]
        self._frames = 0

    def reset(self, seed: int) -> Step:
        self.position = PLACES[np.random.default_rng(seed).integers(len(PLACES))]
        self._frames = 0
        return self._show()

    def step(self, action: int) -> Step:
        self.position = moved(self.position, action)
        return self._show()

    def _show(self) -> Step:
        self._frames += 1
        x, y = self.position.tolist()
        return Step(frame_at(self.position), 0.0, self._frames >= FRAMES, False, {"x": x, "y": y})
