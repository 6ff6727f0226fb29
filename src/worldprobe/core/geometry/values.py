"""A number or an angle that takes few distinct values, which a probe could learn by heart."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.circles import encode_angles
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.seeds import generator_for
from worldprobe.analysis.streaming import gathered, thinned
from worldprobe.analysis.unseen_values import r2_of_labellings, unseen_value_readers
from worldprobe.core.scan import Scan
from worldprobe.core.targets import Target
from worldprobe.store.activations import SiteName

FEWEST_VALUES, MOST_VALUES, ROWS_A_VALUE = 4, 400, 4
SCRAMBLES = 999
_MOST_ROWS = {"train": 6_000, "validation": 1_500, "test": 2_500}
_SAME_ANGLE = 10**6  # Angles are one value if they agree to one part in so many of a turn.


class FewValues(NamedTuple):
    """The distinct `amounts` (V,) in rising order, and each row's `place` (n,) among them.

    `turns` (V,) lays them on a circle. A number goes once round, with a usual gap between its last and its first.
    """

    amounts: Tensor
    turns: Tensor
    place: Tensor

    @classmethod
    def of(cls, target: Target) -> "FewValues | None":
        """None unless the `target` has one column, and few values that each come up several times."""
        if target.kind not in ("number", "angle") or target.values[0].numel() != 1:
            return None
        given = target.values.flatten().double()[target.known]
        if target.kind == "angle":
            given = (given / target._period * _SAME_ANGLE).round() % _SAME_ANGLE
        distinct, member = given.unique(return_inverse=True)
        if not FEWEST_VALUES <= len(distinct) <= min(MOST_VALUES, len(given) // ROWS_A_VALUE):
            return None
        amounts = _cut_open(target, member) if target.kind == "angle" else distinct
        amounts, order = amounts.sort()
        period = target._period if target.kind == "angle" else amounts[-1] - amounts[0] + amounts.diff().median()
        place = torch.zeros(len(target), dtype=torch.long)
        place[target.known] = order.argsort()[member]
        return cls(amounts, amounts / period, place)

    def line(self) -> Tensor:
        """(V, 2). The second column is 0, so that a line and a circle can be stacked."""
        return torch.stack([(self.amounts - self.amounts.mean()) / self.amounts.std(), 0 * self.amounts], dim=1)

    def circle(self, harmonic: int = 1) -> Tensor:
        """(V, 2)."""
        return encode_angles(self.turns[:, None], [harmonic])

    def scrambled(self, labels: Tensor, seed: int) -> Tensor:
        """(SCRAMBLES, V, k): the `labels` (V, k), dealt out to the values at random."""
        draws = torch.rand(SCRAMBLES, len(labels), generator=generator_for(seed, "scrambled orders"))
        return labels[draws.argsort(dim=1)]


def _cut_open(target: Target, member: Tensor) -> Tensor:
    """(V,): an angle's values as a line. That is as they were given, unless they fill only an arc that crosses 0."""
    given, period = target.values.flatten().double()[target.known], target._period
    amounts = given.new_zeros(int(member.max()) + 1).scatter_reduce_(0, member, given, "amin", include_self=False)
    amounts = amounts.min() + (amounts - amounts.min()) % period
    ordered = amounts.sort().values
    widest, before = ordered.diff().max(dim=0)
    if widest > 2 * (ordered[0] + period - ordered[-1]):
        return amounts.where(amounts <= ordered[before], amounts - period)
    return amounts


class BestReaders(NamedTuple):
    """For each of L labellings, the site and the penalty that do best on the validation rows, by their numbers."""

    merit: Tensor
    score: Tensor  # R² on the test rows.
    site: Tensor
    penalty: Tensor


class UnseenReadings(NamedTuple):
    """What is `read` (m, k) in the test `rows` (m,), and its R²."""

    rows: Tensor
    read: Tensor
    score: Estimate


class UnseenValues:
    """Probes on the states of a `scan`, each of which reads a row without having seen that row's value."""

    def __init__(self, scan: Scan, values: FewValues) -> None:
        self.scan, self.values = scan, values
        self._masks = {split: thinned(mask, _MOST_ROWS[split]) for split, mask in scan._masks(scan.site).items()}

    def _readers(self, site: SiteName, splits: Sequence[str]) -> list[tuple[Tensor, Tensor]]:
        """For each of the `splits`, its rows' numbers (m,) in rising order and their readers (penalties, m, V)."""
        stream, place = self.scan._fits.activations.stream(site), self.values.place

        def states_of(split: str) -> tuple[Tensor, Tensor]:
            rows, states = gathered(stream, self._masks[split])
            rows, order = rows.sort()
            return rows, states[order].nan_to_num(0, 0, 0)

        rows, states = states_of("train")
        numbers, others = zip(*map(states_of, splits), strict=True)
        queries = [(one, place[own]) for one, own in zip(others, numbers, strict=True)]
        return list(
            zip(numbers, unseen_value_readers(states, place[rows], len(self.values.amounts), queries), strict=True)
        )

    def best(self, labellings: Tensor, sites: Sequence[SiteName]) -> BestReaders:
        """Each of the `labellings` (L, V, k) chooses among the `sites` for itself, so all have the same luck."""
        merits, scores = [], []
        for site in sites:
            found = self._readers(site, ["validation", "test"])
            merit, score = (r2_of_labellings(readers, self.values.place[rows], labellings) for rows, readers in found)
            merits.append(merit)
            scores.append(score)
        merit, chosen = torch.cat(merits).max(dim=0)
        score = torch.cat(scores).gather(0, chosen[None])[0]
        return BestReaders(merit, score, chosen // len(merits[0]), chosen % len(merits[0]))

    def tested(self, labellings: Tensor, site: SiteName) -> list[UnseenReadings]:
        """Of each of the `labellings` (L, V, k) at one `site`, with the penalty that the validation rows choose."""
        (checked, checking), (rows, readers) = self._readers(site, ["validation", "test"])
        penalties = r2_of_labellings(checking, self.values.place[checked], labellings).argmax(dim=0)
        jackknife = self.scan._task.dataset.jackknife_over(self._masks["test"])
        readings = [readers[penalty] @ labels for penalty, labels in zip(penalties, labellings, strict=True)]
        truths = labellings[:, self.values.place[rows]]
        return [
            UnseenReadings(rows, read, jackknife.r2(read, true)) for read, true in zip(readings, truths, strict=True)
        ]
