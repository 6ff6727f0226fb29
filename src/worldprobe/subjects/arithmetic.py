"""How much arithmetic a pass takes, for a run's estimate."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from worldprobe.subjects.hooks import around_calls

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def operations_of(network: nn.Module, run: Callable[[], Any], steps: int) -> float:
    """Counts the operations of the pass that `run` makes, whose examples have so many `steps` in all.

    The count is the sum, over all weights, of 2 x the weight's entries x its uses. A linear or convolutional layer uses
    its weights once for each place in its output, such as a pixel or a token. Any other weight that is no embedding is
    taken to be used once at each step.
    """
    counted: dict[Tensor, float] = {}

    def count(layer: Any, output: Any) -> None:
        if isinstance(output, Tensor) and not output.is_nested:
            units = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
            for weight in layer.parameters():
                counted[weight] = counted.get(weight, 0) + output.numel() / units

    with ExitStack() as hooks, torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)):
                hooks.enter_context(around_calls([layer], lambda *_: None, count))
        run()
    tables = {weight for one in network.modules() if isinstance(one, nn.Embedding) for weight in one.parameters()}
    uses = {weight: 0 if weight in tables else steps for weight in network.parameters()} | counted
    return sum(2 * weight.numel() * uses[weight] for weight in network.parameters())
