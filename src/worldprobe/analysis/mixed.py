"""Leave-one-out ridge for large tall problems, with its two big products in float32.

The float32 Gram matrix serves only as an approximate inverse. Its error is measured against float64 products, the
weights are refined until they solve the float64 equations, and a penalty counts as chosen only if it leads by more
than that error could explain. Where any of this fails, the caller solves in float64 instead.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.spectrum import apply, gram
from worldprobe.machine.fitting import in_float32, in_float64

_ROWS = 2048  # summed in float32 before the sum goes on in float64
_PROBES = 8
_LARGEST_ERROR = 0.05
_MOST_STEPS = 12


def is_worthwhile(X: Tensor, Y: Tensor, alphas: Tensor) -> bool:
    """Whether the products saved outweigh the refinement, whose cost grows with penalties times targets."""
    n, d = X.shape
    return n >= 4 * d and d >= 512 and len(alphas) * Y.shape[1] <= d // 8 and bool(alphas.all())


def solve_mixed(X: Tensor, Y: Tensor, alphas: Tensor) -> tuple[Tensor, float] | None:
    """Weights (d, k) and the best of `alphas` (a,) for centred float64 `X` (n, d) and `Y` (n, k). None if in doubt."""
    inverse = _Inverse.of(X, float(alphas.min()))
    if inverse is None:
        return None
    weights = inverse(X.T @ Y, alphas)
    if len(alphas) > 1:
        weights, residuals = _refine(inverse, X, Y, alphas, weights, tolerance=1e-7)
        best = _clear_winner(residuals.square().mean(2), inverse.leverages(X, alphas), inverse.error, len(X))
        if best is None:
            return None
        weights = weights[best, None]
        alphas = alphas[best, None]
    weights, _ = _refine(inverse, X, Y, alphas, weights, tolerance=1e-12)
    return weights[0], float(alphas)


@dataclass(frozen=True)
class _Inverse:
    """The inverse of X.T @ X + alpha I for any alpha from the smallest up, to a relative `error` in every direction."""

    values: Tensor  # (d,)
    vectors: Tensor  # (d, d)
    error: float

    @classmethod
    def of(cls, X: Tensor, smallest: float) -> "_Inverse | None":
        d = X.shape[1]
        product = X.new_zeros(d, d)
        for rows in X.split(_ROWS):
            gram(in_float32(rows), onto=product)
        if not product.sum().isfinite():
            return None
        # Rounding in the product is relative to each column's own size, but eigh's is relative to the largest.
        # With a few huge dimensions, that step needs float64.
        values, vectors = torch.linalg.eigh(product)

        # Were the decomposition exact, whitening the true matrix by it would give the identity. What random vectors
        # show of the difference estimates its Frobenius norm; twice that bounds it in any one direction.
        whiten = (values + smallest).rsqrt()[:, None]
        probes = torch.randn(d, _PROBES, dtype=X.dtype, generator=torch.Generator().manual_seed(0)).to(X.device)
        spread = vectors @ (whiten * probes)
        back = whiten * (vectors.T @ (apply(X.T, apply(X, spread[None]))[0] + smallest * spread))
        error = 2 * float((back - probes).norm()) / _PROBES**0.5
        return cls(values, vectors, error) if error < _LARGEST_ERROR else None

    def __call__(self, sides: Tensor, alphas: Tensor) -> Tensor:
        """Returns the solutions (a, d, k) at the `alphas` (a,), for `sides` (a, d, k) or (d, k)."""
        coordinates = apply(self.vectors.T, sides.reshape(-1, *sides.shape[-2:]))
        return apply(self.vectors, coordinates / (self.values + alphas[:, None])[:, :, None])

    def leverages(self, X: Tensor, alphas: Tensor) -> Tensor:
        """Returns the hat matrix's diagonal (a, n) at each penalty, less the intercept's 1 / n."""
        # Whitened first, so that the squares are at most 1 and cannot leave float32's range.
        least = self.values + alphas.min()
        whitening = in_float32(self.vectors * least.rsqrt()).contiguous()
        gains = least / (self.values + alphas[:, None])
        squares = ((in_float32(rows) @ whitening).square_() for rows in X.split(_ROWS // 4))
        return torch.cat([gains @ in_float64(part).T for part in squares], dim=1)


def _refine(
    inverse: _Inverse, X: Tensor, Y: Tensor, alphas: Tensor, weights: Tensor, tolerance: float
) -> tuple[Tensor, Tensor]:
    """`weights` (a, d, k) and their residuals (a, n, k), once the fits err by under `tolerance` of the residuals."""
    residuals = Y - apply(X, weights)
    for _ in range(_MOST_STEPS):  # each shrinks the error by `inverse.error` or more, so these reach float64's limit
        gradient = apply(X.T, residuals) - alphas[:, None, None] * weights
        step = inverse(gradient, alphas)
        weights = weights + step
        residuals = Y - apply(X, weights)
        if (inverse.error**2 * (step * gradient).sum(1) <= tolerance**2 * residuals.square().sum(1)).all():
            break
    return weights, residuals


def _clear_winner(squares: Tensor, leverages: Tensor, error: float, n: int) -> int | None:
    """The penalty with the least leave-one-out error, from squared residuals and leverages, both (a, n)."""
    free = 1 - 1 / n - leverages
    if not (free > 10 * error * leverages).all():  # a row so unlike the rest that its leverage is 1 within the error
        return None
    held_out = squares / free.square()
    best = int(held_out.mean(1).argmin())
    leads = held_out - held_out[best]
    # Leverages err alike at all penalties, so the doubt about a lead is in proportion to how much two fits differ.
    differences = held_out * (leverages - leverages[best]).abs() + leads.abs() * leverages
    return best if (leads.mean(1) >= 4 * error * (differences / free).mean(1)).all() else None
