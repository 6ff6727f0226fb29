"""The values that a target takes, and how two of them are compared."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.targets import Target, with_values

# Numbers count as discrete if they take so few values, and each is repeated this often on average.
_MOST_VALUES = 1_000
_FEWEST_REPEATS = 10
_HASH_WEIGHTS = 2**62


def hashes(parts: Iterable[Tensor], count: int) -> Tensor:
    """Returns an integer (count,) that equal rows share. Each of the `parts` is (count, ...)."""
    total = torch.zeros(count, dtype=torch.long)
    generator = generator_for(0, "hashes")
    for part in parts:
        # Adding 0 makes the two signs of zero one.
        bits = (part.float() + 0.0).view(torch.int32) if part.is_floating_point() else part
        bits = bits.reshape(count, -1).long()
        total += (bits * torch.randint(_HASH_WEIGHTS, bits.shape[1:], generator=generator)).sum(dim=1)
    return total


def first_of_each(labels: Tensor) -> Tensor:
    """The place of the first row with each distinct one of the `labels` (m,), in the order of the labels."""
    distinct, number = labels.unique(return_inverse=True)
    return torch.full(distinct.shape, len(labels)).scatter_reduce(0, number, torch.arange(len(labels)), "amin")


class TargetValues:
    """The values of a `target` that has a row for each step.

    Rows with equal values share one of the `labels` (rows,).
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.labels = hashes([target.encoded], len(target)).unique(return_inverse=True)[1]
        self.count = int(self.labels.max()) + 1
        self.are_few = self.count <= min(_MOST_VALUES, len(target) // _FEWEST_REPEATS)
        self.is_discrete = self.are_few or bool(target.classes)
        if self.are_few and not target.grid:  # Then the labels are in the order of the values, for a reader's sake.
            values = (target.codes if target.classes else target.values)[first_of_each(self.labels)].double()
            ranks = values.reshape(self.count, -1).nan_to_num(torch.inf).unique(dim=0, return_inverse=True)[1]
            self.labels = ranks.argsort(stable=True).argsort()[self.labels]
        spread = target.encoded.float().std(dim=0)
        self._scale = spread.where(spread > 0, 1) if target.kind == "number" else torch.ones_like(spread)

    @cached_property
    def first_rows(self) -> Tensor:
        """The number (count,) of the first row that has each label."""
        return first_of_each(self.labels)

    def scaled(self, encoded: Tensor) -> Tensor:
        """Values (..., k), in units in which each column of a number counts alike."""
        return encoded.float() / self._scale

    def of(self, rows: Tensor) -> Tensor:
        """Returns the scaled values of these `rows`, with shape (*rows.shape, k)."""
        return self.scaled(self.target.encoded[rows])

    def encoded(self, values: Tensor) -> Tensor:
        """Encodes `values` (m, ...) that are in the user's own form, as (m, k)."""
        return with_values(self.target, values).encoded

    def codes(self, encoded: Tensor) -> Tensor:
        """The nearest label (..., 1) to each `encoded` value of a discrete target, or for a grid each cell's class."""
        if self.target.grid:
            return encoded.unflatten(-1, (-1, len(self.target.classes))).argmax(dim=-1)
        if self.target.classes:
            return encoded[..., self.target.codes[self.first_rows]].argmax(dim=-1, keepdim=True)
        distances = torch.cdist(self.scaled(encoded).flatten(0, -2).double(), self.of(self.first_rows).double())
        return distances.argmin(dim=1).view(*encoded.shape[:-1], 1)

    def gaps(self, rows: Tensor) -> Tensor:
        """The squared distance (m, m) between each two `rows` (m,), as a share of that between two at random.

        Discrete values are equal, or else infinitely far apart.
        """
        is_equal = self.labels[rows, None] == self.labels[rows]
        if self.is_discrete:
            return torch.where(is_equal, 0, torch.inf)
        values = self.of(rows).double()
        squares = torch.cdist(values, values).square().masked_fill(is_equal, 0)
        return (squares / squares.mean().clamp_min(1e-30)).float()
