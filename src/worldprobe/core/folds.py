"""Scores over all rows, each read by a probe that has not seen it, for a question that the test rows leave open."""

from collections.abc import Iterator

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.dataset import Dataset, grouping_of
from worldprobe.core.scan import (
    Scan,
    fit_and_read,
    fit_at,
    once_for_a_scan,
    output_on_test_rows,
    search_of,
    states_at,
    suited_to,
    task_of,
)
from worldprobe.core.splits import linked
from worldprobe.store.activations import SiteName

# Each further fold is as large as the test rows, and leaves as many rows to validate on as the first split does.
_FURTHER_FOLDS = 3
_VALIDATED_ONE_IN = 5
_FEWEST_CLUSTERS = 80


def _clusters(dataset: Dataset) -> Tensor:
    """A number (n,) that the rows share which no fold may part."""
    return torch.from_numpy(linked([dataset.clusters])).long()


def can_be_folded(scan: Scan) -> bool:
    """A split by time, or one that was given without groups, may keep out a dependence that folds would let in."""
    dataset = task_of(scan).dataset
    given = grouping_of(dataset)
    if given.time is not None or (given.split is not None and not given.has_own_groups):
        return False
    # A skill is that on a block which was held out on purpose.
    return scan.target.metric != "skill" and len(_clusters(dataset)[task_of(scan).used].unique()) >= _FEWEST_CLUSTERS


def _further_folds(dataset: Dataset) -> Iterator[tuple[Tensor, Tensor]]:
    """Masks (n,) of each fold's own rows, and of those that validate its probe."""
    member = _clusters(dataset)
    place = torch.randperm(int(member.max()) + 1, generator=generator_for(dataset.seed, "folds"))[member]
    for fold in range(_FURTHER_FOLDS):
        held_out = ~dataset.test & (place % _FURTHER_FOLDS == fold)
        yield held_out, ~held_out & (place % _VALIDATED_ONE_IN == 0)


@once_for_a_scan
def score_over_folds(scan: Scan, site: SiteName) -> Estimate:
    """The score at `site` on all rows. The test rows keep their reading, and each third of the others gets a probe."""
    task = task_of(scan)
    target = scan.target
    states = states_at(scan, site)
    search = suited_to(search_of(scan), target)
    kept = fit_at(scan, site).kept
    output = output_on_test_rows(scan, site)
    for held_out, validation in _further_folds(task.dataset):
        fitted = kept & ~held_out
        (read,) = fit_and_read(search, states, [target.encoded], fitted & ~validation, fitted & validation, held_out)
        output[held_out] = read[held_out].to(output.dtype)
    scored = task.used if target.classes else kept
    score = target.scores(output, scored, task.dataset.jackknife_over(scored))[None, target.metric]
    return score.labelled(**scan.score(site).labels, source="all rows, in four folds")
