"""Logistic regression with a ridge penalty, for one choice among classes or for a grid of them.

Least squares on one-hot targets cannot find a class that lies between two others. This can. It is solved by L-BFGS
along the principal axes, each scaled by the loss's curvature there, so that correlated units do not slow it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.inputs import as_queries
from worldprobe.analysis.spectrum import principal_axes
from worldprobe.machine.fitting import fitted_on_device, in_float32, in_float64

_ITERATIONS = 40
_MOST_PENALTIES = 10
_PENALTY_STEP = 6
_TOLERANCE = 3e-4
# A weaker penalty must lower the validation loss by this share, and by this many nats.
_WORTH_A_STEP = 0.01
_NEGLIGIBLE_LOSS = 1e-4


@dataclass(frozen=True, eq=False)
class LogisticProbe:
    """Its logits are `X @ weights + bias`, with one run of `classes` columns for each cell."""

    weights: Tensor  # (d, cells * classes)
    bias: Tensor  # (cells * classes,)
    alpha: float
    classes: int

    @fitted_on_device
    def predict(self, X: Tensor) -> Tensor:
        """The probabilities (m, cells * classes) for `X` (m, d), in float64."""
        logits = in_float64(as_queries(X, self.weights)) @ in_float64(self.weights) + in_float64(self.bias)
        return logits.unflatten(1, (-1, self.classes)).softmax(dim=2).flatten(1)


class _LabelledRows:
    """`inputs` (r + 1, m) are coordinates and a constant. Rows come last, which makes a softmax of few classes fast."""

    def __init__(self, coordinates: Tensor, one_hot: Tensor, classes: int) -> None:
        self.inputs = torch.nn.functional.pad(coordinates, (0, 1), value=1).T.contiguous()
        self.one_hot = in_float32(one_hot).T.contiguous().unflatten(0, (-1, classes))

    def log_probabilities(self, weights: Tensor) -> Tensor:
        """Returns (cells, classes, m) for `weights` (cells * classes, r + 1).

        They are clamped, since denormal probabilities would be slow.
        """
        return (weights @ self.inputs).view_as(self.one_hot).log_softmax(dim=1).clamp_min_(-50)

    def mean_loss(self, weights: Tensor) -> float:
        return -float((self.log_probabilities(weights) * self.one_hot).sum(dim=1).mean())

    def fitted(self, start: Tensor, alpha: float) -> Tensor:
        """The weights that minimise the summed loss plus alpha |weights|^2 / 2. The bias goes free."""
        penalty = self.inputs.new_full((len(self.inputs),), alpha)
        penalty[-1] = 0
        logs = self.log_probabilities(start)
        # The solver sees the loss as a share of this, so that its tolerance is relative.
        unit = 1 - float(torch.dot(logs.flatten(), self.one_hot.flatten()))
        chances = logs.exp_().flatten(0, 1)
        curvature = (chances * (1 - chances)).mean(dim=1, keepdim=True).clamp_min(1 / chances.shape[1])
        scale = (curvature * self.inputs.square().sum(dim=1) + penalty).div(unit).rsqrt()
        # The solver looks at its numbers dozens of times in each step, and a GPU would wait for each look.
        step = torch.zeros(start.shape)
        optimiser = torch.optim.LBFGS(
            [step], 1, _ITERATIONS, None, 0, _TOLERANCE, history_size=8, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            weights = start + scale * in_float32(step)
            logs = self.log_probabilities(weights)
            total = (penalty * weights.square()).sum() / 2 - torch.dot(logs.flatten(), self.one_hot.flatten())
            errors = logs.exp_().sub_(self.one_hot).flatten(0, 1)
            step.grad = (scale * (errors @ self.inputs.T + penalty * weights) / unit).cpu()
            return total.cpu() / unit

        optimiser.step(loss)
        return start + scale * in_float32(step)


@dataclass(frozen=True, eq=False)
class PrincipalRows:
    """Rows X (n, d) as float32 `coordinates` (n, r) = (X - mean) @ axes. Any number of targets can share them."""

    mean: Tensor  # (d,)
    axes: Tensor  # (d, r), each of length 1 / size
    size: float  # of a typical entry of X
    coordinates: Tensor

    @classmethod
    def of(cls, X: Tensor) -> "PrincipalRows":
        centred = in_float64(X, copy=True)
        mean = centred.mean(dim=0)
        size = float(centred.sub_(mean).square().mean().sqrt()) or 1
        axes = principal_axes(centred, X.shape[1]) / size
        return cls(mean, axes, size, in_float32(centred @ axes))


def fit_logistic(
    X: PrincipalRows, one_hot: Tensor, validation: Tensor, classes: int, alpha: float
) -> tuple[LogisticProbe, LogisticProbe]:
    """A probe on all n rows of `X`, and one without the `validation` (n,) rows, which choose the penalty.

    `one_hot` is (n, cells * classes). The penalties fall from `alpha` for as long as that helps.
    """
    coordinates = X.coordinates
    alpha = max(alpha / X.size**2, 1e-6)
    training, held_out = (
        _LabelledRows(coordinates[rows], one_hot[rows], classes) for rows in (~validation, validation)
    )

    weights = coordinates.new_zeros(one_hot.shape[1], coordinates.shape[1] + 1)
    weights[:, -1] = (training.one_hot.sum(dim=2).flatten() + 1e-3).log()
    tuned = training.fitted(weights, alpha)
    least = held_out.mean_loss(tuned)
    for _ in range(_MOST_PENALTIES):
        weights = training.fitted(tuned, alpha / _PENALTY_STEP)
        loss = held_out.mean_loss(weights)
        if not loss < least:
            break
        gain = least - loss
        tuned = weights
        least = loss
        alpha = alpha / _PENALTY_STEP
        if gain < max(_WORTH_A_STEP * loss, _NEGLIGIBLE_LOSS):
            break

    def probe(weights: Tensor) -> LogisticProbe:
        exact = in_float64(weights)
        raw = X.axes @ exact[:, :-1].T
        return LogisticProbe(raw, exact[:, -1] - X.mean @ raw, alpha * X.size**2, classes)

    return probe(_LabelledRows(coordinates, one_hot, classes).fitted(tuned, alpha)), probe(tuned)
