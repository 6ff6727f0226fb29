"""A text encoder or a vision model as the subject of a study, with its inputs and outputs as controls."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, unfold

from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.steps import Steps
from worldprobe.core.subject import Subject, spread_rows
from worldprobe.errors import InputError, require_known
from worldprobe.store.activations import SiteName
from worldprobe.subjects.abilities import Pretrained
from worldprobe.subjects.arithmetic import operations_of
from worldprobe.subjects.contract import STEPS, Batch
from worldprobe.subjects.encoders.images import as_pictures, pixel_values
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.encoders.networks import ImageNetwork, TextNetwork
from worldprobe.subjects.features import STEPS_TOLD_APART, Features, history, places_in, with_softmax
from worldprobe.subjects.language.model import checked_layers
from worldprobe.subjects.language.tokens import check_texts, with_token_steps
from worldprobe.subjects.network import NetworkSubject
from worldprobe.subjects.pooling import Pooling
from worldprobe.subjects.positions import READ, token_ranges

_USUAL_TOKENS = 16


class EncoderSubject(NetworkSubject[TextNetwork | ImageNetwork], Pretrained):
    """An encoder that is read at its layers. `run` returns whatever the model itself does."""

    def __init__(self, encoder: Encoder) -> None:
        network = ImageNetwork(encoder) if encoder.reads_images else TextNetwork(encoder)
        super().__init__(network, network.layers)
        self.width = encoder.width
        self.reads_images = encoder.reads_images
        self.places_to_read = ("last", "mean", "first") if self.reads_images else ("last", "mean", "first", "all")
        self.default_place = encoder.at

    @property
    def module(self) -> nn.Module:
        return self.network.encoder.model

    @property
    def record(self) -> dict[str, Any]:
        encoder = self.network.encoder
        sizes = {"depth": encoder.depth, "width": encoder.width, "parameters": encoder.model.num_parameters()}
        kind = {"reads": "images" if self.reads_images else "texts", "notes": self.network.notes}
        return {"name": self.name, "revision": encoder.revision} | sizes | kind | self.key

    def as_inputs(self, given: Any, folder: Path = Path()) -> Any:
        if self.reads_images:
            return as_pictures(given, folder)
        if not all(isinstance(text, str) for text in check_texts(given)):
            raise InputError(f"{self.name} is an encoder, and has no chat template. Give plain texts.")
        return list(given)

    def count_tokens(self, texts: Sequence[str]) -> Iterator[int]:
        return self.network.count_tokens(texts) if isinstance(self.network, TextNetwork) else repeat(1, len(texts))

    def with_steps(self, examples: Dataset) -> Dataset:
        """A convolutional network's grid gets coarser from stage to stage, so only some of its layers can match."""
        target = next((name for name, one in examples.truth.items() if one.per_step), None)
        if target is None:
            return examples.replace(mask=None) if self.reads_images else examples
        if isinstance(self.network, TextNetwork):
            return with_token_steps(examples, self.count_tokens(examples.inputs))
        shape = tuple(examples.truth[target].values.shape)
        patches = self.network.patches_by_layer(examples)
        counts = {layer: patches[int(layer)] for layer in self.sites_of(examples)}
        if shape[1] not in counts.values():
            raise InputError(
                f"The target {target} has shape {shape}, and the layers have "
                f"{' or '.join(map(str, dict.fromkeys(counts.values())))} patches. "
                "Give (images, patches, ...), with the patches row by row."
            )
        return examples.replace(sites=[layer for layer, count in counts.items() if count == shape[1]])

    def checked_sites(self, sites: Any) -> list[SiteName]:
        return list(checked_layers(sites, self.network.encoder.depth))

    def sites_of(self, dataset: Dataset) -> list[SiteName]:
        return self.checked_sites(dataset.sites or self.sites)

    def encode(self, dataset: Dataset) -> Batch:
        examples = places_in(dataset)[0]
        require_known("place to read", examples.at, self.places_to_read)
        if self.reads_images:
            # Rows that are patches need each patch as a step. For a whole image, a mask of patches means nothing.
            by_patch = isinstance(dataset.inputs, Steps)
            examples = examples.replace(at="mean") if by_patch else examples.replace(mask=None)
        return self.network.encode(examples)

    def costs(self, dataset: Dataset) -> Costs:
        examples = dataset.inputs.examples if isinstance(dataset.inputs, Steps) else dataset
        sample = examples.take(spread_rows(len(examples))[::4])
        products = operations_of(self.module, partial(self.run, sample), len(sample) * _USUAL_TOKENS)
        return Costs(products * len(examples) / len(sample)) + super().costs(dataset)

    def _widths(self, dataset: Dataset) -> list[int]:
        return [self.width] * len(self.sites_of(dataset))

    def _of(self, network: TextNetwork | ImageNetwork) -> Self:
        return type(self)(network.encoder)

    def _pixels(self, dataset: Dataset) -> Tensor:
        """The image averaged to a coarse grid, or a patch's own pixels and which patch it is."""
        examples, place, _ = places_in(dataset)
        pixels = pixel_values(self.network.encoder.processor, examples.inputs).float()
        if not isinstance(dataset.inputs, Steps):
            return Pooling(tuple(pixels.shape[1:])).rows(pixels)
        patches = dataset.inputs.examples.mask.shape[1]
        side = round(math.sqrt(pixels.shape[2] * pixels.shape[3] / patches))
        own = unfold(pixels, side, stride=side).mT[place, dataset.inputs.step].unflatten(1, (-1, side, side))
        return torch.cat(
            [Pooling(tuple(own.shape[1:]), widest=1_024).rows(own), one_hot(dataset.inputs.step, patches)], 1
        )

    def _embeddings(self, dataset: Dataset) -> Tensor:
        """Returns the input embeddings of the tokens around the last one that is read, and their sums."""
        batch = self.encode(dataset)
        table = self.network.encoder.model.get_input_embeddings()
        with torch.no_grad():
            embedded = table(batch.inputs["input_ids"].to(self.device)).float().cpu()
        last = torch.tensor([tokens[-1] for tokens in token_ranges(batch.texts, READ, dataset, looks_ahead=True)])
        return history(embedded, batch.masks[STEPS], places_in(dataset)[1], last, STEPS_TOLD_APART, True)

    def _logits(self, dataset: Dataset) -> Tensor:
        """Returns the logits of the whole example, or their mean over the tokens that are read, with their softmax."""
        batch = self.encode(dataset)
        place = places_in(dataset)[1]
        with torch.no_grad():
            logits = self.network.forward(batch, (), lambda _, states, __: states).logits
        if logits.ndim == 2:
            return with_softmax(logits[place].cpu())
        read = zip(place.tolist(), token_ranges(batch.texts, READ, dataset, looks_ahead=True), strict=True)
        return with_softmax(torch.stack([logits[at, own.start : own.stop].float().mean(0) for at, own in read]).cpu())

    @cached_property
    def _features(self) -> dict[str, Subject | None]:
        inputs = Features("inputs", self.key, self._pixels if self.reads_images else self._embeddings, self)
        has_logits = type(self.module).__name__.endswith(("MaskedLM", "Classification"))
        return {"inputs": inputs, "outputs": Features("outputs", self.key, self._logits, self) if has_logits else None}

    def history(self) -> Subject | None:
        return self._features["inputs"]

    def outputs(self) -> Subject | None:
        return self._features["outputs"]
