"""Removing a concept from states by LEACE (Belrose et al. 2023), and a random removal to compare it with."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.inputs import as_floats, as_matrix, as_targets, centre, like
from worldprobe.errors import InputError, checked_count
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.machine.fitting import fitted_on_device

# Relative sizes below this are float32 rounding, not a further dimension of the concept.
_NEGLIGIBLE = 1e-5
_LEAST_SHRINKAGE = 1e-4


@dataclass(frozen=True, eq=False)
class Eraser:
    """The oblique projection x - (x - mean) @ read @ write. Call it on states (n, d).

    `mean` is (d,), `read` (d, rank) and `write` (rank, d).

    Examples:
        >>> wp.fit_eraser(X, Y).rank
        2
    """

    mean: Tensor  # (d,)
    read: Tensor  # (d, r)
    write: Tensor  # (r, d)

    @property
    def rank(self) -> int:
        """The number of directions that it removes."""
        return len(self.write)

    def __call__(self, states: Any) -> Any:
        """Erased `states` (..., d), of their type, with their device and, if it is a floating one, their dtype."""
        if not isinstance(states, Tensor):
            return like(self(as_floats(states, "The states")), states)
        if states.shape[-1:] != self.mean.shape:
            raise InputError(
                f"The states have shape {tuple(states.shape)}. This eraser needs (rows, {len(self.mean)})."
            )
        x = states.to(torch.promote_types(states.dtype, torch.float32))
        mean, read, write = (part.to(x.dtype).to(x.device) for part in (self.mean, self.read, self.write))
        erased = x - (x - mean) @ read @ write
        return erased.to(states.dtype) if states.is_floating_point() else erased


@fitted_on_device
def fit_eraser(X: Any, Z: Any) -> Eraser:
    """The least change to states `X` (n, d) that leaves them no covariance with the concept `Z` (n, k) or (n,).

    Examples:
        >>> erased = wp.fit_eraser(X, Y)(X)
        >>> bool(wp.fit_ridge(erased, Y).predict(erased).std(dim=0).max() < 0.01)
        True
    """
    return Whitening.of(X).concept_eraser(Z)


@cpu_by_default
@dataclass(frozen=True)
class Whitening:
    """The shrunk covariance of the v columns that vary. They are standardised first, so huge ones do not set it.

    It is the costly part of an eraser, and serves any number of them.

    Examples:
        >>> whitening = analysis.Whitening.of(X)
        >>> whitening.concept_eraser(Y).rank, whitening.random_eraser(2, seed=0).rank
        (2, 2)
    """

    _mean: Tensor  # (d,)
    _varies: Tensor  # (d,) mask
    _scale: Tensor  # (v,)
    _standard: Tensor  # (n, v)
    _root: Tensor  # (v, v), the Cholesky factor of the shrunk correlation
    _dtype: torch.dtype  # of the erasers
    _device: torch.device  # of the erasers

    @classmethod
    def of(cls, X: Any, least_shrinkage: float = _LEAST_SHRINKAGE) -> "Whitening":
        """More shrinkage, up to 1, gives erasers that change more, and that magnify unusual states less."""
        X = as_matrix(X)
        centred, mean = centre(X)
        scale = centred.square().mean(0).sqrt()
        varies = scale > 0
        standard = centred[:, varies] / scale[varies]
        root = torch.linalg.cholesky(_shrunk_correlation(standard, least_shrinkage))
        return cls(mean, varies, scale[varies], standard, root, X.dtype, X.device)

    def concept_eraser(self, Z: Any) -> Eraser:
        """Returns the eraser of the concept `Z` (n, k), which has the rows that were whitened."""
        rows = len(self._standard)
        concept, _ = centre(as_targets(Z, self._standard, "Z").reshape(rows, -1))
        concept = concept.to(self._root.device)
        # An orthonormal basis makes the rank independent of the concept's units, and drops a one-hot's spare column.
        concept = _span(concept / concept.norm(dim=0).clamp_min(torch.finfo(concept.dtype).tiny))
        covariance = self._standard.T @ concept / rows**0.5
        return self._eraser(_span(torch.linalg.solve_triangular(self._root, covariance, upper=False)))

    def random_eraser(self, rank: int, seed: int) -> Eraser:
        """Returns an eraser of `rank` random whitened directions, as the control of a concept's eraser."""
        checked_count("rank", rank, least=0)
        if rank > len(self._mean):
            raise InputError(f"Cannot erase {rank} of {len(self._mean)} dimensions. Give a lower rank.")
        generator = torch.Generator().manual_seed(int(seed))
        draws = torch.randn(len(self._root), rank, dtype=torch.float64, generator=generator)
        return self._eraser(torch.linalg.qr(draws.to(self._root.device)).Q)

    def _eraser(self, subspace: Tensor) -> Eraser:
        """Whiten, remove the orthonormal `subspace` (v, r), and undo the whitening."""
        read, write = self._mean.new_zeros(2, len(self._mean), subspace.shape[1])
        read[self._varies] = torch.linalg.solve_triangular(self._root.T, subspace, upper=True) / self._scale[:, None]
        write[self._varies] = self._root @ subspace * self._scale[:, None]
        return Eraser(*(part.to(self._dtype).to(self._device).contiguous() for part in (self._mean, read, write.T)))


def _shrunk_correlation(standard: Tensor, least: float) -> Tensor:
    """Ledoit and Wolf's estimate: towards the identity, by the share of the distance that is sampling noise."""
    n, v = standard.shape
    sample = standard.T @ standard / n
    size = float(sample.square().sum())
    noise = (float(standard.square().sum(1).square().mean()) - size) / n
    shrinkage = min(1.0, max(least, noise / max(size - v, 1e-12)))
    sample.mul_(1 - shrinkage).diagonal().add_(shrinkage)
    return sample


def _span(columns: Tensor) -> Tensor:
    """An orthonormal basis of `columns`, whose sizes are of order 1 unless they are rounding."""
    basis, sizes, _ = torch.linalg.svd(columns, full_matrices=False)
    return basis[:, sizes > _NEGLIGIBLE]
