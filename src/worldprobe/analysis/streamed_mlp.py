"""A regressing MLP with one hidden layer, trained on rows that come in blocks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.streaming import Moments, Stream
from worldprobe.analysis.training import AdamW, DenseLayers
from worldprobe.machine.fitting import fitted_on_device, fitting_device, in_float32

HIDDEN = 256
_BATCH = 128
_LEARNING_RATE = 1e-3
_MOST_EPOCHS = 40
_PATIENCE = 3
_SHUFFLED_NUMBERS = 2**26
_SCORED_ROWS = 2_048


@dataclass(frozen=True, eq=False)
class _Scaling:
    """Inputs get unit variance, or 0 if they are constant. Targets share one scale, so that errors keep their ratio."""

    mean: Tensor  # (d,)
    gain: Tensor  # (d,)
    target_mean: Tensor  # (k,)
    target_scale: float

    def inputs(self, X: Tensor) -> Tensor:
        return (in_float32(X) - in_float32(self.mean)).mul_(in_float32(self.gain))


@dataclass(frozen=True, eq=False)
class MLPRegressor:
    hidden: tuple[Tensor, Tensor]  # weights (d, h) and bias (h,)
    output: tuple[Tensor, Tensor]  # weights (h, k) and bias (k,)
    scaling: _Scaling
    weight_decay: float

    @fitted_on_device
    def predict(self, X: Tensor) -> Tensor:
        """Returns the predictions (m, k) for `X` (m, d)."""
        weights, bias = map(in_float32, self.hidden)
        hidden = torch.addmm(bias, self.scaling.inputs(X), weights).relu_()
        weights, bias = map(in_float32, self.output)
        return torch.addmm(bias, hidden, weights) * self.scaling.target_scale + in_float32(self.scaling.target_mean)


class _CandidateMLP:
    """One weight decay's network, and the best that it has been."""

    def __init__(self, widths: list[int], weight_decay: float, seed: int) -> None:
        self.network = DenseLayers(widths, fitting_device())
        self.network.randomize(torch.Generator().manual_seed(seed))
        self.optimiser = AdamW(self.network, _LEARNING_RATE, weight_decay)
        self.best = self.network.parameters.clone()
        self.best_error = math.inf
        self.best_epoch = 0


@fitted_on_device
def fit_streamed_mlp(train: Stream, validation: Stream, Y: Tensor, decays: Sequence[float], seed: int) -> MLPRegressor:
    """Regress `Y` (n, k) with AdamW. The `validation` rows choose the epoch, and one of the weight `decays`."""
    moments = Moments.of(train, Y)
    Y = in_float32(Y)
    target_mean = in_float32(moments.target_mean)
    spread = float(sum((Y[rows] - target_mean).square().mean(1).sum() for rows, _ in train())) / moments.count
    # A unit that is nearly silent in training must not be magnified without bound.
    gain = moments.variance.clamp_min(1e-2 * moments.variance.mean()).rsqrt().where(moments.varies, 0)
    scaling = _Scaling(in_float32(moments.mean), in_float32(gain), target_mean, math.sqrt(spread) or 1)
    targets = (Y - target_mean) / scaling.target_scale
    training, held_out = (_ScaledRows(stream, scaling, targets) for stream in (train, validation))

    candidates = [_CandidateMLP([len(gain), HIDDEN, Y.shape[1]], decay, seed) for decay in decays]
    going = candidates
    generator = torch.Generator().manual_seed(seed)
    for epoch in range(1, _MOST_EPOCHS + 1):
        for X, wanted in training:
            for batch in torch.randperm(len(X), generator=generator).to(X.device).split(_BATCH):
                pair = X.index_select(0, batch), wanted.index_select(0, batch)
                for one in going:
                    one.network.backward(*pair, regress=True)
                    one.optimiser.step()
        errors = Y.new_zeros(len(going))
        for X, wanted in held_out:
            for rows, own in zip(X.split(_SCORED_ROWS), wanted.split(_SCORED_ROWS), strict=True):
                errors += torch.stack([(one.network.forward(rows)[-1] - own).square().sum() for one in going])
        for one, error in zip(going, errors.tolist(), strict=True):
            if error < one.best_error:
                one.best = one.network.parameters.clone()
                one.best_error = error
                one.best_epoch = epoch
        if not (going := [one for one in going if epoch - one.best_epoch < _PATIENCE]):
            break
    winner = min(candidates, key=lambda one: one.best_error)
    winner.network.parameters.copy_(winner.best)
    return MLPRegressor(winner.network.export(0), winner.network.export(1), scaling, winner.optimiser.weight_decay)


class _ScaledRows:
    """Inputs (m, d) and their targets (m, k) on the device that fits, in parts as large as are shuffled together.

    Rows that make only one part are kept there from one epoch to the next.
    """

    def __init__(self, stream: Stream, scaling: _Scaling, targets: Tensor) -> None:
        self._stream = stream
        self._scaling = scaling
        self._targets = targets
        self._whole: tuple[Tensor, Tensor] | None = None

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self._whole:
            yield self._whole
            return
        held = []
        numbers = 0
        is_whole = True
        for rows, block in self._stream():
            held.append((self._scaling.inputs(block), self._targets[rows]))
            if (numbers := numbers + block.numel()) >= _SHUFFLED_NUMBERS:
                yield _joined(held)
                held = []
                numbers = 0
                is_whole = False
        if held:
            last = _joined(held)
            self._whole = last if is_whole else None
            yield last


def _joined(blocks: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    inputs, targets = zip(*blocks, strict=True)
    return torch.cat(inputs), torch.cat(targets)
