"""Pairs of histories that end at one step with the same truth, in all targets or in all but one."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.dynamics.histories import NO_ROW, Histories, SplicedRows, Unsuited
from worldprobe.core.dynamics.whole_state import checked_whole_state
from worldprobe.errors import listed

FEWEST_PAIRS = 30
_MOST_ROWS_A_STEP = 500
_LEAST_COVERAGE = 0.2
# As shares of the squared distance between two rows at random: within a close pair, and in a target that is to differ.
_CLOSE = 0.05
_APART = 0.1
# The R² from which a probe counts as reading the target at the later steps.
_READ = 0.8


class Partners(NamedTuple):
    """For each of the `rows` (m,): the row of its partner or `NO_ROW`, and the `gaps` (m,) between their truth."""

    rows: Tensor
    partners: Tensor
    gaps: Tensor

    @property
    def found(self) -> Tensor:
        return self.partners != NO_ROW

    @property
    def splices(self) -> SplicedRows:
        """The splices in which each row that has a partner goes on from that partner's history."""
        return SplicedRows(self.partners, self.rows).take(self.found)

    @property
    def are_enough(self) -> bool:
        return int(self.found.sum()) >= max(FEWEST_PAIRS, _LEAST_COVERAGE * len(self.rows))


class Pairing:
    """Making one raises `Unsuited` unless the test examples have close pairs, and the truth may be the whole state."""

    def __init__(self, histories: Histories) -> None:
        self.histories = histories
        self.output_words = histories.output_words()
        self._sharing = cache(self._partners)
        self._is_checked = checked_whole_state(histories)
        if not self.alike.are_enough:
            raise Unsuited(
                f"different histories that end with the same {listed(histories.values)}, or nearly the same. Of "
                f"{len(self.alike.rows):,} test histories, {int(self.alike.found.sum()):,} have such a partner"
            )

    @cached_property
    def alike(self) -> Partners:
        """Test rows, with partners that share every target."""
        return self._sharing(tuple(self.histories.values), "test")

    def rivals(self, target: str) -> tuple[str, ...]:
        return tuple(name for name in self.histories.values if name != target)

    def unlike(self, target: str, split: str) -> Partners | None:
        """Returns rows whose partners share only the other targets, or None if too few differ in the `target`."""
        found = self._sharing(self.rivals(target), split)
        values = self.histories.values[target]
        if not found.are_enough:
            return None
        earlier, later = (values.of(rows) for rows in found.splices)
        is_apart = (earlier - later).square().sum(dim=1).mean() > _APART * 2 * later.var(dim=0).sum()
        return found if is_apart else None

    def at_random(self) -> Partners:
        """Test rows, with any partner at their step."""
        return self._sharing((), "test")

    def _partners(self, shared: Sequence[str], split: str) -> Partners:
        found = [self._at_step(shared, split, step) for step in self.histories.cuts]
        return Partners(*map(torch.cat, zip(*found, strict=True)))

    def _at_step(self, shared: Sequence[str], split: str, step: int) -> Partners:
        """No row is the partner of two, and the sum of the gaps is the least that it can be."""
        histories = self.histories
        rows = histories.rows_at(step, split)
        generator = generator_for(histories.data.seed, f"{split} partners", step)
        rows = rows[torch.randperm(len(rows), generator=generator)[:_MOST_ROWS_A_STEP]]
        if len(rows) < 2:
            return Partners(rows, torch.full_like(rows, NO_ROW), torch.zeros(len(rows)))
        if not shared:
            return Partners(rows, rows.roll(1), torch.zeros(len(rows)))
        gaps = torch.stack([histories.values[name].gaps(rows) for name in shared]).amax(dim=0)
        if (gaps <= _CLOSE).sum() <= len(rows):  # Each row is close only to itself.
            return Partners(rows, torch.full_like(rows, NO_ROW), torch.zeros(len(rows)))
        pasts = histories.pasts(rows)
        gaps[pasts[:, None] == pasts] = torch.inf
        # A little noise settles ties at random, and the cap keeps a row with no partner from spoiling another's.
        costs = gaps.clamp_max(2 * _CLOSE).double() + 1e-9 * torch.rand(gaps.shape, generator=generator)
        chosen = torch.from_numpy(linear_sum_assignment(costs.numpy())[1])
        own_gaps = gaps[torch.arange(len(rows)), chosen]
        return Partners(rows, rows[chosen].where(own_gaps <= _CLOSE, NO_ROW), own_gaps)

    def require_no_clock(self, target: str) -> None:
        """Histories are joined at one step, so a `target` that only counts the steps is the same in any two."""
        earlier, later = (self.histories.values[target].of(rows) for rows in self.at_random().splices)
        if torch.equal(earlier, later):
            raise Unsuited(f"a target that differs between examples at one step, and {target} is the same in all")

    def require_no_bystander(self, splices: SplicedRows, target: str) -> None:
        """Raises `Unsuited` if the network keeps a `target` that its outputs hardly depend on, and so cannot show."""
        if (share := self.histories.share_read_later(splices.unspliced, target)) >= _READ:
            raise Unsuited(
                f"outputs that depend on {target}. Histories that differ in it go on nearly alike, though a probe "
                f"still reads it {self.late_words} with R² {share:.2f}"
            )

    def require_not_given_away(self, splices: SplicedRows, target: str) -> None:
        """Raises `Unsuited` if later inputs give the `target` away, so that the network has no need of its history."""
        if (share := self.histories.share_read_later(splices, target)) >= _READ:
            raise Unsuited(
                f"later inputs that do not give {target} away. Even after another example's history, a probe reads "
                f"it {self.late_words} with R² {share:.2f}"
            )

    @property
    def late_words(self) -> str:
        first = self.histories.late.start
        last = self.histories.horizon
        return f"{first} to {last} steps later" if first < last else f"{last} steps later"

    @property
    def caveat(self) -> str:
        """A sentence, with no full stop, for a claim that has failed."""
        unchecked = "" if self._is_checked else ", and the data has too few repeats to check that"
        return f"The truth given may be incomplete: the test takes it to be the world's whole state{unchecked}"
