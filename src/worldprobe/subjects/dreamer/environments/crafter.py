"""Crafter (Hafner, 2021), with its truth recorded, and an episode fixed by its seed."""

from functools import lru_cache
from typing import Any

import crafter
import numba  # noqa: F401  (Crafter's terrain generator uses it if it is there, and is 16 times as fast.)
import numpy as np

from worldprobe.subjects.dreamer.environments.interface import ACHIEVED, Step


class Crafter:
    actions: tuple[str, ...] = tuple(crafter.constants.actions)

    def __init__(self, length: int = 10_000) -> None:
        self._game = _Game(length=length, seed=0)

    def reset(self, seed: int) -> Step:
        self._game._seed, self._game._episode = seed, 0
        return Step(np.ascontiguousarray(self._game.reset()), 0.0, False, False, self._labels())

    def step(self, action: int) -> Step:
        image, reward, over, info = self._game.step(action)
        return Step(np.ascontiguousarray(image), float(reward), bool(over), info["discount"] == 0, self._labels())

    def terrain(self) -> np.ndarray:
        """The whole map as it is now, with a pixel for each tile: uint8 (y, x, 3)."""
        world, textures = self._game._world, self._game._textures
        colours = np.zeros((len(world._mat_names), 3), np.uint8)
        for number, name in world._mat_names.items():
            if name:
                colours[number] = textures.get(name, (8, 8))[..., :3].mean((0, 1))
        return colours[world._mat_map.T]

    def _labels(self) -> dict[str, int | float]:
        player = self._game._player
        return {
            "x": int(player.pos[0]),
            "y": int(player.pos[1]),
            "facing_x": int(player.facing[0]),
            "facing_y": int(player.facing[1]),
            "daylight": float(self._game._world.daylight),
            "sleeping": int(player.sleeping),
            **{f"inventory_{name}": count for name, count in player.inventory.items()},
            **{ACHIEVED + name: count for name, count in player.achievements.items()},
        }


class _Game(crafter.Env):
    _local_view: Any
    _item_view: Any

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._local_view = _QuickView(self._world, self._textures, self._local_view._grid)
        draw = self._item_view
        remembered = lru_cache(256)(lambda inventory, unit: draw(dict(inventory), unit))
        self._item_view = lambda inventory, unit: remembered(tuple(inventory.items()), tuple(unit))
        self._sem_view = lambda: None

    def _balance_chunk(self, chunk: tuple[int, ...], objs: set[Any]) -> None:
        # Crafter draws the creature to remove from a set, whose order follows memory addresses.
        super()._balance_chunk(chunk, sorted(objs, key=lambda creature: tuple(creature.pos)))


class _QuickView(crafter.engine.LocalView):
    """The same pixels as Crafter's own view, which spends most of a step redrawing tiles and visiting far objects."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tile = lru_cache(None)(self._draw_tile)

    def __call__(self, player: Any, unit: np.ndarray) -> np.ndarray:
        (columns, rows), (left, top) = self._grid.tolist(), (player.pos - self._offset).tolist()
        size = tuple(unit.tolist())
        cells = (self._world[left + x, top + y] for x in range(columns) for y in range(rows))
        tiles = np.array([self._tile(ground, thing and thing.texture, size) for ground, thing in cells])
        canvas = tiles.reshape(columns, rows, *size, 3).swapaxes(1, 2).reshape(columns * size[0], rows * size[1], 3)
        canvas = self._light(canvas, self._world.daylight)
        return self._sleep(canvas) if player.sleeping else canvas

    def _draw_tile(self, ground: str | None, thing: str | None, size: tuple[int, int]) -> np.ndarray:
        tile = np.full((*size, 3), 127, np.uint8)
        if ground:
            crafter.engine._draw(tile, (0, 0), self._textures.get(ground, size))
        if thing:
            crafter.engine._draw_alpha(tile, (0, 0), self._textures.get(thing, size))
        return tile
