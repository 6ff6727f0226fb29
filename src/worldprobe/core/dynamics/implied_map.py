"""The map that a network implies: where its read state goes from each place, under each input."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import wilson
from worldprobe.core.dynamics.readings import RouteReadings
from worldprobe.core.dynamics.values import TargetValues, hashes

MOST_PLACES = 200
MOST_INPUTS = 128


class Edge(NamedTuple):
    """From the place `start` under the input `by`, the world goes to `end`, and the reading most often to `read`.

    `state` is "right", "wrong", or "unsettled" where there were too few `visits` or the probe may be at fault.
    """

    start: int
    by: str
    end: int
    read: int | None
    visits: int
    misses: int
    state: str


def _words(values: Tensor) -> str:
    numbers = [f"{number:.3g}" for number in values.double().flatten()[:8].tolist()]
    return numbers[0] if len(numbers) == 1 else f"({', '.join(numbers)}{', ...' if values.numel() > 8 else ''})"


def place_names(values: TargetValues) -> list[str]:
    target = values.target
    rows = values.first_rows
    if target.classes:
        return [str(target.classes[code]) for code in target.codes[rows].tolist()]
    return [_words(one) for one in target.values[rows]]


def place_points(values: TargetValues) -> Tensor | None:
    """The point (places, 2) of each place if the target is a point in a plane or an angle, and otherwise None."""
    points = values.target.encoded[values.first_rows]
    return points if not values.target.classes and points.shape[1] == 2 else None


def implied_edges(routes: Sequence[RouteReadings], inputs: Sequence[list[Tensor]]) -> list[Edge]:
    """The first of the `routes` are the recorded ones. Each has its `inputs`, in parts (n, h, ...).

    There are no edges unless the world is a map, with few places and few inputs.
    """
    values = routes[0].values
    if not routes[0].by_codes or values.target.grid or values.count > MOST_PLACES:
        return []
    names: dict[int, str] = {}
    arrivals: dict[tuple[int, int, int], Counter[int]] = defaultdict(Counter)
    for route, parts in zip(routes, inputs, strict=True):
        truth, read = (codes[..., 0] for codes in route.compared)
        real = route.real[:, 1:]
        given = [part[real] for part in parts]
        keys = hashes(given, int(real.sum()))
        if len(keys.unique()) > MOST_INPUTS:
            return []
        for key in keys.unique().tolist():
            names[key] = ", ".join(_words(part[keys == key][0]) for part in given)
        steps = [truth[:, :-1][real], keys, truth[:, 1:][real], read[:, :-1][real], read[:, 1:][real]]
        for start, key, end, read_start, read_end in torch.stack(steps, dim=1).tolist():
            arrivals[start, key, end].update([read_end] if read_start == start else [])

    truth, read = (codes[routes[0].real][:, 0] for codes in routes[0].compared)
    is_legible = 2 * truth[truth == read].bincount(minlength=values.count) > truth.bincount(minlength=values.count)
    edges = []
    for (start, key, end), counts in sorted(arrivals.items()):
        visits = counts.total()
        usual = max(counts, key=counts.__getitem__, default=None)
        misses = visits - counts[end]
        state = "unsettled"
        if 2 * misses < visits:
            state = "right"
        # An edge into a place that the probe misreads everywhere says nothing about the network.
        elif visits and usual != end and wilson(misses / visits, visits)[0] > 0.5 and is_legible[end]:
            state = "wrong"
        edges.append(Edge(start, names[key], end, usual, visits, misses, state))
    return edges
