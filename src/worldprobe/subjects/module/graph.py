"""One traced run of a network: which tensor operation feeds which, and which module or variable holds each result."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from worldprobe.core.layouts import Place, tensors_in
from worldprobe.subjects.hooks import Point, around_calls
from worldprobe.subjects.module.functions import CONVERTS, READS_SHAPE_ONLY, WRITES, units_axis, units_read
from worldprobe.subjects.operations import Operation, calling_frames, function_name, owner_of, running_operation
from worldprobe.subjects.recurrent import FUSED, FusedCall

# Variables are looked up for an operation's first calls only, since that is slow.
_NAMED_CALLS = 3
_LONGEST_STATE = 16
_RANKS = 3  # A tensor is named by a variable, by a member of a tuple or a dict, or by a list.


@dataclass(frozen=True)
class Source:
    """A `Point` whose module goes by its name, so that it holds for a twin too."""

    module: str
    place: Place | None = None
    operation: Operation | None = None
    state: str | None = None

    def point(self, network: nn.Module) -> Point:
        return Point(network.get_submodule(self.module), self.place, operation=self.operation, state=self.state)


class Variable(NamedTuple):
    """A `name` in the code of a `module`. The less its `rank`, the better it names a tensor."""

    rank: int
    module: str
    name: str


@dataclass(eq=False, repr=False)
class TensorNode:
    """One tensor, as it was between two writes. An input has no `source`."""

    number: int  # In the order that they were computed.
    source: Source | None
    call: int
    shape: tuple[int, ...]
    is_float: bool
    parents: list["TensorNode"]
    readers: list["TensorNode"] = field(default_factory=list)
    from_inputs: bool = True
    takes_weights: bool = False  # Whether its operation has an operand that is the same for all inputs.
    units: int | None = None  # The axis of its units, where the layers that made it show that.
    written: "TensorNode | None" = None  # What a write into a larger tensor has put there.

    @property
    def function(self) -> str:
        return self.source.operation.function if self.source and self.source.operation else ""


@dataclass
class Graph:
    """`calls` has the results of each operation and each module, in the order that they first finished."""

    nodes: list[TensorNode] = field(default_factory=list)
    inputs: dict[Place, TensorNode] = field(default_factory=dict)
    calls: dict[Source, list[TensorNode]] = field(default_factory=lambda: defaultdict(list))
    variables: dict[Source, Variable] = field(default_factory=dict)
    fused_states: dict[Source, list[str]] = field(default_factory=dict)  # By the source of the operation's output.
    weight_readers: dict[str, Source] = field(default_factory=dict)  # For each submodule, who read all its weights.
    outputs: list[TensorNode] = field(default_factory=list)
    foreign: dict[Source, Tensor] = field(default_factory=dict)  # An operand that no traced operation has made.
    works_in_place: bool = False

    def orders(self, count: int) -> list[Source]:
        """The operations that run once and may give an order of so many examples."""
        once = (calls[0] for source, calls in self.calls.items() if source.operation and len(calls) == 1)
        sorts = (node for node in once if node.function in ("sort", "argsort") and node.shape == (count,))
        # Of the values and the indices, `sort` gives the indices last.
        return [node.source for node in sorts if node.source and node.source.place in ((), (1,)) and node.from_inputs]


class _Tracer(TorchFunctionMode):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.graph = Graph()
        self._network = network
        self._names = {module: name for name, module in network.named_modules()}
        self._owners = {id(weight): module for module in self._names for weight in module.parameters(recurse=False)}
        self._running: list[str] = []
        self._made = WeakIdKeyDictionary()  # The node of each tensor.
        self._last_write = WeakIdKeyDictionary()  # By the tensor that owns the memory.
        self._outside = set(calling_frames())

    def note_inputs(self, inputs: Any) -> None:
        for place, tensor in tensors_in(inputs, padded=False).items():
            self.graph.inputs[place] = self._made[tensor] = self._node(None, tensor, [])

    def begin_call(self, module: nn.Module, *_: Any) -> None:
        self._running.append(self._names[module])

    def end_call(self, _: nn.Module, output: Any) -> None:
        name = self._running.pop()
        self.graph.outputs = []
        for place, tensor in tensors_in(output, padded=False).items():
            node = self._latest(tensor) or self._node(None, tensor, [], from_inputs=False)
            self.graph.calls[Source(name, place)].append(node)
            self.graph.outputs.append(node)

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function_name(function)
        results: dict[Place, Tensor] = {(): args[0]} if name == "__setitem__" else tensors_in(result, padded=False)
        if results and self._running and name != "_base":  # The tracer itself asks for that.
            self._note(name, args, kwargs or {}, results)
        return result

    def _note(self, name: str, args: tuple, kwargs: dict[str, Any], results: Mapping[Place, Tensor]) -> None:
        given = (args[1:], kwargs) if name in READS_SHAPE_ONLY else (args, kwargs)
        operands = list(tensors_in(given, padded=False).values())
        is_in_place = name.endswith("_") or "out" in kwargs or kwargs.get("inplace", False)
        if not is_in_place and any(results.get(()) is tensor for tensor in operands):
            return  # It hands its operand on, as dropout does in evaluation mode.
        known = [(tensor, node) for tensor in operands if (node := self._latest(tensor))]
        live = [(tensor, node) for tensor, node in known if node.from_inputs]
        weights = [one for one in operands if _is_real_or_complex(one) and all(one is not other for other, _ in live)]
        for tensor, node in known:
            self._look_up_variable(tensor, node)
        if live and live[0][1].units is None:
            live[0][1].units = units_read(name, live[0][0])
        operation = running_operation(name, self._network.get_submodule(self._running[-1]))
        for place, tensor in results.items():
            source = Source(self._running[-1], place, operation)
            node = self._node(source, tensor, [node for _, node in known], from_inputs=bool(live))
            node.takes_weights = bool(weights)
            node.units = units_axis(name, tensor, [(one, parent.units) for one, parent in live], operands)
            self.graph.calls[source].append(node)
            self._made[tensor] = node
            if is_in_place and any(tensor is operand for operand in operands):
                self.graph.works_in_place = True
                self._last_write[_memory_of(tensor)] = node
                node.written = self._latest(operands[-1]) if name in WRITES and len(operands) > 1 else None
        first = Source(self._running[-1], next(iter(results)), operation)
        made_here = [results[()]] if name in CONVERTS and not known else []
        untraced = [one for one in operands if not isinstance(one, nn.Parameter) and one not in self._made]
        for tensor in made_here + untraced:
            self.graph.foreign[first] = tensor
        if name in FUSED:
            self.graph.fused_states[first] = FusedCall.of(name, args).state_names
        self._note_weights(weights, first)

    def _note_weights(self, weights: list[Tensor], reader: Source) -> None:
        read = set(map(id, weights))
        for module in {self._owners[weight] for weight in read if weight in self._owners}:
            if all(id(weight) in read for weight in module.parameters()):
                self.graph.weight_readers.setdefault(self._names[module], reader)

    def _node(
        self, source: Source | None, tensor: Tensor, parents: list[TensorNode], from_inputs: bool = True
    ) -> TensorNode:
        call = len(self.graph.calls.get(source, ())) if source else 0
        shape = () if tensor.is_nested else tuple(tensor.shape)
        node = TensorNode(
            len(self.graph.nodes), source, call, shape, _is_real_or_complex(tensor), parents, [], from_inputs
        )
        self.graph.nodes.append(node)
        for parent in parents:
            parent.readers.append(node)
        return node

    def _latest(self, tensor: Tensor) -> TensorNode | None:
        """A write through one view changes all others of the same memory."""
        nodes = (self._made.get(tensor), self._last_write.get(_memory_of(tensor)))
        return max(filter(None, nodes), key=lambda node: node.number, default=None)

    def _look_up_variable(self, tensor: Tensor, node: TensorNode) -> None:
        """Of equally good names the outermost wins, since a helper's argument says less than its caller's variable."""
        if node.source is None or node.call >= _NAMED_CALLS or not node.is_float:
            return
        module = ""
        found = [known] if (known := self.graph.variables.get(node.source)) else []
        for frame in reversed(list(takewhile(lambda frame: frame not in self._outside, calling_frames()))):
            variables = dict(frame.f_locals)
            if isinstance(owner := owner_of(frame), nn.Module) and owner in self._names:
                module = self._names[owner]
                variables |= {name: value for name, value in vars(owner).items() if name not in variables}
                variables |= owner._buffers
            is_pytorchs = frame.f_globals.get("__name__", "").startswith("torch.")
            penalty = _RANKS if is_pytorchs else 0  # Any name of the user's own is better than one of PyTorch's.
            found += [Variable(rank + penalty, module, name) for rank, name in _names_of(tensor, variables)]
        if found:
            self.graph.variables[node.source] = min(found, key=lambda variable: variable.rank)


def _memory_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _names_of(tensor: Tensor, variables: Mapping[str, Any]) -> Iterator[tuple[int, str]]:
    """Yields the tensor's names, each with its rank. A list goes by its own name, since it may grow at each step."""
    for name, value in variables.items():
        if value is tensor:
            yield 0, name
        elif isinstance(value, list):
            yield from ((2, name) for member in value[-_LONGEST_STATE:] if member is tensor)
        elif isinstance(value, tuple | dict) and len(value) <= _LONGEST_STATE:
            keys = value if isinstance(value, dict) else getattr(value, "_fields", range(len(value)))
            members = value.values() if isinstance(value, dict) else value
            yield from ((1, f"{name}.{key}") for key, member in zip(keys, members, strict=True) if member is tensor)


def is_dense(tensor: Tensor) -> bool:
    """Whether it is a plain array. One inside `torch.vmap` stands for many, and cannot be kept."""
    is_mapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.layout == torch.strided and not tensor.is_nested and not is_mapped


def _is_real_or_complex(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def trace(network: nn.Module, inputs: Any, call: Callable[[Any], Any]) -> Graph:
    """`call(inputs)` runs the `network` on those very tensors."""
    tracer = _Tracer(network)
    tracer.note_inputs(inputs)
    with ExitStack() as stack:
        for module in network.modules():
            stack.enter_context(around_calls([module], tracer.begin_call, tracer.end_call))
        with tracer:
            call(inputs)
    return tracer.graph
