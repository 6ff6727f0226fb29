"""Exact held-out errors of ridge at many penalties, without refitting.

A ridge fit's residuals are M @ Y, where M is the identity less the hat matrix. Had the rows g been left out, their
residuals would be solve(M[g, g], (M @ Y)[g]), the refitted intercept included.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from worldprobe.analysis.spectrum import Spectrum

_BATCH_ENTRIES = 2**22


def held_out_errors(spectrum: Spectrum, Y: Tensor, alphas: Tensor, groups: Sequence[list[int]] | None) -> Tensor:
    """Returns the mean squared error (a,) at each penalty, for centred `Y` (n, k).

    `groups` lists each group's rows, and groups count equally.
    """
    n = len(Y)
    values = spectrum.values
    # Least squares is the limit of a small penalty. At 0 itself, a row that is fitted exactly would give 0 / 0.
    alphas = alphas.where(alphas > 0, 1e-6 * values[values > 0].min())[:, None]
    basis = spectrum.left_vectors()
    # Either way, M = identity * I + basis @ diag(gain) @ basis.T for each penalty.
    if basis.shape[1] == n - 1:
        # A wide fit nearly interpolates, so "I less the hat matrix" would cancel to nothing.
        identity = 0
        gains = alphas / (values + alphas)
    else:
        basis = torch.cat([basis, basis.new_full((n, 1), n**-0.5)], dim=1)
        identity = 1
        gains = -torch.cat([values / (values + alphas), torch.ones_like(alphas)], dim=1)
    coordinates = basis.T @ Y
    residuals = [identity * Y + basis @ (gain[:, None] * coordinates) for gain in gains]

    if groups is None:
        diagonals = identity + gains @ basis.square().T
        errors = torch.stack(
            [(residual / own[:, None]).square().mean() for residual, own in zip(residuals, diagonals, strict=True)]
        )
    else:
        errors = Y.new_zeros(len(alphas))
        for rows in _batches(groups, basis):
            blocks = basis[rows]
            large = identity and rows.shape[1] > basis.shape[1]
            overlap = blocks.mT @ blocks if large else None
            for index, (gain, residual) in enumerate(zip(gains, residuals, strict=True)):
                if overlap is None:
                    block = (blocks * gain) @ blocks.mT
                    block.diagonal(dim1=1, dim2=2).add_(identity)
                    held_out = _solve(block, residual[rows])
                else:
                    held_out = _solve_large(blocks, overlap, gain, residual[rows])
                errors[index] += held_out.square().mean((1, 2)).sum() / len(groups)
    return errors.nan_to_num(torch.inf, torch.inf)


def _batches(groups: Sequence[list[int]], basis: Tensor) -> Iterator[Tensor]:
    """Yields the row numbers (b, m) of b groups of one size, so that thousands of small groups take a few calls."""
    by_size = defaultdict(list)
    for rows in groups:
        by_size[len(rows)].append(rows)
    for size, alike in by_size.items():
        yield from torch.tensor(alike, device=basis.device).split(max(1, _BATCH_ENTRIES // (size * basis.shape[1])))


def _solve_large(blocks: Tensor, overlap: Tensor, gain: Tensor, residuals: Tensor) -> Tensor:
    """Solves for groups with more rows than the basis has columns. Woodbury's identity makes each system (r, r)."""
    root = (-gain).sqrt()[:, None]
    inner = overlap * -(root * root.T)
    inner.diagonal(dim1=1, dim2=2).add_(1)
    return residuals + blocks @ (root * _solve(inner, root * (blocks.mT @ residuals)))


def _solve(matrices: Tensor, sides: Tensor) -> Tensor:
    """Infinite where a penalty is so small that the system is singular in float64, which rules that penalty out."""
    factors, failed = torch.linalg.cholesky_ex(matrices)
    return torch.cholesky_solve(sides, factors).masked_fill(failed[:, None, None] > 0, torch.inf)
