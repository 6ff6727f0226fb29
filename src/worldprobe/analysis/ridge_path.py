"""Ridge at many penalties, by whichever solver suits the size of the problem."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from worldprobe.analysis.band import solve_shifted
from worldprobe.analysis.spectrum import apply, gram
from worldprobe.analysis.streaming import RunningSums, Stream
from worldprobe.machine.devices import rounds_products
from worldprobe.machine.fitting import fitting_device, in_float32, in_float64

_HELD_NUMBERS = 2**26
# A float32 Gram matrix serves if its least eigenvalue is so many times its rounding error.
_RESOLVED = 100


class RidgePath:
    """Takes in rows, and can be solved after any of them. `Y` (n, k) has a row for every row number.

    Fewer rows than columns are held in memory, if they fit, and solved through their kernel. Otherwise they stream
    into a Gram matrix, so that memory grows with their width and not with their number.

    Most GPUs are dozens of times as slow in float64, so there the Gram matrix is summed in float32. Where the units
    are so collinear that its rounding would show, it is summed again in float64. The `moments` and the weights are
    float64, and lie where `in_float64` puts a tensor.
    """

    def __init__(self, Y: Tensor) -> None:
        self._Y = Y
        self._sums = RunningSums(Y)
        self._held: list[tuple[Tensor, Tensor]] = []
        self._streams: list[Stream] = []
        self._gram: Tensor | None = None
        may_round = fitting_device().type != "cpu" and not rounds_products(fitting_device())
        self._in_precision: Callable[[Tensor], Tensor] = in_float32 if may_round else in_float64

    def add(self, stream: Stream) -> None:
        self._streams.append(stream)
        for rows, block in stream():
            self._held.append((rows, self._sums.add(rows, block)))
            count = self._sums.count
            width = block.shape[1]
            if count >= width or count * width > _HELD_NUMBERS:
                for _, shifted in self._held:
                    self._gram = gram(self._in_precision(shifted), onto=self._gram)
                self._held.clear()
        self.moments = self._sums.moments()
        if self._gram is not None and self._gram.dtype == torch.float32 and not self._is_resolved(self._gram):
            self._in_precision = in_float64
            self._gram = None
            for _, block in chain.from_iterable(each() for each in self._streams):
                self._gram = gram(in_float64(block) - self._sums.origin, onto=self._gram)

    def _centred(self, lower: Tensor) -> Tensor:
        """The whole Gram matrix (d, d) about the mean, from the `lower` triangle of that about the origin."""
        shift = self.moments.mean - self._sums.origin
        return _mirrored(in_float64(lower)).addr_(shift, shift, alpha=-self.moments.count)

    def _is_resolved(self, lower: Tensor) -> bool:
        """Whether the least eigenvalue of a float32 Gram matrix lies well above its rounding error.

        Each entry is rounded relative to the sizes of its two units, and those errors add up as noise does.
        """
        sizes = in_float64(lower.diagonal())
        product = self._centred(lower)
        floor = _RESOLVED * torch.finfo(torch.float32).eps * len(sizes) ** 0.5
        # A constant unit has no error, and must not make the matrix singular.
        product.diagonal().sub_((floor * sizes).where(self.moments.variance > 0, -1))
        return bool(sizes.isfinite().all() & (torch.linalg.cholesky_ex(product).info == 0))

    def weights(self, alphas: Tensor, gain: Tensor | None = None) -> Tensor:
        """Returns float64 weights (a, d, k) at the `alphas` (a,).

        With a `gain` (d,), the penalty falls on units that are scaled by it.
        """
        moments = self.moments
        shift = self.moments.mean - self._sums.origin
        if not moments.varies.any():
            return alphas.new_zeros(len(alphas), *moments.covariance.shape)
        gain = torch.ones_like(shift) if gain is None else gain
        if self._gram is None:
            numbers, shifted = (torch.cat(part) for part in zip(*self._held, strict=True))
            centred = shifted.sub_(shift).mul_(gain)
            sides = in_float64(self._Y[numbers]) - moments.target_mean
            return gain[:, None] * apply(centred.T, solve_shifted(_mirrored(gram(centred.T)), sides, alphas))
        product = self._centred(self._gram).mul_(gain).mul_(gain[:, None])
        return gain[:, None] * solve_shifted(product, gain[:, None] * moments.covariance * moments.count, alphas)


def _mirrored(lower: Tensor) -> Tensor:
    return lower.tril().add_(lower.tril(-1).T)
