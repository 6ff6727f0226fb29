"""A loaded text encoder or vision model."""

from collections.abc import Sequence
from typing import Any

from worldprobe.subjects.encoders.structure import PatchLayout, find_layers, measure_grids, sample_pixels


class Encoder:
    """A Hugging Face `model` and its `processor`: a tokenizer, or an image processor. Get one from `load_model`.

    Its layers run from 0, the input of its first block, to `depth`. A convolutional network's blocks are its stages.
    `at` is where it is read by default: "last", or as a sentence-transformers model pools.

    Examples:
        >>> encoder = wp.load_model("facebook/dinov2-small")  # doctest: +SKIP
        >>> wp.capture(encoder, ["cat.png"], layers=6, at="mean")[6].shape  # doctest: +SKIP
        torch.Size([1, 384])
    """

    def __init__(self, model: Any, processor: Any, name: str, revision: str | None = None, at: str = "last") -> None:
        self.model = model
        self.processor = processor
        self.name = name
        self.revision = revision
        self.at = at
        self.reads_images = model.main_input_name == "pixel_values"
        if self.reads_images:
            sample = {"pixel_values": sample_pixels(model.config)}
        else:
            sample = dict(processor("the cup is above the pen", return_tensors="pt"))
        self._layers, self._width = find_layers(model, sample, name)
        self._known_grids: dict[tuple[int, ...], dict[int, PatchLayout]] = {}

    def _grids(self, size: Sequence[int]) -> dict[int, PatchLayout]:
        """Returns the layout of each layer, for images of this `size` (channels, height, width)."""
        if tuple(size) not in self._known_grids:
            self._known_grids[tuple(size)] = measure_grids(self.model, self._layers, size)
        return self._known_grids[tuple(size)]

    @property
    def depth(self) -> int:
        """The number of blocks that run. One that runs several times counts each time."""
        return len(self._layers) - 1

    @property
    def width(self) -> int:
        """The number of units in its last layer."""
        return self._width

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
