"""Ridge at many penalties, by whichever solver suits the size of the problem."""

import torch
from torch import Tensor

from worldprobe.analysis.band import solve_shifted
from worldprobe.analysis.spectrum import apply, gram
from worldprobe.analysis.streaming import Moments, Stream

_HELD_NUMBERS = 2**26


def ridge_path(rows: Stream, moments: Moments, Y: Tensor, alphas: Tensor) -> Tensor:
    """Float64 weights (a, d, k) for `alphas` (a,). `Y` (n, k) has a row for every row number, and `moments` are theirs.

    Fewer rows than columns are held in memory, if they fit, and solved through their kernel. Otherwise they stream
    into a Gram matrix, so that memory grows with their width and not with their number.
    """
    width = len(moments.mean)
    if not moments.varies.any():
        return alphas.new_zeros(len(alphas), *moments.covariance.shape)
    if moments.count < width and moments.count * width <= _HELD_NUMBERS:
        numbers, states = (torch.cat(part) for part in zip(*rows(), strict=True))
        centred = states - moments.mean
        return apply(centred.T, solve_shifted(_mirrored(gram(centred.T)), Y[numbers] - moments.target_mean, alphas))
    product = alphas.new_zeros(width, width)
    for _, block in rows():
        gram(block - moments.mean, onto=product)
    return solve_shifted(_mirrored(product), moments.covariance * moments.count, alphas)


def _mirrored(lower: Tensor) -> Tensor:
    return lower.tril_().add_(lower.tril(-1).T)
