"""Crafter (Hafner, 2021), with its truth recorded, and an episode fixed by its seed."""

from functools import lru_cache, partial
from typing import Any

import crafter
import numba  # noqa: F401  (Crafter's terrain generator uses it if it is there, and is 16 times as fast.)
import numpy as np

from worldprobe.dreamer.environments.interface import ACHIEVED, Step

_DAY = 300


class Crafter:
    actions: tuple[str, ...] = tuple(crafter.constants.actions)

    def __init__(self, length: int = 10_000) -> None:
        self._game = _Game(length=length, seed=0)

    def reset(self, seed: int) -> Step:
        self._game._seed = seed
        self._game._episode = 0
        return Step(np.ascontiguousarray(self._game.reset()), 0.0, False, False, self._labels())

    def step(self, action: int) -> Step:
        image, reward, over, info = self._game.step(action)
        return Step(np.ascontiguousarray(image), float(reward), bool(over), info["discount"] == 0, self._labels())

    @property
    def position(self) -> np.ndarray:
        return self._game._player.pos

    def terrain(self) -> np.ndarray:
        """The whole map as it is now, with a pixel for each tile: uint8 (y, x, 3)."""
        world = self._game._world
        textures = self._game._textures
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


class CrafterAnywhere(Crafter):
    """Crafter from any hour and any free tile of grass. The label `clock` counts the steps of the day."""

    def reset(self, seed: int) -> Step:
        super().reset(seed)
        game = self._game
        world = self._game._world
        random = np.random.default_rng(seed)
        free = np.argwhere((world._mat_map == world._mat_ids["grass"]) & (world._obj_map == 0))
        world.move(game._player, random.choice(free))
        game._step = int(random.integers(_DAY))
        game._update_time()
        return Step(np.ascontiguousarray(game._obs()), 0.0, False, False, self._labels())

    def _labels(self) -> dict[str, int | float]:
        return super()._labels() | {"clock": self._game._step % _DAY}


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

    def reset(self) -> np.ndarray:
        image = super().reset()
        self._player.distance = partial(_distance, self._player)
        return image

    def _balance_chunk(self, chunk: tuple[int, ...], objs: set[Any]) -> None:
        # Crafter draws the creature to remove from a set, whose order follows memory addresses.
        super()._balance_chunk(chunk, sorted(objs, key=lambda creature: tuple(creature.pos)))


def _distance(player: Any, target: Any) -> int:
    """The player's own measure, without NumPy's overhead: each step takes it to every creature on the map."""
    x, y = player.pos.tolist()
    other_x, other_y = getattr(target, "pos", target).tolist()
    return abs(x - other_x) + abs(y - other_y)


class _QuickView(crafter.engine.LocalView):
    """The same pixels as Crafter's own view, which spends most of a step redrawing tiles and visiting far objects."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tile = lru_cache(None)(self._draw_tile)

    def __call__(self, player: Any, unit: np.ndarray) -> np.ndarray:
        columns, rows = self._grid.tolist()
        left, top = (player.pos - self._offset).tolist()
        size = tuple(unit.tolist())
        grounds, things = (
            _window(layer, left, top, columns, rows) for layer in (self._world._mat_map, self._world._obj_map)
        )
        names = self._world._mat_names
        objects = self._world._objects
        tiles = b"".join(
            self._tile(names[ground], objects[thing].texture if thing else None, size)
            for ground, thing in zip(grounds, things, strict=True)
        )
        canvas = np.frombuffer(tiles, np.uint8).reshape(columns, rows, *size, 3).swapaxes(1, 2)
        canvas = canvas.reshape(columns * size[0], rows * size[1], 3)
        canvas = self._light(canvas, self._world.daylight)
        return self._sleep(canvas) if player.sleeping else canvas

    def _draw_tile(self, ground: str | None, thing: str | None, size: tuple[int, int]) -> bytes:
        tile = np.full((*size, 3), 127, np.uint8)
        if ground:
            crafter.engine._draw(tile, (0, 0), self._textures.get(ground, size))
        if thing:
            crafter.engine._draw_alpha(tile, (0, 0), self._textures.get(thing, size))
        return tile.tobytes()

    def _tint(self, canvas: np.ndarray, color: tuple[int, ...], amount: float) -> np.ndarray:
        return (1 - amount) * canvas + _wash(canvas.shape, color, amount)


@lru_cache
def _wash(shape: tuple[int, ...], colour: tuple[int, ...], amount: float) -> np.ndarray:
    """A whole canvas of one colour, because NumPy is slow to broadcast along an axis of three."""
    return np.broadcast_to(amount * np.array(colour), shape).copy()


def _window(layer: np.ndarray, left: int, top: int, columns: int, rows: int) -> list[int]:
    """The cells of a map's `layer` that are in view, column by column, with 0 beyond its edges."""
    inside = layer[max(left, 0) : left + columns, max(top, 0) : top + rows]
    cells = np.zeros((columns, rows), layer.dtype)
    cells[max(-left, 0) :, max(-top, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return cells.ravel().tolist()
