"""Is the target steerable? It is swapped for another example's at each site, and then in a learned subspace."""

import torch

from worldprobe.core.claims import Evidence
from worldprobe.core.context import Context
from worldprobe.core.interchange import Interchange, SwapLosses
from worldprobe.core.log import MeasurementLog
from worldprobe.core.standard.decoding import if_decodable
from worldprobe.core.standard.erasing import CURVE_CONTROLS
from worldprobe.core.subspace import (
    Subspace,
    SubspaceSearch,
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


def _swap_target(context: Context, name: str, loss: TaskLoss, log: MeasurementLog) -> Subspace | None:
    swaps = Interchange(context.model, name, loss)
    if not swaps.moves_the_loss:
        return None
    _log_curve(swaps, log)
    found = tested_subspace(swaps, context, SubspaceSearch())
    log.add_subspace(found, name)
    return found


def swap(context: Context, log: MeasurementLog, function: Loss) -> dict[str, Subspace | None]:
    loss = task_loss(context, function)
    with torch.no_grad():
        return {name: _swap_target(context, name, loss, log) for name in context._targets}


def steerable(context: Context, target: str) -> Evidence:
    if context.outcome[target] is None:
        return Evidence([], f"a loss that depends on {target}, since otherwise no output can be said to follow it")
    return if_decodable(context, target, context.outcome[target].evidence())
