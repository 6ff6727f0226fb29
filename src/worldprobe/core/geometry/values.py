"""A number or an angle that takes few distinct values, which a probe could learn by heart."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.circles import encode_angles
from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.neighbours import set_means
from worldprobe.analysis.seeds import generator_for
from worldprobe.analysis.streaming import gathered, thinned
from worldprobe.analysis.unseen_values import (
    PENALTIES,
    ValueReaders,
    r2_of_labellings,
    value_readers,
)
from worldprobe.core.scan import Scan, fit_at, states_at, task_of
from worldprobe.core.targets import Target, period_of
from worldprobe.store.activations import SiteName

FEWEST_VALUES = 4
MOST_VALUES = 400
ROWS_A_VALUE = 4
SCRAMBLES = 999
_MOST_ROWS = {"train": 6_000, "validation": 1_500, "test": 2_500}
_ROUNDING = 1e-4  # Of a turn, or of the range of the middle half of a number's values.
_KEPT_NUMBERS = 2**23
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
        """The values of a `target` with one column, if they are few and each is in several rows `among` (n,)."""
        if target.kind not in ("number", "angle") or target.values[0].numel() != 1:
            return None
        numbers = target.values.flatten().double()
        is_angle = target.kind == "angle"
        rows = target.known if among is None else target.known & among
        rows = rows if is_angle else rows & ~_lies_far(numbers, rows)
        given = numbers[rows]
        member = _same_but_for_rounding(given, period_of(target) if is_angle else None)
        if member is None or not FEWEST_VALUES <= member.max() + 1 <= min(MOST_VALUES, len(given) // ROWS_A_VALUE):
            return None
        amounts = given.new_zeros(int(member.max()) + 1).scatter_reduce_(0, member, given, "amin", include_self=False)
        amounts, order = (_cut_open(amounts, period_of(target)) if is_angle else amounts).sort()
        period = period_of(target) if is_angle else float(amounts[-1] - amounts[0] + amounts.diff().median())
        place = torch.full((len(target),), -1)
        place[rows] = order.argsort()[member]
        return cls(amounts, period, place)

    def pooled(self, run: Tensor) -> "FewValues":
        """Returns one value for each `run` (V,) of neighbours, at their mean.

        The last ones may belong to the first run.
        """
        wraps = run < run.cummax(dim=0).values
        amounts = set_means((self.amounts - self.period * wraps)[:, None], run)[:, 0]
        return FewValues(amounts, self.period, run[self.place].where(self.place >= 0, -1))

    def line(self) -> Tensor:
        """Each value's place on a line, as (V, 2). The second column is 0, so that it can be stacked with a circle."""
        return torch.stack([(self.amounts - self.amounts.mean()) / self.amounts.std(), 0 * self.amounts], dim=1)

    def circle(self, harmonic: int = 1) -> Tensor:
        """Each value's cosine and sine on that `harmonic`, as (V, 2)."""
        return encode_angles(self.amounts[:, None] / self.period, [harmonic])

    def scrambled(self, labels: Tensor, seed: int) -> Tensor:
        """Deals the `labels` (V, k) out to the values in random orders: (SCRAMBLES, V, k)."""
        draws = torch.rand(SCRAMBLES, len(labels), generator=generator_for(seed, "scrambled orders"))
        return labels[draws.argsort(dim=1)]


def _lies_far(numbers: Tensor, rows: Tensor) -> Tensor:
    """Marks (n,) a first or last value such as -999 among months, which would hold nearly all the variance."""
    distinct = numbers[rows].unique()
    if len(distinct) <= FEWEST_VALUES:
        return torch.zeros_like(rows)
    low = distinct[1]
    high = distinct[-2]
    return (numbers - numbers.clamp(low, high)).abs() > _FAR * (high - low)


def _same_but_for_rounding(given: Tensor, period: float | None) -> Tensor | None:
    """Numbers (m,) the distinct values among the `given` (m,). It is None if they are so dense as to run together."""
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


