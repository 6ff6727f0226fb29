"""Is the target steerable? It is swapped for another example's at each site, and then in a learned subspace."""

from typing import NamedTuple

import torch

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Context
from worldprobe.core.interchange import Interchange, SwapLosses
from worldprobe.core.log import MeasurementLog
from worldprobe.core.standard.decoding import if_decodable, site_words
from worldprobe.core.standard.erasing import CURVE_CONTROLS
from worldprobe.core.subspace import (
    RANDOM_CONTROLS,
    Subspace,
    SubspaceSearch,
    probe_subspace,
    random_subspaces,
    tested_subspace,
)
from worldprobe.core.task_loss import Loss, TaskLoss, task_loss
from worldprobe.machine.progress import progress

# The share of the way to the donor's outputs beyond a random subspace's, and the lead over a twin's preference.
_SMALLEST_SHARE, _LEAD = 0.1, 0.05


class _Swapped(NamedTuple):
    subspace: Subspace
    full_move: Estimate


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


def _swap_target(context: Context, name: str, loss: TaskLoss, log: MeasurementLog) -> _Swapped | None:
    swaps = Interchange(context.model, name, loss)
    if not swaps.moves_the_loss:
        return None
    _log_curve(swaps, log)
    twin = Interchange(context.controls["untrained"], name, loss) if "untrained" in context.controls else None
    found = tested_subspace(swaps, twin, SubspaceSearch())
    log.under(site=found.site).save(name, found.basis.T)
    for condition, scores in found.scores.items():
        # A twin chooses its own site and rank.
        place = {} if condition == "untrained" else {"site": found.site, "dimensions": found.rank}
        here = log.under(variant="chosen", condition=condition, **place)
        scores.update({metric: here.add(metric, estimate, name) for metric, estimate in scores.items()})
    return _Swapped(found, swaps.full_move)


def swap(context: Context, log: MeasurementLog, function: Loss) -> dict[str, _Swapped | None]:
    loss = task_loss(context, function)
    with torch.no_grad():
        return {name: _swap_target(context, name, loss, log) for name in context._targets}


def steerable(context: Context, target: str) -> Evidence:
    if context.outcome[target] is None:
        return Evidence([], f"a loss that depends on {target}, since otherwise no output can be said to follow it")
    found, full_move = context.outcome[target]
    model, at_random = found.scores["model"], found.scores["random"]["share_followed"]
    finding = (
        f"A swap of rank {found.rank} at {site_words(found.site)} moves the outputs "
        f"{model['share_followed'].value:z.0%} of the way to the donor's, against {at_random.value:z.0%} for the best "
        f"of {RANDOM_CONTROLS} random subspaces"
    )
    contrasts = [Contrast("the best random subspace", model["share_followed"], at_random, _SMALLEST_SHARE)]
    if "untrained" in found.scores:
        ours, theirs = model["donor_preference"], found.scores["untrained"]["donor_preference"]
        contrasts.append(Contrast("the same search on an untrained network", ours, theirs, _LEAD))
        finding += (
            f". They fit the donor better than another example in {ours.value:.0%} of swaps, against "
            f"{theirs.value:.0%} for the same search on an untrained network"
        )
    follows_truth = full_move.bounds(Contrast.tail)[0] > 0
    obstacle = (
        None if follows_truth else f"the unedited outputs are not shown to fit their own {target} better than any"
    )
    return if_decodable(context, target, Evidence(contrasts, finding, found.site, obstacle))
