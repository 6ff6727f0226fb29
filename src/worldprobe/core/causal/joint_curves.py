"""What several numbers explain together and no sum of curves in each does, such as a product, a distance or a map."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from worldprobe.analysis.nonlinear import KernelFit, QuadraticFit, bump_fit, kernel_fits, quadratic_fits
from worldprobe.analysis.seeds import generator_for

_MOST_ROWS = 2_000
_FEWEST_ROWS = 20
_ROWS_A_BLOCK = 20_000
# A fit must remove this share of what is left. One that removes less would move a verdict's share by under 0.01.
_LEAST_GAIN = 0.05
# Of bumps, as multiples of the rows' spread. A wall or a corner needs narrower ones than a code in activations does.
_WIDTHS = (1, 0.5, 0.25)
_MOST_PAIRED = 6


def _selections(widths: Sequence[int]) -> list[Tensor]:
    """Matrices (j, r) that pick the columns of each variable with these `widths`, of each pair, and of all."""
    parts = torch.eye(sum(widths)).split(list(widths), dim=1)
    counts = sorted({1, 2, len(parts)} if len(parts) <= _MOST_PAIRED else {len(parts)})
    chosen = (torch.cat(some, dim=1) for count in counts for some in combinations(parts, count))
    return [one for one in chosen if one.shape[1] > 1]


def joint_curves(variables: Sequence[Tensor], left: Tensor, fitted: Tensor, checked: Tensor) -> Tensor:
    """A non-linear fit (m, k) of what a regression has `left` (m, k), from standardised `variables`, each (m, any).

    It is made on the row numbers `fitted`, and scaled so that its greatest variance there is 1. If it does not clearly
    help on the rows `checked`, the result is (m, 0).
    """
    nothing = torch.zeros(len(left), 0)
    generator = generator_for(0, "joint curves")
    if min(len(fitted), len(checked)) < _FEWEST_ROWS:
        return nothing
    fitted, checked = (rows[torch.randperm(len(rows), generator=generator)[:_MOST_ROWS]] for rows in (fitted, checked))
    columns = torch.cat(list(variables), dim=1).float()
    left = left.float()

    def errors(fit: KernelFit | QuadraticFit) -> Tensor:
        """The squared error on the checked rows, for each column of one fit or of several side by side."""
        predicted = fit.predict(columns[checked]).view(len(checked), -1, left.shape[1])
        return (predicted - left[checked, None]).square().sum(dim=0).flatten().nan_to_num(torch.inf)

    def total(fit: KernelFit | QuadraticFit) -> float:
        return float(errors(fit).sum())

    given = columns[fitted]
    wanted = left[fitted]
    kernels = kernel_fits(given, wanted, wanted, errors)
    if not kernels:
        return nothing
    # Narrow bumps drown in unrelated numbers, so they are tried on a few at a time.
    sets = [min(kernels, key=total).directions, *_selections([one.shape[1] for one in variables])]
    narrow = (bump_fit(one, given @ one, wanted, errors, width) for one in sets for width in _WIDTHS)
    fits: list[KernelFit | QuadraticFit] = [*kernels, *filter(None, narrow), *quadratic_fits(given, wanted, errors)]
    best = min(fits, key=total)
    if not total(best) < (1 - _LEAST_GAIN) * left[checked].square().sum():
        return nothing
    curves = torch.cat([best.predict(block) for block in columns.split(_ROWS_A_BLOCK)])
    return curves / curves[fitted].std(dim=0).max()
