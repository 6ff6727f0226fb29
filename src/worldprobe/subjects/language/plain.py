"""Plain batches: right for every causal architecture, and the reference for the prefix tree."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from worldprobe.store.activations import SiteName
from worldprobe.subjects.language.blocks import plain_inputs
from worldprobe.subjects.language.model import LanguageModel, text_setting
from worldprobe.subjects.language.parts import block_of, locate, widths
from worldprobe.subjects.language.requests import BatchEdits, Request, edits_at, mean_rows
from worldprobe.subjects.language.sizes import batch_tokens, shrink_after, shrunk
from worldprobe.subjects.positions import ONWARD


def rescaling_length(lm: LanguageModel) -> int | None:
    """The length past which the model rescales all positions by the length of the whole input, as Phi-3 does."""
    rope = text_setting(lm, "rope_parameters") or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings") or text_setting(lm, "original_max_position_embeddings")
    return None


def like_lengths(
    lm: LanguageModel, lengths: Mapping[int, int], most_rows: Callable[[int], int], most_padding: int
) -> Iterator[list[int]]:
    """Yields the keys of `lengths` in batches, shortest first. `most_rows` is given a batch's longest length."""
    rescaled_past = rescaling_length(lm) or ONWARD
    batch: list[int] = []
    for number in sorted(lengths, key=lengths.__getitem__):
        length = lengths[number]
        padding = length * len(batch) - sum(lengths[earlier] for earlier in batch)
        would_rescale = bool(batch) and lengths[batch[0]] <= rescaled_past < length
        if batch and (len(batch) >= most_rows(length) or padding > most_padding or would_rescale):
            yield batch
            batch = []
        batch.append(number)
    yield batch


def padded_tokens(texts: Sequence[tuple[int, ...]]) -> Tensor:
    """Returns the tokens (len(texts), longest). Each text's last token is its padding, which no causal model sees."""
    length = max(map(len, texts))
    return torch.tensor([tokens + tokens[-1:] * (length - len(tokens)) for tokens in texts])


class PlainBatches:
    """Texts of like length, padded on the right."""

    def __init__(self, lm: LanguageModel, layers: Sequence[SiteName]) -> None:
        self.lm = lm
        self.layers = layers

    def read(self, requests: Sequence[Request], sites: Sequence[SiteName] | None = None) -> dict[SiteName, Tensor]:
        while True:
            try:
                return self._read(requests, sites or self.layers)
            except (RuntimeError, MemoryError) as error:
                shrink_after(self.lm, error)

    def _read(self, requests: Sequence[Request], sites: Sequence[SiteName]) -> dict[SiteName, Tensor]:
        starts = [0]
        for request in requests:
            starts.append(starts[-1] + len(request.reads))
        result = {site: torch.empty(starts[-1], width) for site, width in widths(self.lm, sites).items()}
        for batch in self._batches(requests):
            rows = [row for number in batch for row in range(starts[number], starts[number + 1])]
            for site, means in self._run([requests[number] for number in batch], sites).items():
                result[site][rows] = means
        return result

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        lengths = {number: len(request.tokens) for number, request in enumerate(requests)}
        budget = shrunk(self.lm, batch_tokens(self.lm))
        return like_lengths(self.lm, lengths, lambda length: budget // length, budget // 32)

    def _run(self, batch: Sequence[Request], sites: Sequence[SiteName]) -> dict[SiteName, Tensor]:
        tokens = padded_tokens([request.tokens for request in batch]).to(self.lm.device)
        length = tokens.shape[1]
        reads = [[i * length + at for at in read] for i, request in enumerate(batch) for read in request.reads]
        edits = BatchEdits(edits_at(request.edits, at) for request in batch for at in range(length))
        parts = locate(self.lm, {*sites, *(edit.layer for request in batch for edit in request.edits)})
        result = {}

        def visit(site: SiteName, states: Tensor) -> Tensor:
            states = edits.apply(site, states)
            if site in sites:
                result[site] = mean_rows(states.flatten(0, 1), reads, site)
            return states

        self.lm._blocks.run(plain_inputs(tokens), visit, 0, max(map(block_of, sites)), parts)
        return result

    def keep_only(self, request: Request | None) -> None:
        """Nothing is remembered between batches."""

    def logits(self, states: Tensor) -> Tensor:
        return self.lm._blocks.logits(states, skip_blocks=False)
