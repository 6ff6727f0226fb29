"""Plain batches: right for every causal architecture, and the reference for the prefix tree."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change
from worldprobe.subjects.language.blocks import plain_inputs
from worldprobe.subjects.language.model import LanguageModel, text_setting
from worldprobe.subjects.language.requests import Request, changed, mean_rows
from worldprobe.subjects.language.sizes import batch_tokens, shrink_after, shrunk


def rescaling_length(lm: LanguageModel) -> int | None:
    """The length past which the model rescales all positions by the length of the whole input, as Phi-3 does."""
    rope = text_setting(lm, "rope_parameters") or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings") or text_setting(lm, "original_max_position_embeddings")
    return None


class PlainBatches:
    """Texts of like length, padded on the right. No causal model can see that padding."""

    def __init__(self, lm: LanguageModel, layers: Sequence[int]) -> None:
        self.lm = lm
        self.layers = layers

    def read(self, requests: Sequence[Request]) -> dict[int, Tensor]:
        while True:
            try:
                return self._read(requests)
            except (RuntimeError, MemoryError) as error:
                shrink_after(self.lm, error)

    def _read(self, requests: Sequence[Request]) -> dict[int, Tensor]:
        starts = [0]
        for request in requests:
            starts.append(starts[-1] + len(request.reads))
        result = {layer: torch.empty(starts[-1], self.lm.width) for layer in self.layers}
        for batch in self._batches(requests):
            rows = [row for number in batch for row in range(starts[number], starts[number + 1])]
            for layer, means in self._run([requests[number] for number in batch]).items():
                result[layer][rows] = means
        return result

    def _batches(self, requests: Sequence[Request]) -> Iterator[list[int]]:
        lengths = [len(request.tokens) for request in requests]
        budget, rescaled_past = shrunk(self.lm, batch_tokens(self.lm)), rescaling_length(self.lm) or max(lengths)
        batch: list[int] = []
        for number in sorted(range(len(requests)), key=lengths.__getitem__):
            length = lengths[number]
            padding = length * len(batch) - sum(lengths[earlier] for earlier in batch)
            would_rescale = bool(batch) and lengths[batch[0]] <= rescaled_past < length
            if batch and (length * (len(batch) + 1) > budget or padding > budget // 32 or would_rescale):
                yield batch
                batch = []
            batch.append(number)
        yield batch

    def _run(self, batch: Sequence[Request]) -> dict[int, Tensor]:
        length = max(len(request.tokens) for request in batch)
        padded = [request.tokens + request.tokens[-1:] * (length - len(request.tokens)) for request in batch]
        tokens = torch.tensor(padded, device=self.lm.device)
        reads = [[i * length + at for at in read] for i, request in enumerate(batch) for read in request.reads]
        # Keyed by its place among a request's edits too, so that edits apply in order and a repeated one counts twice.
        edited: dict[tuple[int, int, Change], list[int]] = defaultdict(list)
        for i, request in enumerate(batch):
            for order, edit in enumerate(request.edits):
                edited[order, edit.layer, edit.change] += [
                    i * length + at for at in range(length) if at in edit.positions
                ]
        result = {}

        def visit(layer: int, states: Tensor) -> Tensor:
            flat = states.flatten(0, 1)
            for (_, where, change), rows in sorted(edited.items(), key=lambda entry: entry[0][0]):
                if where == layer and rows:
                    flat = changed(flat, rows, change)
            if layer in self.layers:
                result[layer] = mean_rows(flat, reads, layer)
            return flat.view(states.shape)

        self.lm._blocks.run(plain_inputs(tokens), visit, 0, max(self.layers))
        return result

    def keep_only(self, request: Request | None) -> None:
        """Nothing is remembered between batches."""

    def logits(self, states: Tensor) -> Tensor:
        return self.lm._blocks.logits(states, skip_blocks=False)
