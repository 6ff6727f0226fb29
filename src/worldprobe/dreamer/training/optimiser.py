"""LaProp with adaptive gradient clipping: normalise each gradient first, and apply momentum after."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_CLIP = 0.3
_MOMENTUM_DECAY = 0.9
_SQUARE_DECAY = 0.999
_EPSILON = 1e-20


class Optimiser:
    def __init__(self, weights: Sequence[Tensor], learning_rate: float, warmup: int) -> None:
        self.weights = list(weights)
        self.learning_rate = learning_rate
        self.warmup = warmup
        self.squares = [torch.zeros_like(weight) for weight in self.weights]
        self.momenta = [torch.zeros_like(weight) for weight in self.weights]
        # On the device, so that a CUDA graph's replays advance the schedule.
        self.count = torch.zeros((), dtype=torch.int64, device=self.weights[0].device)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        ramp = (self.count / self.warmup).clamp_max(1) if self.warmup else 1.0
        self.count += 1
        limits = _CLIP * torch.stack(torch._foreach_norm(self.weights)).clamp_min(1e-3)
        excess = (torch.stack(torch._foreach_norm(list(gradients))) / limits).clamp_min(1)
        steps = list(torch._foreach_div(list(gradients), excess.unbind()))

        torch._foreach_mul_(self.squares, _SQUARE_DECAY)
        torch._foreach_addcmul_(self.squares, steps, steps, 1 - _SQUARE_DECAY)
        deviations = list(torch._foreach_div(self.squares, self._filled(_SQUARE_DECAY)))
        torch._foreach_sqrt_(deviations)
        torch._foreach_add_(deviations, _EPSILON)
        torch._foreach_div_(steps, deviations)
        del deviations

        torch._foreach_lerp_(self.momenta, steps, 1 - _MOMENTUM_DECAY)
        rate = self.learning_rate * ramp / self._filled(_MOMENTUM_DECAY)
        torch._foreach_sub_(self.weights, torch._foreach_mul(self.momenta, rate))

    def _filled(self, decay: float) -> Tensor:
        """1 - decay^count, without the cancellation that costs four digits at the first step."""
        return -torch.expm1(self.count * math.log(decay))
