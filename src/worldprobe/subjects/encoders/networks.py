"""The adapters for text encoders and vision models. They always run in plain, padded batches."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.errors import InputError, quoted
from worldprobe.keys import digest
from worldprobe.store.activations import SiteName
from worldprobe.subjects.borrowing import borrowed
from worldprobe.subjects.contract import STEPS, Batch, SiteInfo, Visit
from worldprobe.subjects.encoders.images import as_pictures, pixel_values
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.encoders.structure import USUAL_SIDE, call_encoder
from worldprobe.subjects.language.tokens import Encoded
from worldprobe.subjects.language.weights import weights_key
from worldprobe.subjects.layers import visiting
from worldprobe.subjects.passes import faster_linear_layers
from worldprobe.subjects.pooling import Pooling
from worldprobe.subjects.positions import mask_of
from worldprobe.subjects.twins import drawn_twin, undrawn_note


def count_tokens(tokenizer: Any, config: Any, texts: Sequence[str], name: str) -> Iterator[int]:
    """Yields each text's number of tokens, with the special ones. A text that does not fit is refused."""
    most = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", math.inf))
    for text, tokens in zip(texts, tokenizer(list(texts), verbose=False)["input_ids"], strict=True):
        if len(tokens) > most:
            raise InputError(f"{quoted(text)} has {len(tokens):,} tokens, and {name} takes {most:,}. Shorten it.")
        yield len(tokens)


def _visit_first(visit: Visit, layer: int, states: Tensor, steps: int) -> Tensor:
    """Tokens past the `steps` are the model's own, such as Longformer's padding or YOLOS's detection tokens."""
    changed = visit(layer, states[:, :steps], 0)
    return changed if states.shape[1] == steps else torch.cat([changed, states[:, steps:]], dim=1)


class _EncoderNetwork:
    """An encoder's sites are its layers: 0 is the input of the first block, and k the output of the k-th."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.name = encoder.name
        self.device = encoder.device
        self.dtype = encoder.dtype
        self.layers = range(encoder.depth + 1)
        self.notes: list[str] = []

    def _key(self, processor: Any) -> dict[str, str]:
        return {"weights": weights_key(self.encoder.model, self.encoder.model.config), "processor": digest(processor)}

    def _run(
        self, inputs: Mapping[str, Tensor], layers: Collection[Any], see: Callable[[int, Tensor], Tensor], stop: bool
    ) -> Any:
        """The model's outputs, or with `stop` None, and then nothing past the last of the `layers` is computed."""
        model = self.encoder.model
        tracks_gradient = torch.is_grad_enabled()
        wanted = {layer: self.encoder._layers[layer] for layer in layers}
        with (
            borrowed(model),
            torch.set_grad_enabled(tracks_gradient),
            faster_linear_layers(model),
            visiting(wanted, see, stop_at=max(layers) if stop else None),
        ):
            return call_encoder(model, inputs)

    def redrawn(self, seed: int) -> Self:
        model, undrawn = drawn_twin(self.encoder.model, seed)
        self.notes[:] = [undrawn_note(undrawn)] if undrawn else []
        return type(self)(Encoder(model, self.encoder.processor, f"{self.name} (untrained)", at=self.encoder.at))


class TextNetwork(_EncoderNetwork):
    """A text encoder, whose steps are its tokens, the special ones included."""

    batch_size = 64

    @cached_property
    def key(self) -> dict[str, str]:
        return self._key(sorted(self.encoder.processor.get_vocab().items()))

    def sites(self) -> dict[SiteName, SiteInfo]:
        return dict.fromkeys(self.layers, SiteInfo(Pooling((self.encoder.width,)), STEPS, looks_ahead=True))

    def count_tokens(self, texts: Sequence[str]) -> Iterator[int]:
        """Yields each text's number of tokens. A text that does not fit is refused."""
        return count_tokens(self.encoder.processor, self.encoder.model.config, texts, self.name)

    def encode(self, examples: Dataset) -> Batch:
        """Texts are padded to the steps of the examples' mask, so that the outputs line up with their truth."""
        counts = list(self.count_tokens(examples.inputs))
        longest = max(*counts, 0 if examples.mask is None else examples.mask.shape[1])
        options = {"padding": "max_length", "max_length": longest, "padding_side": "right", "return_tensors": "pt"}
        inputs = dict(self.encoder.processor(list(examples.inputs), return_offsets_mapping=True, **options))
        parts = zip(
            examples.inputs, inputs["input_ids"].tolist(), inputs.pop("offset_mapping").tolist(), counts, strict=True
        )
        texts = [Encoded(text, tuple(tokens[:count]), offsets[:count]) for text, tokens, offsets, count in parts]
        return Batch(inputs, len(texts), {STEPS: mask_of(counts, longest)}, texts)

    def forward(self, batch: Batch, sites: Collection[SiteName], visit: Visit, *, reads_only: bool = False) -> Any:
        see = partial(_visit_first, visit, steps=batch.masks[STEPS].shape[1])
        return self._run(batch.inputs, sites, see, stop=reads_only)


class ImageNetwork(_EncoderNetwork):
    """A layer's steps are its class and register tokens, and then its patches, row by row.

    A layer with no class token is one step, its whole map, unless the examples are read `at` "mean".
    """

    batch_size = 16

    @cached_property
    def key(self) -> dict[str, str]:
        return self._key(self.encoder.processor.to_json_string())

    def sites(self) -> Mapping[SiteName, SiteInfo]:
        """Returns the sites for an image of the processor's own size. Each batch has those for its images."""
        blank = np.zeros((1, USUAL_SIDE, USUAL_SIDE, 3), dtype=np.uint8)
        return self.encode(Dataset(as_pictures(blank))).sites or {}

    def patches_by_layer(self, examples: Dataset) -> dict[int, int]:
        pixels = pixel_values(self.encoder.processor, examples.inputs[:1])
        return {layer: grid.patches for layer, grid in self.encoder._grids(pixels.shape[1:]).items()}

    def encode(self, examples: Dataset) -> Batch:
        """The layers that have a patch for each step of the examples' mask get the stream `STEPS`."""
        pixels = pixel_values(self.encoder.processor, examples.inputs)
        sites: dict[SiteName, SiteInfo] = {}
        masks = {}
        for layer, (shape, leading, patches) in self.encoder._grids(pixels.shape[1:]).items():
            width = shape[0] if len(shape) == 3 else shape[1]
            if not leading and examples.at != "mean":
                sites[layer] = SiteInfo(Pooling(shape, channels_last=len(shape) == 2))
                continue
            has_truth = examples.mask is not None and examples.mask.shape[1] == patches
            stream = STEPS if has_truth else f"the patches of layer {layer}"
            sites[layer] = SiteInfo(Pooling((width,)), stream, looks_ahead=True, leading=leading)
            masks[stream] = torch.ones(len(pixels), leading + patches, dtype=torch.bool)
        return Batch({"pixel_values": pixels}, len(pixels), masks, sites=sites)

    def forward(self, batch: Batch, sites: Collection[SiteName], visit: Visit, *, reads_only: bool = False) -> Any:
        def see(layer: int, states: Tensor) -> Tensor:
            assert batch.sites is not None
            if (stream := batch.sites[layer].stream) is None:
                return visit(layer, states[:, None], 0)[:, 0]
            if states.ndim == 3:
                return _visit_first(visit, layer, states, batch.masks[stream].shape[1])
            return visit(layer, states.flatten(2).mT, 0).mT.reshape(states.shape)

        return self._run(batch.inputs, sites, see, stop=reads_only)
