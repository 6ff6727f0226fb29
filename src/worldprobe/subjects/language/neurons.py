"""The weights by which a model's MLP neurons read from and write to the residual stream."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.weights import linear_shape, linear_weights, weight_of


class Neurons(NamedTuple):
    place: str
    weights: Tensor  # (neurons, d)


def neuron_weights(lm: LanguageModel) -> Iterator[Neurons]:
    """Yields each linear map outside attention that joins the stream to something wider, or to an expert."""
    for layer, block in enumerate(lm._blocks.stack, start=1):
        for name, weights in _maps(lm, block, ""):
            rows = weights if weights.shape[1] == lm.width else weights.T
            yield Neurons(f"block {layer}, {name}", rows.float().cpu())


def _maps(lm: LanguageModel, module: nn.Module, path: str) -> Iterator[tuple[str, Tensor]]:
    def has_neurons(shape: tuple[int, ...]) -> bool:
        # A square map's shape does not say which of its sides is the stream.
        return shape.count(lm.width) == 1 and (max(shape) > lm.width or "experts" in path)

    if shape := linear_shape(module):
        if has_neurons(shape):
            yield path, linear_weights(lm, module)
        return
    for name, stacked in module.named_parameters(recurse=False):
        if "experts" in path and stacked.ndim == 3 and has_neurons(tuple(stacked.shape[1:])):
            for expert, weights in enumerate(weight_of(module, name)):
                yield f"{path}.{name}, expert {expert}", weights
    for name, part in module.named_children():
        if "att" not in name.lower():
            yield from _maps(lm, part, f"{path}.{name}" if path else name)
