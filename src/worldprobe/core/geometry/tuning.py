"""Single units: the rate maps of those that are most selective for a position or an angle.

A unit's rate map is its mean activity in each bin of the target. Its selectivity is the R² with which a map that was
made on some examples predicts its activity on others. Unlike spatial information, that needs no activity to be
positive, and a unit of noise scores 0 or less however many bins there are.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, mean_of
from worldprobe.analysis.streaming import Stream, in_order
from worldprobe.core.context import Context, observations_of, targets_of
from worldprobe.core.log import MeasurementLog, finite
from worldprobe.core.scan import Scan, fit_at, task_of
from worldprobe.core.standard.step_choice import chosen_step, judged_scan
from worldprobe.core.targets import Target, period_of

SELECTIVITY = "selectivity_r2"
_DRAWN_UNITS = 4
_TEST_ROWS_A_BIN = 4
_FEWEST_BINS = 3
# Along each axis, by the number of axes.
_MOST_BINS = {1: 24, 2: 16}
_MOST_VALUES = {1: 128, 2: 32}


class Bins(NamedTuple):
    """The `edges` along each axis, and each row's bin (n,), where the last axis runs fastest."""

    edges: list[Tensor]
    member: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(edges) - 1 for edges in self.edges)


class _Tuning(NamedTuple):
    unit: int
    selectivity: Estimate
    rate_map: Tensor  # (bins,), on the test rows, in the unit's standard deviations about its mean.


def tuning(context: Context, log: MeasurementLog) -> None:
    """Logs the most selective units of the model and of its first twin, at the place where each target is judged."""
    for name in targets_of(context):
        scan = judged_scan(context, context.model, name)
        if scan.target.classes or scan.target.values[0].numel() > 2:
            continue
        masks = fit_at(scan).masks
        bins = bins_of(scan.target, masks)
        means = []
        for condition in [context.model, *context.with_role("twin")[:1]]:
            activations = observations_of(condition, name, chosen_step(context, name).step).activations
            if scan.site in activations.sites:
                units = _most_selective(scan, activations.stream(scan.site), bins, masks)
                means.append(_log_units(scan, units, bins, log.under(**condition.labels, site=scan.site)))
        if len(means) == 2 and means[0] and means[1]:
            log.add("selectivity_lead", means[0] - means[1], name, **context.model.labels, site=scan.site)


def bins_of(target: Target, masks: dict[str, Tensor]) -> Bins:
    """A column with few distinct values has a bin for each. Any other is cut evenly, an angle over its whole period."""
    values = target.values.reshape(len(target), -1).double().nan_to_num()
    used = masks["train"] | masks["validation"] | masks["test"]
    axes = values.shape[1]
    count = round((int(masks["test"].sum()) / _TEST_ROWS_A_BIN) ** (1 / axes))
    count = min(max(count, _FEWEST_BINS), _MOST_BINS[axes])
    # A bin for each value is worth it while the training rows come several times to each.
    most_values = min((int(masks["train"].sum()) / _TEST_ROWS_A_BIN) ** (1 / axes), _MOST_VALUES[axes])
    edges = []
    member = torch.zeros(len(target), dtype=torch.long)
    for column in values.T:
        least, most = map(float, column[used].aminmax())
        if target.kind == "angle":
            if most - least > period_of(target):
                column = column % period_of(target)
            least = float(column[used].min())
            most = least + period_of(target)
        distinct = column[used].unique()
        if len(distinct) <= max(count, most_values):
            edges.append(_edges_around(distinct))
        else:
            edges.append(torch.linspace(least, most, count + 1, dtype=torch.float64))
        member = member * (len(edges[-1]) - 1) + torch.bucketize(column.contiguous(), edges[-1][1:-1], right=True)
    return Bins(edges, member)


def _edges_around(distinct: Tensor) -> Tensor:
    """Half way between sorted values. A row of a grid that nothing visits keeps a bin of its own, which stays blank."""
    step = float(distinct.diff().min()) if len(distinct) > 1 else 1.0
    places = (distinct - distinct[0]) / step
    if (places - places.round()).abs().max() < 1e-3 and places[-1] < 2 * len(distinct):
        distinct = distinct[0] + step * torch.arange(round(float(places[-1])) + 1)
    return torch.cat([distinct[:1] - step / 2, (distinct[1:] + distinct[:-1]) / 2, distinct[-1:] + step / 2])


