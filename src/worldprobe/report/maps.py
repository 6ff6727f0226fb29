"""The map that a network implies, beside the true one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.csgraph import shortest_path

from worldprobe.report import planes
from worldprobe.report.blocks import View
from worldprobe.report.charts import Plot, figure, trace
from worldprobe.report.facets import word_table
from worldprobe.report.rows import Record
from worldprobe.report.styles import BLUE, GREY, INK, RED, SLATE, Series

_TRUE = Series("Mostly right", SLATE, "triangle-right")
_MISSED = Series("A true edge that it misses", BLUE, "triangle-right")
_WRONG = Series("Where it goes instead", RED, "triangle-right")
_UNSETTLED = Series("Not settled", GREY, "triangle-right-open", "dot")
_STATES = {"right": _TRUE, "unsettled": _UNSETTLED, "wrong": _MISSED}
_PLACE = Series("A place", INK, "circle")
_ROUNDS = 200
_MOST_NAMED = 36
_LONGEST_NAME = 4
# As shares of a typical edge: the gap at an arrow's ends, how far it keeps to its right, and the length of its head.
_GAP = 0.22
_ASIDE = 0.055
_HEAD = 0.12


class _StoredEdge(NamedTuple):
    """One move of the map, with its fields in the order in which a run stores them."""

    start: int
    by: str
    end: int
    read: int | None
    visits: int
    misses: int
    state: str

    @property
    def rightly_stays(self) -> bool:
        return self.start == self.end == self.read


def laid_out(count: int, links: Sequence[tuple[int, int]]) -> np.ndarray:
    """Returns points (count, 2) whose distances are like the lengths of the shortest paths along the `links`.

    It starts from classical scaling, and then lowers the sum over pairs of (distance - path)² / path² by stress
    majorisation.
    """
    adjacent = np.zeros((count, count))
    adjacent[tuple(np.transpose(links))] = 1
    apart = shortest_path(adjacent, directed=False)
    apart[np.isinf(apart)] = apart[np.isfinite(apart)].max() + 1
    centring = np.eye(count) - 1 / count
    sizes, axes = np.linalg.eigh(-centring @ apart**2 @ centring / 2)
    # Places that are alike would start at one point, and never part.
    points = axes[:, -2:] * np.sqrt(sizes[-2:].clip(0)) + np.random.default_rng(0).normal(0, 0.01, (count, 2))
    weights = (1 - np.eye(count)) / np.maximum(apart, 1) ** 2
    inverse = np.linalg.pinv(np.diag(weights.sum(axis=1)) - weights)
    for _ in range(_ROUNDS):
        pulls = weights * apart / np.maximum(np.linalg.norm(points[:, None] - points, axis=2), 1e-9)
        points = inverse @ (np.diag(pulls.sum(axis=1)) - pulls) @ points
    # It is turned so that most links run along the page, and mirrored so that the places read as text does.
    plane = points @ [1, 1j]
    plane = plane * np.exp(-1j * np.angle(sum((plane[end] - plane[start]) ** 4 for start, end in links)) / 4)
    mirrorings = [mirrored * 1j**turns for mirrored in (plane, plane.conj()) for turns in range(4)]
    plane = max(mirrorings, key=lambda one: np.arange(count) @ (one.real - 2 * one.imag))
    return np.stack([plane.real, plane.imag], axis=1)


def _arrows(series: Series, points: np.ndarray, links: Sequence[tuple[int, int]], unit: float) -> dict[str, Any]:
    """Returns the arrows as one trace, with gaps between its lines. A link from a place to itself is a small loop."""
    plane = points @ [1, 1j]
    path = []
    for start, end in links:
        if start == end:
            path += [*(plane[start] + _HEAD * unit * (1 - 1j + np.exp(2j * np.pi * np.linspace(0, 1, 13)))), np.nan]
            continue
        along = unit * np.exp(1j * np.angle(plane[end] - plane[start]))
        tail = plane[start] + along * (_GAP - 1j * _ASIDE)
        tip = plane[end] - along * (_GAP + 1j * _ASIDE)
        path += [tail, tip, np.nan, tip - _HEAD * along * (1 + 0.45j), tip, tip - _HEAD * along * (1 - 0.45j), np.nan]
    x, y = ([None if np.isnan(at) else round(float(part(at)), 3) for at in path] for part in (np.real, np.imag))
    line = {"color": series.colour, "dash": series.dash, "width": 2.2 if series in (_MISSED, _WRONG) else 1.1}
    return trace(series, mode="lines", x=x, y=y, line=line, hoverinfo="skip")


def _map(title: str, points: np.ndarray, names: Sequence[str], arrows: Sequence[dict[str, Any]]) -> Plot:
    places = planes.cloud(_PLACE, points.round(3).tolist(), 5, opacity=1, hovertext=list(names))
    if len(names) <= _MOST_NAMED and max(map(len, names)) <= _LONGEST_NAME:
        label = {"text": list(names), "textposition": "top left", "textfont": {"size": 9, "color": INK}}
        places |= label | {"mode": "markers+text"}
    plot = planes.plane(title, [*arrows, places], planes.reach(points.tolist()))
    return plot | {axis: plot[axis] | {"zeroline": False} for axis in ("xaxis", "yaxis")}


def map_view(record: Record) -> View:
    """Draws one record of the exhibit "maps". A move that rightly stays in its place is not drawn.

    The network's map has only what was read, so that it cannot look like the true one for want of evidence.
    """
    names = record["names"]
    every = [_StoredEdge(*edge) for edge in record["edges"]]
    by_series = {series: [edge for edge in every if edge.state == state] for state, series in _STATES.items()}
    wrong = by_series[_MISSED]
    if not (links := [(edge.start, edge.end) for edge in every if edge.start != edge.end]):
        return View()
    points = np.array(record["points"], dtype=float) if record["points"] else laid_out(len(names), links)
    points -= (points.max(axis=0) + points.min(axis=0)) / 2
    points /= np.abs(points).max()
    unit = min(0.6, float(np.median([np.linalg.norm(points[end] - points[start]) for start, end in links])))

    true_arrows = []
    read_arrows = []
    for series, edges in by_series.items():
        true = {(edge.start, edge.end) for edge in edges if edge.start != edge.end or series is _MISSED}
        read = {(edge.start, edge.read) for edge in edges if edge.read is not None and not edge.rightly_stays}
        true_arrows.append(_arrows(series, points, sorted(true), unit))
        read_arrows.append(_arrows(_WRONG if series is _MISSED else series, points, sorted(read), unit))
    plots = [_map("The true map", points, names, true_arrows), _map("The network's map", points, names, read_arrows)]
    key = [_TRUE, *([_MISSED, _WRONG] if wrong else []), *([_UNSETTLED] if by_series[_UNSETTLED] else [])]
    lines = [
        [names[edge.start], edge.by, names[edge.end], names[edge.read or 0], f"{edge.misses} of {edge.visits}"]
        for edge in wrong
    ]
    table = word_table("The wrong edges", ["From", "Input", "Leads to", "Is read as", "Visits that miss"], lines)
    note = "" if record["points"] else "The places are laid out by the true edges alone."
    return View(figure(plots, key, 260, 2), [table] if wrong else [], note)
