"""Ridge probes as the studies use them: tuned on validation rows, and refitted without each object."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from worldprobe.analysis.jackknife import Jackknife
from worldprobe.analysis.ridge import RidgeProbe, ridge_path

PENALTY_SHARES = tuple(10.0 ** (half_power / 2) for half_power in range(-8, 7))
_TIE = 1e-9


def best_class(output: Tensor) -> Tensor:
    """(n,) for a regression's `output` (n, k) on one-hot targets. Ties go by a fixed draw.

    States that say nothing tie exactly. Rounding would then favour one class, and a different one on each machine.
    """
    draw = torch.rand(output.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return (output + _TIE * draw.to(output.device)).argmax(dim=1)


@dataclass(frozen=True, eq=False)
class Readout:
    """A probe, its output (n, k) for every row, and its mean squared error on the validation rows."""

    probe: RidgeProbe
    output: Tensor
    validation_error: float

    @property
    def labels(self) -> Tensor:
        return best_class(self.output)


def regress(states: Tensor, targets: Tensor, train: Tensor, validation: Tensor) -> Readout:
    """`states` (n, d), `targets` (n, k), and two masks (n,)."""
    probes = ridge_path(states[train], targets[train].double(), PENALTY_SHARES)
    held_states, held_targets = states[validation], targets[validation]
    errors = [float((probe.predict(held_states) - held_targets).square().mean()) for probe in probes]
    best = errors.index(min(errors))
    return Readout(probes[best], probes[best].predict(states), errors[best])


def classify(states: Tensor, labels: Tensor, train: Tensor, validation: Tensor) -> Readout:
    return regress(states, one_hot(labels).double(), train, validation)


def jackknife_weights(states: Tensor, targets: Tensor, alpha: float, jackknife: Jackknife) -> Tensor:
    """Ridge weights (1 + J, k, d) for `states` (n, d) and `targets` (n, k), both centred once, on all rows.

    One inverse serves every replicate: leaving rows out is a small correction to the dual solution.
    """
    states, targets = (values.double() - values.double().mean(dim=0) for values in (states, targets))
    kernel = states @ states.T
    kernel.diagonal().add_(max(alpha, 1e-10 * float(kernel.trace()), 1e-30))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel))
    dual = inverse @ targets
    duals = [
        dual - inverse[:, out] @ torch.linalg.solve(inverse[out][:, out], dual[out]) for out in jackknife.kept == 0
    ]
    return torch.stack(duals).mT @ states
