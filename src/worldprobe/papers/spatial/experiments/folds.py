"""Cross-validation over the objects, for a preset whose own split leaves too few of them to test on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.papers.spatial.experiments.conditions import SpatialContext, remembered


@remembered
def _folds(context: SpatialContext) -> list[SpatialContext]:
    return context.shared.folds(context.model.subject)


def _mean(terms: Sequence[Any]) -> Any:
    """Returns the mean of estimates from different objects. Each replicate leaves one object out of its own fold."""
    if not isinstance(terms[0], Estimate):
        return sum(terms) / len(terms)
    value = torch.stack([one.replicates[:1] for one in terms]).mean(dim=0)
    moves = [(one.replicates[1:] - one.value) / len(terms) for one in terms]
    resolution = terms[0].resolution / len(terms)
    replicates = torch.cat([value, value + torch.cat(moves)])
    return Estimate(replicates, sum(one.rows for one in terms), terms[0].is_rate, resolution=resolution)


def _pooled(contrasts: Sequence[Contrast]) -> Contrast:
    """Where one fold needed more twins than the other, it is the closer call, and stands for both."""
    if len({len(one.draws) for one in contrasts}) > 1:
        return max(contrasts, key=lambda one: len(one.draws))
    return replace(
        contrasts[0],
        score=_mean([one.score for one in contrasts]),
        control=_mean([one.control for one in contrasts]),
        draws=[_mean(draws) for draws in zip(*(one.draws for one in contrasts), strict=True)],
        obstacle=next((one.obstacle for one in contrasts if one.obstacle), None),
    )


def _numbers_of(half: str, evidence: Evidence) -> dict[str, Any]:
    """Returns all the numbers that a half's finding may quote, each labelled with the name of that `half`."""
    numbers = dict(evidence.quoted)
    for contrast in [*evidence.contrasts, *evidence.presumes]:
        numbers[f"the model, against {contrast.comparator}"] = contrast.score
        if isinstance(contrast.control, Estimate):
            numbers[contrast.comparator] = contrast.control
    return {
        f"{half}: {name}": one.labelled(fold=half) if isinstance(one, Estimate) and one.labels else one
        for name, one in numbers.items()
    }


def cross_validated(evidence: Callable[[SpatialContext], Evidence], context: SpatialContext) -> Evidence:
    """Each half of the objects is tested once, with probes, layers and strengths that the other half has chosen."""
    one, other = map(evidence, _folds(context))
    return replace(
        one,
        contrasts=[_pooled(both) for both in zip(one.contrasts, other.contrasts, strict=True)],
        finding=f"Each half of the objects was tested in turn. First half: {one.finding}. Second half: {other.finding}",
        obstacle=one.obstacle or other.obstacle,
        presumes=[_pooled(both) for both in zip(one.presumes, other.presumes, strict=True)],
        positive_control=f"in the first half {one.positive_control}, and in the second {other.positive_control}",
        quoted=_numbers_of("first half", one) | _numbers_of("second half", other),
    )
