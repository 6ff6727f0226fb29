"""Layers, with the official names and layouts, so that an official checkpoint loads with no conversion.

Parameters are float32. A layer computes in the dtype of its input.
"""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_NORM_EPSILON = 1e-4
# Restores unit variance to a normal distribution cut off at two deviations.
_TRUNCATION_GAIN = 1.1368


class Weights(nn.Module):
    """A `kernel` whose last axis is the output, and a `bias`. They hold nothing until initialised or loaded."""

    def __init__(self, *shape: int, biases: int | None = None, gain: float = 1.0) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.zeros(biases or shape[-1]))
        self.gain = gain

    @torch.no_grad()
    def initialise(self, generator: torch.Generator) -> None:
        nn.init.trunc_normal_(self.kernel, generator=generator)
        self.kernel.mul_(self.gain * _TRUNCATION_GAIN / math.sqrt(math.prod(self.kernel.shape[:-1])))

    def cast(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        kernel = self.kernel
        bias = self.bias
        return (kernel, bias) if dtype == kernel.dtype else (kernel.to(dtype), bias.to(dtype))


class Dense(Weights):
    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__(inputs, outputs, gain=gain)

    def forward(self, x: Tensor) -> Tensor:
        kernel, bias = self.cast(x.dtype)
        return torch.addmm(bias, x, kernel) if x.ndim == 2 else F.linear(x, kernel.T, bias)


class Block(Weights):
    """A block-diagonal dense layer."""

    def __init__(self, inputs: int, outputs: int, blocks: int) -> None:
        super().__init__(blocks, inputs // blocks, outputs // blocks, biases=outputs)

    def cast(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The kernel (G, in/G, out/G) and the bias (G, 1, out/G), as `baddbmm` takes them."""
        kernel, bias = super().cast(dtype)
        return kernel, bias.view(len(kernel), 1, -1)

    def forward(self, x: Tensor) -> Tensor:
        """(N, in) to (G, N, out/G)."""
        kernel, bias = self.cast(x.dtype)
        return torch.baddbmm(bias, x.unflatten(1, (len(kernel), -1)).transpose(0, 1), kernel)


class NormSiLU(nn.Module):
    """RMS normalisation over the last axis, in float32, and then SiLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32:
            return self.forward(x.float()).to(x.dtype)
        if torch.is_grad_enabled():
            return _FusedNormSiLU.apply(x, self.scale)
        return F.silu((x * _inverse_rms(x)).mul_(self.scale), inplace=True)


@cache
def _epsilon(device: torch.device) -> Tensor:
    """As a tensor, it lets one operation do the work of three. In the time loop, their number is what costs."""
    return torch.tensor(_NORM_EPSILON, device=device)


def _inverse_rms(x: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.addcmul(_epsilon(x.device), length, length, value=1 / x.shape[-1]).rsqrt_()


class _FusedNormSiLU(torch.autograd.Function):
    """Written out because autograd's version makes twice the passes over memory, and keeps three tensors for one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
        inverse = _inverse_rms(x)
        unit = x * inverse
        ctx.save_for_backward(unit, inverse, scale)
        return F.silu(unit * scale, inplace=True)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
        unit, inverse, scale = ctx.saved_tensors
        inner = torch.ops.aten.silu_backward(outer, unit * scale)
        product = (inner * unit).reshape(-1, len(scale))
        along = (product @ scale).view(inverse.shape)
        gradient = inner.mul_(scale).addcmul_(unit, along, value=-1 / len(scale)).mul_(inverse)
        return gradient, product.sum(0)
