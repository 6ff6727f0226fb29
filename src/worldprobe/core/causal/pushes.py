"""The changes that the causal test makes: each row of a dataset is pushed within a few directions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.changes import RowChanges
from worldprobe.core.causal.own_part import means_by


@dataclass(frozen=True, eq=False)
class RowDirections:
    """Each row has the `bases` (groups, r, d) of its `group` (m,)."""

    bases: Tensor
    group: Tensor

    def coordinates(self, states: Tensor, rows: Tensor) -> Tensor:
        """(b, r) on the CPU, of `states` (b, d) that belong to the `rows` (b,)."""
        return self._times(states.detach().float(), rows, self.bases.mT).cpu()

    def moved(self, states: Tensor, rows: Tensor, amounts: Tensor) -> Tensor:
        """The `states` (b, d) of the `rows` (b,), plus these `amounts` (b, r) of their directions."""
        return states + self._times(amounts.to(states.device), rows, self.bases).to(states.dtype)

    def _times(self, values: Tensor, rows: Tensor, matrices: Tensor) -> Tensor:
        if len(matrices) == 1:
            return values @ matrices[0].to(values)
        group, products = self.group[rows], values.new_empty(len(values), matrices.shape[2])
        for number in group.unique().tolist():
            members = (group == number).to(values.device)
            products[members] = values[members] @ matrices[number].to(values)
        return products


class Push(RowChanges):
    """Adds each row's `amounts` (m, r) of the `directions`."""

    def __init__(self, directions: RowDirections, amounts: Tensor) -> None:
        self.directions, self.amounts = directions, amounts

    def __len__(self) -> int:
        return len(self.amounts)

    def apply(self, states: Tensor, rows: Tensor) -> Tensor:
        rows = rows.cpu()
        return self.directions.moved(states, rows, self.amounts[rows])


class Starts(RowChanges):
    """Changes nothing, and keeps each row's `coordinates` (m, r) along the `directions`."""

    def __init__(self, directions: RowDirections) -> None:
        self.directions = directions
        self.coordinates = torch.zeros(len(directions.group), directions.bases.shape[1])

    def __len__(self) -> int:
        return len(self.coordinates)

    def apply(self, states: Tensor, rows: Tensor) -> Tensor:
        rows = rows.cpu()
        self.coordinates[rows] = means_by(self.directions.coordinates(states, rows), rows)
        return states


class Hold(Push):
    """Brings each row to lie a `shift` (m, r) away from its `origin`, and keeps the `amounts` (m, r) that this took.

    A push at an earlier step or site may have done that already, and to push again would count it twice. No row is
    pushed further than its shift or a typical one, so a network that feeds on its own state cannot be driven away.
    """

    def __init__(self, origin: Starts, shift: Tensor) -> None:
        super().__init__(origin.directions, torch.zeros_like(shift))
        self._wanted, sizes = origin.coordinates + shift, shift.norm(dim=1)
        self._most = sizes.maximum(means_by(sizes[:, None].square(), origin.directions.group)[:, 0].sqrt())

    def apply(self, states: Tensor, rows: Tensor) -> Tensor:
        rows = rows.cpu()
        missing = self._wanted[rows] - means_by(self.directions.coordinates(states, rows), rows)
        allowed = (self._most[rows] / missing.norm(dim=1).clamp_min(1e-30)).clamp_max(1)
        self.amounts[rows] = (missing * allowed[:, None]).nan_to_num(0, 0, 0)
        return super().apply(states, rows)
