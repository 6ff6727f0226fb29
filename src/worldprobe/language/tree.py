"""The prefix tree: each distinct prefix runs once, and so do the layers below an edit."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from torch import Tensor

from worldprobe.language.model import LanguageModel
from worldprobe.language.requests import Edit, Request, mean_rows
from worldprobe.language.stage import ROOT, Node, Stage

Tips = tuple[int, ...]
"""The node of one token in each stage."""


class PrefixTree:
    """Cuts the model into stages at the layers that are edited. Each stage is a tree of its own, so prompts that
    differ only in an edit are one branch below it and part ways above it.

    It remembers what it has computed: asking for a prompt with one more token costs one token.
    """

    def __init__(self, lm: LanguageModel, layers: Sequence[int], edit_layers: Iterable[int] = ()) -> None:
        self.lm = lm
        deepest = max(layers)
        cuts = [0, *sorted({layer for layer in edit_layers if layer <= deepest}), deepest]
        ranges = list(pairwise(cuts))
        # A layer at a cut is read in the stage above it, where the edit has been made.
        self._reader = {layer: max(i for i, (first, _) in enumerate(ranges) if first <= layer) for layer in layers}
        self._stages: list[Stage] = []
        for i, (first, last) in enumerate(ranges):
            kept = {layer for layer, reader in self._reader.items() if reader == i} | {last}
            self._stages.append(Stage(lm, first, last, kept, self._stages[-1] if i else None))
        self._tips: dict[tuple[tuple[int, ...], tuple[Edit, ...]], Tips] = {}

    def _grow(self, tokens: tuple[int, ...], edits: tuple[Edit, ...]) -> Tips:
        # Walking down from the root each time would cost more than the model does on a sweep.
        if (tokens[:-1], edits) in self._tips:
            start, tips = len(tokens) - 1, self._tips[tokens[:-1], edits]
        elif start := min([len(tokens), *(edit.positions.start for edit in edits)]) if edits else 0:
            tips = self._tips.get((tokens[:start], ())) or self._grow(tokens[:start], ())
        else:
            tips = (ROOT,) * len(self._stages)
        for position in range(start, len(tokens)):
            grown, source = [], ROOT
            for stage, parent in zip(self._stages, tips, strict=True):
                here = edits if stage.below else ()
                changes = tuple(
                    edit.change for edit in here if edit.layer == stage.first and position in edit.positions
                )
                source = stage.add(Node(parent, tokens[position], position, source, changes))
                grown.append(source)
            tips = tuple(grown)
        self._tips[tokens, edits] = tips
        return tips

    def _compute(self, requests: Sequence[Request]) -> list[Tips]:
        tips = [self._grow(request.tokens, request.edits) for request in requests]
        for stage in self._stages:
            stage.compute()
        return tips

    def read(self, requests: Sequence[Request]) -> dict[int, Tensor]:
        tips = self._compute(requests)
        groups = {
            reader: [
                self._stages[reader].path(tip[reader], read.start)[: len(read)]
                for request, tip in zip(requests, tips, strict=True)
                for read in request.reads
            ]
            for reader in set(self._reader.values())
        }
        return {
            layer: mean_rows(self._stages[reader].states[layer].data, groups[reader], layer)
            for layer, reader in self._reader.items()
        }

    def keep_only(self, request: Request | None) -> None:
        tips = self._compute([request])[0] if request else (ROOT,) * len(self._stages)
        for stage, tip in zip(self._stages, tips, strict=True):
            stage.keep_path(tip)
        self._tips = {}

    def logits(self, states: Tensor) -> Tensor:
        return self.lm._blocks.logits(states, skip_blocks=True)
