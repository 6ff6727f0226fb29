"""The directions of an edit's random controls: ways in which the states really vary, and that hold no target."""

import torch
from torch import Tensor

from worldprobe.core.causal.own_part import means_by
from worldprobe.core.subspace import RANDOM_CONTROLS

# As a share of the states' spread. Less than this is rounding, and no direction in which they vary.
_NEGLIGIBLE = 1e-3


def unread_directions(states: Tensor, readings: Tensor, cell: Tensor, rank: int, generator: torch.Generator) -> Tensor:
    """Draws directions (count, rank, d) from what the `states` (m, d) hold beside the targets' `readings` (m, k).

    They vary among rows of one `cell` (m,), in which the target is about the same. Each set has the size of `rank`
    orthonormal directions. It has fewer of them, or none, where the states vary in fewer.
    """
    centred = states.float() - states.float().mean(dim=0)
    centred = centred - means_by(centred, cell)
    read = readings.cpu().double()
    axes, sizes, _ = torch.linalg.svd(read - means_by(read, cell), full_matrices=False)
    axes = axes[:, sizes > 1e-6 * sizes[:1]].to(centred)
    unread = centred - axes @ (axes.T @ centred)
    negligible = _NEGLIGIBLE * float(states.var(dim=0).sum().sqrt())
    mixtures = (torch.randn(RANDOM_CONTROLS, rank, len(centred), generator=generator).to(unread) @ unread).cpu()
    left, sizes, right = torch.linalg.svd(mixtures, full_matrices=False)
    varies = sizes > negligible * len(centred) ** 0.5
    growth = (min(rank, centred.shape[1]) / varies.sum(dim=1).clamp_min(1)).sqrt()
    return (left * varies[:, None] @ right * growth[:, None, None]).to(states.device)
