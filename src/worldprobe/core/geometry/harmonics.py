"""The circles on which a network holds an angle. An adder may go round 13 times for one turn of its sum."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.circles import by_harmonic, encode_angles, lattice_size, repeats_a_turn
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.searches import RidgeSearch
from worldprobe.analysis.streaming import in_order, only
from worldprobe.core.context import Context
from worldprobe.core.dataset import Dataset
from worldprobe.core.geometry.values import FewValues, UnseenValues
from worldprobe.core.scan import Scan
from worldprobe.core.targets import Target
from worldprobe.errors import listed
from worldprobe.store.activations import SiteName

_OF_A_FREE_ANGLE, _MOST_CIRCLES = 24, 8
# In R² on the validation rows. A first harmonic that is read so well is kept, and so many others are as good.
_ENOUGH, _AS_GOOD = 0.9, 0.05
# Other harmonics must lead the first by this much, and on n validation clusters by `_NOISE` / √n.
_LEAST_LEAD, _NOISE = 0.1, 1.5


class Circles(NamedTuple):
    """The `harmonics` on which an angle is read. `partial` ones are read better, but do not identify it."""

    harmonics: tuple[int, ...] = (1,)
    partial: tuple[int, ...] = ()


def candidates(target: Target) -> list[int]:
    """Among N evenly spaced values, harmonic N - h is the mirror image of h, so those up to N / 2 are all there are."""
    lattice = _lattice(target)
    return list(range(1, (lattice // 2 if lattice else _OF_A_FREE_ANGLE) + 1)) or [1]


def _lattice(target: Target) -> int | None:
    return lattice_size(target._turns[target.known])


def _read_on_rows(scan: Scan, site: SiteName, split: str) -> list[Estimate]:
    """R² for each of the `candidates`, in a `split` that no probe was fitted on."""
    target = scan.target
    masks = scan._masks(scan.site)
    states = scan._fits.activations.stream(site)
    circles = {one: encode_angles(target._turns.nan_to_num(), [one]).float() for one in candidates(target)}
    train = masks["train"]
    validation = masks["validation"]
    scored = masks[split]
    fitted = RidgeSearch(refit=split == "test").fit(only(states, train | validation), train, validation, circles)
    outputs = in_order(only(states, scored), len(scored), [one.probe.predict for one in fitted.values()])
    jackknife = scan._task.dataset.jackknife_over(scored)
    return [jackknife.r2(read[scored], true[scored]) for read, true in zip(outputs, circles.values(), strict=True)]


def _labellings(values: FewValues, target: Target) -> Tensor:
    return torch.stack([values.circle(harmonic) for harmonic in candidates(target)])


def spectrum(scan: Scan) -> dict[int, Estimate]:
    """The test R² of each harmonic at the chosen site. Few values are read by probes that have not seen them."""
    if values := FewValues.of(scan.target):
        scores = [one.score for one in UnseenValues(scan, values).tested(_labellings(values, scan.target), scan.site)]
    else:
        scores = _read_on_rows(scan, scan.site, "test")
    return dict(zip(candidates(scan.target), scores, strict=True))


def _merits(scan: Scan, site: SiteName, values: FewValues | None) -> dict[int, float]:
    """The validation R² of each harmonic. By heart, a probe could lay few values on any circle."""
    if values:
        merits = UnseenValues(scan, values).best(_labellings(values, scan.target), [site]).merit
    else:
        merits = torch.tensor([one.value for one in _read_on_rows(scan, site, "validation")])
    return dict(zip(candidates(scan.target), merits.nan_to_num(-torch.inf).tolist(), strict=True))


def _identifying(merits: Mapping[int, float], lattice: int | None) -> list[int]:
    """The best harmonics, down to the first with which they identify the angle. Each one narrows it down."""
    needed: list[int] = []
    for harmonic in sorted(merits, key=merits.__getitem__, reverse=True):
        if not needed or repeats_a_turn([*needed, harmonic], lattice) < repeats_a_turn(needed, lattice):
            needed.append(harmonic)
    return needed


def _by_luck(scans: Sequence[Scan], values: FewValues | None) -> float:
    """The best merit of the values in a scrambled order. A few points in a narrow site may happen to form a circle."""
    if values is None:
        return 0
    scrambled = values.scrambled(values.circle(), scans[0]._task.dataset.seed)
    return min(_ENOUGH, max(float(UnseenValues(one, values).best(scrambled, one.sites).merit.max()) for one in scans))


def _search(context: Context, name: str) -> Circles:
    model = context.models[-1]
    dataset = context._dataset_of(name)
    data = model.dataset(dataset)
    scans = [model.scan(name, step=place) for place in (data.positions if len(data.positions) > 1 else [None])]
    values = FewValues.of(data.truth[name])
    lattice = _lattice(data.truth[name])
    if values is None and max(scan._share_explained() for scan in scans) >= _ENOUGH:
        return Circles()
    spectra = [_merits(scan, site, values) for scan in scans for site in scan.sites]

    def weakest_needed(merits: Mapping[int, float]) -> float:
        return merits[_identifying(merits, lattice)[-1]]

    noise = _NOISE / len(set(data.clusters[data.validation.numpy(), 0])) ** 0.5
    least = max(0, *(merits[1] for merits in spectra)) + max(_LEAST_LEAD, noise)
    strongest = max(spectra, key=lambda merits: max(merits.values()))
    if max(strongest.values()) > least:  # Only then are the scrambled orders worth their fits.
        least = max(least, _by_luck(scans, values))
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
    target = context.dataset(context._dataset_of(name)).truth[name]
    if target.kind != "angle" or target._has_own_harmonics:
        return Circles(target.harmonics)
    return context.once(lambda: _search(context, name), (circles_found, name))


def on_found_circles(context: Context) -> Context:
    """The `context`, or one whose angles are encoded on other harmonics. Probes and edits then all use those."""

    def recode() -> Context:
        found = {name: circles_found(context, name) for name in context._targets}
        truth = {name: context.dataset(context._dataset_of(name)).truth[name] for name in found}
        moved = {name: one.harmonics for name, one in found.items() if one.harmonics != truth[name].harmonics}
        if not moved:
            return context

        def recoded(data: Dataset) -> Dataset:
            angles = {name: one for name, one in data.truth.items() if name in moved and one.kind == "angle"}
            return data.replace(
                truth=data.truth | {name: one._on_harmonics(moved[name]) for name, one in angles.items()}
            )

        changed = context._for_study(context._study._with_datasets(recoded))
        for name, circles in found.items():
            changed.once(lambda circles=circles: circles, (circles_found, name))  # type: ignore[misc]
        changed.once(lambda: changed, on_found_circles)
        return changed

    return context.once(recode, on_found_circles)


def each_circle(scan: Scan) -> dict[int, Estimate]:
    """The test R² of each harmonic that the probe at the chosen site reads. Their mean could hide a missing one."""
    harmonics = scan.target.harmonics
    test = scan._masks(scan.site)["test"]
    tested = scan._task.masks["test"]
    jackknife = scan._task.jackknife.only(test[tested])
    read, true = (
        by_harmonic(one[tested], len(harmonics)) for one in (scan._test_output(scan.site), scan.target.encoded)
    )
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
