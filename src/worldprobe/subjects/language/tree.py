"""The prefix tree: each distinct prefix runs once, and so do the layers below an edit."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from torch import Tensor

from worldprobe.store.activations import SiteName
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.parts import block_of, layer_before, locate
from worldprobe.subjects.language.requests import Edit, Prompt, Request, TokenEdits, edits_at, mean_rows, shared_length
from worldprobe.subjects.language.stage import ROOT, Node, Stage

Leaves = tuple[int, ...]
"""The node of one token in each stage."""


class PrefixTree:
    """Cuts the model into stages at the layers that are edited. Each stage is a tree of its own, so prompts that
    differ only in an edit are one branch below it and part ways above it. An edit inside a block cuts at the layer
    before that block.

    It remembers what it has computed: asking for a prompt with one more token costs one token.
    """

    def __init__(
        self, lm: LanguageModel, layers: Sequence[SiteName], edit_layers: Iterable[SiteName] = (), gap: int = 0
    ) -> None:
        self.lm = lm
        deepest = max(map(block_of, layers))
        edited = {site for site in edit_layers if block_of(site) <= deepest}
        ranges = list(pairwise([0, *sorted(set(map(layer_before, edited))), deepest]))
        # A layer at a cut is read in the stage above it, where the edit has been made.
        self._stage_of = {
            site: max(i for i, (first, _) in enumerate(ranges) if first <= layer_before(site))
            for site in {*layers, *edited}
        }
        self._layers = layers
        parts = locate(lm, self._stage_of)
        self._stages: list[Stage] = []
        for i, (first, last) in enumerate(ranges):
            kept = {site for site in layers if self._stage_of[site] == i} | {last}
            own_parts = {name: part for name, part in parts.items() if self._stage_of[name] == i}
            self._stages.append(Stage(lm, first, last, kept, own_parts, self._stages[-1] if i else None, gap))
        self._forget_leaves()

    def _forget_leaves(self) -> None:
        self._leaves: dict[tuple[tuple[int, ...], tuple[Edit, ...]], Leaves] = {}
        # The latest unedited tokens, and the leaves after each number of them.
        self._path_tokens: tuple[int, ...] = ()
        self._path: list[Leaves] = [(ROOT,) * len(self._stages)]

    def _step(self, leaves: Leaves, token: int, position: int, edits: tuple[Edit, ...]) -> Leaves:
        by_stage: dict[int | None, TokenEdits] = {}
        for edit in edits_at(edits, position):
            place = self._stage_of.get(edit[0])
            by_stage[place] = (*by_stage.get(place, ()), edit)
        grown = []
        source = ROOT
        for place, (stage, parent) in enumerate(zip(self._stages, leaves, strict=True)):
            source = stage.add(Node(parent, token, position, source, by_stage.get(place, ())))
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
            start = len(tokens) - 1
            leaves = self._leaves[tokens[:-1], edits]
        else:
            start = len(Prompt(tokens, edits).unedited_start)
            leaves = self._grow_unedited(tokens[:start])
        for position in range(start, len(tokens)):
            leaves = self._step(leaves, tokens[position], position, edits)
        self._leaves[tokens, edits] = leaves
        return leaves

    def take_unedited(self, whole: Stage, prompts: Sequence[tuple[int, ...]]) -> None:
        """Copy these `prompts` from a stage that has the `whole` depth, which first computes any that it lacks.

        The tree must hold no edited token yet. Then its nodes have the same numbers in every stage.
        """
        for tokens in prompts:
            self._grow_unedited(tokens)
        numbers: list[int] = []
        for node in self._stages[0].nodes:
            numbers.append(whole.add(node._replace(parent=ROOT if node.parent == ROOT else numbers[node.parent])))
        whole.compute()
        for stage in self._stages:
            stage.copy_from(whole, numbers)

    def give_unedited(self, whole: Stage, prompts: Sequence[tuple[int, ...]]) -> None:
        """Copy these `prompts`, which it has computed, to a stage that has the `whole` depth.

        A tree that is cut at an edit, or that does not read every layer, lacks a part of that and gives nothing.
        """
        own, *above = self._stages
        if above or not whole.states.keys() <= own.states.keys():
            return
        renumbered = {ROOT: ROOT}
        for tokens in prompts:
            (leaf,) = self._grow_unedited(tokens)
            for number in own.path(leaf):
                node = own.nodes[number]
                renumbered[number] = whole.add(node._replace(parent=renumbered[node.parent]))
        whole.copy_from(own, {theirs: ours for ours, theirs in renumbered.items()})

    def _compute(self, requests: Sequence[Request]) -> list[Leaves]:
        leaves = [self._grow(request.tokens, request.edits) for request in requests]
        for stage in self._stages:
            stage.compute()
        return leaves

    def read(self, requests: Sequence[Request], sites: Sequence[SiteName] | None = None) -> dict[SiteName, Tensor]:
        leaves = self._compute(requests)
        readers = {site: self._stage_of[site] for site in sites or self._layers}
        groups: dict[int, list[list[int]]] = {reader: [] for reader in readers.values()}
        for request, leaf in zip(requests, leaves, strict=True):
            start = min((read.start for read in request.reads), default=0)
            for reader, nodes in groups.items():
                path = self._stages[reader].path(leaf[reader], start)
                nodes += [path[read.start - start : read.stop - start] for read in request.reads]
        return {
            site: mean_rows(self._stages[reader].states[site].data, groups[reader], site)
            for site, reader in readers.items()
        }

    def keep_only(self, request: Request | None) -> None:
        leaves = self._compute([request])[0] if request else (ROOT,) * len(self._stages)
        for stage, leaf in zip(self._stages, leaves, strict=True):
            stage.keep_path(leaf)
        self._forget_leaves()

    def logits(self, states: Tensor) -> Tensor:
        return self.lm._blocks.logits(states, skip_blocks=True)
