"""The encoder and the decoder. Feature maps are (N, rows, columns, channels) throughout."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldprobe.dreamer.networks.architecture import Architecture
from worldprobe.dreamer.networks.layers import Block, Dense, NormSiLU, Weights

# On the CPU, frames go through all the stages in chunks whose widest feature map stays in the cache.
_CHUNK_BYTES = 2**23


def _chunks(frames: Tensor, channels: int) -> tuple[Tensor, ...]:
    return frames.split(max(16, _CHUNK_BYTES // (64 * 64 * 4 * channels))) if frames.is_cpu else (frames,)


def _for_torch(kernel: Tensor) -> Tensor:
    """(row, column, in, out) to PyTorch's order of axes, channels last in memory."""
    return kernel.permute(3, 0, 1, 2).contiguous().permute(0, 3, 1, 2)


def _convolve(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), kernel, bias, padding=kernel.shape[-1] // 2).permute(0, 2, 3, 1)


def _merge_doubling(kernel: Tensor) -> Tensor:
    """(5, 5, in, out) to (3, 3, in, 4 out): the same as doubling first, at 36% of the work.

    After doubling, neighbouring taps read the same source pixel, and can be added up. Which ones do depends on
    whether the output pixel is even or odd, so each source pixel has 2 x 2 groups of outputs.
    """

    def merge(k: Tensor) -> Tensor:
        """(5, ...) to (2 parities, 3, ...)."""
        return torch.stack([k[0] + k[1], k[2] + k[3], k[4], k[0], k[1] + k[2], k[3] + k[4]]).unflatten(0, (2, 3))

    merged = merge(merge(kernel).movedim(2, 0))  # (column parity, column, row parity, row, in, out)
    return merged.permute(3, 1, 4, 2, 0, 5).flatten(3)


def _shuffle(x: Tensor) -> Tensor:
    """(N, R, C, 4 K) to (N, 2 R, 2 C, K)."""
    n, rows, columns, _ = x.shape
    return x.reshape(n, rows, columns, 2, -1).transpose(2, 3).reshape(n, 2 * rows, 2 * columns, -1)


def _unshuffle(images: Tensor) -> Tensor:
    """uint8 (N, 64, 64, 3) to (N, 12288) in the decoder's own order, which spares shuffling floats there and back."""
    pairs = images.reshape(-1, 32, 2, 32, 6).view(torch.int16)  # half as many elements to move
    return pairs.transpose(2, 3).flatten(1).view(torch.uint8)


class _SquaredError(torch.autograd.Function):
    """The sum over each row of (sigmoid(logits) - pixels / 255)^2, keeping one tensor for the backward pass."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, pixels: Tensor) -> Tensor:
        made = logits.sigmoid()
        error = torch.add(made, pixels.float(), alpha=-1 / 255)
        ctx.save_for_backward(torch.ops.aten.sigmoid_backward(error, made))
        return error.square_().sum(1)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * (2 * outer).unsqueeze(1), None


class FrameEncoder(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.width = shape.channels[0]
        self.stages: list[tuple[Weights, NormSiLU]] = []
        for index, (inputs, outputs) in enumerate(zip((3, *shape.channels), shape.channels, strict=False)):
            self.stages.append((Weights(5, 5, inputs, outputs), NormSiLU(outputs)))
            self.add_module(f"cnn{index}", self.stages[-1][0])
            self.add_module(f"cnn{index}norm", self.stages[-1][1])

    def forward(self, images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """uint8 (..., 64, 64, 3) to tokens (..., 64 depth)."""
        stages = [(_for_torch(conv.kernel.to(dtype)), conv.bias.to(dtype), norm) for conv, norm in self.stages]
        tokens = []
        for chunk in _chunks(images.reshape(-1, 64, 64, 3), self.width):
            x = chunk.to(dtype).div_(255).sub_(0.5)
            for kernel, bias, norm in stages:
                x = norm(F.max_pool2d(_convolve(x, kernel, bias).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1))
            tokens.append(x.flatten(1))
        return torch.cat(tokens).view(*images.shape[:-3], -1)


class Decoder(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        widths = shape.channels
        self.width = widths[0]
        self.sp0 = Block(shape.deter, shape.tokens, 8)
        self.sp1 = Dense(shape.stoch, 2 * shape.units)
        self.sp1norm = NormSiLU(2 * shape.units)
        self.sp2 = Dense(2 * shape.units, shape.tokens)
        self.spnorm = NormSiLU(widths[3])
        self.conv2 = Weights(5, 5, widths[3], widths[2])
        self.conv2norm = NormSiLU(widths[2])
        self.conv1 = Weights(5, 5, widths[2], widths[1])
        self.conv1norm = NormSiLU(widths[1])
        self.conv0 = Weights(5, 5, widths[1], widths[0])
        self.conv0norm = NormSiLU(widths[0])
        self.imgout = Weights(5, 5, widths[0], 3)

    def feature_map(self, deter: Tensor, stoch: Tensor) -> Tensor:
        """(N, D) and (N, S C) to the map (N, 4, 4, 4 depth) that the convolutions start from."""
        recurrent = self.sp0(deter).unflatten(2, (16, -1)).permute(1, 2, 0, 3).flatten(1)
        return self.spnorm((recurrent + self.sp2(self.sp1norm(self.sp1(stoch)))).unflatten(1, (4, 4, -1)))

    def forward(self, deter: Tensor, stoch: Tensor) -> Tensor:
        """(N, D) and (N, S C) to images (N, 64, 64, 3) in [0, 1]."""
        return self.paint(self.feature_map(deter, stoch))

    def paint(self, maps: Tensor) -> Tensor:
        """Feature maps, which may be flattened, to images (N, 64, 64, 3) in [0, 1]."""
        return torch.cat([_shuffle(logits).sigmoid() for logits in self._logits(maps.reshape(len(maps), 4, 4, -1))])

    def squared_error(self, deter: Tensor, stoch: Tensor, images: Tensor) -> Tensor:
        """Against uint8 `images` (N, 64, 64, 3), summed over each: (N,)."""
        pairs = zip(self._logits(self.feature_map(deter, stoch)), _chunks(images, self.width), strict=True)
        return torch.cat([_SquaredError.apply(logits.flatten(1), _unshuffle(real)) for logits, real in pairs])

    def _logits(self, maps: Tensor) -> Iterator[Tensor]:
        """Chunks (n, 32, 32, 12), still to be shuffled into images."""
        weights = [
            (_for_torch(_merge_doubling(conv.kernel).to(maps.dtype)), conv.bias.repeat(4).to(maps.dtype))
            for conv in (self.conv2, self.conv1, self.conv0, self.imgout)
        ]
        for x in _chunks(maps, self.width):
            for stage, norm in zip(weights, (self.conv2norm, self.conv1norm, self.conv0norm), strict=False):
                x = norm(_shuffle(_convolve(x, *stage)))
            yield _convolve(x, *weights[-1]).float()
