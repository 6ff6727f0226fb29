"""A loaded text encoder or vision model."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from worldprobe.core.layouts import map_tensors, tensors_in
from worldprobe.errors import InputError
from worldprobe.subjects.passes import faster_linear_layers, uncompiled

VisitLayer = Callable[[int, Tensor], Tensor]
"""Sees a layer's number and its states, (batch, tokens, d) or (batch, d, rows, columns), and returns the next."""


class _Deepest(Exception):
    """Ends a forward pass at the deepest layer wanted."""


class Encoder:
    """A Hugging Face `model` and its `processor`: a tokenizer, or an image processor. Get one from `load_model`.

    Its layers run from 0, the input of its first block, to `depth`. A convolutional network's blocks are its stages.

    Examples:
        >>> encoder = wp.load_model("facebook/dinov2-small")  # doctest: +SKIP
        >>> wp.capture(encoder, ["cat.png"], layers=6, at="mean")[6].shape  # doctest: +SKIP
        torch.Size([1, 384])
    """

    def __init__(self, model: Any, processor: Any, name: str, revision: str | None = None) -> None:
        self.model, self.processor, self.name, self.revision = model, processor, name, revision
        self.reads_images = model.main_input_name == "pixel_values"
        stacks = [part for part in model.base_model.modules() if isinstance(part, nn.ModuleList | nn.Sequential)]
        if not stacks:
            raise InputError(f"{name} has no list of blocks. Give the model itself to `examine`, with tensors.")
        self._stack = list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters())))

    @property
    def depth(self) -> int:
        """The number of its blocks."""
        return len(self._stack)

    @property
    def width(self) -> int:
        """Of its last layer."""
        return getattr(self.model.config, "hidden_sizes", [None])[-1] or self.model.config.hidden_size

    @property
    def device(self) -> Any:
        """Where its weights are."""
        return self.model.device

    @property
    def dtype(self) -> Any:
        """The type of its weights."""
        return self.model.dtype

    def _run(self, inputs: Mapping[str, Tensor], visit: VisitLayer, layers: Iterable[int], stop: bool) -> Any:
        """Its outputs, or with `stop` None, and nothing past the last of the `layers` is computed."""
        layers, seen = sorted(layers), []

        def visited(layer: int, given: Any) -> Any:
            first = next(iter(tensors_in(given)))
            seen.append(layer)
            given = map_tensors(lambda place, states: visit(layer, states) if place == first else states, given)
            if stop and layer == layers[-1]:
                raise _Deepest
            return given

        def before(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
            return visited(0, (args, kwargs))

        def after(layer: int, _: nn.Module, __: Any, output: Any) -> Any:
            return visited(layer, output)

        outputs = None
        with ExitStack() as hooks, uncompiled(), faster_linear_layers(self.model), suppress(_Deepest):
            for layer in layers:
                hooks.enter_context(
                    self._stack[layer - 1].register_forward_hook(partial(after, layer))
                    if layer
                    else self._stack[0].register_forward_pre_hook(before, with_kwargs=True)
                )
            outputs = self.model(
                **{
                    name: one.to(self.device, self.dtype if one.is_floating_point() else None)
                    for name, one in inputs.items()
                }
            )
        if seen != layers:
            raise InputError(
                f"{self.name} does not run each of its blocks once, so a layer cannot be told by its block. "
                "Give the model itself to `examine`, with tensors."
            )
        return outputs

    def __repr__(self) -> str:
        kind = "images" if self.reads_images else "texts"
        return f"Encoder({self.name!r}, {self.depth} layers for {kind}, {self.dtype}, {self.device})"
