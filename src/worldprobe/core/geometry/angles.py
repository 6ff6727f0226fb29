"""The angles between the directions in which targets move the states, and between those of a vector's columns."""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.geometry import principal_cosines
from worldprobe.analysis.jackknife import Estimate, Jackknife, at_rows
from worldprobe.analysis.streaming import gathered, thinned
from worldprobe.core.context import Context, dataset_name, targets_of
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan, constant_merit, fit_at, readable_sites, states_at, task_of
from worldprobe.core.standard.decoding import is_decodable
from worldprobe.core.standard.step_choice import chosen_step, judged_scan
from worldprobe.core.targets import Target
from worldprobe.machine.fitting import fitted_on_device, in_float32, in_float64
from worldprobe.store.activations import SiteName

_MOST_TARGETS = 6
_MOST_COLUMNS = 4
_MOST_DIMENSIONS = 16
_MOST_ROWS = 3_000
_MOST_NUMBERS = 2**22
# A target that the others settle but for this share has no direction of its own.
_LEAST_OWN_SHARE = 0.02


def add_angle(log: MeasurementLog, cosine: Estimate, item: str) -> None:
    """The `cosine`, and its angle in degrees. Near 0 and 180 degrees only the cosine's interval is symmetric."""
    if math.isfinite(cosine.value):
        log.add("cosine", Estimate(cosine.replicates + _clipped(cosine.value) - cosine.value, cosine.rows), item)
        low, high = cosine.bounds()
        value, *ends = (math.degrees(math.acos(_clipped(one))) for one in (cosine.value, high, low))
        interval = (ends[0], ends[1]) if math.isfinite(low) else (math.nan, math.nan)
        log.add_value("angle", value, cosine.rows, item, interval)


def _clipped(cosine: float) -> float:
    return min(max(cosine, -1), 1)


class _Pair(NamedTuple):
    """Two of the `parts`, each (n, k). The states are regressed on all of those at once.

    A third variable that goes with both would otherwise lend its direction to both.
    """

    one: str
    other: str
    parts: Mapping[str, Tensor]


def _independent(columns: Tensor, known: Tensor) -> Tensor:
    """Returns uncorrelated columns (n, r) with the same span.

    A one-hot loses one, and a single column keeps its sign.
    """
    centred = columns.double() - columns[known].double().mean(dim=0)
    variances, axes = torch.linalg.eigh(centred[known].T @ centred[known] / known.sum())
    kept = variances > 1e-8 * variances[-1]
    return centred @ (axes[:, kept] if len(axes) > 1 else axes.abs()) / variances[kept].sqrt()


def _columns(name: str, target: Target) -> dict[str, Tensor]:
    """Returns by name the columns of a short vector, or the circles of each of several angles."""
    count = target.values[0].numel()
    if target.classes or not 2 <= count <= _MOST_COLUMNS:
        return {}
    names = target.columns or [f"{name}[{number}]" for number in range(count)]
    return {title: target.encoded[:, number::count] for number, title in enumerate(names)}


@fitted_on_device
def _slopes(columns: Tensor, states: Tensor, jackknife: Jackknife) -> Tensor:
    """The slopes (replicates, k, d) of a regression of the `states` (m, d) on the `columns` (m, k)."""
    design = torch.nn.functional.pad(columns, (0, 1), value=1)
    weighted = in_float64(jackknife.kept)[:, None] * in_float64(design).T
    squares = weighted @ in_float64(design) + 1e-9 * len(design) * in_float64(torch.eye(design.shape[1]))
    products = in_float32(weighted) @ in_float32(states - states.mean(dim=0))
    return torch.linalg.solve(squares, in_float64(products))[:, :-1]


