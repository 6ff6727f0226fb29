"""The single neurons whose weights lie closest to a probe's direction, and how well each reads the target alone."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis import unit
from worldprobe.core.context import Context
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan
from worldprobe.tables.targets import ranks

_CLOSEST = 5
_COMMONEST_CLASSES = 8


class _Match(NamedTuple):
    cosine: float
    name: str
    weights: Tensor  # (d,)


def _largest(cosines: Tensor) -> list[int]:
    return cosines.abs().topk(min(_CLOSEST, len(cosines))).indices.tolist()


def _closest_units(direction: Tensor) -> list[_Match]:
    """The cosine of a unit of the site with the `direction` (d,), which has length 1, is its weight in that."""
    units = torch.arange(len(direction))
    return [_Match(float(direction[at]), f"unit {at}", (units == at).float()) for at in _largest(direction)]


def _closest(directions: Tensor, neurons: Iterable[tuple[str, Tensor]]) -> list[list[_Match]]:
    """Returns the closest `neurons` to each of the `directions` (k, d), or the site's own units if there are none."""
    directions = unit(directions)
    best = [list[_Match]() for _ in directions]
    for place, weights in neurons:
        for matches, cosines in zip(best, directions @ unit(weights).T, strict=True):
            matches += [
                _Match(float(cosines[at]), f"{place}, neuron {at}", weights[at].clone()) for at in _largest(cosines)
            ]
            matches.sort(key=lambda match: -abs(match.cosine))
            del matches[_CLOSEST:]
    return [matches or _closest_units(direction) for matches, direction in zip(best, directions, strict=True)]


def log_neurons(context: Context, scan: Scan, log: MeasurementLog) -> None:
    """Logs the neurons closest to the probe's direction at the chosen site, and to that for shuffled labels."""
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