def rate_maps(activity: Tensor, member: Tensor, bins: int) -> Tensor:
    """The mean (bins, units) of the `activity` (m, units) among the rows in each bin (m,). An empty bin has NaN."""
    sums = activity.new_zeros(bins, activity.shape[1]).index_add_(0, member, activity)
    return sums / member.bincount(minlength=bins)[:, None]


def validation_selectivity(states: Stream, bins: Bins, masks: dict[str, Tensor]) -> Tensor:
    """The R² (d,) of each unit's training map on the validation rows, in one pass. A constant unit has -inf."""
    count = math.prod(bins.shape)
    # About one of the rows, a constant unit is exactly zero.
    origin = next(iter(states()))[1][0].double()
    sums = {split: torch.zeros(count, len(origin), dtype=torch.float64) for split in ("train", "validation")}
    squares = torch.zeros_like(origin)
    for rows, block in states():
        for split, own in sums.items():
            kept = masks[split][rows]
            activity = block[kept].double() - origin
            own.index_add_(0, bins.member[rows][kept], activity)
            squares += activity.square().sum(dim=0) if split == "validation" else 0
    sizes = {split: bins.member[masks[split]].bincount(minlength=count)[:, None] for split in sums}
    mean = sums["train"].sum(dim=0) / sizes["train"].sum()
    maps = (sums["train"] / sizes["train"]).where(sizes["train"] > 0, mean)
    error = squares - (2 * maps * sums["validation"] - sizes["validation"] * maps.square()).sum(dim=0)
    spread = squares - sums["validation"].sum(dim=0).square() / sizes["validation"].sum()
    return (1 - error / spread).where(spread > 1e-12 * squares, -math.inf)


def _most_selective(scan: Scan, states: Stream, bins: Bins, masks: dict[str, Tensor]) -> list[_Tuning]:
    """The validation rows choose the units, and then join the training rows in the map that the test rows judge."""
    merits = validation_selectivity(states, bins, masks)
    units = merits.argsort(descending=True, stable=True)[: min(_DRAWN_UNITS, int(merits.isfinite().sum()))]
    if not len(units):
        return []
    (activity,) = in_order(states, len(bins.member), [lambda block: block[:, units].double()])
    fitted = masks["train"] | masks["validation"]
    test = masks["test"]
    activity = (activity - activity[fitted].mean(dim=0)) / activity[fitted].std(dim=0)
    count = math.prod(bins.shape)
    predicted = rate_maps(activity[fitted], bins.member[fitted], count).nan_to_num()[bins.member[test]]
    drawn = rate_maps(activity[test], bins.member[test], count)
    jackknife = task_of(scan).dataset.jackknife_over(test)
    return [
        _Tuning(unit, jackknife.r2(predicted[:, [place]], activity[test][:, [place]]), drawn[:, place])
        for place, unit in enumerate(units.tolist())
    ]


def _log_units(scan: Scan, units: list[_Tuning], bins: Bins, log: MeasurementLog) -> Estimate | None:
    """Returns their mean selectivity. A unit that is constant on the test rows has none, and is left out of it."""
    for rank, one in enumerate(units, start=1):
        log.add(SELECTIVITY, one.selectivity, scan.name, source=f"unit {one.unit}")
        log.plot_data(
            "rate_maps",
            target=scan.name,
            kind=scan.target.kind,
            columns=list(scan.target.columns),
            rank=rank,
            source=f"unit {one.unit}",
            edges=[edges.tolist() for edges in bins.edges],
            activity=[finite(round(mean, 3)) for mean in one.rate_map.tolist()],
        )
    scored = [one.selectivity for one in units if math.isfinite(one.selectivity.value)]
    return log.add(SELECTIVITY, mean_of(scored), scan.name, units=len(scored)) if scored else None
