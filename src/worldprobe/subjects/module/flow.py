"""How numbers flow in a traced run: what a loop carries, the residual streams, and the paths to the outputs."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, cached_property

from worldprobe.subjects.module.functions import FINISHES, JOINS, MIXES, MOVES, PICKS, SAME_NUMBERS, SUMS, WRITES
from worldprobe.subjects.module.graph import Graph, Source, TensorNode
from worldprobe.subjects.recurrent import FUSED

# A loop over layers within a loop over steps comes back to one layer only after so many calls.
_MOST_CALLS_A_STEP = 32


def reach(start: Iterable[TensorNode], onward: Callable[[TensorNode], Iterable[TensorNode]]) -> Iterator[TensorNode]:
    """The `start`, and each node that `onward` leads to from there, once."""
    waiting = list(dict.fromkeys(start))
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        new = [other for other in dict.fromkeys(onward(node)) if other not in seen]
        seen.update(new)
        waiting += new


def origin(node: TensorNode) -> TensorNode:
    """Where these very numbers were computed, before any copy or change of shape."""
    while node.function in SAME_NUMBERS and node.parents and math.prod(node.parents[0].shape) == math.prod(node.shape):
        node = node.parents[0]
    return node


def joined_parts(node: TensorNode) -> list[TensorNode]:
    """Returns the origins of what was stacked, concatenated or written to make the node. A computed node has none."""
    node = origin(node)
    if node.function in JOINS:
        parts = [origin(parent) for parent in node.parents]
        # Several results of one operation are the rounds of a loop, even if that operation is a join too.
        rounds = Counter(part.source for part in parts)
        return [one for part in parts for one in (rounds[part.source] == 1 and joined_parts(part)) or [part]]
    written = []
    while node.function in WRITES and node.written is not None:
        written.append(origin(node.written))
        node = node.parents[0] if len(node.parents) > 1 else node.written
        while node.function == "__getitem__" and node.parents:  # A write through a view, as in `states[t].copy_(h)`.
            node = node.parents[0]
    return written[::-1]


def computed_parts(node: TensorNode) -> list[TensorNode]:
    """Returns the computed tensors that the node's numbers were picked from."""
    found = reach([node], lambda one: one.parents if one.function in MOVES else [])
    return [one for one in found if one.function not in MOVES and one.is_float and one.from_inputs]


def consumers(node: TensorNode) -> list[TensorNode]:
    """Returns the operations that compute something from the node's numbers."""
    found = reach(node.readers, lambda one: one.readers if one.function in MOVES else [])
    return [one for one in found if one.function not in MOVES]


def mixes(node: TensorNode) -> bool:
    return node.function in MIXES and node.takes_weights and node.from_inputs


