"""Is the target lawful? Its reading must move by the world's rule, also where the recorded routes do not test that.

The frozen probe has errors of its own. The recorded routes show how large those are, and so are the positive control.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.dynamics.detours import LONGEST_ROUTE, Detours
from worldprobe.core.dynamics.histories import NO_ROW, DrivableHistories, Histories, SplicedRows, Unsuited
from worldprobe.core.dynamics.implied_map import Edge, implied_edges, place_names, place_points
from worldprobe.core.dynamics.readings import RouteReadings
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import output_on_test_rows
from worldprobe.core.sites import site_words
from worldprobe.errors import listed
from worldprobe.store.activations import SiteName

LEAST_FOLLOWED = 0.9
# A reading must do this much worse than on recorded steps, before its probe cannot be blamed.
_CLEARLY_WORSE = 0.1
_EDGE_WORDS = {"right": "mostly read rightly", "wrong": "shown to be wrong", "unsettled": "not settled"}


def _recorded(histories: Histories, target: str, starts: Tensor, length: int, by_codes: bool) -> RouteReadings:
    """The routes that the data itself takes from the test rows `starts` (n,)."""
    site = histories.site_of(target)
    values = histories.values[target]
    rows = histories.following(starts, length)
    read = output_on_test_rows(histories.model.scan(target), site)
    jackknife = histories.jackknife(starts)
    return RouteReadings(values, values.target.encoded[rows], read[rows], rows != NO_ROW, jackknife, by_codes)


def _driven(histories: DrivableHistories, detours: Detours, target: str, recorded: RouteReadings) -> RouteReadings:
    site = histories.site_of(target)
    probe = histories.model.scan(target).probe(site)
    parts = []
    for batch in histories.batches(len(detours.starts)):
        inputs = {name: part[batch] for name, part in detours.inputs.items()}
        parts.append(probe.predict(histories.read_routes(detours.starts[batch], inputs, detours.is_real[batch], site)))
    truth = recorded.values.encoded(detours.truth[target].flatten(0, 1)).unflatten(0, detours.is_real.shape)
    read = torch.zeros(truth.shape).index_put((detours.is_real,), torch.cat(parts).float())
    return replace(recorded, truth=truth, read=read, real=detours.is_real)


def _shares(
    tested: RouteReadings, recorded: RouteReadings, variant: str, target: str, site: SiteName, log: MeasurementLog
) -> tuple[Estimate, Estimate]:
    """The share of the rule that each follows. Their curves go into the `log`, beside a reading that never moves."""
    routes = {variant: tested, "recorded": recorded}
    shares = {name: one.share_followed(from_the_start=variant == "imagined") for name, one in routes.items()}
    if not all(math.isfinite(share.value) for share in shares.values()):
        raise Unsuited(f"routes on which {target} changes, from steps at which it is read rightly")
    log = log.under(condition="model", site=site)
    curves = {name: one.scores_by_step() for name, one in routes.items()}
    for name, curve in (curves | {"nothing moves": tested.scores_by_step(is_frozen=True)}).items():
        for horizon, score in curve.items():
            log.add("route_accuracy" if tested.by_codes else "route_r2", score, target, variant=name, horizon=horizon)
    own, usual = (log.add("rule_followed", share, target, variant=name) for name, share in shares.items())
    return own, usual


def _evidence(
    own: Estimate, usual: Estimate, there: float, edges: Sequence[Edge], finding: str, site: SiteName
) -> Evidence:
    """`own` is the share that is followed on the routes under test, and `usual` that on the recorded ones.

    `there` is the share on the recorded steps that end where the tested ones do.
    """
    contrasts = [
        Contrast("a frozen reading on the tested routes", own, 0, LEAST_FOLLOWED),
        Contrast("a frozen reading on recorded routes", usual, 0, LEAST_FOLLOWED),
    ]
    tested, control = (contrast.verdict for contrast in contrasts)
    wrong = [edge for edge in edges if edge.state == "wrong"]
    are_edges_at_fault = 2 * sum(edge.misses for edge in wrong) > sum(edge.misses for edge in edges)
    margin = 0 if usual.value >= LEAST_FOLLOWED else _CLEARLY_WORSE
    is_worse = control == "supported" or (usual - own).bounds(Contrast.tail)[0] > margin
    obstacle = None
    if "not supported" in (tested, control) and not are_edges_at_fault:
        if tested != "not supported" or not is_worse:
            obstacle = "the probe may be at fault, since it is not shown to do much better on the recorded routes"
        elif there - own.value < _CLEARLY_WORSE:
            obstacle = f"the probe may be at fault, since it follows only {there:z.1%} on recorded steps to like places"
    elif wrong and tested == control == "supported":
        obstacle = "a map with a wrong edge does not wholly keep the rule"
    return Evidence(contrasts, finding, site, obstacle, quoted={"the model, on recorded routes": usual})


def _map_words(edges: Sequence[Edge]) -> str:
    counts = Counter(edge.state for edge in edges)
    parts = (f"{counts[state]:,} {words}" for state, words in _EDGE_WORDS.items() if counts[state])
    return f"Its map has {len(edges):,} edges: {listed(parts)}"


def on_detours(histories: DrivableHistories, detours: Detours, target: str, log: MeasurementLog) -> Evidence:
    values = histories.values[target]
    site = histories.site_of(target)
    recorded = _recorded(histories, target, detours.starts, LONGEST_ROUTE, values.is_discrete)
    driven = _driven(histories, detours, target, recorded)
    own, usual = _shares(driven, recorded, "detours", target, site, log)
    counted = " that set out from a right reading" if driven.by_codes else ""
    finding = (
        f"Detours favour moves that the data seldom makes. On {own.rows:,} of their steps{counted}, the reading at "
        f"{site_words(site)} follows {own.value:z.1%} of the world's movement, and on recorded routes "
        f"{usual.value:z.1%}"
    )
    edges = _edges(histories, detours, target, driven) if values.are_few else []
    if edges:
        places = {"names": place_names(values), "points": place_points(values)}
        log.plot_data("maps", target=target, edges=[list(edge) for edge in edges], **places)
        finding = f"{finding}. {_map_words(edges)}"
    return _evidence(own, usual, recorded.share_where(driven), edges, finding, site)


def _edges(histories: DrivableHistories, detours: Detours, target: str, driven: RouteReadings) -> list[Edge]:
    """The edges of the network's map, from the detours and from each recorded test move once."""
    moves = histories.moves[histories.data.test[histories.moves[:, 0]]]
    recorded = _recorded(histories, target, moves[:, 0], 1, by_codes=True)
    steps = histories.step[detours.starts, None] + torch.arange(1, 1 + LONGEST_ROUTE)
    given = replace(histories.inputs, tensors=detours.inputs).at(
        torch.arange(len(steps))[:, None], steps.where(detours.is_real[:, 1:], 0)
    )
    return implied_edges([recorded, driven], [histories.inputs_into(moves[:, 1:]), list(given.values())])


def in_imagination(histories: Histories, starts: Tensor, target: str, log: MeasurementLog) -> Evidence:
    """The evidence for a latent world model, whose `histories` go on in open loop.

    The recorded truth stands in for the rule.
    """
    site = histories.site_of(target)
    is_class = bool(histories.values[target].target.classes)
    recorded = _recorded(histories, target, starts, histories.horizon, is_class)
    imagined = replace(recorded, read=histories.readings(SplicedRows(starts, starts), target))
    own, usual = _shares(imagined, recorded, "imagined", target, site, log.under(**histories.model.labels))
    finding = (
        f"In {len(starts):,} rollouts of {histories.horizon} steps with no frames, the reading at {site_words(site)} "
        f"follows {own.value:z.1%} of the true change, and with the real frames {usual.value:z.1%}"
    )
    return _evidence(own, usual, usual.value, [], finding, site)
