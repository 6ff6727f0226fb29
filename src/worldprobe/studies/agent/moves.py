"""The first paper's geometry, on an agent's moves: are opposites opposed, the axes orthogonal, and do two moves add?"""

from itertools import product

import torch
from torch import Tensor

from worldprobe.analysis.geometry import centred, cosine, principal_components, unit
from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.streaming import Stream, only
from worldprobe.studies.agent.study import Study
from worldprobe.studies.agent.targets import MOVES, earlier
from worldprobe.studies.notes import Notes

_NAMES = list(MOVES)
_OPPOSITES = ((0, 1), (2, 3))
_CORNERS = tuple(product((0, 1), (2, 3)))


def run(study: Study, notes: Notes) -> None:
    notes, move = notes.under(variant="history", split="episodes"), study.targets["move"]
    before = move[earlier(study.rows, 1)]
    # A corner is two steps in a row on different axes, in either order.
    corners = torch.stack([move[:, a] * before[:, b] + move[:, b] * before[:, a] for a, b in _CORNERS], 1)
    classes = torch.cat([move, corners], 1)
    for condition in study.conditions:
        site = "pixels" if condition is study.pixels else "deter"
        labellings = {condition.name: ("move", classes)}
        if condition in study.models:
            labellings["shuffled"] = ("shuffled move", classes[study.null_rows(0)])
        for name, (target, members) in labellings.items():
            here = condition.label(notes, site=site, condition=name)
            weights = study.ridge(condition, site)[target].direction()
            _note_axes(weights.double()[None], int(study.split.train.sum()), here.under(source="probe"))
            for source, vectors in _class_means(study, condition.states(site), members).items():
                _note_axes(centred(vectors[:, :4]), int(study.split.test.sum()), here.under(source=source))
                _note_sums(vectors, int(study.split.test.sum()), here.under(source=source))


def _class_means(study: Study, states: Stream, classes: Tensor) -> dict[str, Tensor]:
    """(1 + J, 8, d) on test episodes: the mean state after four moves and four corners, and the mean change in it."""
    sums: dict[str, list[Tensor]] = {"means": [], "changes": []}
    counts = []
    for rows, block in only(states, study.split.test)():
        lengths = study.split.episodes[rows].unique_consecutive(return_counts=True)[1].tolist()
        for members, state in zip(classes[rows].double().split(lengths), block.double().split(lengths), strict=True):
            members, (single, double) = members[2:], (state[2:] - state[1:-1], state[2:] - state[:-2])
            sums["means"].append(members.T @ state[2:])
            sums["changes"].append(torch.cat([members[:, :4].T @ single, members[:, 4:].T @ double]))
            counts.append(members.sum(0))
    kept = Jackknife.over(range(len(counts))).kept
    totals = (kept @ torch.stack(counts)).clamp_min(1)[..., None]
    return {source: torch.tensordot(kept, torch.stack(parts), 1) / totals for source, parts in sums.items()}


def _note_axes(vectors: Tensor, rows: int, notes: Notes) -> None:
    """`vectors` (1 + J, 4, d)."""
    flat = principal_components(unit(vectors), 2)[0]
    notes.exhibit("moves", points=flat[0])
    for space, points in (("raw", vectors), ("pca", flat)):
        for experiment, pairs, sign in (("inverse", _OPPOSITES, -1), ("orthogonal", _CORNERS, 1)):
            for a, b in pairs:
                angle = Estimate(cosine(points[:, a], sign * points[:, b]), rows)
                notes.add("cosine", angle, f"{_NAMES[a]}/{_NAMES[b]}", experiment=experiment, space=space)


def _note_sums(vectors: Tensor, rows: int, notes: Notes) -> None:
    singles, corners = centred(vectors[:, :4]), centred(vectors[:, 4:])
    sums = torch.stack([singles[:, a] + singles[:, b] for a, b in _CORNERS], 1)
    cosines, notes = cosine(corners[:, :, None], sums[:, None]), notes.under(experiment="compose", space="raw")
    for index, (a, b) in enumerate(_CORNERS):
        item, wrong = f"{_NAMES[a]}+{_NAMES[b]}", [other for other in range(len(_CORNERS)) if other != index]
        notes.add("cosine", Estimate(cosines[:, index, index], rows), item)
        notes.add("wrong_cosine", Estimate(cosines[:, index, wrong].amax(1), rows), item)
