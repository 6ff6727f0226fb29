"""The changes that the causal test makes: each row of a dataset is pushed within a few directions.

Directions and amounts lie on the network's device. Row numbers lie on the CPU, so that choosing rows waits for nothing.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from worldprobe.analysis.changes import RowChanges
from worldprobe.core.causal.own_part import in_groups, means_by


@dataclass(frozen=True, eq=False)
class RowDirections:
    """The directions in which rows are pushed. Each row has the `bases` (groups, r, d) of its `group` (m,)."""

    bases: Tensor
    group: Tensor

    def coordinates(self, states: Tensor, rows: Tensor) -> Tensor:
        """The coordinates (b, r) of `states` (b, d) that belong to the `rows` (b,).

        A row that has several states gets their mean.
        """
        return means_by(self._times(states.detach().to(self.bases), rows, self.bases.mT), rows)

    def moved(self, states: Tensor, rows: Tensor, amounts: Tensor) -> Tensor:
        """The `states` (b, d) of the `rows` (b,), plus these `amounts` (b, r) of their directions."""
        return states + self._times(amounts.to(self.bases), rows, self.bases).to(states)

    def _times(self, values: Tensor, rows: Tensor, matrices: Tensor) -> Tensor:
        if len(matrices) == 1:
            return values @ matrices[0]
        products = values.new_empty(len(values), matrices.shape[2])
        for number, members in in_groups(torch.arange(len(rows)), self.group[rows]):
            products[members] = values[members] @ matrices[number]
        return products


class Push(RowChanges):
    """Adds each row's `amounts` (m, r) of the `directions`."""

    def __init__(self, directions: RowDirections, amounts: Tensor) -> None:
        self.directions = directions
        self.amounts = amounts.to(directions.bases)

    def __len__(self) -> int:
        return len(self.amounts)

    @cached_property
    def is_idle(self) -> list[bool]:
        """For each row, whether it stays as it is."""
        return (self.amounts == 0).all(dim=1).tolist()

    def apply(self, states: Tensor, rows: Tensor) -> Tensor:
        rows = rows.cpu()
        return self.directions.moved(states, rows, self.amounts[rows])


class Starts(RowChanges):
    """Changes nothing, and keeps each row's `coordinates` (m, r) along the `directions`."""

    def __init__(self, directions: RowDirections) -> None:
        self.directions = directions
        self.coordinates = directions.bases.new_zeros(len(directions.group), directions.bases.shape[1])

    def __len__(self) -> int:
        return len(self.coordinates)

    def apply(self, states: Tensor, rows: Tensor) -> Tensor:
        rows = rows.cpu()
        self.coordinates[rows] = self.directions.coordinates(states, rows)
        return states


class Hold(RowChanges):
    """Brings each row to lie a `shift` (m, r) away from its `origin`, and keeps the `amounts` (m, r) that this took.

    A push at an earlier step or site may have done that already, and to push again would count it twice. No row is
    pushed further than its shift or a typical one, so a network that feeds on its own state cannot be driven away.
    """

    def __init__(self, origin: Starts, shift: Tensor) -> None:
        self.directions = origin.directions
        shift = shift.to(origin.coordinates)
        self.amounts = torch.zeros_like(shift)
        self._wanted = origin.coordinates + shift
        sizes = shift.norm(dim=1, keepdim=True)
        self._most = sizes.maximum(means_by(sizes.square(), origin.directions.group).sqrt())

    def __len__(self) -> int:
        return len(self.amounts)

    def apply(self, states: Tensor, rows: Tensor) -> Tensor:
        rows = rows.cpu()
        missing = self._wanted[rows] - self.directions.coordinates(states, rows)
        allowed = (self._most[rows] / missing.norm(dim=1, keepdim=True).clamp_min(1e-30)).clamp_max(1)
        self.amounts[rows] = amounts = (missing * allowed).nan_to_num(0, 0, 0)
        return self.directions.moved(states, rows, amounts)
