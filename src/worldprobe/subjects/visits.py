"""Reading and changing chosen states as a pass comes to them, with a check that it came to each."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change
from worldprobe.core.sites import changed_rows
from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import Batch, SiteInfo
from worldprobe.subjects.positions import NOBODY

Places = tuple[Tensor, Tensor]
"""The examples (m,) and the steps (m,) of some states. To choose them by a mask would wait for the device."""


class Chosen:
    """Some states of one site. `rows` (examples, steps) has the row that each is chosen for, or `NOBODY`."""

    def __init__(self, site: SiteName, info: SiteInfo, rows: Tensor) -> None:
        self.site = site
        self.visited_as = site if info.part_of is None else info.part_of
        self.pooling = info.pooling
        self.rows = rows
        self._visits = torch.zeros_like(rows)

    def among(self, states: Tensor, first: int, examples: Sequence[int] | None) -> tuple[Places, Tensor]:
        """Which of these `states` (examples, steps, ...) are chosen, and on the CPU the row (m,) of each that is."""
        place = slice(None) if examples is None else list(examples), slice(first, first + states.shape[1])
        rows = self.rows[place]
        if rows.shape != states.shape[:2] or (tuple(states.shape[2:]) or (1,)) != self.pooling.shape:
            raise InputError(
                f"The site {self.site} changes its shape from batch to batch: {len(rows)} examples give "
                f"{tuple(states.shape)}, where each step had {self.pooling.shape}. Give a mask, or name other `sites`."
            )
        self._visits[place] += 1
        example, step = (rows != NOBODY).nonzero(as_tuple=True)
        return (example.to(states.device), step.to(states.device)), rows[example, step]

    def require_visited(self) -> None:
        if (self._visits[self.rows != NOBODY] != 1).any():
            raise InputError(
                f"The site {self.site} does not run once for every example and real step. Name other `sites`."
            )


class Reading:
    """Collects, for each of `count` rows, the mean of the states that are `chosen` for it."""

    def __init__(self, chosen: Chosen, count: int, device: torch.device) -> None:
        self.chosen = chosen
        self._sums = torch.zeros(count, chosen.pooling.width, device=device)

    def keep(self, states: Tensor, first: int, examples: Sequence[int] | None) -> None:
        places, rows = self.chosen.among(states, first, examples)
        maps = states.flatten(0, 1) if len(rows) == states.shape[:2].numel() else states[places]
        self._sums.index_add_(0, rows.to(self._sums.device), self.chosen.pooling.rows(maps).to(self._sums.device))

    def means(self) -> Tensor:
        """Returns the rows, with shape (count, width). Call it once, after the pass."""
        rows = self.chosen.rows
        counts = rows[rows != NOBODY].bincount(minlength=len(self._sums))
        return self._sums.div_(counts[:, None].to(self._sums.device)) if counts.max() > 1 else self._sums


Edits = Sequence[tuple[Chosen, Change | Sequence[Change]]]
"""In the order that they are made. A change is one for all rows, or one for each."""


class Visits:
    """The `VisitApart` of one pass. At each site it makes the `edits`, and then takes the `readings`."""

    def __init__(self, edits: Edits, readings: Iterable[Reading] = ()) -> None:
        self._edits = edits
        self._readings = list(readings)
        self._changed = [chosen for chosen, _ in edits]
        self._visited = [*self._changed, *(reading.chosen for reading in self._readings)]
        self.sites = list(dict.fromkeys(chosen.visited_as for chosen in self._visited))

    def __call__(self, site: SiteName, states: Tensor, first: int, examples: Sequence[int] | None = None) -> Tensor:
        for chosen, change in self._edits:
            if chosen.visited_as == site:
                places, rows = chosen.among(states, first, examples)
                if len(rows):
                    changed = chosen.pooling.changed(states[places], partial(changed_rows, change, rows=rows))
                    states = states.index_put(places, changed)
        for reading in self._readings:
            if reading.chosen.visited_as == site:
                reading.keep(states, first, examples)
        return states

    def announced(self, batch: Batch) -> Batch:
        """The batch, with the states that are visited and those that are changed."""
        return replace(batch, visited=_masks(self._visited), changed=_masks(self._changed))

    def require_complete(self) -> None:
        for chosen in self._visited:
            chosen.require_visited()


def _masks(choices: Iterable[Chosen]) -> dict[SiteName, Tensor]:
    masks: dict[SiteName, Tensor] = {}
    for chosen in choices:
        masks[chosen.visited_as] = (chosen.rows != NOBODY) | masks.get(chosen.visited_as, False)
    return masks
