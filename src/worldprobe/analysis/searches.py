"""The probes that a scan fits: each is trained on the training rows, and tuned on the validation rows."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from scipy.optimize import nnls
from torch import Tensor

from worldprobe.analysis.logistic import PrincipalRows, fit_logistic
from worldprobe.analysis.nonlinear import KernelFit, QuadraticFit, kernel_fits, quadratic_fits
from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.analysis.ridge_path import RidgePath
from worldprobe.analysis.spectrum import apply
from worldprobe.analysis.streamed_mlp import MLPRegressor, fit_streamed_mlp
from worldprobe.analysis.streaming import RobustScaler, Stream, gathered, in_order, only, robust_scaler, thinned
from worldprobe.machine.fitting import fitted_on_device, in_float32, in_float64

K = TypeVar("K", bound=Hashable)

_FEWEST_EPOCH_ROWS, _KERNEL_ROWS = 2_048, 8_192
_BLOCK_ROWS = 2_048
_WORTH_A_REFIT = 0.95  # The share of the linear probe's error that is left.
_REFITS = 3
# Where the linear probe leaves less than this share of each column's variance, an MLP has too little to gain.
_WORTH_AN_MLP = 0.01
# So many random mixtures of a one-hot target's columns choose about the penalty that all of them would.
_MIXTURES = 16
# Past these sizes, the fits that go through their rows many times take a sample.
_HELD_NUMBERS = 2**25
_HELD_OUTPUTS = 2**21
_MLP_NUMBERS = 2**22


class Fitted(NamedTuple):
    """The final `probe`, and the `tuned` one that has never seen the validation rows.

    Both have `predict`, and only the second can be judged on those rows.
    """

    probe: Any
    tuned: Any


class _Choice(NamedTuple):
    """A target's best penalty so far, with its validation error and its weights (d, k)."""

    error: float
    alpha: Tensor
    gain: Tensor | None
    weights: Tensor


@dataclass(frozen=True)
class RidgeSearch:
    """Ridge, at the best of two penalties a decade from 10^`least_power` to 1,000 times a unit's mean sum of squares.

    A first token can be a thousand times as large as the rest, and then the penalty that suits them is a tiny share.
    With `refit`, the validation rows join the fit once they have chosen the penalty. With `rescale`, units of very
    unlike sizes are also tried standardised. With `logistic`, classes get logistic regression with a ridge penalty.
    With `slack`, the strongest penalty is taken that gives up no more than that share of what the best one explains,
    and standardising must gain more than that.

    Examples:
        >>> scans = wp.scan(X, data, probe=analysis.RidgeSearch(least_power=-4, refit=False))
    """

    least_power: int = -8
    refit: bool = True
    rescale: bool = True
    logistic: bool = True
    slack: float = 0
    name = "ridge"
    shares_work = True  # One decomposition serves any number of targets.

    @fitted_on_device
    def fit(self, states: Stream, train: Tensor, validation: Tensor, targets: Mapping[K, Tensor]) -> dict[K, Fitted]:
        """A probe for each of the `targets` (n, k), in the target's dtype. `train` and `validation` are masks (n,)."""
        solver, columns, chosen = self._tuned(states, train, validation, targets)

        def probe(name: K, weights: Tensor) -> RidgeProbe:
            own = weights.to(targets[name].dtype)
            moments = solver.moments
            bias = moments.target_mean[columns[name]] - moments.mean @ own.double()
            return RidgeProbe(own, bias.to(own.dtype), float(chosen[name].alpha))

        tuned = {name: probe(name, choice.weights) for name, choice in chosen.items()}
        final = dict(tuned)
        if self.refit:
            solver.add(only(states, validation & ~train))
            for gain, names in _by_gain(chosen):
                alphas, places = torch.stack([chosen[name].alpha for name in names]).unique(return_inverse=True)
                path = solver.weights(alphas, gain)
                final |= {name: probe(name, path[at][:, columns[name]]) for name, at in zip(names, places, strict=True)}
        return {name: Fitted(final[name], tuned[name]) for name in targets}

    def _tuned(
        self, states: Stream, train: Tensor, validation: Tensor, targets: Mapping[K, Tensor]
    ) -> tuple[RidgePath, dict[K, Tensor], dict[K, _Choice]]:
        """The solver with the training rows in it, each target's columns there, and the validation rows' choices."""
        Y = torch.cat(list(targets.values()), 1)
        widths = [target.shape[1] for target in targets.values()]
        columns = dict(zip(targets, torch.arange(Y.shape[1]).split(widths), strict=True))
        solver = RidgePath(Y)
        chosen = dict[K, _Choice]()
        solver.add(only(states, train))
        moments = solver.moments
        shares = 10 ** (in_float64(torch.arange(2 * self.least_power, 7)) / 2)
        standardising = moments.standardising_gain if self.rescale else None
        for gain in [None] if standardising is None else [None, standardising]:
            # States that are constant here may vary in the rows of the refit, which then needs a penalty above 0.
            alphas = shares * moments.count * (moments.variance.mean() if gain is None and moments.varies.any() else 1)
            path = solver.weights(alphas, gain)
            errors = path.new_zeros(len(alphas), Y.shape[1])
            for rows, block in only(states, validation)():
                read = apply(in_float64(block) - moments.mean, path) + moments.target_mean
                errors += (read - in_float64(Y[rows])).square().sum(1)
            for name, own in columns.items():
                total = errors[:, own].sum(1)
                error, at = total.min(dim=0)
                # The strongest penalty leaves next to a constant.
                allowed = error + self.slack * (total[-1] - error)
                if self.slack:
                    at = (total <= allowed).nonzero()[-1, 0]
                if name not in chosen or allowed < chosen[name].error:
                    chosen[name] = _Choice(float(error), alphas[at], gain, path[at][:, own])
        return solver, columns, chosen


