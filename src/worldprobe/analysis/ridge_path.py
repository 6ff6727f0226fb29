"""Ridge at many penalties, by whichever solver suits the size of the problem."""

import torch
from torch import Tensor

from worldprobe.analysis.band import solve_shifted
from worldprobe.analysis.spectrum import apply, gram
from worldprobe.analysis.streaming import RunningSums, Stream

_HELD_NUMBERS = 2**26


class RidgePath:
    """Takes in rows, and can be solved after any of them. `Y` (n, k) has a row for every row number.

    Fewer rows than columns are held in memory, if they fit, and solved through their kernel. Otherwise they stream
    into a Gram matrix, so that memory grows with their width and not with their number.
    """

    def __init__(self, Y: Tensor) -> None:
        self._Y, self._sums = Y, RunningSums(Y)
        self._held: list[tuple[Tensor, Tensor]] = []
        self._gram: Tensor | None = None

    def add(self, stream: Stream) -> None:
        for rows, block in stream():
            self._held.append((rows, self._sums.add(rows, block)))
            count, width = self._sums.count, block.shape[1]
            if count >= width or count * width > _HELD_NUMBERS:
                for _, shifted in self._held:
                    self._gram = gram(shifted, onto=self._gram)
                self._held.clear()
        self.moments = self._sums.moments()

    def weights(self, alphas: Tensor, gain: Tensor | None = None) -> Tensor:
        """Float64 (a, d, k) for `alphas` (a,). With a `gain` (d,), the penalty falls on units that are scaled by it."""
        moments, shift = self.moments, self.moments.mean - self._sums.origin
        if not moments.varies.any():
            return alphas.new_zeros(len(alphas), *moments.covariance.shape)
        gain = torch.ones_like(shift) if gain is None else gain
        if self._gram is None:
            numbers, shifted = (torch.cat(part) for part in zip(*self._held, strict=True))
            centred, sides = shifted.sub_(shift).mul_(gain), self._Y[numbers] - moments.target_mean
            return gain[:, None] * apply(centred.T, solve_shifted(_mirrored(gram(centred.T)), sides, alphas))
        product = _mirrored(self._gram).addr_(shift, shift, alpha=-moments.count).mul_(gain).mul_(gain[:, None])
        return gain[:, None] * solve_shifted(product, gain[:, None] * moments.covariance * moments.count, alphas)


def _mirrored(lower: Tensor) -> Tensor:
    return lower.tril().add_(lower.tril(-1).T)
