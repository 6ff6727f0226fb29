"""Where states are read or changed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change, RowChanges


class Site(NamedTuple):
    """A `layer` or submodule. `position` is a token's index, the name of a dataset's span, or None for all."""

    layer: int | str
    position: int | str | None = None


class Intervention(NamedTuple):
    """A `change` to the states (n, d) at a `site`: one function for all rows of the dataset, or one for each."""

    site: Site
    change: Change | Sequence[Change]

    def change_for(self, row: int) -> Change:
        return self.change if callable(self.change) else self.change[row]


def changed_rows(change: Change | Sequence[Change], states: Tensor, rows: Tensor) -> Tensor:
    """An intervention's `change`, made to `states` (m, d) that belong to the `rows` (m,) of its dataset."""
    if callable(change):
        return change(states)
    if isinstance(change, RowChanges):
        return change.apply(states, rows)
    changed = torch.empty_like(states)
    for row in rows.unique().tolist():
        changed[rows == row] = change[row](states[rows == row])
    return changed
