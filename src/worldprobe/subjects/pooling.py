"""Feature maps as rows of bounded width."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change

WIDEST_ROW = 4_096


@dataclass(frozen=True)
class Pooling:
    """A map of this `shape` is flattened. If that is too wide, each channel is first averaged over a coarser grid."""

    shape: tuple[int, ...]
    channels_last: bool = False
    widest: int = WIDEST_ROW

    @property
    def _places(self) -> tuple[int, ...]:
        return self.shape[:-1] if self.channels_last else self.shape[1:]

    @cached_property
    def grid(self) -> tuple[int, ...]:
        grid = self._places
        channels = math.prod(self.shape) // math.prod(self._places)
        while channels * math.prod(grid) > self.widest and math.prod(grid) > 1:
            grid = tuple(-(-size // 2) for size in grid)
        return grid

    @property
    def is_whole(self) -> bool:
        return self.grid == self._places

    @property
    def width(self) -> int:
        return math.prod(self.shape) // math.prod(self._places) * math.prod(self.grid)

    @cached_property
    def _cells(self) -> Tensor:
        """The cell of the grid that each place lies in: (places,)."""
        cell = torch.zeros(1, dtype=torch.long)
        for size, cells in zip(self._places, self.grid, strict=True):
            cell = (cell[:, None] * cells + torch.arange(size) * cells // size).flatten()
        return cell

    def _by_channel(self, maps: Tensor) -> Tensor:
        """Reshapes `maps` (m, *shape) to (m, channels, places)."""
        return (maps.movedim(-1, 1) if self.channels_last else maps).flatten(2)

    def rows(self, maps: Tensor) -> Tensor:
        """Turns `maps` (m, *shape) into float32 rows (m, width)."""
        if self.is_whole:
            return maps.reshape(len(maps), math.prod(self.shape)).float()
        values = self._by_channel(maps).float()
        cells = self._cells.to(maps.device)
        sums = values.new_zeros(*values.shape[:2], math.prod(self.grid)).scatter_add(2, cells.expand_as(values), values)
        return (sums / cells.bincount()).flatten(1)

    def changed(self, maps: Tensor, change: Change) -> Tensor:
        """Returns maps whose rows are the changed ones. All places in a cell move alike."""
        rows = self.rows(maps)
        if self.is_whole:
            return change(rows).view(maps.shape).to(maps.dtype)
        moved = (change(rows) - rows).unflatten(1, (-1, math.prod(self.grid)))[..., self._cells.to(maps.device)]
        moved = moved.unflatten(2, self._places)
        return maps + (moved.movedim(1, -1) if self.channels_last else moved).to(maps.dtype)
