"""A regressing MLP with one hidden layer, trained on rows that come in blocks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.analysis.streaming import Moments, Stream
from worldprobe.analysis.training import AdamW, DenseLayers

HIDDEN = 256
_BATCH, _LEARNING_RATE = 128, 1e-3
_MOST_EPOCHS, _PATIENCE = 40, 3
_SHUFFLED_NUMBERS = 2**26


@dataclass(frozen=True, eq=False)
class _Scaling:
    """Inputs get unit variance, or 0 if they are constant. Targets share one scale, so that errors keep their ratio."""

    mean: Tensor  # (d,)
    gain: Tensor  # (d,)
    target_mean: Tensor  # (k,)
    target_scale: float

    def inputs(self, X: Tensor) -> Tensor:
        return (X - self.mean).mul_(self.gain)


@dataclass(frozen=True, eq=False)
class MLPRegressor:
    network: DenseLayers
    scaling: _Scaling
    weight_decay: float

    def predict(self, X: Tensor) -> Tensor:
        """(m, d) to (m, k)."""
        scaling = self.scaling
        return self.network.forward(scaling.inputs(X))[-1] * scaling.target_scale + scaling.target_mean


class _CandidateMLP:
    """One weight decay's network, and the best that it has been."""

    def __init__(self, widths: list[int], weight_decay: float, seed: int) -> None:
        self.network = DenseLayers(widths, torch.device("cpu"))
        self.network.randomize(torch.Generator().manual_seed(seed))
        self.optimiser = AdamW(self.network, _LEARNING_RATE, weight_decay)
        self.best, self.best_error, self.best_epoch = self.network.parameters.clone(), math.inf, 0


def fit_streamed_mlp(train: Stream, validation: Stream, Y: Tensor, decays: Sequence[float], seed: int) -> MLPRegressor:
    """Regress `Y` (n, k) with AdamW. The `validation` rows choose the epoch, and one of the weight `decays`."""
    moments = Moments.of(train, Y)
    target_mean = moments.target_mean.float()
    spread = sum(float((Y[rows] - target_mean).square().mean(1).sum()) for rows, _ in train()) / moments.count
    # A unit that is nearly silent in training must not be magnified without bound.
    gain = moments.variance.clamp_min(1e-2 * moments.variance.mean()).rsqrt().where(moments.varies, 0)
    scaling = _Scaling(moments.mean.float(), gain.float(), target_mean, math.sqrt(spread) or 1)
    targets = (Y - target_mean) / scaling.target_scale

    candidates = [_CandidateMLP([len(gain), HIDDEN, Y.shape[1]], decay, seed) for decay in decays]
    going, generator = candidates, torch.Generator().manual_seed(seed)
    for epoch in range(1, _MOST_EPOCHS + 1):
        for rows, X in _batches(train, scaling, generator):
            for one in going:
                one.network.backward(X, targets[rows], regress=True)
                one.optimiser.step()
        errors = torch.zeros(len(going))
        for rows, block in validation():
            X = scaling.inputs(block)
            errors += torch.stack([(one.network.forward(X)[-1] - targets[rows]).square().sum() for one in going])
        for one, error in zip(going, errors.tolist(), strict=True):
            if error < one.best_error:
                one.best, one.best_error, one.best_epoch = one.network.parameters.clone(), error, epoch
        if not (going := [one for one in going if epoch - one.best_epoch < _PATIENCE]):
            break
    winner = min(candidates, key=lambda one: one.best_error)
    winner.network.parameters.copy_(winner.best)
    return MLPRegressor(winner.network, scaling, winner.optimiser.weight_decay)


def _batches(stream: Stream, scaling: _Scaling, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Shuffled within as many blocks as are held at once."""
    blocks = iter(stream())
    while True:
        held, numbers = [], 0
        for rows, block in blocks:
            held.append((rows, scaling.inputs(block)))
            if (numbers := numbers + block.numel()) >= _SHUFFLED_NUMBERS:
                break
        if not held:
            return
        rows, X = (torch.cat(part) for part in zip(*held, strict=True))
        for chosen in torch.randperm(len(rows), generator=generator).split(_BATCH):
            yield rows[chosen], X.index_select(0, chosen)
