"""The prefix tree: each distinct prefix runs once, and so do the layers below an edit."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from torch import Tensor

from worldprobe.language.model import LanguageModel
from worldprobe.language.requests import Edit, Request, mean_rows, shared_length
from worldprobe.language.stage import ROOT, Node, Stage

Tips = tuple[int, ...]
"""The node of one token in each stage."""


class PrefixTree:
    """Cuts the model into stages at the layers that are edited. Each stage is a tree of its own, so prompts that
    differ only in an edit are one branch below it and part ways above it.

    It remembers what it has computed: asking for a prompt with one more token costs one token.
    """

    def __init__(self, lm: LanguageModel, layers: Sequence[int], edit_layers: Iterable[int] = (), gap: int = 0) -> None:
        self.lm = lm
        deepest = max(layers)
        cuts = [0, *sorted({layer for layer in edit_layers if layer <= deepest}), deepest]
        ranges = list(pairwise(cuts))
        # A layer at a cut is read in the stage above it, where the edit has been made.
        self._reader = {layer: max(i for i, (first, _) in enumerate(ranges) if first <= layer) for layer in layers}
        self._stages: list[Stage] = []
        for i, (first, last) in enumerate(ranges):
            kept = {layer for layer, reader in self._reader.items() if reader == i} | {last}
            self._stages.append(Stage(lm, first, last, kept, self._stages[-1] if i else None, gap))
        self._forget_tips()

    def _forget_tips(self) -> None:
        self._tips: dict[tuple[tuple[int, ...], tuple[Edit, ...]], Tips] = {}
        # The latest unedited tokens, and the tips after each number of them.
        self._trail_tokens: tuple[int, ...] = ()
        self._trail: list[Tips] = [(ROOT,) * len(self._stages)]

    def _step(self, tips: Tips, token: int, position: int, edits: tuple[Edit, ...]) -> Tips:
        grown, source = [], ROOT
        for stage, parent in zip(self._stages, tips, strict=True):
            here = edits if stage.below else ()
            changes = tuple(edit.change for edit in here if edit.layer == stage.first and position in edit.positions)
            source = stage.add(Node(parent, token, position, source, changes))
            grown.append(source)
        return tuple(grown)

    def _grow_unedited(self, tokens: tuple[int, ...]) -> Tips:
        """Requests come sorted, so each starts from where it parts with the one before."""
        del self._trail[shared_length(self._trail_tokens, tokens) + 1 :]
        for position in range(len(self._trail) - 1, len(tokens)):
            self._trail.append(self._step(self._trail[-1], tokens[position], position, ()))
        self._trail_tokens = tokens
        return self._trail[-1]

    def _grow(self, tokens: tuple[int, ...], edits: tuple[Edit, ...]) -> Tips:
        # Walking down from the root each time would cost more than the model does on a sweep.
        if (tokens[:-1], edits) in self._tips:
            start, tips = len(tokens) - 1, self._tips[tokens[:-1], edits]
        else:
            start = min([len(tokens), *(edit.positions.start for edit in edits)])
            tips = self._grow_unedited(tokens[:start])
        for position in range(start, len(tokens)):
            tips = self._step(tips, tokens[position], position, edits)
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
        self._forget_tips()

    def logits(self, states: Tensor) -> Tensor:
        return self.lm._blocks.logits(states, skip_blocks=True)
