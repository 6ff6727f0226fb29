"""A number or an angle that takes few distinct values, which a probe could learn by heart."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.circles import encode_angles
from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.neighbours import set_means
from worldprobe.analysis.seeds import generator_for
from worldprobe.analysis.streaming import gathered, thinned
from worldprobe.analysis.unseen_values import r2_of_labellings, unseen_value_readers
from worldprobe.core.scan import Scan
from worldprobe.core.targets import Target
from worldprobe.store.activations import SiteName

FEWEST_VALUES, MOST_VALUES, ROWS_A_VALUE = 4, 400, 4
SCRAMBLES = 999
_MOST_ROWS = {"train": 6_000, "validation": 1_500, "test": 2_500}
_ROUNDING = 1e-4  # Of a turn, or of the range of the middle half of a number's values.
_FAR = 20  # Times the range of all the other values.


class FewValues(NamedTuple):
    """The distinct `amounts` (V,) in rising order, and each row's `place` (n,) among them, or -1 if it has none.

    They go round a circle in one `period`. A number goes once round, with a usual gap between its last and its first.
    """

    amounts: Tensor
    period: float
    place: Tensor

    @classmethod
    def of(cls, target: Target, among: Tensor | None = None) -> "FewValues | None":
        """None unless the `target` has one column, and few values that each come up several times `among` (n,) rows."""
        if target.kind not in ("number", "angle") or target.values[0].numel() != 1:
            return None
        numbers = target.values.flatten().double()
        is_angle = target.kind == "angle"
        rows = target.known if among is None else target.known & among
        rows = rows if is_angle else rows & ~_lies_far(numbers, rows)
        given = numbers[rows]
        member = _same_but_for_rounding(given, target._period if is_angle else None)
        if member is None or not FEWEST_VALUES <= member.max() + 1 <= min(MOST_VALUES, len(given) // ROWS_A_VALUE):
            return None
        amounts = given.new_zeros(int(member.max()) + 1).scatter_reduce_(0, member, given, "amin", include_self=False)
        amounts, order = (_cut_open(amounts, target._period) if is_angle else amounts).sort()
        period = target._period if is_angle else float(amounts[-1] - amounts[0] + amounts.diff().median())
        place = torch.full((len(target),), -1)
        place[rows] = order.argsort()[member]
        return cls(amounts, period, place)

    def pooled(self, run: Tensor) -> "FewValues":
        """With one value for each `run` (V,) of neighbours, at their mean. The last ones may belong to the first."""
        wraps = run < run.cummax(dim=0).values
        amounts = set_means((self.amounts - self.period * wraps)[:, None], run)[:, 0]
        return FewValues(amounts, self.period, run[self.place].where(self.place >= 0, -1))

    def line(self) -> Tensor:
        """(V, 2). The second column is 0, so that a line and a circle can be stacked."""
        return torch.stack([(self.amounts - self.amounts.mean()) / self.amounts.std(), 0 * self.amounts], dim=1)

    def circle(self, harmonic: int = 1) -> Tensor:
        """(V, 2)."""
        return encode_angles(self.amounts[:, None] / self.period, [harmonic])

    def scrambled(self, labels: Tensor, seed: int) -> Tensor:
        """(SCRAMBLES, V, k): the `labels` (V, k), dealt out to the values at random."""
        draws = torch.rand(SCRAMBLES, len(labels), generator=generator_for(seed, "scrambled orders"))
        return labels[draws.argsort(dim=1)]


def _lies_far(numbers: Tensor, rows: Tensor) -> Tensor:
    """(n,): a first or last value such as -999 among months. It would hold nearly all the variance by itself."""
    distinct = numbers[rows].unique()
    if len(distinct) <= FEWEST_VALUES:
        return torch.zeros_like(rows)
    low = distinct[1]
    high = distinct[-2]
    return (numbers - numbers.clamp(low, high)).abs() > _FAR * (high - low)


def _same_but_for_rounding(given: Tensor, period: float | None) -> Tensor | None:
    """(m,): the number of the value of each of the `given` (m,). None if they are so dense as to run together."""
    if not len(given):
        return None
    if period:
        given = (given + _ROUNDING * period) % period  # Just short of a full turn is 0.
    distinct, member = given.unique(return_inverse=True)
    reach = _ROUNDING * (period or distinct[3 * len(distinct) // 4] - distinct[len(distinct) // 4])
    starts = torch.nn.functional.pad(distinct.diff() > reach, (1, 0), value=True)
    value = starts.cumsum(dim=0) - 1
    return None if (distinct - distinct[starts][value]).max() > 10 * reach else value[member]


def _cut_open(amounts: Tensor, period: float) -> Tensor:
    """An angle's values (V,) as a line. That is as they were given, unless they fill only an arc that crosses 0."""
    amounts = amounts.min() + (amounts - amounts.min()) % period
    ordered = amounts.sort().values
    widest, before = ordered.diff().max(dim=0)
    if widest > 2 * (ordered[0] + period - ordered[-1]):
        return amounts.where(amounts <= ordered[before], amounts - period)
    return amounts


