"""A loaded encoder-decoder."""

from typing import TYPE_CHECKING, Any

import torch

from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName
from worldprobe.subjects.layers import Layer, heaviest_stack, layers_of

if TYPE_CHECKING:
    from worldprobe.subjects.language.interventions import Active


class EncoderDecoder:
    """A Hugging Face sequence-to-sequence `model` and its `tokenizer`. Get one from `load_model`.

    Its sites run from "encoder.0", the input of the encoder's first block, to that side's last block, and likewise
    from "decoder.0".

    Examples:
        >>> t5 = wp.load_model("google/flan-t5-small")  # doctest: +SKIP
        >>> wp.capture(t5, ["Translate to German: the cup"], layers="encoder.4")["encoder.4"].shape  # doctest: +SKIP
        torch.Size([1, 512])
    """

    def __init__(self, model: Any, tokenizer: Any, name: str, revision: str | None = None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.name = name
        self.revision = revision
        self._steering: list[Active] = []  # The interventions that are on.
        self._layers: dict[SiteName, Layer] = {}
        self._depths: dict[str, int] = {}
        for side, part in {"encoder": model.get_encoder(), "decoder": model.get_decoder()}.items():
            if not (blocks := heaviest_stack(part)):
                raise InputError(f"The {side} of {name} has no list of blocks. Give the model itself to `examine`.")
            self._layers |= {f"{side}.{number}": layer for number, layer in enumerate(layers_of(blocks))}
            self._depths[side] = len(blocks)

    @property
    def encoder_depth(self) -> int:
        """The number of its encoder's blocks."""
        return self._depths["encoder"]

    @property
    def depth(self) -> int:
        """The number of its decoder's blocks."""
        return self._depths["decoder"]

    @property
    def width(self) -> int:
        """The number of units in its decoder's residual stream."""
        return self.model.get_output_embeddings().weight.shape[1]

    @property
    def device(self) -> torch.device:
        """Where its weights are."""
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        """The type of its weights."""
        return self.model.dtype

    def __repr__(self) -> str:
        layers = f"{self.encoder_depth} and {self.depth} layers of width {self.width}"
        return f"EncoderDecoder({self.name!r}, {layers}, {self.dtype}, {self.device})"
