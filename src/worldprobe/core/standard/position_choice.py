"""The position in a text at which a target is judged: one of the named spans, or where the dataset is read."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from worldprobe.core.context import Condition, Context, data_of
from worldprobe.core.dataset import Dataset
from worldprobe.core.scan import Scan, share_explained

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


def _ends(data: Dataset, position: str) -> np.ndarray:
    """The character (n,) at which the `position` ends in each text, or infinity for the end of the text."""
    ends = data.scanned_spans[position][:, 1] if position in data.scanned_spans else np.full(len(data), -1)
    return np.where(ends == -1, np.inf, ends)


def scan_at(context: Context, condition: Condition, target: str, position: str, probe: str = "ridge") -> Scan:
    """The scan at a `position`. A control of the inputs takes its best among all that the network has seen by then.

    A network that only copies a word to the end of a long text would otherwise seem to go beyond its inputs.
    """
    if condition.role != "inputs":
        return condition.scan(target, probe=probe, step=position)
    model = context.models[-1]
    data = data_of(model, target)
    sees_all = model.subject.looks_ahead(model.scan(target, step=position).site)
    seen = [other for other in data.positions if sees_all or (_ends(data, other) <= _ends(data, position)).any()]
    best = copy.copy(max((condition.scan(target, probe=probe, step=other) for other in seen), key=Scan.merit))
    best.labels = best.labels | {"position": position}
    return best


def position_scores(context: Context, target: str) -> dict[str, PositionScore]:
    model = context.models[-1]
    scores = {}
    for position in data_of(model, target).positions:
        given = [share_explained(scan_at(context, one, target, position)) for one in context.with_role("inputs")]
        scores[position] = PositionScore(share_explained(model.scan(target, step=position)), max([0, *given]))
    return scores


def best_position(scores: Mapping[str, PositionScore], margin: float) -> str:
    """The position that holds most, among those that lead their inputs by the `margin` and about as far as any does.

    A word that states the target must not hide a place where the network has worked it out. If no position leads its
    inputs, all may be chosen. A span that holds about as much as the first position, where the dataset is read anyway,
    comes before it, since the end of a text mostly holds a copy. The first is kept if nothing is held anywhere.
    """
    first = next(iter(scores))
    if max(score.held for score in scores.values()) < _AS_WELL:
        return first
    least_lead = max(margin, max(score.lead for score in scores.values()) - margin)
    leading = [position for position, score in scores.items() if score.lead >= least_lead]
    held = {position: scores[position].held for position in leading or scores}
    # A span with the very same score has the same states, as when a subject does not look at spans.
    spans = [position for position in held if held[position] != scores[first].held]
    best = max(spans, key=held.__getitem__, default=first)
    most = max(held.values())
    return best if held[best] >= max(most - _AS_WELL, 0.9 * most) else first