class BestReaders(NamedTuple):
    """For each of L labellings, the scores at the site and penalty that validate best, and that site's number."""

    merit: Tensor
    score: Tensor  # R² on the test rows.
    site: Tensor


class UnseenReadings(NamedTuple):
    """What is `read` (m, k) in the test `rows` (m,), and its R²."""

    rows: Tensor
    read: Tensor
    score: Estimate


class UnseenValues:
    """Probes on the states of a `scan`, each of which reads a row without having seen that row's value."""

    def __init__(self, scan: Scan, values: FewValues) -> None:
        self.scan = scan
        self.values = values
        masks = scan._masks(scan.site)
        self._masks = {split: thinned(mask & (values.place >= 0), _MOST_ROWS[split]) for split, mask in masks.items()}

    def jackknife(self) -> Jackknife:
        """Over the test rows that are read."""
        return self.scan._task.dataset.jackknife_over(self._masks["test"])

    def _readers(self, site: SiteName, splits: Sequence[str], unseen: bool = True) -> list[tuple[Tensor, Tensor]]:
        """For each of the `splits`, its rows' numbers (m,) in rising order and their readers (penalties, m, V)."""
        stream = self.scan._fits.activations.stream(site)
        place = self.values.place

        def states_of(split: str) -> tuple[Tensor, Tensor]:
            rows, states = gathered(stream, self._masks[split])
            rows, order = rows.sort()
            return rows, states[order].nan_to_num(0, 0, 0)

        rows, states = states_of("train")
        numbers, others = zip(*map(states_of, splits), strict=True)
        queries = [
            (one, place[own] if unseen else torch.full_like(own, -1)) for one, own in zip(others, numbers, strict=True)
        ]
        return list(
            zip(numbers, unseen_value_readers(states, place[rows], len(self.values.amounts), queries), strict=True)
        )

    def profiles(self, site: SiteName) -> tuple[Tensor, Tensor]:
        """The held-out rows' values (m,), and how far a probe that knows all values takes a row for each, (m, V).

        Values that the states do not tell apart have one profile, however loud the states' other directions are.
        """
        (checked, checking), (rows, readers) = self._readers(site, ["validation", "test"], unseen=False)
        place = self.values.place
        own = torch.eye(len(self.values.amounts), dtype=torch.float64)
        penalty = (checking - own[place[checked]]).square().sum(dim=(1, 2)).argmin()
        return place[torch.cat([checked, rows])], torch.cat([checking[penalty], readers[penalty]])

    def best(self, labellings: Tensor, sites: Sequence[SiteName]) -> BestReaders:
        """Each of the `labellings` (L, V, k) chooses among the `sites` for itself, so all have the same luck."""
        merits = []
        scores = []
        for site in sites:
            found = self._readers(site, ["validation", "test"])
            merit, score = (r2_of_labellings(readers, self.values.place[rows], labellings) for rows, readers in found)
            merits.append(merit)
            scores.append(score)
        merit, chosen = torch.cat(merits).max(dim=0)
        score = torch.cat(scores).gather(0, chosen[None])[0]
        return BestReaders(merit, score, chosen // len(merits[0]))

    def tested(self, labellings: Tensor, site: SiteName) -> list[UnseenReadings]:
        """Of each of the `labellings` (L, V, k) at one `site`, with the penalty that the validation rows choose."""
        (checked, checking), (rows, readers) = self._readers(site, ["validation", "test"])
        penalties = r2_of_labellings(checking, self.values.place[checked], labellings).argmax(dim=0)
        jackknife = self.jackknife()
        readings = [readers[penalty] @ labels for penalty, labels in zip(penalties, labellings, strict=True)]
        truths = labellings[:, self.values.place[rows]]
        return [
            UnseenReadings(rows, read, jackknife.r2(read, true)) for read, true in zip(readings, truths, strict=True)
        ]