def _cosines(pair: _Pair, scan: Scan, site: SiteName, kept: Tensor) -> list[Estimate]:
    """The cosines of the `pair`'s principal angles.

    The `kept` (n,) training and test rows give two independent fits.
    """
    parts: dict[str, Tensor] = {}
    for name in dict.fromkeys([pair.one, pair.other, *pair.parts]):
        own = _independent(pair.parts[name], kept)
        joined = torch.cat([*parts.values(), own], dim=1)[kept]
        if torch.linalg.eigvalsh(joined.T @ joined / len(joined))[0] >= _LEAST_OWN_SHARE:
            parts[name] = own
        elif name in (pair.one, pair.other):
            return []
    columns = torch.cat(list(parts.values()), dim=1)
    widths = [one.shape[1] for one in parts.values()]
    places = dict(zip(parts, torch.arange(columns.shape[1]).split(widths), strict=True))
    data = task_of(scan).dataset
    most = min(_MOST_ROWS, _MOST_NUMBERS // len(scan.probe(site).weights))
    halves = [thinned(kept & split, most) for split in (data.train, data.test)]
    both = halves[0] | halves[1]
    jackknife = data.jackknife_over(both)
    estimates = []
    for half in halves:
        rows, states = gathered(states_at(scan, site), half)
        slopes = _slopes(columns[rows], states, at_rows(jackknife, both, rows))
        estimates.append((slopes[:, places[pair.one]], slopes[:, places[pair.other]]))
    return [jackknife.estimate(one) for one in principal_cosines(*estimates[0], again=estimates[1]).T]


def _shared_site(one: Scan, other: Scan) -> SiteName | None:
    """Among the sites that hold both targets, returns the one where the weaker is held best."""

    def weaker(site: SiteName) -> float:
        floors = [(scan, constant_merit(scan)) for scan in (one, other)]
        return min((scan.merit(site) - floor) / (scan.merit() - floor or 1) for scan, floor in floors)

    return max((site for site in readable_sites(one) if site in readable_sites(other)), key=weaker, default=None)


def _pairs(context: Context) -> Iterator[tuple[list[str], _Pair, SiteName, Tensor]]:
    """Yields the names of the targets, the pair, its site, and a mask (n,) of the rows that have all its parts.

    Two targets are compared if they are read in the same rows.
    """
    scans = {name: judged_scan(context, context.model, name) for name in targets_of(context)}
    readable = [name for name, scan in scans.items() if scan.target.encoded.shape[1] <= _MOST_DIMENSIONS]
    readable = [name for name in readable if is_decodable(context, name)][:_MOST_TARGETS]
    reading = {name: (dataset_name(context, name), chosen_step(context, name).step) for name in readable}
    usable = {name: task_of(scans[name]).used & ~fit_at(scans[name]).targets_left_out for name in readable}

    def beside(names: list[str]) -> tuple[dict[str, Tensor], Tensor]:
        """The other targets that are known in most of the same rows, and those rows."""
        others = {}
        rows = torch.stack([usable[name] for name in names]).all(dim=0)
        for name in readable:
            if name not in names and reading[name] == reading[names[0]] and 2 * usable[name][rows].sum() > rows.sum():
                others[name] = scans[name].target.encoded
                rows = rows & usable[name]
        return others, rows

    for name in readable:
        columns = _columns(name, scans[name].target)
        others, rows = beside([name])
        for one, other in combinations(columns, 2):
            yield [name], _Pair(one, other, others | columns), scans[name].site, rows
    for one, other in combinations(readable, 2):
        if reading[one] == reading[other] and (site := _shared_site(scans[one], scans[other])) is not None:
            own = {name: scans[name].target.encoded for name in (one, other)}
            others, rows = beside([one, other])
            yield [one, other], _Pair(one, other, own | others), site, rows


def measure_angles(context: Context, log: MeasurementLog) -> None:
    """Logs the angles in the model, and in its first twin if that holds both targets at the same site."""
    for names, pair, site, rows in _pairs(context):
        for condition in [context.model, *context.with_role("twin")[:1]]:
            scans = [judged_scan(context, condition, name) for name in names]
            if not all(scan.score(site).bounds()[0] > max(scan.constant_score().value, 0) for scan in scans):
                continue
            kept = torch.stack([rows & ~fit_at(scan, site).left_out for scan in scans]).all(dim=0)
            for number, cosine in enumerate(_cosines(pair, scans[0], site, kept), start=1):
                here = log.under(variant="angles", site=site, dimensions=number, **condition.labels)
                add_angle(here, cosine, f"{pair.one} and {pair.other}")
