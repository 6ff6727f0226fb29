"""Scores over all rows, each read by a probe that has not seen it, for a question that the test rows leave open."""

from collections.abc import Iterator

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.seeds import generator_for
from worldprobe.analysis.streaming import in_order, only
from worldprobe.core.dataset import Dataset
from worldprobe.core.scan import Scan
from worldprobe.core.splits import linked
from worldprobe.store.activations import SiteName

# Each further fold is as large as the test rows, and leaves as many rows to validate on as the first split does.
_FURTHER_FOLDS, _VALIDATED_ONE_IN = 3, 5
_FEWEST_CLUSTERS = 80


def _clusters(dataset: Dataset) -> Tensor:
    """A number (n,) that the rows share which no fold may part."""
    return torch.from_numpy(linked([dataset.clusters])).long()


def can_be_folded(scan: Scan) -> bool:
    """A split by time, or one that was given without groups, may keep out a dependence that folds would let in."""
    dataset = scan._task.dataset
    if dataset._time is not None or (dataset._split is not None and not dataset._has_own_groups):
        return False
    # A skill is that on a block which was held out on purpose.
    return scan.target.metric != "skill" and len(_clusters(dataset)[scan._task.used].unique()) >= _FEWEST_CLUSTERS


def _further_folds(dataset: Dataset) -> Iterator[tuple[Tensor, Tensor]]:
    """Masks (n,) of each fold's own rows, and of those that validate its probe."""
    member = _clusters(dataset)
    place = torch.randperm(int(member.max()) + 1, generator=generator_for(dataset.seed, "folds"))[member]
    for fold in range(_FURTHER_FOLDS):
        held_out = ~dataset.test & (place % _FURTHER_FOLDS == fold)
        yield held_out, ~held_out & (place % _VALIDATED_ONE_IN == 0)


def score_over_folds(scan: Scan, site: SiteName) -> Estimate:
    """At `site`. The test rows keep their reading, and each third of the others is read by a probe of its own."""
    return scan._once(lambda: _score_over_folds(scan, site), (score_over_folds, site))


def _score_over_folds(scan: Scan, site: SiteName) -> Estimate:
    dataset = scan._task.dataset
    target = scan.target
    states = scan._fits.activations.stream(site)
    search = scan._fits.search_for(scan._task)
    kept = scan._task.used & ~scan._at(site).left_out
    output = scan._test_output(site)
    for held_out, validation in _further_folds(dataset):
        fitted = kept & ~held_out
        found = search.fit(only(states, fitted), fitted & ~validation, fitted & validation, {0: target.encoded})
        (read,) = in_order(only(states, held_out), len(held_out), [found[0].probe.predict])
        output[held_out] = read[held_out].to(output.dtype)
    scored = scan._task.used if target.classes else kept
    score = target.scores(output, scored, dataset.jackknife_over(scored))[None, target.metric]
    return score.labelled(**scan.score(site).labels, source="all rows, in four folds")