class _SplitReaders(NamedTuple):
    """A split's `rows` (m,) in rising order, the `place` (m,) of each one's value, and their `readers`."""

    rows: Tensor
    place: Tensor
    readers: ValueReaders

    def unseen(self) -> Tensor:
        """The readers (penalties, m, V) in which no row gives any weight to its own value."""
        return self.readers.without_own(self.place)


def _fit_readers(scan: Scan, values: FewValues, masks: Mapping[str, Tensor], site: SiteName) -> list[_SplitReaders]:
    """Fits on the training rows at this `site`, and returns the readers of the validation rows and of the test rows."""
    stream = states_at(scan, site)
    rows = {}
    states = {}
    for split, mask in masks.items():
        numbers, unsorted = gathered(stream, mask)
        rows[split], order = numbers.sort()
        states[split] = unsorted[order].nan_to_num(0, 0, 0)
    held_out = ("validation", "test")
    queries = [states[split] for split in held_out]
    readers = value_readers(states["train"], values.place[rows["train"]], len(values.amounts), queries)
    return [
        _SplitReaders(rows[split], values.place[rows[split]], one) for split, one in zip(held_out, readers, strict=True)
    ]


class UnseenValues:
    """Probes on the states of a `scan`, each of which reads a row without having seen that row's value."""

    def __init__(self, scan: Scan, values: FewValues) -> None:
        self.scan = scan
        self.values = values
        masks = fit_at(scan).masks
        self._masks = {split: thinned(mask & (values.place >= 0), _MOST_ROWS[split]) for split, mask in masks.items()}
        # A site is asked for again once it has been chosen, so the readers of as many as fit are kept.
        count = len(values.amounts)
        numbers = len(PENALTIES) * count * (count + int((self._masks["validation"] | self._masks["test"]).sum()))
        self._readers = lru_cache(max(1, _KEPT_NUMBERS // numbers))(partial(_fit_readers, scan, values, self._masks))

    def jackknife(self) -> Jackknife:
        """The jackknife over the test rows that are read."""
        return task_of(self.scan).dataset.jackknife_over(self._masks["test"])

    def profiles(self, site: SiteName) -> tuple[Tensor, Tensor]:
        """The held-out rows' values (m,), and how far a probe that knows all values takes a row for each, (m, V).

        Values that the states do not tell apart have one profile, however loud the states' other directions are.
        """
        validation, test = self._readers(site)
        checking = validation.readers.knowing_all()
        own = torch.eye(len(self.values.amounts), dtype=torch.float64)[validation.place]
        penalty = (checking - own).square().sum(dim=(1, 2)).argmin()
        profiles = torch.cat([checking[penalty], test.readers.knowing_all()[penalty]])
        return torch.cat([validation.place, test.place]), profiles

    def best(self, labellings: Tensor, sites: Sequence[SiteName]) -> BestReaders:
        """Scores the `labellings` (L, V, k). Each chooses among the `sites` for itself, so all have the same luck."""
        merits = []
        scores = []
        for site in sites:
            validation, test = self._readers(site)
            merits.append(r2_of_labellings(validation.unseen(), validation.place, labellings))
            scores.append(r2_of_labellings(test.unseen(), test.place, labellings))
        merit, chosen = torch.cat(merits).max(dim=0)
        score = torch.cat(scores).gather(0, chosen[None])[0]
        return BestReaders(merit, score, chosen // len(PENALTIES))

    def tested(self, labellings: Tensor, site: SiteName) -> list[UnseenReadings]:
        """Reads each of the `labellings` (L, V, k) at one `site`, with the penalty that the validation rows choose."""
        validation, test = self._readers(site)
        penalties = r2_of_labellings(validation.unseen(), validation.place, labellings).argmax(dim=0)
        readers = test.unseen()
        jackknife = self.jackknife()
        found = []
        for penalty, labels in zip(penalties, labellings, strict=True):
            read = readers[penalty] @ labels
            found.append(UnseenReadings(test.rows, read, jackknife.r2(read, labels[test.place])))
        return found
