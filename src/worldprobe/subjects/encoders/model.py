"""A loaded text encoder or vision model."""

from typing import Any

from torch import nn

from worldprobe.errors import InputError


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
        self._shapes: dict[tuple[int, ...], dict[int, tuple[int, ...]]] = {}  # Of its layers, for each size of image.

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

    def __repr__(self) -> str:
        kind = "images" if self.reads_images else "texts"
        return f"Encoder({self.name!r}, {self.depth} layers for {kind}, {self.dtype}, {self.device})"
