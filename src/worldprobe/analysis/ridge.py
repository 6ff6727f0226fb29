"""Ridge and least-squares probes."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.inputs import as_floats, as_labels, as_matrix, as_queries, as_targets, centre, like
from worldprobe.analysis.leave_out import held_out_errors
from worldprobe.analysis.mixed import is_worthwhile, solve_mixed
from worldprobe.analysis.spectrum import decompose
from worldprobe.errors import InputError
from worldprobe.machine.fitting import fitted_on_device, in_float64


@dataclass(frozen=True, eq=False)
class RidgeProbe:
    """Predicts `X @ weights + bias`. Its tensors are float32, or float64 if the X or Y it was fitted on was.

    Examples:
        >>> probe = wp.fit_ridge(X, Y)
        >>> probe.weights.shape, probe.bias.shape
        (torch.Size([16, 2]), torch.Size([2]))
    """

    weights: Tensor  # (d, k), or (d,) for a 1-D target
    bias: Tensor  # (k,), or () for a 1-D target
    alpha: float

    def predict(self, X: Any) -> Any:
        """Returns the predictions (m, k) or (m,) for `X` (m, d): a tensor for a tensor, and otherwise a NumPy array."""
        rows = as_queries(X, self.weights)
        return like(rows @ self.weights.to(rows.device).to(rows) + self.bias.to(rows.device), X)


@fitted_on_device
def fit_ridge(X: Any, Y: Any, alphas: Any = None, groups: Any = None, *, standardize: bool = False) -> RidgeProbe:
    """Minimise |Y - X @ weights - bias|^2 + alpha |weights|^2, for `X` (n, d) and `Y` (n,) or (n, k).

    Of several `alphas`, the one with the least leave-one-out error over all targets is used. With `groups`, a label
    for each row, whole groups are left out instead. The default is a grid scaled to `X`. `standardize` fits on
    columns of unit variance; the probe still takes raw inputs.

    Examples:
        >>> wp.fit_ridge(X[:300], Y[:300]).predict(X[300:]).shape
        torch.Size([100, 2])
    """
    problem = _Problem.of(X, Y, standardize)
    penalties = problem.default_penalties() if alphas is None else _penalties(alphas, "alphas")
    members = None if groups is None else _members(groups, len(problem.X))
    if problem.is_constant:
        return problem.flat_probe(float(penalties[0]))
    mixed = members is None and is_worthwhile(problem.X, problem.Y, penalties)
    if mixed and (solution := solve_mixed(problem.X, problem.Y, penalties)):
        return problem.probe(*solution)
    spectrum = decompose(problem.X, float(penalties.min()))
    if len(penalties) > 1:
        penalties = penalties[held_out_errors(spectrum, problem.Y, penalties, members).argmin(), None]
    return problem.probe(spectrum.weights(problem.Y, penalties, problem.precision)[0], float(penalties))


def fit_least_squares(X: Any, Y: Any) -> RidgeProbe:
    """Least squares of `Y` (n,) or (n, k) on `X` (n, d), with an intercept.

    Where many weights fit equally well, those of least norm are taken.

    Examples:
        >>> wp.fit_least_squares(X, Y).alpha
        0.0
    """
    return fit_ridge(X, Y, alphas=0)


@dataclass(frozen=True)
class _Problem:
    """Centred float64 data, and the way back. Every input dtype takes this one route, so all get the same penalty."""

    X: Tensor  # (n, d)
    Y: Tensor  # (n, k)
    x_mean: Tensor  # (d,)
    y_mean: Tensor  # (k,), or () for a 1-D target
    scale: Tensor  # (d,), what each column was divided by
    squares: Tensor  # (d,), each column's squared norm
    epsilon: float  # of the X given
    dtype: torch.dtype  # of the probe

    @classmethod
    def of(cls, X: Any, Y: Any, standardize: bool = False) -> "_Problem":
        X = as_matrix(X)
        Y = as_targets(Y, X)
        inputs, x_mean = centre(X)
        targets, y_mean = centre(Y)
        squares = sum((rows.square().sum(0) for rows in inputs.split(256)), torch.zeros_like(x_mean))
        if not (squares.sum() + targets.square().sum()) < 1e300:
            raise InputError("X or Y holds numbers too large to square in float64. Rescale them.")
        scale = torch.ones_like(squares)
        if standardize:
            scale = (squares / len(X)).sqrt().where(squares > 0, 1)
            inputs /= scale
            squares /= scale.square()
        epsilon = torch.finfo(X.dtype).eps
        dtype = torch.promote_types(X.dtype, Y.dtype)
        return cls(inputs, targets.reshape(len(X), -1), x_mean, y_mean, scale, squares, epsilon, dtype)

    @property
    def is_constant(self) -> bool:
        return not self.squares.any()

    @property
    def precision(self) -> Tensor:
        """A bound (d,) on each column's squared rounding error, which grows with its offset."""
        raw = self.squares + len(self.X) * (self.x_mean / self.scale).square()
        return (self.epsilon**2 * raw).where(self.squares > 0, 0)

    def default_penalties(self) -> Tensor:
        """Two a decade, from negligible for a typical column to overwhelming for all of them together."""
        if self.is_constant:
            return self.squares.new_ones(1)
        # The median, because a few huge dimensions would drag a mean far above what the others need.
        typical = float(self.squares[self.squares > 0].median())
        steps = math.ceil(2 * math.log10(float(self.squares.sum()) / typical)) + 4
        return typical * 10 ** (torch.arange(-12, steps + 1).to(self.squares) / 2)

    def probe(self, weights: Tensor, alpha: float) -> RidgeProbe:
        """Returns the probe on raw inputs that has these `weights` (d, k) on the centred and scaled columns."""
        weights = (weights / self.scale[:, None]).masked_fill(self.squares[:, None] == 0, 0)
        weights = weights.reshape(-1, *self.y_mean.shape).to(self.dtype).contiguous()
        # From the weights as rounded, so that a large offset does not magnify their rounding.
        return RidgeProbe(weights, (self.y_mean - self.x_mean @ weights.double()).to(self.dtype), alpha)

    def flat_probe(self, alpha: float) -> RidgeProbe:
        return self.probe(self.X.new_zeros(self.X.shape[1], self.Y.shape[1]), alpha)


def _penalties(values: Any, name: str) -> Tensor:
    penalties = in_float64(as_floats(values, name)).reshape(-1)
    if not len(penalties):
        raise InputError(f"{name} is empty. Give at least one penalty.")
    if penalties.min() < 0:
        raise InputError(f"{name} holds the negative penalty {float(penalties.min()):g}. Give penalties of 0 or more.")
    return penalties


def _members(groups: Any, rows: int) -> list[list[int]]:
    members = defaultdict(list)
    for row, label in enumerate(as_labels(groups, rows, "groups")):
        members[label].append(row)
    if len(members) < 2:
        raise InputError(
            f"Every row is in the group {next(iter(members))!r}, so leaving it out leaves nothing to fit."
            " Give two groups or more, or groups=None."
        )
    return list(members.values())
