"""The prefix tree: each distinct prefix runs once, and so do the layers below an edit."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from torch import Tensor

from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.requests import Edit, Request, mean_rows, shared_length
from worldprobe.subjects.language.stage import ROOT, Node, Stage

Leaves = tuple[int, ...]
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
        self._forget_leaves()

    def _forget_leaves(self) -> None:
        self._leaves: dict[tuple[tuple[int, ...], tuple[Edit, ...]], Leaves] = {}
        # The latest unedited tokens, and the leaves after each number of them.
        self._path_tokens: tuple[int, ...] = ()
        self._path: list[Leaves] = [(ROOT,) * len(self._stages)]

    def _step(self, leaves: Leaves, token: int, position: int, edits: tuple[Edit, ...]) -> Leaves:
        grown, source = [], ROOT
        for stage, parent in zip(self._stages, leaves, strict=True):
            here = edits if stage.below else ()
            changes = tuple(edit.change for edit in here if edit.layer == stage.first and position in edit.positions)
            source = stage.add(Node(parent, token, position, source, changes))
            grown.append(source)
        return tuple(grown)

    def _grow_unedited(self, tokens: tuple[int, ...]) -> Leaves:
        """Requests come sorted, so each starts from where it parts with the one before."""
        del self._path[shared_length(self._path_tokens, tokens) + 1 :]
        for position in range(len(self._path) - 1, len(tokens)):
            self._path.append(self._step(self._path[-1], tokens[position], position, ()))
        self._path_tokens = tokens
        return self._path[-1]

    def _grow(self, tokens: tuple[int, ...], edits: tuple[Edit, ...]) -> Leaves:
        # Walking down from the root each time would cost more than the model does on a sweep.
        if (tokens[:-1], edits) in self._leaves:
            start, leaves = len(tokens) - 1, self._leaves[tokens[:-1], edits]
        else:
            start = min([len(tokens), *(edit.positions.start for edit in edits)])
            leaves = self._grow_unedited(tokens[:start])
        for position in range(start, len(tokens)):
            leaves = self._step(leaves, tokens[position], position, edits)
        self._leaves[tokens, edits] = leaves
        return leaves

    def _compute(self, requests: Sequence[Request]) -> list[Leaves]:
        leaves = [self._grow(request.tokens, request.edits) for request in requests]
        for stage in self._stages:
            stage.compute()
        return leaves

    def read(self, requests: Sequence[Request]) -> dict[int, Tensor]:
        leaves = self._compute(requests)
        groups = {
            reader: [
                self._stages[reader].path(leaf[reader], read.start)[: len(read)]
                for request, leaf in zip(requests, leaves, strict=True)
                for read in request.reads
            ]
            for reader in set(self._reader.values())
        }
        return {
            layer: mean_rows(self._stages[reader].states[layer].data, groups[reader], layer)
            for layer, reader in self._reader.items()
        }

    def keep_only(self, request: Request | None) -> None:
        leaves = self._compute([request])[0] if request else (ROOT,) * len(self._stages)
        for stage, leaf in zip(self._stages, leaves, strict=True):
            stage.keep_path(leaf)
        self._forget_leaves()

    def logits(self, states: Tensor) -> Tensor:
        return self.lm._blocks.logits(states, skip_blocks=True)
