"""Ridge that reads each row without having seen any row of that row's value.

Rows of one value share their label. So ridge on the rows is kernel ridge on the values' means M (V, d), with the kernel
K = M (S + alpha I)^-1 M', where S is the scatter of the rows about those means, and with a noise of 1 / (a value's
count). Leaving out a value is then a small correction to one inverse. Its rows still count in S, which says nothing of
where the value lies.

A reading is linear in the labels, so one fit serves any labelling of the values: a line, a circle, or a scrambled one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.neighbours import set_means
from worldprobe.machine.fitting import fitted_on_device, in_float64

# For each row, as shares of a unit's mean variance.
PENALTIES = (1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1, 10, 100, 1_000)
_MOST_SCATTERED_ROWS = 1_024


@dataclass(frozen=True, eq=False)
class ValueReaders:
    """How q rows are read by a ridge whose training rows have the s values `seen` (s,), out of `count` values in all.

    Both methods return readers (penalties, q, count). For labels (count, k), `readers @ labels` is what is read.
    """

    weights: Tensor  # (penalties, q, s): how much each seen value's label counts in each row's reading.
    inverse: Tensor  # (penalties, s, s): of the kernel system, without the bias's row and column.
    seen: Tensor
    count: int

    def knowing_all(self) -> Tensor:
        """The readers of the ridge that was fitted to every value."""
        return self._for_every_value(self.weights)

    def without_own(self, value: Tensor) -> Tensor:
        """The readers in which each row gives no weight to its own `value` (q,), as if the fit had lacked that one."""
        rows, own = (value[:, None] == self.seen).nonzero().T
        weights = self.weights.clone()
        weights[:, rows] -= (weights[:, rows, own] / self.inverse[:, own, own])[:, :, None] * self.inverse[:, own]
        return self._for_every_value(weights)

    def _for_every_value(self, weights: Tensor) -> Tensor:
        return weights.new_zeros(*weights.shape[:2], self.count).index_copy_(2, self.seen.to(weights.device), weights)


@fitted_on_device
def value_readers(states: Tensor, value: Tensor, count: int, queries: Sequence[Tensor]) -> list[ValueReaders]:
    """Fits on `states` (m, d) that each have a `value` (m,) below `count`, and reads each of the `queries` (q, d)."""
    ridge = _ValueRidge(in_float64(states), value)
    return [ValueReaders(ridge.weights(in_float64(rows)), ridge.inverse[:, :-1], ridge.seen, count) for rows in queries]


class _ValueRidge:
    def __init__(self, states: Tensor, value: Tensor) -> None:
        self._centre = states.mean(dim=0)
        centred = states - self._centre
        self.seen, member, sizes = value.unique(return_inverse=True, return_counts=True)
        member = member.to(states.device)
        self._means = set_means(centred, member)
        self._alphas = states.new_tensor(PENALTIES) * len(states) * centred.square().mean().clamp_min(1e-30)
        self._axes, self._scatter = _scatter_axes(centred - self._means[member])
        noise = 1 / in_float64(sizes)
        # The last row and column stand for the bias, which has no penalty.
        system = torch.nn.functional.pad(self._kernels(self._means) + noise.diag(), (0, 1, 0, 1), value=1)
        system[:, -1, -1] = 0
        self.inverse = torch.linalg.inv(system)[:, :, :-1]

    def _kernels(self, centred: Tensor) -> Tensor:
        """The kernel (penalties, m, seen) between the `centred` states (m, d) and the values' means."""
        damped = self._scatter / (self._scatter + self._alphas[:, None])
        within = (centred @ self._axes) @ (damped[:, :, None] * (self._means @ self._axes).T)
        return (centred @ self._means.T - within) / self._alphas[:, None, None]

    def weights(self, states: Tensor) -> Tensor:
        """The weight (penalties, q, seen) of each seen value's label in the reading of each of the `states` (q, d)."""
        return torch.nn.functional.pad(self._kernels(states - self._centre), (0, 1), value=1) @ self.inverse


def _scatter_axes(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal axes (d, r) of the `residuals` (m, d), and the sum of squares (r,) along each."""
    count, width = residuals.shape
    if width <= min(count, _MOST_SCATTERED_ROWS):
        squares, axes = torch.linalg.eigh(residuals.T @ residuals)
        return axes, squares.clamp_min(0)
    sample = residuals[torch.randperm(count, generator=torch.Generator().manual_seed(0))[:_MOST_SCATTERED_ROWS]]
    squares, rows = torch.linalg.eigh(sample @ sample.T)
    kept = squares > 1e-10 * squares[-1].abs()
    return sample.T @ rows[:, kept] / squares[kept].sqrt(), squares[kept] * count / len(sample)


@fitted_on_device
def r2_of_labellings(readers: Tensor, value: Tensor, labellings: Tensor) -> Tensor:
    """R² (penalties, L), pooled over columns, of rows with these `readers` and `value`, for `labellings` (L, V, k)."""
    count = labellings.shape[1]
    own = in_float64(torch.nn.functional.one_hot(value, count))
    columns = in_float64(labellings).transpose(0, 1).flatten(1)

    def squares(maps: Tensor) -> Tensor:
        """The sum of squares (L,) of the `maps` (m, V) times each labelling."""
        return ((maps.T @ maps) @ columns * columns).sum(dim=0).view(len(labellings), -1).sum(dim=1)

    unexplained = torch.stack([squares(one - own) for one in in_float64(readers)]) / squares(own - own.mean(dim=0))
    return 1 - unexplained.nan_to_num(torch.inf, torch.inf)
