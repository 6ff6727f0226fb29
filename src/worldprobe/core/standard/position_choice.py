"""The position in a text at which a target is judged: one of the named spans, or where the dataset is read."""

from collections.abc import Mapping
from typing import NamedTuple

from worldprobe.core.context import Context

_AS_WELL = 0.05


class PositionScore(NamedTuple):
    """The shares of the validation rows that are explained by the network's states there, and by its inputs so far."""

    held: float
    given: float

    @property
    def lead(self) -> float:
        return self.held - self.given

    @property
    def is_given_away(self) -> bool:
        return self.given > _AS_WELL and self.lead < _AS_WELL


def position_scores(context: Context, target: str) -> dict[str, PositionScore]:
    model, scores = context.models[-1], {}
    for position in model.dataset(context._dataset_of(target)).positions:
        given = [one.scan(target, step=position)._share_explained() for one in context.with_role("inputs")]
        scores[position] = PositionScore(model.scan(target, step=position)._share_explained(), max([0, *given]))
    return scores


def best_position(scores: Mapping[str, PositionScore], margin: float) -> str:
    """The one that holds most, among those that lead their inputs by the `margin` and about as far as any does.

    A word that states the target must not hide a place where the network has worked it out. If no position leads its
    inputs, it is the one that holds most. If none holds anything, it is the first, where the dataset is read anyway.
    """
    if max(score.held for score in scores.values()) < _AS_WELL:
        return next(iter(scores))
    least_lead = max(margin, max(score.lead for score in scores.values()) - margin)
    leading = [position for position, score in scores.items() if score.lead >= least_lead]
    return max(leading or scores, key=lambda position: scores[position].held)
