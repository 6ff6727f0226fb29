"""Is the target steerable? It is swapped for another example's at each site, and then in a learned subspace.

A swap that the outputs do not follow is made again, in every place from which they could still take the target.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from worldprobe.analysis.seeds import derive_seed
from worldprobe.core.claims import Evidence
from worldprobe.core.context import Context
from worldprobe.core.interchange import Interchange, SwapLosses
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import Site
from worldprobe.core.standard.decoding import if_decodable
from worldprobe.core.standard.erasing import CURVE_CONTROLS
from worldprobe.core.standard.holders import CLEAR, STAGES, Holders, faint_obstacle, site_label
from worldprobe.core.subject import EditMissed
from worldprobe.core.subspace import (
    RANDOM_CONTROLS,
    Subspace,
    SubspaceSearch,
    leading_directions,
    probe_subspace,
    random_subspaces,
    tested_subspace,
)
from worldprobe.core.task_loss import Loss, TaskLoss, task_loss
from worldprobe.machine.progress import progress


def _log_curve(swaps: Interchange, log: MeasurementLog) -> None:
    """In the probe's own subspace, which takes no training."""
    with progress(f"Swapping {swaps.scan.name}", len(swaps.scan.sites)) as advance:
        for site in swaps.scan.sites:
            basis = probe_subspace(swaps, site)
            own, *randoms = swaps.losses(
                "test", site, [basis, *random_subspaces(basis, CURVE_CONTROLS, swaps.data.seed)]
            )
            typical = SwapLosses(*torch.stack([torch.stack(one) for one in randoms]).mean(dim=0))
            for condition, losses in (("model", own), ("random", typical)):
                share = swaps.scores(losses)["share_followed"]
                log.add("share_followed", share, swaps.scan.name, variant="by site", condition=condition, site=site)
            advance(1)


def _bases(holders: Holders, places: Sequence[Site]) -> dict[Site, Tensor]:
    """For each place (d, r): the directions along which its states move with the target."""
    bases = {}
    for place in places:
        states, target = holders.training_rows(place)
        standard = (target - target.mean(dim=0)) / target.std(dim=0).clamp_min(1e-30)
        bases[place] = leading_directions(states.double().T @ standard)
    return bases


def _swapped_together(swaps: Interchange, bases: dict[Site, Tensor], alone: Subspace, log: MeasurementLog) -> Subspace:
    """With the first place's basis. The twin keeps the score of its search, which was free to choose."""
    drawn = [
        random_subspaces(basis, RANDOM_CONTROLS, derive_seed(swaps.data.seed, "further place", number))
        for number, basis in enumerate(bases.values())
    ]
    randoms = [dict(zip(bases, one, strict=True)) for one in zip(*drawn, strict=True)]
    tested = swaps.joint_losses("test", [bases, swaps.best_of(randoms)])
    site, scores = site_label(list(bases)), dict(alone.scores)
    for condition, losses in zip(("model", "random"), tested, strict=True):
        here = log.under(site=site, condition=condition)
        scores[condition] = {name: here.add(name, one, swaps.scan.name) for name, one in swaps.scores(losses).items()}
    return replace(alone, site=site, basis=next(iter(bases.values())), scores=scores)


def _swapped_wherever_held(swaps: Interchange, holders: Holders, alone: Subspace, log: MeasurementLog) -> Evidence:
    """What stands in the place of a swap at one site `alone`, which the outputs do not follow."""
    tried = [Site(alone.site, "read")]
    for variant, least in STAGES.items():
        places = holders.holding(least)
        if places in ([], tried):
            continue
        together = _swapped_together(swaps, _bases(holders, places), alone, log.under(variant=variant))
        if not together._is_unfollowed:
            return together.evidence() if least == CLEAR else replace(alone.evidence(), obstacle=faint_obstacle(places))
        tried = places
    return alone.evidence()


def _swap_target(context: Context, name: str, loss: TaskLoss, log: MeasurementLog) -> Evidence | None:
    swaps = Interchange(context.model, name, loss)
    if not swaps.moves_the_loss:
        return None
    _log_curve(swaps, log)
    found = tested_subspace(swaps, context, SubspaceSearch())
    log.add_subspace(found, name)
    try:
        if found._is_unfollowed:
            return _swapped_wherever_held(swaps, Holders(context, name, loss), found, log)
    except EditMissed as miss:
        return replace(found.evidence(), obstacle=str(miss))
    return found.evidence()


def swap(context: Context, log: MeasurementLog, function: Loss) -> dict[str, Evidence | None]:
    loss = task_loss(context, function)
    with torch.no_grad():
        return {name: _swap_target(context, name, loss, log) for name in context._targets}


def steerable(context: Context, target: str) -> Evidence:
    if context.outcome[target] is None:
        return Evidence([], f"a loss that depends on {target}, since otherwise no output can be said to follow it")
    return if_decodable(context, target, context.outcome[target])
