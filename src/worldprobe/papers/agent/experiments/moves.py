"""The first paper's geometry, on an agent's moves: are opposites opposed, the axes orthogonal, and do two moves add?"""

from itertools import product

import torch
from torch import Tensor

from worldprobe.analysis import Jackknife, centred, cosine, only, principal_components, unit
from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.context import Condition
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.agent.experiments.conditions import (
    AgentContext,
    blocks_of,
    episode_numbers,
    null_rows,
    null_scan,
    truth,
)
from worldprobe.papers.agent.targets import MOVES, earlier

_NAMES = list(MOVES)
_OPPOSITES = ((0, 1), (2, 3))
_CORNERS = tuple(product((0, 1), (2, 3)))


def run(context: AgentContext, log: MeasurementLog) -> None:
    log = log.under(variant="history", split="episodes")
    dataset = context.model.dataset()
    move = truth(context, "move")
    before = move[earlier(dataset.rows, 1)]
    # A corner is two steps in a row on different axes, in either order.
    corners = torch.stack([move[:, a] * before[:, b] + move[:, b] * before[:, a] for a, b in _CORNERS], 1)
    classes = torch.cat([move, corners], 1)
    for condition in context.conditions:
        site = "pixels" if condition.role == "inputs" else "deter"
        labellings = {condition.name: (condition.scan("move"), classes)}
        if condition in context.models:
            labellings["shuffled"] = (null_scan(condition, "move"), classes[null_rows(dataset, context.seed, 0)])
        for name, (scan, members) in labellings.items():
            here = log.under(**condition.labels | {"condition": name}, site=site)
            _log_axes(scan.probe(site).weights.T.double()[None], int(dataset.train.sum()), here.under(source="probe"))
            for source, vectors in _class_means(condition, site, members).items():
                _log_axes(centred(vectors[:, :4]), int(dataset.test.sum()), here.under(source=source))
                _log_sums(vectors, int(dataset.test.sum()), here.under(source=source))


def _class_means(condition: Condition, site: str, classes: Tensor) -> dict[str, Tensor]:
    """Returns the mean state after each of four moves and four corners, and the mean change in the state.

    Both are on the test episodes, with shape (1 + J, 8, d) for J replicates of the jackknife.
    """
    sums: dict[str, list[Tensor]] = {"means": [], "changes": []}
    counts = []
    episodes = episode_numbers(condition.dataset())
    for rows, block in only(blocks_of(condition, site), condition.dataset().test)():
        lengths = episodes[rows].unique_consecutive(return_counts=True)[1].tolist()
        for members, state in zip(classes[rows].double().split(lengths), block.double().split(lengths), strict=True):
            members = members[2:]
            single = state[2:] - state[1:-1]
            double = state[2:] - state[:-2]
            sums["means"].append(members.T @ state[2:])
            sums["changes"].append(torch.cat([members[:, :4].T @ single, members[:, 4:].T @ double]))
            counts.append(members.sum(0))
    kept = Jackknife.over(range(len(counts))).kept
    totals = (kept @ torch.stack(counts)).clamp_min(1)[..., None]
    return {source: torch.tensordot(kept, torch.stack(parts), 1) / totals for source, parts in sums.items()}


def _log_axes(vectors: Tensor, rows: int, log: MeasurementLog) -> None:
    """Logs the cosines among the four moves' `vectors` (1 + J, 4, d), where J counts the jackknife's replicates."""
    flat = principal_components(unit(vectors), 2)[0]
    log.plot_data("moves", points=flat[0])
    for space, points in (("raw", vectors), ("pca", flat)):
        for experiment, pairs, sign in (("inverse", _OPPOSITES, -1), ("orthogonal", _CORNERS, 1)):
            for a, b in pairs:
                angle = Estimate(cosine(points[:, a], sign * points[:, b]), rows)
                log.add("cosine", angle, f"{_NAMES[a]}/{_NAMES[b]}", experiment=experiment, space=space)


def _log_sums(vectors: Tensor, rows: int, log: MeasurementLog) -> None:
    singles = centred(vectors[:, :4])
    corners = centred(vectors[:, 4:])
    sums = torch.stack([singles[:, a] + singles[:, b] for a, b in _CORNERS], 1)
    cosines = cosine(corners[:, :, None], sums[:, None])
    log = log.under(experiment="compose", space="raw")
    for index, (a, b) in enumerate(_CORNERS):
        item = f"{_NAMES[a]}+{_NAMES[b]}"
        wrong = [other for other in range(len(_CORNERS)) if other != index]
        log.add("cosine", Estimate(cosines[:, index, index], rows), item)
        log.add("wrong_cosine", Estimate(cosines[:, index, wrong].amax(1), rows), item)
