"""The single neurons whose weights lie closest to a probe's direction, and how well each reads the target alone."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis import unit
from worldprobe.core.context import Context
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan
from worldprobe.tables.targets import ranks

_CLOSEST, _COMMONEST_CLASSES = 5, 8


class _Match(NamedTuple):
    cosine: float
    name: str
    weights: Tensor  # (d,)


def _closest(directions: Tensor, neurons: Iterator[tuple[str, Tensor]]) -> list[list[_Match]]:
    """For each of `directions` (k, d). With no `neurons`, the site's own units stand in."""
    directions, best = unit(directions), [list[_Match]() for _ in directions]
    for place, weights in chain([next(neurons, ("", torch.empty(0)))], neurons):
        cosines = directions @ unit(weights).T if place else directions
        for matches, row in zip(best, cosines, strict=True):
            for index in row.abs().topk(min(_CLOSEST, len(row))).indices.tolist():
                own = weights[index].clone() if place else (torch.arange(len(row)) == index).float()
                matches.append(_Match(float(row[index]), f"{place}, neuron {index}" if place else f"unit {index}", own))
            matches.sort(key=lambda match: -abs(match.cosine))
            del matches[_CLOSEST:]
    return best


def log_neurons(context: Context, scan: Scan, log: MeasurementLog) -> None:
    """At the scan's chosen site: for the model's direction, and that for shuffled labels."""
    conditions = [context.model, *context.with_role("null")]
    probes = {one.name: one.scan(scan.name).probe(scan.site).weights for one in conditions}
    target = scan.target
    data = context.model.read()
    train = data.train & target.known
    test = data.test & target.known
    commonest = target.encoded[train].sum(dim=0).argsort(descending=True, stable=True)[:_COMMONEST_CLASSES]
    columns = commonest.tolist() if target.classes else list(range(target.encoded.shape[1]))
    directions = torch.cat([weights.T[columns] for weights in probes.values()]).float()
    # A head's states are narrower than the stream that the neurons read, so there its own units stand in.
    neurons = (one for one in context.model.subject.neurons() if one[1].shape[1] == directions.shape[1])
    found = iter(_closest(directions, neurons))
    jackknife = data.jackknife_over(test)
    states = data.take(test).states(scan.site)
    for condition in probes:
        for column, matches in zip(columns, found, strict=False):
            item = f"{scan.name}: {target.classes[column]}" if target.classes else target.encoder.columns[column]
            for match in matches:
                alone = states @ match.weights * (-1 if match.cosine < 0 else 1)
                here = log.under(condition=condition, source=match.name)
                here.add_value("cosine", match.cosine, int(train.sum()), item)
                here.add("spearman", jackknife.correlation(ranks(alone), ranks(target.encoded[test, column])), item)
