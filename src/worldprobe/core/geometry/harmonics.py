"""The circles on which a network holds an angle. An adder may go round 13 times for one turn of its sum."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from worldprobe.analysis.circles import by_harmonic, encode_angles, lattice_size, repeats_a_turn
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.searches import RidgeSearch
from worldprobe.core.context import Context, data_of, targets_of, with_other_truth
from worldprobe.core.dataset import Dataset
from worldprobe.core.geometry.values import FewValues, UnseenValues
from worldprobe.core.scan import Scan, fit_and_read, fit_at, output_on_test_rows, share_explained, states_at, task_of
from worldprobe.core.targets import Target, has_open_harmonics, on_harmonics, turns_of
from worldprobe.errors import listed
from worldprobe.store.activations import SiteName

_OF_A_FREE_ANGLE = 24
_MOST_CIRCLES = 8
# In R² on the validation rows. A first harmonic that is read so well is kept, and so many others are as good.
_ENOUGH = 0.9
_AS_GOOD = 0.05
# Other harmonics must lead the first by this much, and on n validation clusters by `_NOISE` / √n.
_LEAST_LEAD = 0.1
_NOISE = 1.5


class Circles(NamedTuple):
    """The `harmonics` on which an angle is read. `partial` ones are read better, but do not identify it."""

    harmonics: tuple[int, ...] = (1,)
    partial: tuple[int, ...] = ()


def _lattice(target: Target) -> int | None:
    return lattice_size(turns_of(target)[target.known])


class _HarmonicProbes:
    """Probes for each harmonic that the angle of a `scan` may lie on. Their targets are made once, for all sites.

    A probe could learn few values by heart and lay them on any circle. So each is read by probes that have not seen it.
    """

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        lattice = _lattice(scan.target)
        # Among N evenly spaced values, harmonic N - h is the mirror image of h, so those up to N / 2 are all there are.
        highest = max(1, lattice // 2) if lattice else _OF_A_FREE_ANGLE
        self._harmonics = range(1, highest + 1)
        values = FewValues.of(scan.target)
        self._unseen = None if values is None else UnseenValues(scan, values)
        # Each circle is (n, k) with a row for each row, or for few values (V, 2) with a row for each value.
        if values is None:
            turns = turns_of(scan.target).nan_to_num()
            self._circles = torch.stack([encode_angles(turns, [one]).float() for one in self._harmonics])
        else:
            self._circles = torch.stack([values.circle(one) for one in self._harmonics])

    def _scores_on_rows(self, site: SiteName, split: str) -> list[Estimate]:
        """The R² of each harmonic, in a `split` that its probe was not fitted on."""
        masks = fit_at(self.scan).masks
        scored = masks[split]
        search = RidgeSearch(refit=split == "test")
        states = states_at(self.scan, site)
        outputs = fit_and_read(search, states, self._circles, masks["train"], masks["validation"], scored)
        jackknife = task_of(self.scan).dataset.jackknife_over(scored)
        return [jackknife.r2(read[scored], true[scored]) for read, true in zip(outputs, self._circles, strict=True)]

    def merits(self, site: SiteName) -> dict[int, float]:
        """The R² of each harmonic on the validation rows."""
        if self._unseen is None:
            merits = torch.tensor([one.value for one in self._scores_on_rows(site, "validation")])
        else:
            merits = self._unseen.best(self._circles, [site]).merit
        return dict(zip(self._harmonics, merits.nan_to_num(-torch.inf).tolist(), strict=True))

    def scores(self) -> dict[int, Estimate]:
        """The R² of each harmonic on the test rows, at the chosen site."""
        if self._unseen is None:
            scores = self._scores_on_rows(self.scan.site, "test")
        else:
            scores = [one.score for one in self._unseen.tested(self._circles, self.scan.site)]
        return dict(zip(self._harmonics, scores, strict=True))

    def merit_by_luck(self) -> float:
        """The best merit of few values in a scrambled order. In a narrow site they may happen to form a circle."""
        if self._unseen is None:
            return 0
        values = self._unseen.values
        scrambled = values.scrambled(values.circle(), task_of(self.scan).dataset.seed)
        return min(_ENOUGH, float(self._unseen.best(scrambled, self.scan.sites).merit.max()))


def spectrum(scan: Scan) -> dict[int, Estimate]:
    """The test R² of each harmonic of the `scan`'s angle, at the chosen site."""
    return _HarmonicProbes(scan).scores()