@dataclass(frozen=True)
class LogisticSearch:
    """Logistic regression for one-hot targets of so many `classes`, from the penalty and scaling that `ridge` chooses.

    Both see the same sample of the rows, and ridge sees a few mixtures of the columns.
    """

    classes: int
    ridge: RidgeSearch

    @fitted_on_device
    def fit(self, states: Stream, train: Tensor, validation: Tensor, targets: Mapping[K, Tensor]) -> dict[K, Fitted]:
        most = max(_HELD_OUTPUTS // max(target.shape[1] for target in targets.values()), 100 * self.classes)
        most = min(most, _HELD_NUMBERS // next(iter(states()))[1].shape[1])
        rows, X = gathered(states, thinned(train, most) | thinned(validation, most // 4))
        blocks = list(zip(rows.split(_BLOCK_ROWS), X.split(_BLOCK_ROWS), strict=True))
        mixtures = {name: _mixed(target) for name, target in targets.items()}
        chosen = self.ridge._tuned(lambda: blocks, train, validation, mixtures)[2]
        fitted = {}
        for gain, names in _by_gain(chosen):
            gain = in_float64(torch.ones(X.shape[1])) if gain is None else gain
            principal = PrincipalRows.of(in_float64(X) * gain)
            for name in names:
                # The logistic loss curves about this much less than the squared one.
                start = float(chosen[name].alpha) / self.classes
                probes = fit_logistic(principal, targets[name][rows], validation[rows], self.classes, start)
                final, tuned = (replace(probe, weights=probe.weights * gain[:, None]) for probe in probes)
                fitted[name] = Fitted(final if self.ridge.refit else tuned, tuned)
        return {name: fitted[name] for name in targets}


def _by_gain(chosen: Mapping[K, _Choice]) -> Iterator[tuple[Tensor | None, list[K]]]:
    """Yields each scaling of the units, with the targets that have chosen it."""
    for gain in {id(choice.gain): choice.gain for choice in chosen.values()}.values():
        yield gain, [name for name, choice in chosen.items() if choice.gain is gain]


def _mixed(target: Tensor) -> Tensor:
    """Random mixtures (n, `_MIXTURES`) of a wider `target` (n, k).

    Any fit's squared error stays about in proportion.
    """
    if target.shape[1] <= _MIXTURES:
        return target
    draws = torch.randn(target.shape[1], _MIXTURES, generator=torch.Generator().manual_seed(0))
    return target @ draws.to(target)


@dataclass(frozen=True)
class MLPSearch:
    """An MLP with one hidden layer, at the best epoch and the best of the weight `decays`.

    With `robust`, inputs are scaled by their bulk and clipped, and a small dataset is gone through several times in
    an epoch, so that neither a few huge rows nor too few steps decide the fit.

    Examples:
        >>> scans = wp.scan(X, data, probe=analysis.MLPSearch(decays=(0.01, 0.1)))
    """

    decays: tuple[float, ...] = (0.1,)
    seed: int = 0
    robust: bool = True
    name = "mlp"
    shares_work = False

    @fitted_on_device
    def fit(self, states: Stream, train: Tensor, validation: Tensor, targets: Mapping[K, Tensor]) -> dict[K, Fitted]:
        """Fits an MLP to each of the `targets` (n, k). `train` and `validation` are masks (n,)."""
        scale = robust_scaler(states, train) if self.robust else None
        passes = math.ceil(_FEWEST_EPOCH_ROWS / int(train.sum())) if self.robust else 1

        def scaled(chosen: Tensor, passes: int = 1) -> Stream:
            def blocks() -> Iterator[tuple[Tensor, Tensor]]:
                for _ in range(passes):
                    for rows, block in only(states, chosen)():
                        yield rows, scale(in_float32(block)) if scale else block

            return blocks

        fitted = {}
        for name, target in targets.items():
            network = fit_streamed_mlp(
                scaled(train, passes), scaled(validation), target.float(), self.decays, self.seed
            )
            probe = _Scaled(scale, network) if scale else network
            fitted[name] = Fitted(probe, probe)
        return fitted


@dataclass(frozen=True)
class NonlinearSearch:
    """The `linear` probe, with non-linear fits of what it leaves added. The validation rows choose how much of each.

    They are kernels on a few directions, quadratics in the strongest ones and, with enough rows, an MLP. The MLP is
    left out where the linear probe leaves under 1% of the variance of each column on the validation rows.

    Examples:
        >>> scans = wp.scan(X, data, probe=analysis.NonlinearSearch(seed=1))
    """

    seed: int = 0
    linear: Any = RidgeSearch()
    name = "nonlinear"
    shares_work = False

    @fitted_on_device
    def fit(self, states: Stream, train: Tensor, validation: Tensor, targets: Mapping[K, Tensor]) -> dict[K, Fitted]:
        """Fits a probe with non-linear parts to each of the `targets` (n, k).

        `train` and `validation` are masks (n,).
        """
        scale = robust_scaler(states, train)
        width = next(iter(states()))[1].shape[1]
        rows, X = gathered(states, thinned(train, min(_KERNEL_ROWS, _HELD_NUMBERS // width)))
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(self.seed))
        rows = rows[order]
        unscaled = in_float32(X)[order]
        X = scale(unscaled)
        held_rows, held = gathered(states, thinned(validation, _KERNEL_ROWS // 4))
        held = in_float32(held)
        centred = _Centred(scale, X.mean(dim=0))
        fitted = {}

        def helpful(parts: Sequence[Any], left: Tensor) -> list[tuple[float, Any]]:
            """The `parts` that help with what is `left` (n, k), and such quadratics, which are quick to fit again."""
            quadratics = quadratic_fits(unscaled, left[rows], partial(_column_errors, held, left[held_rows]))
            return _helpful([*parts, *quadratics], held, left[held_rows])

        for name, (linear, tuned) in self.linear.fit(states, train, validation, targets).items():
            left = (targets[name] - in_order(states, len(train), [tuned.predict])[0]).float()
            error = partial(_column_errors, centred(held), left[held_rows])
            kernels = kernel_fits(X - centred.mean, targets[name][rows].float(), left[rows], error)
            parts: list[Any] = [_Scaled(centred, kernel) for kernel in kernels]
            shares_left = left[held_rows].square().mean(dim=0) / targets[name][train].float().var(dim=0)
            has_much_left = bool((shares_left > _WORTH_AN_MLP).any())
            if has_much_left and train.sum() >= _FEWEST_EPOCH_ROWS:
                some = thinned(train, max(_KERNEL_ROWS, _MLP_NUMBERS // width))
                parts.append(MLPSearch(seed=self.seed).fit(states, some, validation, {name: left})[name].probe)
            added = helpful(parts, left)
            still_left = targets[name][held_rows] - _Sum(tuned, added).predict(held.cpu())
            has_helped = has_much_left and still_left.square().sum() < _WORTH_A_REFIT * left[held_rows].square().sum()
            # The first linear fit has taken some of what the parts explain better, so the two are fitted in turn.
            for _ in range(_REFITS if has_helped and isinstance(self.linear, RidgeSearch) else 0):
                whole, straight = in_order(states, len(train), [_Sum(tuned, added).predict, tuned.predict])
                rest = targets[name] - (whole - straight)
                linear, tuned = self.linear.fit(states, train, validation, {name: rest})[name]
                added = helpful(parts, (targets[name] - in_order(states, len(train), [tuned.predict])[0]).float())
            fitted[name] = Fitted(_Sum(linear, added), _Sum(tuned, added))
        return fitted


def for_classes(search: Any, classes: int) -> Any:
    """The search for a target of so many `classes`, in which logistic regression takes the place of ridge."""
    if isinstance(search, NonlinearSearch):
        return replace(search, linear=for_classes(search.linear, classes))
    return LogisticSearch(classes, search) if isinstance(search, RidgeSearch) and search.logistic else search


def _column_errors(X: Tensor, wanted: Tensor, fit: KernelFit | QuadraticFit) -> Tensor:
    """The squared error of each column of a `fit` that gives several attempts at `wanted` (m, k), side by side."""
    attempts = fit.predict(X).unflatten(1, (-1, wanted.shape[1]))
    return (attempts - in_float32(wanted)[:, None]).square().sum(dim=0).flatten()


def _helpful(parts: Sequence[Any], states: Tensor, left: Tensor) -> list[tuple[float, Any]]:
    """The parts that help to fit what is `left` (m, k) of these `states` (m, d), each with its share."""
    if not parts:
        return []
    outputs = torch.stack([part.predict(states).flatten() for part in parts], dim=1)
    shares, _ = nnls(outputs.cpu().double(), left.flatten().double())
    return [(float(share), part) for share, part in zip(shares, parts, strict=True) if share]


class _Sum(NamedTuple):
    linear: Any
    added: list[tuple[float, Any]]

    def predict(self, states: Tensor) -> Tensor:
        straight = self.linear.predict(states)
        return sum((share * part.predict(states).to(straight.device) for share, part in self.added), straight)


class _Centred(NamedTuple):
    scale: RobustScaler
    mean: Tensor  # (d,), after scaling

    def __call__(self, block: Tensor) -> Tensor:
        return self.scale(block).sub_(self.mean.to(block.device))


class _Scaled(NamedTuple):
    scale: RobustScaler | _Centred
    fit: MLPRegressor | KernelFit

    def predict(self, states: Tensor) -> Tensor:
        return self.fit.predict(self.scale(states))
