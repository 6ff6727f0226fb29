"""Changes that an intervention makes to states. An eraser is one too."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

Change = Callable[[Tensor], Tensor]
"""Maps states (n, d) to changed states (n, d), row by row. Inputs that use one such object share its work."""


class RowChanges(Sequence[Change]):
    """A change for each row of a dataset, which can be made to many rows in one step."""

    @abstractmethod
    def apply(self, states: Tensor, rows: Tensor) -> Tensor:
        """`states` (m, d) belong to the `rows` (m,)."""

    def __getitem__(self, row: Any) -> Any:
        return RowChange(self, range(len(self))[row])


class RowChange(NamedTuple):
    """The change of one `row`. A batch gathers those that are among the same `changes`, and makes them in one step."""

    changes: RowChanges
    row: int

    def __call__(self, states: Tensor) -> Tensor:
        return self.changes.apply(states, torch.full((len(states),), self.row))


@dataclass(frozen=True, eq=False)
class Add:
    """Adds a steering `vector` (d,).

    Examples:
        >>> analysis.Add(torch.tensor([1.0, 0.0]))(torch.zeros(1, 2))
        tensor([[1., 0.]])
    """

    vector: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return states + self.vector.to(states)


@dataclass(frozen=True, eq=False)
class Replace:
    """Puts the state of a `donor` (d,) in place of each."""

    donor: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return self.donor.to(states).expand_as(states).clone()


@dataclass(frozen=True, eq=False)
class Multiply:
    """Scales the states by a `factor` (1,)."""

    factor: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return states * self.factor.to(states)


@dataclass(frozen=True, eq=False)
class ByRow(RowChanges):
    """A change of one `kind`, such as `Add`, which each row makes with its own of the `values` (n, k)."""

    kind: Callable[[Tensor], Change]
    values: Tensor

    def __len__(self) -> int:
        return len(self.values)

    @property
    def key(self) -> tuple[Any, Tensor]:
        return self.kind, self.values

    def apply(self, states: Tensor, rows: Tensor) -> Tensor:
        return self.kind(self.values[rows.to(self.values.device)])(states)

    def __getitem__(self, row: Any) -> Any:
        return RowChange(self, self._first_equal_rows[row])

    @cached_property
    def _first_equal_rows(self) -> list[int]:
        """Rows with equal values get equal changes, so that they share their work."""
        places = self.values.detach().cpu().unique(dim=0, return_inverse=True)[1].tolist()
        first: dict[int, int] = {}
        return [first.setdefault(place, row) for row, place in enumerate(places)]


@dataclass(frozen=True, eq=False)
class Swap(RowChanges):
    """Within the span of the orthonormal `basis` (d, r), each row takes the state of its own of the `donors` (n, d)."""

    basis: Tensor
    donors: Tensor

    def __len__(self) -> int:
        return len(self.donors)

    def apply(self, states: Tensor, rows: Tensor) -> Tensor:
        basis = self.basis.to(states)
        return states + (self.donors[rows.to(self.donors.device)].to(states) - states) @ basis @ basis.T
