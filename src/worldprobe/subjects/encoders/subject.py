"""A text encoder or a vision model as the subject of a study."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, unfold

from worldprobe.analysis.seeds import derive_seed
from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import Intervention, changed_rows
from worldprobe.core.steps import Steps, even_parts
from worldprobe.core.subject import Subject
from worldprobe.errors import InputError, quoted, require_known
from worldprobe.keys import digest
from worldprobe.store.activations import SiteName
from worldprobe.subjects.borrowing import borrowed
from worldprobe.subjects.encoders.images import as_pictures, pixel_values
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.features import STEPS_TOLD_APART, Features, history, places_in, with_softmax
from worldprobe.subjects.language.model import check_layer, checked_layers
from worldprobe.subjects.language.tokens import Encoded, check_texts
from worldprobe.subjects.language.weights import weights_key
from worldprobe.subjects.pooling import Pooling
from worldprobe.subjects.twins import drawn_twin, undrawn_note

_BATCH_SIZES = {"images": 16, "texts": 64}
_USUAL_TOKENS = 16


class _EncodedBatch(NamedTuple):
    """The model's `inputs` for some examples, each row's `place` (m,) among those, and any `texts`."""

    inputs: dict[str, Tensor]
    place: Tensor
    texts: list[Encoded]


class EncoderSubject(Subject):
    """Its sites are its layers, and its steps are its tokens or patches. It always runs in plain, padded batches."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.name, self.device, self.dtype = encoder, encoder.name, encoder.device, encoder.dtype
        self.network = encoder.model
        self.sites, self.width = range(encoder.depth + 1), encoder.width
        self.tolerance = 1e-3 if self.dtype.itemsize >= 4 and self.device.type == "cpu" else 5e-2
        self.steps: int | None = None  # Texts are padded to so many tokens, if truth is given for each.
        self._twins: dict[int, EncoderSubject] = {}
        self._notes: list[str] = []

    @cached_property
    def key(self) -> dict[str, str]:
        processor = self.encoder.processor
        reading = processor.to_json_string() if self.encoder.reads_images else sorted(processor.get_vocab().items())
        return {"weights": weights_key(self.encoder.model, self.encoder.model.config), "processor": digest(reading)}

    @property
    def record(self) -> dict[str, Any]:
        encoder = self.encoder
        sizes = {"depth": encoder.depth, "width": encoder.width, "parameters": encoder.model.num_parameters()}
        kind = {"reads": "images" if encoder.reads_images else "texts", "notes": self._notes}
        return {"name": self.name, "revision": encoder.revision} | sizes | kind | self.key

    def as_inputs(self, given: Any, folder: Path = Path()) -> Any:
        """Checked texts, or images whose files count from `folder`."""
        if self.encoder.reads_images:
            return as_pictures(given, folder)
        if not all(isinstance(text, str) for text in check_texts(given)):
            raise InputError(f"{self.name} is an encoder, and has no chat template. Give plain texts.")
        return list(given)

    def count_tokens(self, texts: Sequence[str]) -> Iterator[int]:
        """Of each text in turn. One is refused if it does not fit. An image counts as one."""
        if self.encoder.reads_images:
            yield from [1] * len(texts)
            return
        tokenizer = self.encoder.processor
        most = min(tokenizer.model_max_length, getattr(self.encoder.model.config, "max_position_embeddings", math.inf))
        for text, tokens in zip(texts, tokenizer(list(texts), verbose=False)["input_ids"], strict=True):
            if len(tokens) > most:
                raise InputError(
                    f"{quoted(text)} has {len(tokens):,} tokens, and {self.name} takes {most:,}. Shorten it."
                )
            yield len(tokens)

    def _batch(self, dataset: Dataset) -> _EncodedBatch:
        examples, place, _ = places_in(dataset)
        if self.encoder.reads_images:
            return _EncodedBatch({"pixel_values": pixel_values(self.encoder.processor, examples.inputs)}, place, [])
        longest = max([self.steps or 0, *self.count_tokens(examples.inputs)])
        options = {"padding": "max_length", "max_length": longest, "padding_side": "right", "return_tensors": "pt"}
        inputs = dict(self.encoder.processor(examples.inputs, return_offsets_mapping=True, **options))
        offsets = inputs.pop("offset_mapping").tolist()
        return _EncodedBatch(
            inputs, place, [Encoded(text, (), own) for text, own in zip(examples.inputs, offsets, strict=True)]
        )

    def _patches(self, batch: _EncodedBatch, states: Tensor) -> int:
        """How many of a layer's last positions are patches. Class and register tokens come before them."""
        if states.ndim == 4:
            return states.shape[2] * states.shape[3]
        size = getattr(self.encoder.model.config, "patch_size", 1)
        sides = zip(
            batch.inputs["pixel_values"].shape[2:], size if isinstance(size, Sequence) else (size, size), strict=True
        )
        return min(states.shape[1], math.prod(pixels // side for pixels, side in sides))

    def _positions(self, dataset: Dataset, batch: _EncodedBatch, states: Tensor) -> tuple[Tensor, Tensor] | None:
        """The rows (k,) and positions (k,) of all states that are read. None means the whole map."""
        rows, count = torch.arange(len(dataset)), math.prod(states.shape[2:]) if states.ndim == 4 else states.shape[1]
        first_patch = count - self._patches(batch, states) if self.encoder.reads_images else 0
        if isinstance(dataset.inputs, Steps):
            return rows, first_patch + dataset.inputs.step
        require_known("place to read", dataset.at, ("last", "mean", "first"))
        if batch.texts:
            spans = dataset.spans.get("read", [(0, len(text.text)) for text in batch.texts])
            own = [text.positions((start, end)) for text, (start, end) in zip(batch.texts, spans, strict=True)]
            own = [{"last": tokens[-1:], "mean": tokens, "first": range(1)}[dataset.at] for tokens in own]
        elif dataset.at == "mean" or first_patch:
            own = [range(first_patch, count) if dataset.at == "mean" else range(1)] * len(rows)
        else:
            return None
        return rows.repeat_interleave(torch.tensor(list(map(len, own)))), torch.tensor(
            [at for some in own for at in some]
        )

    def _rows(self, dataset: Dataset, batch: _EncodedBatch, states: Tensor) -> Tensor:
        """(len(dataset), d)."""
        if (found := self._positions(dataset, batch, states)) is None:
            return Pooling(tuple(states.shape[1:]), channels_last=states.ndim == 3).rows(states).cpu()
        rows, positions = found
        chosen = _by_position(states)[batch.place[rows], positions].float().cpu()
        return chosen.new_zeros(len(dataset), chosen.shape[1]).index_add_(0, rows, chosen) / rows.bincount()[:, None]

    def patches_by_layer(self, examples: Dataset) -> dict[int, int]:
        batch, found = self._batch(examples.take([0])), {}

        def count(layer: int, states: Tensor) -> Tensor:
            found[layer] = self._patches(batch, states)
            return states

        with borrowed(self.encoder.model):
            self.encoder._run(batch.inputs, count, map(int, self.sites), stop=True)
        return found

    def sites_of(self, dataset: Dataset) -> list[SiteName]:
        return list(checked_layers(dataset.sites or self.sites, self.encoder.depth))

    def batches(self, dataset: Dataset) -> Sequence[Tensor]:
        size = _BATCH_SIZES["images" if self.encoder.reads_images else "texts"]
        if isinstance(dataset.inputs, Steps):
            return dataset.inputs.batches(size)
        return even_parts(torch.arange(len(dataset)), size)

    def read(self, dataset: Dataset) -> dict[SiteName, Tensor]:
        batch, found = self._batch(dataset), dict[SiteName, Tensor]()

        def keep(layer: int, states: Tensor) -> Tensor:
            found[layer] = self._rows(dataset, batch, states).clone()
            return states

        with borrowed(self.encoder.model):
            self.encoder._run(batch.inputs, keep, map(int, self.sites_of(dataset)), stop=True)
        return found

    def run(self, dataset: Dataset, interventions: Sequence[Intervention] = ()) -> Any:
        """The model's own output. An intervention changes the states that are read."""
        batch, layers = self._batch(dataset), [check_layer(one.site.layer, self.encoder.depth) for one in interventions]

        def edit(layer: int, states: Tensor) -> Tensor:
            for _, change in (one for one, at in zip(interventions, layers, strict=True) if at == layer):
                if (found := self._positions(dataset, batch, states)) is None:
                    pooling = Pooling(tuple(states.shape[1:]), channels_last=states.ndim == 3)
                    states = pooling.changed(states, partial(changed_rows, change, rows=torch.arange(len(states))))
                else:
                    place, flat = (batch.place[found[0]], found[1]), _by_position(states)
                    flat = flat.index_put(place, changed_rows(change, flat[place].float(), found[0]).to(flat))
                    states = flat.mT.reshape(states.shape) if states.ndim == 4 else flat
            return states

        return self.encoder._run(batch.inputs, edit, set(layers), stop=False)

    def costs(self, dataset: Dataset) -> Costs:
        """As if each weight were used once for each of a usual number of tokens or patches."""
        examples = dataset.inputs.examples if isinstance(dataset.inputs, Steps) else dataset
        positions = _USUAL_TOKENS**2 if self.encoder.reads_images else _USUAL_TOKENS
        weights = self.encoder.model.num_parameters(exclude_embeddings=True)
        widths = [self.encoder.width] * len(self.sites_of(dataset))
        return Costs(2 * weights * positions * len(examples)) + Costs.of_probing(len(dataset), widths)

    def untrained(self, seed: int) -> Subject:
        if seed not in self._twins:
            model, undrawn = drawn_twin(self.encoder.model, derive_seed(seed, "untrained"))
            self._twins[seed] = EncoderSubject(Encoder(model, self.encoder.processor, f"{self.name} (untrained)"))
            self._notes[:] = [undrawn_note(undrawn)] if undrawn else []
        self._twins[seed].steps = self.steps
        return self._twins[seed]

    def _pixels(self, dataset: Dataset) -> Tensor:
        """The image averaged to a coarse grid, or a patch's own pixels and which patch it is."""
        batch = self._batch(dataset)
        pixels = batch.inputs["pixel_values"].float()
        if not isinstance(dataset.inputs, Steps):
            return Pooling(tuple(pixels.shape[1:])).rows(pixels)
        patches = dataset.inputs.examples.mask.shape[1]
        side = round(math.sqrt(pixels.shape[2] * pixels.shape[3] / patches))
        own = unfold(pixels, side, stride=side).mT[batch.place, dataset.inputs.step].unflatten(1, (-1, side, side))
        return torch.cat(
            [Pooling(tuple(own.shape[1:]), widest=1_024).rows(own), one_hot(dataset.inputs.step, patches)], 1
        )

    def _embeddings(self, dataset: Dataset) -> Tensor:
        """Those of the tokens around the last one that is read, and their sums."""
        batch = self._batch(dataset)
        with torch.no_grad():
            embedded = (
                self.encoder.model.get_input_embeddings()(batch.inputs["input_ids"].to(self.device)).float().cpu()
            )
        places = self._positions(dataset, batch, embedded)
        assert places is not None
        rows, positions = places
        last = torch.zeros(len(dataset), dtype=torch.long).scatter_reduce(0, rows, positions, "amax")
        return history(embedded, batch.inputs["attention_mask"].bool(), batch.place, last, STEPS_TOLD_APART, True)

    def _logits(self, dataset: Dataset) -> Tensor:
        batch = self._batch(dataset)
        with borrowed(self.encoder.model):
            logits = self.encoder._run(batch.inputs, lambda _, states: states, (), stop=False).logits
        return with_softmax(logits[batch.place].cpu() if logits.ndim == 2 else self._rows(dataset, batch, logits))

    @cached_property
    def _features(self) -> dict[str, Subject | None]:
        inputs = Features("inputs", self.key, self._pixels if self.encoder.reads_images else self._embeddings, self)
        has_logits = type(self.encoder.model).__name__.endswith(("MaskedLM", "Classification"))
        return {"inputs": inputs, "outputs": Features("outputs", self.key, self._logits, self) if has_logits else None}

    def history(self) -> Subject | None:
        return self._features["inputs"]

    def outputs(self) -> Subject | None:
        return self._features["outputs"]


def _by_position(states: Tensor) -> Tensor:
    """(batch, positions, d), with a map's positions row by row."""
    return states.flatten(2).mT if states.ndim == 4 else states
