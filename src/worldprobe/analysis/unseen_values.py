"""Ridge that reads each row without having seen any row of that row's value.

Rows of one value share their label. So ridge on the rows is kernel ridge on the values' means M (V, d), with the kernel
K = M (S + alpha I)^-1 M', where S is the scatter of the rows about those means, and with a noise of 1 / (a value's
count). Leaving out a value is then a small correction to one inverse. Its rows still count in S, which says nothing of
where the value lies.

A reading is linear in the labels, so one fit serves any labelling of the values: a line, a circle, or a scrambled one.
"""

import torch
from torch import Tensor

from worldprobe.analysis.neighbours import set_means

# For each row, as shares of a unit's mean variance.
_PENALTIES = (1e-8, 1e-6, 1e-4, 1e-3, 1e-2, 1e-1, 1, 10, 100, 1_000)
_MOST_SCATTERED_ROWS = 1_024


class UnseenValueRidge:
    """Fitted on `states` (m, d), whose rows have the `value` (m,), a number below `count`."""

    def __init__(self, states: Tensor, value: Tensor, count: int) -> None:
        self._count, self._centre = count, states.double().mean(dim=0)
        centred = states.double() - self._centre
        self._seen, member, sizes = value.unique(return_inverse=True, return_counts=True)
        self._noise, self._means = 1 / sizes.double(), set_means(centred, member)
        self._alphas = torch.tensor(_PENALTIES).double() * len(states) * centred.square().mean().clamp_min(1e-30)
        self._axes, self._scatter = _scatter_axes(centred - self._means[member])

    def _kernels(self, centred: Tensor) -> Tensor:
        """(penalties, m, seen), between the `centred` states (m, d) and the means."""
        damped = self._scatter / (self._scatter + self._alphas[:, None])
        within = (centred @ self._axes) @ (damped[:, :, None] * (self._means @ self._axes).T)
        return (centred @ self._means.T - within) / self._alphas[:, None, None]

    def readers(self, states: Tensor, value: Tensor) -> Tensor:
        """(penalties, m, count). For labels (count, k), `readers @ labels` is what is read from the `states` (m, d).

        A row gives no weight to its own `value` (m,).
        """
        # The last row and column stand for the bias, which has no penalty.
        system = torch.nn.functional.pad(self._kernels(self._means) + self._noise.diag(), (0, 1, 0, 1), value=1)
        system[:, -1, -1] = 0
        inverse = torch.linalg.inv(system)[:, :, :-1]
        weights = torch.nn.functional.pad(self._kernels(states.double() - self._centre), (0, 1), value=1) @ inverse
        rows, own = (value[:, None] == self._seen).nonzero().T
        weights[:, rows] -= (weights[:, rows, own] / inverse[:, own, own])[:, :, None] * inverse[:, own]
        return weights.new_zeros(*weights.shape[:2], self._count).index_copy_(2, self._seen, weights)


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


def r2_of_labellings(readers: Tensor, value: Tensor, labellings: Tensor) -> Tensor:
    """R² (penalties, L), pooled over columns, of rows with these `readers` and `value`, for `labellings` (L, V, k)."""
    count = labellings.shape[1]
    own = torch.nn.functional.one_hot(value, count).double()
    columns = labellings.double().transpose(0, 1).flatten(1)

    def squares(maps: Tensor) -> Tensor:
        """(L,): the sum of squares of `maps` (m, V) times each labelling."""
        return ((maps.T @ maps) @ columns * columns).sum(dim=0).view(len(labellings), -1).sum(dim=1)

    unexplained = torch.stack([squares(one - own) for one in readers]) / squares(own - own.mean(dim=0))
    return 1 - unexplained.nan_to_num(torch.inf, torch.inf)
