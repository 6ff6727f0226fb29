"""Single units: which are tied to position and time, what they respond to, and how few of them suffice."""

import torch
from torch import Tensor

from worldprobe.analysis.streaming import Moments, Stream, collect, only
from worldprobe.dreamer.distributions import stream
from worldprobe.studies.agent.study import MAIN, Study, read_by_ridge
from worldprobe.studies.notes import Notes

_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_DRAWN = 6
_TILES, _STEPS = 4, 10  # to a bin
_FEWEST_EPISODES = 2  # in a bin that is drawn


def ties(states: Stream, target: Tensor, chosen: Tensor) -> Tensor:
    """(d,): the share of each unit's variance on the `chosen` rows that is linear in `target` (n, k)."""
    moments = Moments.of(only(states, chosen), target)
    spread = torch.atleast_2d(target[chosen].double().T.cov(correction=0))
    explained = (moments.covariance @ torch.linalg.pinv(spread) * moments.covariance).sum(1)
    return (explained / moments.variance).where(moments.varies, 0)


def run(study: Study, notes: Notes) -> None:
    for condition, site, here in study.each_site(notes.under(split="episodes"), [*study.models, study.untrained]):
        states = condition.states(site)
        for item in MAIN:
            tie = ties(states, study.targets[item], study.split.train)
            ranked = tie.argsort(descending=True, stable=True)
            here.keep(f"{item} ties", tie)
            _note_curve(study, states, ranked, item, here.under(variant="ranked"))
            here.add("r2", study.ridge(condition, site)[item].r2(), item, variant="ranked", units=len(tie))
            if condition in study.models:
                drawn = torch.randperm(len(tie), generator=stream(study.seed, "units"))
                _note_curve(study, states, drawn, item, here.under(variant="ranked", condition="random"))
                _exhibit_units(study, states, ranked[:_DRAWN], tie, item, here)


def _note_curve(study: Study, states: Stream, order: Tensor, item: str, notes: Notes) -> None:
    kept, rows = collect(states, lambda block: block[:, order[: _COUNTS[-1]]]), torch.arange(len(study.rows))
    for count in (count for count in _COUNTS if count < len(order)):
        block = [(rows, kept[:, :count])]
        reading = read_by_ridge(block.copy, {item: study.targets[item]}, study.split)[item]
        notes.add("r2", reading.r2(), item, units=count)


def _exhibit_units(study: Study, states: Stream, units: Tensor, tie: Tensor, item: str, notes: Notes) -> None:
    """Mean activity on test episodes, in standard deviations, for each bin of the target."""
    test = study.split.test
    activity = collect(only(states, test), lambda block: block[:, units])
    activity = ((activity - activity.mean(0)) / activity.std(0)).nan_to_num(0, 0, 0)
    size = _TILES if item == "position" else _STEPS
    bins, member = (study.targets[item][test] // size).unique(dim=0, return_inverse=True)
    means = activity.new_zeros(len(bins), len(units)).index_add_(0, member, activity) / member.bincount()[:, None]
    visitors = torch.stack([member, study.split.episodes[test]], 1).unique(dim=0)[:, 0].bincount()
    shown, again = visitors >= _FEWEST_EPISODES, ties(states, study.targets[item], test)
    for unit, curve in zip(units.tolist(), means[shown].T, strict=True):
        scores = {"tie": tie[unit], "test_tie": again[unit]}
        notes.exhibit("units", item=item, unit=unit, size=size, bins=bins[shown] * size, activity=curve, **scores)
