"""Where states are read or changed."""

from collections.abc import Sequence
from typing import NamedTuple

from worldprobe.analysis.changes import Change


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
