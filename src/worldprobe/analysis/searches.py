"""The probes that a scan fits: each is trained on the training rows, and tuned on the validation rows."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.analysis.ridge_path import RidgePath
from worldprobe.analysis.spectrum import apply
from worldprobe.analysis.streamed_mlp import MLPRegressor, fit_streamed_mlp
from worldprobe.analysis.streaming import Moments, Stream, in_order, only, robust_scaler

K = TypeVar("K", bound=Hashable)

_FEWEST_EPOCH_ROWS = 2_048


class Fitted(NamedTuple):
    """Both have `predict`. Only `tuned` has never seen the validation rows, so only it can be judged on them."""

    probe: Any
    tuned: Any


@dataclass(frozen=True)
class RidgeSearch:
    """Ridge, at the best of two penalties a decade from 10^`least_power` to 1,000 times a unit's mean sum of squares.

    A first token can be a thousand times as large as the rest, and then the penalty that suits them is a tiny share.
    With `refit`, the validation rows join the fit once they have chosen the penalty.
    """

    least_power: int = -8
    refit: bool = True
    name = "ridge"
    shares_work = True  # One decomposition serves any number of targets.

    def fit(self, states: Stream, train: Tensor, validation: Tensor, targets: Mapping[K, Tensor]) -> dict[K, Fitted]:
        """A probe for each of the `targets` (n, k), in the target's dtype. `train` and `validation` are masks (n,)."""
        Y, widths = torch.cat(list(targets.values()), 1), [target.shape[1] for target in targets.values()]
        columns = dict(zip(targets, torch.arange(Y.shape[1]).split(widths), strict=True))
        solver = RidgePath(Y)
        solver.add(only(states, train))
        moments = solver.moments
        shares = 10 ** (torch.arange(2 * self.least_power, 7, dtype=torch.float64) / 2)
        alphas = shares * moments.count * moments.variance.mean()
        path = solver.weights(alphas)

        errors = path.new_zeros(len(alphas), Y.shape[1])
        for rows, block in only(states, validation)():
            errors += (apply(block.double() - moments.mean, path) + moments.target_mean - Y[rows]).square().sum(1)
        best = [int(errors[:, own].sum(1).argmin()) for own in columns.values()]

        def probes(moments: Moments, weights: Sequence[Tensor]) -> Iterator[RidgeProbe]:
            for name, every, at in zip(targets, weights, best, strict=True):
                own = every[:, columns[name]].to(targets[name].dtype)
                bias = moments.target_mean[columns[name]] - moments.mean @ own.double()
                yield RidgeProbe(own, bias.to(own.dtype), float(alphas[at]))

        final = tuned = list(probes(moments, [path[at] for at in best]))
        if self.refit:
            solver.add(only(states, validation & ~train))
            final = list(probes(solver.moments, solver.weights(alphas[best]).unbind()))
        return dict(zip(targets, map(Fitted, final, tuned), strict=True))


@dataclass(frozen=True)
class MLPSearch:
    """An MLP with one hidden layer, at the best epoch and the best of the weight `decays`.

    With `robust`, inputs are scaled by their bulk and clipped, and a small dataset is gone through several times in
    an epoch, so that neither a few huge rows nor too few steps decide the fit.
    """

    decays: tuple[float, ...] = (0.1,)
    seed: int = 0
    robust: bool = True
    name = "mlp"
    shares_work = False

    def fit(self, states: Stream, train: Tensor, validation: Tensor, targets: Mapping[K, Tensor]) -> dict[K, Fitted]:
        scale = robust_scaler(states, train) if self.robust else lambda block: block
        passes = -(-_FEWEST_EPOCH_ROWS // int(train.sum())) if self.robust else 1

        def scaled(chosen: Tensor, passes: int = 1) -> Stream:
            return lambda: ((rows, scale(block)) for _ in range(passes) for rows, block in only(states, chosen)())

        fitted = {}
        for name, target in targets.items():
            network = fit_streamed_mlp(
                scaled(train, passes), scaled(validation), target.float(), self.decays, self.seed
            )
            probe = _ScaledMLP(scale, network)
            fitted[name] = Fitted(probe, probe)
        return fitted


@dataclass(frozen=True)
class NonlinearSearch:
    """Ridge, with an MLP added that learns what ridge leaves. The validation rows choose how much of it to add."""

    seed: int = 0
    name = "nonlinear"
    shares_work = False

    def fit(self, states: Stream, train: Tensor, validation: Tensor, targets: Mapping[K, Tensor]) -> dict[K, Fitted]:
        fitted = {}
        for name, (linear, tuned) in RidgeSearch().fit(states, train, validation, targets).items():
            left = targets[name] - in_order(states, len(train), [tuned.predict])[0]
            mlp = MLPSearch(seed=self.seed).fit(states, train, validation, {name: left})[name].probe
            added = in_order(only(states, validation), len(train), [mlp.predict])[0][validation]
            share = float(((added * left[validation]).sum() / added.square().sum()).nan_to_num().clamp(0, 1))
            fitted[name] = Fitted(_Sum(linear, mlp, share), _Sum(tuned, mlp, share))
        return fitted


class _Sum(NamedTuple):
    linear: RidgeProbe
    further: Any
    share: float

    def predict(self, states: Tensor) -> Tensor:
        return self.linear.predict(states) + self.share * self.further.predict(states)


class _ScaledMLP(NamedTuple):
    scale: Any
    network: MLPRegressor

    def predict(self, states: Tensor) -> Tensor:
        return self.network.predict(self.scale(states))
