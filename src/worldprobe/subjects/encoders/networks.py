"""The adapters for text encoders and vision models. They always run in plain, padded batches."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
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
from worldprobe.subjects.hooks import Point, hooked
from worldprobe.subjects.language.tokens import Encoded
from worldprobe.subjects.language.weights import weights_key
from worldprobe.subjects.passes import faster_linear_layers
from worldprobe.subjects.pooling import Pooling
from worldprobe.subjects.twins import drawn_twin, undrawn_note

_USUAL_SIDE = 224


class _Deepest(Exception):
    """Ends a forward pass at the deepest layer wanted."""


class _EncoderNetwork:
    """Its sites are its layers. Layer 0 is the input of the first block, and layer k the output of the k-th."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.name = encoder, encoder.name
        self.device, self.dtype = encoder.device, encoder.dtype
        self.layers = range(encoder.depth + 1)
        self.notes: list[str] = []

    def _key(self, processor: Any) -> dict[str, str]:
        return {"weights": weights_key(self.encoder.model, self.encoder.model.config), "processor": digest(processor)}

    def _run(
        self, inputs: Mapping[str, Tensor], layers: Collection[Any], see: Callable[[int, Tensor], Tensor], stop: bool
    ) -> Any:
        """The model's outputs, or with `stop` None, and then nothing past the last of the `layers` is computed."""
        model, blocks = self.encoder.model, self.encoder._stack

        def touch(layer: int, states: Tensor, _: int) -> Tensor:
            states = see(layer, states)
            if stop and layer == max(layers):
                raise _Deepest
            return states

        points = {layer: Point(blocks[layer - 1]) if layer else Point(blocks[0], before=True) for layer in layers}
        touches = [(point, partial(touch, layer)) for layer, point in points.items()]
        placed = {
            name: one.to(self.device, self.dtype if one.is_floating_point() else None) for name, one in inputs.items()
        }
        tracks_gradient = torch.is_grad_enabled()
        with (
            borrowed(model),
            torch.set_grad_enabled(tracks_gradient),
            faster_linear_layers(model),
            hooked(touches),
            suppress(_Deepest),
        ):
            return model(**placed)

    def redrawn(self, seed: int) -> Self:
        model, undrawn = drawn_twin(self.encoder.model, seed)
        self.notes[:] = [undrawn_note(undrawn)] if undrawn else []
        return type(self)(Encoder(model, self.encoder.processor, f"{self.name} (untrained)"))


class TextNetwork(_EncoderNetwork):
    """Its steps are its tokens, the special ones included."""

    batch_size = 64

    @cached_property
    def key(self) -> dict[str, str]:
        return self._key(sorted(self.encoder.processor.get_vocab().items()))

    def sites(self) -> dict[SiteName, SiteInfo]:
        return dict.fromkeys(self.layers, SiteInfo(Pooling((self.encoder.width,)), STEPS, looks_ahead=True))

    def count_tokens(self, texts: Sequence[str]) -> Iterator[int]:
        """Of each text in turn. One is refused if it does not fit."""
        tokenizer = self.encoder.processor
        most = min(tokenizer.model_max_length, getattr(self.encoder.model.config, "max_position_embeddings", math.inf))
        for text, tokens in zip(texts, tokenizer(list(texts), verbose=False)["input_ids"], strict=True):
            if len(tokens) > most:
                raise InputError(
                    f"{quoted(text)} has {len(tokens):,} tokens, and {self.name} takes {most:,}. Shorten it."
                )
            yield len(tokens)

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
        return Batch(inputs, len(texts), {STEPS: torch.arange(longest) < torch.tensor(counts)[:, None]}, texts)

    def forward(self, batch: Batch, sites: Collection[SiteName], visit: Visit, *, reads_only: bool = False) -> Any:
        steps = batch.masks[STEPS].shape[1]

        def see(layer: int, states: Tensor) -> Tensor:
            # Some models, such as Longformer, add padding of their own.
            changed = visit(layer, states[:, :steps], 0)
            return changed if states.shape[1] == steps else torch.cat([changed, states[:, steps:]], dim=1)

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
        """For an image of the processor's own size. Each batch says what they are for its images."""
        blank = np.zeros((1, _USUAL_SIDE, _USUAL_SIDE, 3), dtype=np.uint8)
        return self.encode(Dataset(as_pictures(blank))).sites or {}

    def _shapes(self, pixels: Tensor) -> dict[int, tuple[int, ...]]:
        """Of each layer for one image of this size: (tokens, d), or (d, rows, columns)."""
        known, size, found = self.encoder._shapes, tuple(pixels.shape[1:]), dict[int, Tensor]()
        if size not in known:
            with torch.no_grad():
                self._run({"pixel_values": pixels[:1]}, self.layers, found.setdefault, stop=True)
            known[size] = {layer: tuple(states.shape[1:]) for layer, states in found.items()}
        return known[size]

    def _patches(self, pixels: Tensor, shape: tuple[int, ...]) -> int:
        if len(shape) == 3:
            return shape[1] * shape[2]
        size = getattr(self.encoder.model.config, "patch_size", 1)
        sides = zip(pixels.shape[2:], size if isinstance(size, Sequence) else (size, size), strict=True)
        return min(shape[0], math.prod(length // side for length, side in sides))

    def patches_by_layer(self, examples: Dataset) -> dict[int, int]:
        pixels = pixel_values(self.encoder.processor, examples.inputs[:1])
        return {layer: self._patches(pixels, shape) for layer, shape in self._shapes(pixels).items()}

    def encode(self, examples: Dataset) -> Batch:
        """The layers that have a patch for each step of the examples' mask get the stream `STEPS`."""
        pixels = pixel_values(self.encoder.processor, examples.inputs)
        sites: dict[SiteName, SiteInfo] = {}
        masks = {}
        for layer, shape in self._shapes(pixels).items():
            patches = self._patches(pixels, shape)
            width, steps = (shape[0], patches) if len(shape) == 3 else (shape[1], shape[0])
            if steps == patches and examples.at != "mean":
                sites[layer] = SiteInfo(Pooling(shape, channels_last=len(shape) == 2))
                continue
            has_truth = examples.mask is not None and examples.mask.shape[1] == patches
            stream = STEPS if has_truth else f"the patches of layer {layer}"
            sites[layer] = SiteInfo(Pooling((width,)), stream, looks_ahead=True, leading=steps - patches)
            masks[stream] = torch.ones(len(pixels), steps, dtype=torch.bool)
        return Batch({"pixel_values": pixels}, len(pixels), masks, sites=sites)

    def forward(self, batch: Batch, sites: Collection[SiteName], visit: Visit, *, reads_only: bool = False) -> Any:
        def see(layer: int, states: Tensor) -> Tensor:
            assert batch.sites is not None
            if batch.sites[layer].stream is None:
                return visit(layer, states[:, None], 0)[:, 0]
            if states.ndim == 3:
                return visit(layer, states, 0)
            return visit(layer, states.flatten(2).mT, 0).mT.reshape(states.shape)

        return self._run(batch.inputs, sites, see, stop=reads_only)