def _identifying(merits: Mapping[int, float], lattice: int | None) -> list[int]:
    """The best harmonics, down to the first with which they identify the angle. Each one narrows it down."""
    needed: list[int] = []
    for harmonic in sorted(merits, key=merits.__getitem__, reverse=True):
        if not needed or repeats_a_turn([*needed, harmonic], lattice) < repeats_a_turn(needed, lattice):
            needed.append(harmonic)
    return needed


def _search(context: Context, name: str) -> Circles:
    model = context.models[-1]
    data = data_of(model, name)
    scans = [model.scan(name, step=place) for place in (data.positions if len(data.positions) > 1 else [None])]
    lattice = _lattice(data.truth[name])
    if FewValues.of(data.truth[name]) is None and max(share_explained(scan) for scan in scans) >= _ENOUGH:
        return Circles()
    probes = [_HarmonicProbes(scan) for scan in scans]
    spectra = [one.merits(site) for one in probes for site in one.scan.sites]

    def weakest_needed(merits: Mapping[int, float]) -> float:
        return merits[_identifying(merits, lattice)[-1]]

    noise = _NOISE / len(set(data.clusters[data.validation.numpy(), 0])) ** 0.5
    least = max(0, *(merits[1] for merits in spectra)) + max(_LEAST_LEAD, noise)
    strongest = max(spectra, key=lambda merits: max(merits.values()))
    if max(strongest.values()) > least:  # Only then are the scrambled orders worth their fits.
        least = max(least, *(one.merit_by_luck() for one in probes))
    if max(strongest.values()) <= least:
        return Circles()
    best = max(map(weakest_needed, spectra))
    if best <= least:
        return Circles(partial=tuple(harmonic for harmonic, merit in strongest.items() if merit > least))

    def circles_of(merits: Mapping[int, float]) -> list[int]:
        ranked = sorted(merits, key=merits.__getitem__, reverse=True)[:_MOST_CIRCLES]
        as_good = [one for one in ranked if merits[one] > max(least, best - _AS_GOOD)]
        return sorted({*_identifying(merits, lattice), *as_good})

    # One site may hold one of a network's circles, and a later one all of them.
    found = [circles_of(merits) for merits in spectra if weakest_needed(merits) > max(least, best - _AS_GOOD)]
    return Circles(tuple(sorted(found, key=len)[-1]))


def circles_found(context: Context, name: str) -> Circles:
    target = data_of(context.model, name).truth[name]
    if not has_open_harmonics(target):
        return Circles(target.harmonics)
    return context.once(lambda: _search(context, name), (circles_found, name))


def on_found_circles(context: Context) -> Context:
    """The `context`, or one whose angles are encoded on other harmonics. Probes and edits then all use those."""

    def recode() -> Context:
        found = {name: circles_found(context, name) for name in targets_of(context)}
        truth = {name: data_of(context.model, name).truth[name] for name in found}
        moved = {name: one.harmonics for name, one in found.items() if one.harmonics != truth[name].harmonics}
        if not moved:
            return context

        def recoded(data: Dataset) -> Dataset:
            angles = {name: one for name, one in data.truth.items() if name in moved and one.kind == "angle"}
            on_circles = {name: on_harmonics(one, moved[name]) for name, one in angles.items()}
            return data.replace(truth=data.truth | on_circles)

        changed = with_other_truth(context, recoded)
        for name in found:
            changed.once(partial(found.__getitem__, name), (circles_found, name))
        changed.once(lambda: changed, on_found_circles)
        return changed

    return context.once(recode, on_found_circles)


def each_circle(scan: Scan) -> dict[int, Estimate]:
    """The test R² of each harmonic that the probe at the chosen site reads. Their mean could hide a missing one."""
    harmonics = scan.target.harmonics
    test = fit_at(scan).masks["test"]
    tested = task_of(scan).masks["test"]
    jackknife = task_of(scan).jackknife.only(test[tested])
    read, true = (by_harmonic(one[tested], len(harmonics)) for one in (output_on_test_rows(scan), scan.target.encoded))
    labels = scan.score().labels
    return {
        harmonic: jackknife.r2(one, other).labelled(**labels, source=f"harmonic {harmonic}")
        for harmonic, one, other in zip(harmonics, read, true, strict=True)
    }


def harmonic_words(harmonics: Sequence[int]) -> str:
    return f"the harmonic{'s' if len(harmonics) > 1 else ''} {listed(map(str, harmonics))}"


def why_not_identified(harmonics: Sequence[int], target: Target) -> str | None:
    repeats = repeats_a_turn(harmonics, _lattice(target))
    return None if repeats == 1 else f"{repeats} different angles look the same on {harmonic_words(harmonics)}"