class Flow:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.is_recurrent = cache(self._is_recurrent)

    def _is_recurrent(self, source: Source | None) -> bool:
        """Whether a later call's result is computed from an earlier one's."""
        calls = self.graph.calls.get(source, []) if source else []
        if len(calls) < 2 or calls[0].function in WRITES:
            return False
        first = (len(calls) - 1) // 2
        later = set(calls[first + 1 : first + 1 + _MOST_CALLS_A_STEP])
        last = max(node.number for node in later)
        return any(
            node in later
            for node in reach([calls[first]], lambda one: (other for other in one.readers if other.number <= last))
        )

    def _next_round_reader(self, calls: list[TensorNode]) -> TensorNode | None:
        """An operation that reads this one's result, although it comes first in the body of their loop."""
        node = calls[(len(calls) - 1) // 2]
        for reader in node.readers:
            theirs = self.graph.calls[reader.source] if reader.source else []
            only_overwrites = reader.function in WRITES and reader.written is not node
            comes_first = theirs[0].number <= calls[0].number or theirs[-1].number <= calls[-1].number
            if len(theirs) > 1 and comes_first and not only_overwrites:
                return reader
        return None

    @cached_property
    def carried(self) -> dict[Source, Source]:
        """The operations whose results a loop carries, each with the operation whose result the next round reads.

        The two differ where the state is copied or stacked on its way. An edit must come before that to reach all.
        """
        found = {}
        for source, calls in self.graph.calls.items():
            is_repeated = source.operation and len(calls) > 1 and calls[-1].is_float and calls[-1].from_inputs
            if is_repeated and self._next_round_reader(calls):
                for state in self._states_in(calls[len(calls) // 2]):
                    if state.source and self.is_recurrent(state.source):
                        found[state.source] = source
        return found

    def _states_in(self, node: TensorNode) -> list[TensorNode]:
        parts = joined_parts(node)
        if origin(node).function in WRITES:
            return parts[-1:] if len({part.source for part in parts[1:]}) < 2 else parts
        is_read_apart = any(len(part.readers) > 1 and self.is_recurrent(part.source) for part in parts)
        return parts if is_read_apart else [origin(node)]

    def opening(self, source: Source) -> TensorNode | None:
        """The state that a loop starts from, for one whose first round computes the second step."""
        calls = self.graph.calls[self.carried[source]]
        reader = self._next_round_reader(calls)
        assert reader is not None and reader.source is not None
        first = self.graph.calls[reader.source][0]
        place = reader.parents.index(calls[(len(calls) - 1) // 2])
        shape = self.graph.calls[source][0].shape
        return next((one for one in [*first.parents[place : place + 1], first] if one.shape == shape), None)

    def lags(self, source: Source) -> bool:
        """Whether the outputs read all results of this operation but the last."""
        same = [calls for one, calls in self.graph.calls.items() if replace(one, place=source.place) == source]
        return (
            all(calls[-1] not in self._given_out for calls in same) and self.graph.calls[source][-2] in self._given_out
        )

    @cached_property
    def shown_outputs(self) -> list[TensorNode]:
        """The outputs that are neither inputs handed back nor hidden states, or all if there are no such."""
        returned = [node for node in self.graph.outputs if origin(node) not in self.graph.inputs.values()]
        shown = [node for node in returned if not self._is_hidden(node, returned)]
        return shown if any(node.is_float for node in shown) else returned or self.graph.outputs

    @cached_property
    def _given_out(self) -> set[TensorNode]:
        return set(reach(self.shown_outputs, lambda node: node.parents))

    @cached_property
    def learned(self) -> set[TensorNode]:
        """All nodes that were computed from the inputs with weights."""
        return set(reach(filter(mixes, self.graph.nodes), lambda node: node.readers))

    @cached_property
    def residual_streams(self) -> set[Source]:
        """The sums of a tensor and of what some weights have made of it."""
        sums = (calls[-1] for source, calls in self.graph.calls.items() if source.operation)
        return {node.source for node in sums if node.source and node.function in SUMS and _is_residual(node)}

    @cached_property
    def read_by_weights(self) -> set[Source]:
        readers = (calls[-1] for source, calls in self.graph.calls.items() if source.operation and mixes(calls[-1]))
        parts = (part for reader in readers for parent in reader.parents for part in computed_parts(parent))
        return {part.source for part in parts if part.source and part in self.learned}

    @cached_property
    def picked_for_weights(self) -> set[Source]:
        """The operations that run once, and crop or reorder a learned tensor for a layer to read."""
        operands = (parent for node in self.graph.nodes if mixes(node) and not node.call for parent in node.parents)
        copies = reach(operands, lambda node: node.parents[:1] if node.function in SAME_NUMBERS - PICKS else ())
        picks = (node for node in copies if node.function in PICKS and node.is_float and node in self.learned)
        return {node.source for node in picks if node.source and len(self.graph.calls[node.source]) == 1}

    def finished_form(self, node: TensorNode) -> TensorNode | None:
        """The activation function or batch norm that alone reads this result, if there is one."""
        readers = consumers(node)
        is_finished = len({one.source for one in readers}) == 1 and readers[0].function in FINISHES
        return readers[0] if is_finished else None

    def read_out(self, output: TensorNode) -> set[TensorNode]:
        """The last layer's result, and all that makes the `output` of that. Empty if several layers end in it."""
        nodes = set(reach([output], lambda node: () if mixes(node) else self.learned.intersection(node.parents)))
        return nodes if len({node.source for node in nodes if mixes(node)}) == 1 else set()

    def _is_hidden(self, output: TensorNode, others: Collection[TensorNode]) -> bool:
        """Whether it is a carried state, or some layer computes one of the `others` from it."""
        parts = computed_parts(output)
        if any(part.source in self.carried or part.function in FUSED for part in parts):
            return True
        layers = (node for part in parts for node in consumers(part) if mixes(node))
        return any(node in others and node is not output for node in reach(layers, lambda node: node.readers))

    def uncut(
        self, inputs: Iterable[TensorNode], outputs: Iterable[TensorNode], sites: Collection[TensorNode]
    ) -> set[TensorNode]:
        """The nodes on the paths from the `inputs` to the `outputs` that pass none of the `sites`."""

        def onward(node: TensorNode) -> Iterator[TensorNode]:
            # The sizes of a packed batch come out of one operation with its data, and hold nothing of that.
            return (one for one in node.readers if one not in sites and (one.is_float or "_pack" not in one.function))

        reached = set(reach(inputs, onward))
        return set(reach(reached.intersection(outputs), lambda node: reached.intersection(node.parents)))


def _is_residual(total: TensorNode) -> bool:
    terms = sorted((origin(term) for term in total.parents if term.from_inputs), key=lambda term: term.number)
    if len(terms) != 2 or math.prod(terms[0].shape) != math.prod(total.shape):
        return False
    between = list(reach([terms[1]], lambda node: (one for one in node.parents if one.number >= terms[0].number)))
    return terms[0] in between and any(mixes(node) for node in between if node is not terms[0])
