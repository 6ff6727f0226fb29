"""One range of layers of a prefix tree: its nodes, their keys and values, and the packs that compute them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from worldprobe.analysis.changes import Change
from worldprobe.store.activations import SiteName
from worldprobe.subjects.language.blocks import Part, Visit
from worldprobe.subjects.language.mask import tree_mask
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.requests import BatchEdits, TokenEdits
from worldprobe.subjects.language.sizes import pack_tokens, shrink_after, shrunk

ROOT = -1


class Node(NamedTuple):
    """A token in its context. Equal nodes have equal states, so each is computed once."""

    parent: int
    token: int
    position: int
    source: int  # The same token's node in the stage below, or ROOT in the lowest.
    edits: TokenEdits  # To the state that comes up from there, or inside the stage's first block.


class _GrowingTensor:
    """A tensor with a row for each node. It grows by doubling, so that appending does not copy it each time."""

    def __init__(self) -> None:
        self.data = torch.empty(0)

    def put(self, first: int, rows: Tensor) -> None:
        stop = first + len(rows)
        if stop > len(self.data):
            old = self.data
            self.data = rows.new_empty(2 * stop, *rows.shape[1:])
            if first:
                self.data[:first] = old[:first]
        self.data[first:stop] = rows

    def take(self, numbers: Tensor) -> Tensor:
        return self.data.index_select(0, numbers.to(self.data.device))


class Stage:
    """Computes layers `first` to `last`, and keeps the states of the sites in `kept`. It visits the `parts`.

    A `gap` puts that many masked-out keys between each pack and the nodes before it, as a far larger pack would.
    """

    def __init__(
        self,
        lm: LanguageModel,
        first: int,
        last: int,
        kept: set[SiteName],
        parts: Mapping[str, Part],
        below: "Stage | None",
        gap: int = 0,
    ) -> None:
        self._parts = parts
        self.lm = lm
        self.first = first
        self.last = last
        self.below = below
        self.gap = gap
        self.nodes: list[Node] = []
        self.states = {layer: _GrowingTensor() for layer in kept}
        self._numbers: dict[Node, int] = {}
        self._computed = 0
        self._keys = {slot: _GrowingTensor() for slot in lm._blocks.cache_slots[first:last]}
        self._values = {slot: _GrowingTensor() for slot in lm._blocks.cache_slots[first:last]}

    def add(self, node: Node) -> int:
        number = self._numbers.setdefault(node, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
        return number

    def held_start(self, tokens: tuple[int, ...]) -> tuple[int, ...]:
        """Returns as many of the first `tokens` as a lowest stage holds with no edit."""
        parent = ROOT
        for position, token in enumerate(tokens):
            if (node := Node(parent, token, position, ROOT, ())) not in self._numbers:
                return tokens[:position]
            parent = self._numbers[node]
        return tokens

    def path(self, leaf: int, start: int = 0) -> list[int]:
        """The nodes from position `start` to `leaf`."""
        path = []
        while leaf != ROOT and self.nodes[leaf].position >= start:
            path.append(leaf)
            leaf = self.nodes[leaf].parent
        return path[::-1]

    def _tensors(self) -> dict[tuple[str, SiteName], _GrowingTensor]:
        kinds: dict[str, Mapping[Any, _GrowingTensor]] = {
            "states": self.states,
            "keys": self._keys,
            "values": self._values,
        }
        return {(kind, place): rows for kind, own in kinds.items() for place, rows in own.items()}

    @property
    def held_bytes(self) -> int:
        return sum(rows.data[: self._computed].nbytes for rows in self._tensors().values())

    def copy_from(self, other: "Stage", numbers: Mapping[int, int] | Sequence[int]) -> None:
        """The waiting nodes are copied, and not computed. Its node `i` is the `other`'s node `numbers[i]`."""
        if waiting := [numbers[own] for own in range(self._computed, len(self.nodes))]:
            index = torch.tensor(waiting)
            theirs = other._tensors()
            for place, rows in self._tensors().items():
                rows.put(self._computed, theirs[place].take(index))
            self._computed = len(self.nodes)

    def keep_path(self, leaf: int) -> None:
        """Drop every node off the path to `leaf`. Each survivor's number becomes its position, in every stage."""
        path = self.path(leaf)
        if path and path[-1] >= len(path):
            index = torch.tensor(path)
            for rows in self._tensors().values():
                rows.put(0, rows.take(index))
        self.nodes = [
            self.nodes[old]._replace(parent=new - 1, source=new if self.below else ROOT) for new, old in enumerate(path)
        ]
        self._numbers = {node: number for number, node in enumerate(self.nodes)}
        self._computed = len(path)

    def compute(self) -> None:
        for pack, context in self._packs():
            try:
                self._run(pack, context)
                self._computed = pack.stop
            except (RuntimeError, MemoryError) as error:
                shrink_after(self.lm, error)

    def _packs(self) -> Iterator[tuple[range, list[int]]]:
        """Yields runs of new nodes, each with the earlier nodes that it attends to. Parents come before children."""
        while waiting := len(self.nodes) - self._computed:
            size = shrunk(self.lm, pack_tokens(self.lm))
            start = stop = self._computed
            even_share = -(-waiting // max(1, round(waiting / size)))
            context: set[int] = set()
            while stop < start + even_share and len(context) <= 2 * size + self.nodes[start].position:
                self._context_of(stop, start, context)
                stop += 1
            yield range(start, stop), sorted(context)

    def _mask(self, pack: range, context: list[int], gap: int) -> Tensor:
        """Returns an additive mask (1, 1, pack, context + gap + pack). Each node sees itself and its ancestors."""
        columns = {number: column for column, number in enumerate([*context, *pack])}
        sees = np.eye(len(columns), dtype=bool)
        for number, column in columns.items():
            if (parent := self.nodes[number].parent) != ROOT:
                sees[column] |= sees[columns[parent]]
        sees = sees[len(context) :]
        if gap:
            sees = np.insert(sees, [len(context)] * gap, False, axis=1)
        return tree_mask(sees, self.lm.dtype, self.lm.device)

    def _context_of(self, number: int, start: int, context: set[int]) -> None:
        """Add the node's ancestors before `start` to `context`."""
        ancestor = self.nodes[number].parent
        while ROOT < ancestor < start and ancestor not in context:
            context.add(ancestor)
            ancestor = self.nodes[ancestor].parent

    def try_out(self, nodes: Sequence[Node], change: Change) -> Tensor:
        """The last layer (len(nodes), d) of further `nodes`, after a `change` to what comes up. Nothing is kept."""
        start = len(self.nodes)
        context = set[int]()
        found = {}

        def visit(site: SiteName, states: Tensor) -> Tensor:
            found[site] = change(states[0]) if site == self.first else states[0]
            return found[site][None]

        self.nodes += nodes
        try:
            for number in range(start, len(self.nodes)):
                self._context_of(number, start, context)
            self._pass(range(start, len(self.nodes)), sorted(context), visit)
        finally:
            del self.nodes[start:]
        return found[self.last]

    def _run(self, pack: range, context: list[int]) -> None:
        edits = BatchEdits(node.edits for node in self.nodes[pack.start : pack.stop])

        def visit(site: SiteName, states: Tensor) -> Tensor:
            states = edits.apply(site, states)
            if site in self.states:
                self.states[site].put(pack.start, states[0])
            return states

        cache = self._pass(pack, context, visit)
        for slot in self._keys:
            self._keys[slot].put(pack.start, cache.layers[slot].keys[0, :, -len(pack) :].transpose(0, 1))
            self._values[slot].put(pack.start, cache.layers[slot].values[0, :, -len(pack) :].transpose(0, 1))

    def _pass(self, pack: range, context: list[int], visit: Visit) -> Any:
        """Returns the cache, which ends with the pack's keys and values."""
        nodes = self.nodes[pack.start : pack.stop]
        cache: Any = DynamicCache()
        past = context + context[-1:] * self.gap
        index = torch.tensor(past, dtype=torch.long)
        for slot in self._keys if past else ():
            keys, values = (rows[slot].take(index).transpose(0, 1)[None] for rows in (self._keys, self._values))
            cache.update(keys, values, slot)

        def from_below(site: SiteName, states: Tensor) -> Tensor:
            if site == self.first and self.below:
                states = self.below.states[site].take(torch.tensor([node.source for node in nodes]))[None].to(states)
            return visit(site, states)

        inputs = {
            "input_ids": torch.tensor([[node.token for node in nodes]], device=self.lm.device),
            "position_ids": torch.tensor([[node.position for node in nodes]], device=self.lm.device),
            "attention_mask": self._mask(pack, context, len(past) - len(context)),
            "use_cache": True,
            self.lm._blocks.cache_argument: cache,
        }
        self.lm._blocks.run(inputs, from_below, self.first, self.last, self._parts)
        return cache
