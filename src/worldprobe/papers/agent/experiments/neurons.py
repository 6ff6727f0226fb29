"""Single units: which follow position and time, what they respond to, and how few of them suffice."""

from itertools import product

import torch
from torch import Tensor

from worldprobe.analysis import Moments, collect, generator_for, only
from worldprobe.api.scan import scan as scan_arrays
from worldprobe.core.context import Condition
from worldprobe.core.dataset import Dataset
from worldprobe.core.geometry.tuning import rate_maps
from worldprobe.core.log import MeasurementLog
from worldprobe.core.targets import Target
from worldprobe.papers.agent.experiments.conditions import MAIN, RIDGE, AgentContext, blocks_of, episode_numbers, truth

_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_DRAWN = 6
# The width of a bin of position, and of time.
_TILES = 4
_STEPS = 10
_FEWEST_EPISODES = 2  # A bin is drawn only if so many episodes visit it.


def unit_r2(condition: Condition, site: str, target: Tensor, chosen: Tensor) -> Tensor:
    """(d,): the share of each unit's variance on the `chosen` rows that is linear in `target` (n, k)."""
    moments = Moments.of(only(blocks_of(condition, site), chosen), target)
    spread = torch.atleast_2d(target[chosen].double().T.cov(correction=0))
    explained = (moments.covariance @ torch.linalg.pinv(spread) * moments.covariance).sum(1)
    return (explained / moments.variance).where(moments.varies, 0)


def run(context: AgentContext, log: MeasurementLog) -> None:
    dataset = context.model.dataset()
    alone = {item: dataset.replace(truth={item: Target(truth(context, item))}) for item in MAIN}
    for condition in [*context.models, *context.with_role("twin")]:
        for site, item in product(condition.subject.sites, MAIN):
            here = log.under(split="episodes", **condition.labels, site=site)
            r2 = unit_r2(condition, site, truth(context, item), dataset.train)
            ranked = r2.argsort(descending=True, stable=True)
            here.save(f"{item} ties", r2)
            _log_curve(condition, site, ranked, alone[item], here.under(variant="ranked"))
            here.add("r2", condition.scan(item).score(site), item, variant="ranked", units=len(r2))
            if condition in context.models:
                drawn = torch.randperm(len(r2), generator=generator_for(context.seed, "units"))
                _log_curve(condition, site, drawn, alone[item], here.under(variant="ranked", condition="random"))
                _plot_units(condition, site, ranked[:_DRAWN], r2, item, here)


def _log_curve(condition: Condition, site: str, order: Tensor, dataset: Dataset, log: MeasurementLog) -> None:
    kept = collect(blocks_of(condition, site), lambda block: block[:, order[: _COUNTS[-1]]])
    firsts = {count: kept[:, :count] for count in _COUNTS if count < len(order)}
    for item, scan in scan_arrays(firsts, dataset, probe=RIDGE).items():
        for count in firsts:
            log.add("r2", scan.score(count), item, units=count)


def _plot_units(condition: Condition, site: str, units: Tensor, r2: Tensor, item: str, log: MeasurementLog) -> None:
    """Mean activity on test episodes, in standard deviations, for each bin of the target."""
    dataset = condition.dataset()
    test = dataset.test
    target = dataset.truth[item].encoded
    activity = collect(only(blocks_of(condition, site), test), lambda block: block[:, units])
    activity = ((activity - activity.mean(0)) / activity.std(0)).nan_to_num(0, 0, 0)
    size = _TILES if item == "position" else _STEPS
    bins, member = (target[test] // size).unique(dim=0, return_inverse=True)
    means = rate_maps(activity, member, len(bins))
    visitors = torch.stack([member, episode_numbers(dataset)[test]], 1).unique(dim=0)[:, 0].bincount()
    shown = visitors >= _FEWEST_EPISODES
    again = unit_r2(condition, site, target, test)
    for number, curve in zip(units.tolist(), means[shown].T, strict=True):
        scores = {"tie": r2[number], "test_tie": again[number]}
        log.plot_data("units", item=item, unit=number, size=size, bins=bins[shown] * size, activity=curve, **scores)
