"""The weights by which a model's MLP neurons read from and write to the residual stream."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from worldprobe.language.model import LanguageModel, weight_of


class Neurons(NamedTuple):
    place: str
    weights: Tensor  # (neurons, d)


def neuron_weights(lm: LanguageModel) -> Iterator[Neurons]:
    """Each linear map outside attention that joins the stream to something wider."""
    for layer, block in enumerate(lm._blocks.stack, start=1):
        for name, module in block.named_modules():
            if isinstance(module, nn.Linear | Conv1D) and "att" not in name.lower():
                weights = weight_of(module)
                if min(weights.shape) == lm.width < max(weights.shape):
                    rows = weights if weights.shape[1] == lm.width else weights.T
                    yield Neurons(f"block {layer}, {name}", rows.float().cpu())
