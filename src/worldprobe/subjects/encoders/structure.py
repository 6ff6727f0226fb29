"""Finding an encoder's layers and patches, by running it on a sample."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from worldprobe.analysis.seeds import generator_for
from worldprobe.errors import InputError
from worldprobe.subjects.borrowing import borrowed
from worldprobe.subjects.hooks import Point, hooked
from worldprobe.subjects.layers import Layer, heaviest_stack, layers_of, visiting

USUAL_SIDE = 224
_AS_A_MODULE = "Give the model itself to `examine`, with tensors."


class PatchLayout(NamedTuple):
    """One image at one layer. Its `shape` is (tokens, d) or (d, rows, columns)."""

    shape: tuple[int, ...]
    leading: int  # The class and register tokens, which come before the patches.
    patches: int


class _Output(NamedTuple):
    module: nn.Module
    call: int
    states: Tensor


def call_encoder(model: Any, inputs: Mapping[str, Tensor], **options: Any) -> Any:
    """Returns the model's outputs, with no part of an input masked out."""
    placed = {
        name: one.to(model.device, model.dtype if one.is_floating_point() else None) for name, one in inputs.items()
    }
    with _unmasked(model, placed) as further:
        return model(**placed, **further, **options)


@contextmanager
def _unmasked(model: Any, inputs: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """A masked autoencoder drops patches even in evaluation mode. Yields the further arguments of its call."""
    config = model.config
    further = {}
    ratio = getattr(config, "mask_ratio", None)
    if ratio is None:
        yield {}
        return
    if config.model_type == "vit_mae":
        # It sorts the patches by this noise, also when it keeps them all.
        count, _, height, width = inputs["pixel_values"].shape
        patches = (height // config.patch_size) * (width // config.patch_size)
        further["noise"] = torch.arange(patches, device=model.device).float().expand(count, -1)
    config.mask_ratio = 0.0
    try:
        yield further
    finally:
        config.mask_ratio = ratio


def sample_pixels(config: Any) -> Tensor:
    """One image of the model's own size: (1, channels, height, width)."""
    size = getattr(config, "image_size", None) or USUAL_SIDE
    sides = size if isinstance(size, Sequence) else (size, size)
    return torch.randn(1, getattr(config, "num_channels", 3), *sides, generator=generator_for(0, "sample image"))


def find_layers(model: Any, sample: Mapping[str, Tensor], name: str) -> tuple[list[Layer], int]:
    """Returns the layers, and the last one's width. They are the blocks' outputs, if those are the `hidden_states`."""
    blocks, hidden = _traced(model, sample, set(heaviest_stack(model.base_model)))
    # The last hidden state may have passed a final norm.
    if blocks and (not hidden or all(_is_among(block.states, hidden) for block in blocks[:-1])):
        layers = layers_of([block.module for block in blocks])
        last = blocks[-1].states
    elif (found := _giving(*_traced(model, sample, model.base_model.modules()))) is not None:
        layers = found
        last = hidden[-1]
    else:
        raise InputError(f"{name} has no list of blocks whose outputs are its hidden states. {_AS_A_MODULE}")
    _require_repeatable(model, sample, layers, name)
    return layers, last.shape[1 if last.ndim == 4 else -1]


def _traced(
    model: Any, sample: Mapping[str, Tensor], modules: Iterable[nn.Module]
) -> tuple[list[_Output], list[Tensor]]:
    """The outputs of these `modules` in the order that they finish, and the model's hidden states."""
    outputs: list[_Output] = []

    def note(module: nn.Module, states: Tensor, call: int) -> Tensor:
        outputs.append(_Output(module, call, states))
        return states

    with borrowed(model), hooked((Point(module), partial(note, module)) for module in modules):
        hidden = getattr(call_encoder(model, sample, output_hidden_states=True), "hidden_states", None)
    return outputs, list(hidden or ())


def _is_among(states: Tensor, hidden: Sequence[Tensor]) -> bool:
    """A model may cut padding of its own off its hidden states, or give tokens (1, tokens, d) as a map."""
    views = [one.flatten(2).mT if one.ndim == 4 and states.ndim == 3 else one for one in hidden]
    return any(torch.equal(states[:, : one.shape[1]] if one.ndim == 3 else states, one) for one in views)


def _giving(outputs: Sequence[_Output], hidden: Sequence[Tensor]) -> list[Layer] | None:
    """Returns the first module that gives each hidden state as that very tensor, or None if one has no such module."""
    givers = [next((output for output in outputs if output.states is states), None) for states in hidden]
    calls = Counter(output.module for output in outputs)
    layers = [Layer(Point(one.module), one.call if calls[one.module] > 1 else None) for one in givers if one]
    return layers if len(layers) == len(hidden) > 1 else None


def _states(model: Any, inputs: Mapping[str, Tensor], layers: Sequence[Layer]) -> dict[int, Tensor]:
    found: dict[int, Tensor] = {}

    def keep(layer: int, states: Tensor) -> Tensor:
        found[layer] = states.clone()
        return states

    with visiting(dict(enumerate(layers)), keep, stop_at=len(layers) - 1):
        call_encoder(model, inputs)
    return found


def _require_repeatable(model: Any, sample: Mapping[str, Tensor], layers: Sequence[Layer], name: str) -> None:
    with borrowed(model):
        first, second = (_states(model, sample, layers)[len(layers) - 1].float() for _ in range(2))
    if (first - second).norm() > 1e-2 * first.norm():
        raise InputError(f"{name} gives other states for the same input at each pass. Turn its masking or noise off.")


def measure_grids(model: Any, layers: Sequence[Layer], size: Sequence[int]) -> dict[int, PatchLayout]:
    """Returns the layout of each layer, for images of this `size` (channels, height, width).

    The patches are the tokens that follow the pixels at layer 0, before any attention has mixed the tokens.
    """
    pixels = torch.randn(2, *size, generator=generator_for(0, "sample images"))
    with borrowed(model):
        states = _states(model, {"pixel_values": pixels}, layers)
    leading = trailing = 0
    if states[0].ndim == 3:
        one, other = states[0].float()
        (moved,) = ((one - other).norm(dim=1) > 1e-4 * one.norm(dim=1)).nonzero(as_tuple=True)
        leading = int(moved[0])
        trailing = len(one) - 1 - int(moved[-1])
    grids = {}
    for layer, (first, _) in states.items():
        if first.ndim == 3:
            grids[layer] = PatchLayout(tuple(first.shape), 0, first[0].numel())
        else:
            grids[layer] = PatchLayout(tuple(first.shape), leading, len(first) - leading - trailing)
    return grids
