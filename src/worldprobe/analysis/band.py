"""Solving one symmetric system at many penalties.

An eigendecomposition would serve every penalty too, but half of its work is matrix-vector products. Reducing the
matrix only as far as a band of blocks is all matmuls, and the band is then cheap to solve at each penalty.
"""

import torch
from torch import Tensor

_BLOCK = 32
# Up to so many penalties, a plain solve of each is less work. Up to so many rows, an eigendecomposition is.
_FEW_PENALTIES, _FEW_ROWS = 2, 256


def solve_shifted(matrix: Tensor, sides: Tensor, alphas: Tensor) -> Tensor:
    """Returns the solutions (a, n, k) of (`matrix` + alpha I) x = `sides` (n, k), for positive `alphas` (a,).

    `matrix` (n, n) is positive semidefinite. It may be overwritten.
    """
    if len(alphas) <= _FEW_PENALTIES:
        return torch.stack([_solve(matrix.diagonal_scatter(matrix.diagonal() + alpha), sides) for alpha in alphas])
    if len(matrix) <= _FEW_ROWS:
        values, vectors = torch.linalg.eigh(matrix)
        return vectors @ (vectors.T @ sides / (values.clamp_min(0) + alphas[:, None])[:, :, None])
    return _solve_banded(matrix, sides, alphas)


def _solve_banded(matrix: Tensor, sides: Tensor, alphas: Tensor) -> Tensor:
    b = _BLOCK
    sides = sides.clone()
    shifts = alphas[:, None, None] * torch.eye(b).to(matrix)
    # What eliminating the block before takes from this one and from its sides, at each penalty.
    taken = torch.zeros_like(shifts)
    taken_from_sides = shifts.new_zeros(len(alphas), b, sides.shape[1])
    steps = []
    while len(matrix) > b:
        vectors, weights, coupling = _reflectors(matrix[b:, :b])
        both = torch.cat([coupling.T.expand(len(alphas), -1, -1), sides[:b] - taken_from_sides], dim=2)
        solved = _solve(matrix[:b, :b] + shifts - taken, both)
        steps.append((vectors, weights, solved))
        taken, taken_from_sides = (coupling @ solved).tensor_split([len(coupling)], dim=2)
        matrix = matrix[b:, b:]
        sides = sides[b:]
        _reflect_both_sides(matrix, vectors, weights)
        sides -= vectors @ (weights.T @ (vectors.T @ sides))

    n = len(matrix)
    first = _solve(matrix + shifts[:, :n, :n] - taken[:, :n, :n], sides - taken_from_sides[:, :n])
    # A column for each penalty and side, so that one product reflects them all.
    solution = matrix.new_empty(b * len(steps) + n, len(alphas), sides.shape[1])
    solution[-n:] = first.transpose(0, 1)
    for vectors, weights, solved in reversed(steps):
        n = first.shape[1]
        rest = solution[-len(vectors) :].flatten(1)
        rest.addmm_(vectors, weights @ (vectors.T @ rest), alpha=-1)
        first = solved[:, :, n:] - solved[:, :, :n] @ first
        solution[-len(vectors) - b : -len(vectors)] = first.transpose(0, 1)
    return solution.transpose(0, 1)


def _solve(matrices: Tensor, sides: Tensor) -> Tensor:
    """A positive penalty leaves no system singular, and to check that would make a GPU wait at every block."""
    return torch.linalg.solve_ex(matrices, sides).result


def _reflectors(panel: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The QR of `panel` (m, b), as Q = I - V @ T @ V.T: V (m, r), T (r, r), and R (r, b) with r = min(m, b)."""
    packed, scales = torch.geqrf(panel)
    vectors = packed[:, : len(scales)].tril(-1)
    vectors.diagonal().fill_(1)
    # T's inverse is V.T @ V above the diagonal, and 1 / scale on it. This form also allows a scale of 0.
    overlaps = scales[:, None] * (vectors.T @ vectors)
    weights = torch.linalg.solve_triangular(overlaps, scales.diag(), upper=True, unitriangular=True)
    return vectors, weights, packed[: len(scales)].triu()


def _reflect_both_sides(matrix: Tensor, vectors: Tensor, weights: Tensor) -> None:
    """Q.T @ `matrix` @ Q in place, as one update of rank 2r."""
    image = matrix @ vectors @ weights
    image -= vectors @ (weights.T @ (vectors.T @ image)) / 2
    matrix.addmm_(torch.cat([vectors, image], dim=1), torch.cat([image, vectors], dim=1).T, alpha=-1)
