"""One decomposition of centred inputs, from which the ridge fit at any penalty follows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.machine.fitting import fitted_on_device, in_float64

_EPSILON = torch.finfo(torch.float64).eps
# Eigenvalues of a Gram matrix err by about _EPSILON times the largest, so one this small still has five digits.
_RESOLVED = 1e-11
_PANEL = 128


@dataclass(frozen=True)
class Spectrum:
    """X (n, d) = left @ diag(sqrt(values)) @ right.T, in float64. One side may be missing, as the other implies it."""

    X: Tensor
    values: Tensor  # (r,), exactly 0 where lost in rounding
    left: Tensor | None  # (n, r), orthogonal to the constant vector; with r = n - 1 it spans all that is
    right: Tensor | None  # (d, r)

    def weights(self, Y: Tensor, alphas: Tensor, precision: Tensor) -> Tensor:
        """Returns the ridge weights (a, d, k) for centred `Y` (n, k), at each of the `alphas` (a,).

        `precision` (d,) is the squared rounding error of each column of X. A penalty of 0 ignores the directions that
        hold no more than that, since it would otherwise give them the largest weights of all.
        """
        gains = torch.where(self.values > 0, 1 / (self.values + alphas[:, None]), 0)
        if not alphas.all():
            gains = gains.masked_fill((alphas[:, None] == 0) & self._within(precision), 0)
        gains = gains[:, :, None]
        if self.right is None:
            assert self.left is not None
            return apply(self.X.T, apply(self.left, gains * (self.left.T @ Y)))
        if self.left is None:
            return apply(self.right, gains * (self.right.T @ (self.X.T @ Y)))
        return apply(self.right, gains * self.values.sqrt()[:, None] * (self.left.T @ Y))

    def left_vectors(self) -> Tensor:
        """Returns `left` (n, r). Unless r = n - 1, the columns whose value is 0 are not to be relied on."""
        if self.left is not None:
            return self.left
        assert self.right is not None
        return self.X @ (self.right * torch.where(self.values > 0, self.values.rsqrt(), 0))

    def _within(self, precision: Tensor) -> Tensor:
        n, d = self.X.shape
        precision = precision * max(1, d / n)
        small = (self.values > 0) & (self.values < precision.max())
        if self.right is None:
            assert self.left is not None
            directions = self.X.T @ self.left[:, small] * self.values[small].rsqrt()
        else:
            directions = self.right[:, small]
        return small.masked_scatter(small, self.values[small] < precision @ directions.square())


def decompose(X: Tensor, smallest_penalty: float = torch.inf) -> Spectrum:
    """Decomposes centred float64 `X` (n, d) by its smaller Gram matrix, or for too small a penalty by SVD."""
    n, d = X.shape
    wide = n <= d + 1
    # Centring leaves n - 1 degrees of freedom. Working in those keeps the intercept out of the other null directions.
    rows = _reflect(X)[1:] if wide else X
    values, vectors = torch.linalg.eigh(gram(rows.T if wide else rows))
    left, right = (vectors, None) if wide else (None, vectors)
    floor = max(min(n, d), 16) * _EPSILON
    if values[0] + smallest_penalty < _RESOLVED * values[-1]:
        left, singular, right = torch.linalg.svd(rows, full_matrices=False)
        values = singular.square()
        right = right.T
        floor = (max(n, d) * _EPSILON) ** 2
    if wide:
        assert left is not None
        left = _reflect(torch.nn.functional.pad(left, (0, 0, 1, 0)))
    return Spectrum(X, values.where(values > floor * values.max(), 0), left, right)


@fitted_on_device
def principal_axes(X: Tensor, count: int) -> Tensor:
    """Up to `count` orthonormal axes (d, r) of `X` (n, d), from the one along which it varies most."""
    exact = in_float64(X)
    spectrum = decompose(exact - exact.mean(dim=0))
    order = spectrum.values.argsort(descending=True)[: min(count, int((spectrum.values > 0).sum()))]
    if spectrum.right is not None:
        return spectrum.right[:, order].to(X.dtype)
    return (spectrum.X.T @ spectrum.left_vectors()[:, order] * spectrum.values[order].rsqrt()).to(X.dtype)


def _reflect(rows: Tensor) -> Tensor:
    """The Householder reflection that swaps the constant direction with the first row's. It is its own inverse."""
    normal = rows.new_full((len(rows),), len(rows) ** -0.5)
    normal[0] += 1
    return torch.addr(rows, normal, normal @ rows / normal[0], alpha=-1)


def gram(X: Tensor, onto: Tensor | None = None) -> Tensor:
    """The lower triangle of X.T @ X, for about half the work, added `onto` a (d, d) sum. The rest is not to be read."""
    d = X.shape[1]
    product = X.new_zeros(d, d) if onto is None else onto
    for start in range(0, d, _PANEL):
        panel = X[:, start:].T @ X[:, start : start + _PANEL]
        product[start:, start : start + _PANEL].add_(panel.to(product.device))
    return product


def apply(matrix: Tensor, stack: Tensor) -> Tensor:
    """`matrix` (m, r) @ `stack` (a, r, k) as one product, which reads the matrix once."""
    a, r, k = stack.shape
    return (stack.transpose(1, 2).reshape(a * k, r) @ matrix.T).reshape(a, k, len(matrix)).transpose(1, 2)
