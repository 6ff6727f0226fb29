"""The single neurons whose weights lie closest to a probe's direction, and how well each reads the target alone."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.geometry import unit
from worldprobe.analysis.streaming import Stream, in_order, only
from worldprobe.language.neurons import Neurons
from worldprobe.studies.notes import Notes
from worldprobe.studies.table.questions import Question, ranks

_CLOSEST, _COMMONEST_CLASSES = 5, 8


class _Match(NamedTuple):
    cosine: float
    name: str
    weights: Tensor  # (d,)


def _closest(directions: Tensor, neurons: Iterable[Neurons] | None) -> list[list[_Match]]:
    """For each of `directions` (k, d). With no `neurons`, the site's own units stand in."""
    directions, best = unit(directions), [list[_Match]() for _ in directions]
    others = iter(neurons or ())
    for place, weights in chain([next(others, Neurons("", torch.empty(0)))], others):
        cosines = directions @ unit(weights).T if place else directions
        for matches, row in zip(best, cosines, strict=True):
            for index in row.abs().topk(min(_CLOSEST, len(row))).indices.tolist():
                own = weights[index].clone() if place else (torch.arange(len(row)) == index).float()
                matches.append(_Match(float(row[index]), f"{place}, neuron {index}" if place else f"unit {index}", own))
            matches.sort(key=lambda match: -abs(match.cosine))
            del matches[_CLOSEST:]
    return best


def note_neurons(question: Question, states: Stream, neurons: Iterable[Neurons] | None, notes: Notes) -> None:
    """At the chosen site, whose `states` these are: for the model's direction, and that for shuffled labels."""
    site, conditions = question.best().site, filter(question.has, ("model", "shuffled"))
    probes = {condition: question.readings[condition, "ridge"][site].probe.weights for condition in conditions}
    coding, jackknife = question.coding, question.jackknife
    commonest = question.goal[question.train].sum(dim=0).argsort(descending=True, stable=True)[:_COMMONEST_CLASSES]
    columns = commonest.tolist() if coding.classes else list(range(len(coding.columns)))
    found = iter(_closest(torch.cat([weights.T[columns] for weights in probes.values()]), neurons))
    for condition in probes:
        for column, matches in zip(columns, found, strict=False):
            item = f"{coding.name}: {coding.classes[column]}" if coding.classes else coding.columns[column]
            along = torch.stack([match.weights * (-1 if match.cosine < 0 else 1) for match in matches], dim=1)
            read = in_order(only(states, question.test), len(question.goal), along.__rmatmul__)[question.test]
            for match, alone in zip(matches, read.T, strict=True):
                here = notes.under(condition=condition, source=match.name)
                here.add_value("cosine", match.cosine, int(question.train.sum()), item)
                here.add(
                    "spearman", jackknife.correlation(ranks(alone), ranks(question.goal[question.test, column])), item
                )
