"""The tensors of a traced run that could be sites, each named by its module or its variable."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from worldprobe.core.layouts import Place
from worldprobe.subjects.module.flow import Flow, joined_parts, origin
from worldprobe.subjects.module.functions import LAYERS
from worldprobe.subjects.module.graph import Source, TensorNode
from worldprobe.subjects.recurrent import FUSED, TOP


@dataclass(frozen=True, eq=False)
class Candidate:
    """The results, call by call, at one `source`. Of several with one name, the first that fits wins."""

    name: str
    source: Source
    nodes: list[TensorNode]
    module: str | None = None  # The one that returns it, unless it is named by its variable.
    is_state: bool = False  # Whether a loop or a fused operation carries it from step to step.
    opening: TensorNode | None = None
    lags: bool = False  # Whether each round of its loop gives out the state before it updates that.

    @property
    def operation(self) -> Source | None:
        """The operation that computed its numbers."""
        return origin(self.nodes[-1]).source


def find_candidates(network: nn.Module, flow: Flow) -> list[Candidate]:
    """Returns all candidates, in the order that they first run."""
    found = [*_of_modules(network, flow), *_of_uncalled_modules(flow)]
    found += _of_variables(flow, found, {*dict(network.named_modules()), *(one.name for one in found)})
    return sorted(found, key=lambda one: one.nodes[0].number)


def _module_site(network: nn.Module, module: str, place: Place, is_first: bool) -> str:
    part = network.get_submodule(module)
    base = module or (type(part).__name__.lower() if isinstance(part, nn.RNNBase) else "output")
    if is_first:
        return base
    return f"{base}:c" if isinstance(part, nn.LSTMCell) else f"{base}:{'.'.join(map(str, place))}"


def _of_modules(network: nn.Module, flow: Flow) -> Iterator[Candidate]:
    """A module that returns the states of a loop inside it stands for those, so that an edit there carries on."""
    graph = flow.graph
    named = set[str]()
    returned = {source: nodes for source, nodes in graph.calls.items() if source.operation is None}
    for source, nodes in returned.items():
        if not nodes[0].is_float and source.module:
            continue
        name = _module_site(network, source.module, source.place or (), source.module not in named)
        named.add(source.module)
        made_by = origin(nodes[-1]).source
        if made_by in graph.fused_states and len(graph.calls[made_by]) == len(nodes):
            own = made_by.module == source.module
            for state in graph.fused_states[made_by] if own else [TOP]:
                title = name if state == TOP else f"{name.partition(':')[0]}:{state}"
                yield Candidate(title, replace(made_by, state=state), graph.calls[made_by], source.module, True)
        elif len(nodes) == 1 and (loop := _stacked_loop(flow, nodes[0])):
            yield replace(_state(flow, loop, name), module=source.module)
        is_repeated = len(nodes) > 1 and nodes[-1].source == made_by
        if made_by in flow.carried and is_repeated and nodes[-1].function not in FUSED:
            loop_state = replace(_state(flow, made_by, name), module=source.module)
            # A hook is faster, but would miss a state that a user's module also keeps for itself.
            is_pytorchs = type(network.get_submodule(source.module)).__module__.startswith("torch.")
            takes_a_hook = is_pytorchs or len(nodes) != len(loop_state.nodes)
            yield replace(loop_state, source=source, nodes=nodes) if takes_a_hook else loop_state
        else:
            yield Candidate(name, source, nodes, source.module)


def _stacked_loop(flow: Flow, node: TensorNode) -> Source | None:
    """The operation of whose results, after at most one first state, this tensor is the stack."""
    parts = joined_parts(node)
    source = parts[-1].source if len(parts) > 1 else None
    if source is None or not (flow.is_recurrent(source) or source in flow.graph.fused_states):
        return None
    calls = flow.graph.calls[source]
    return source if calls in (parts, parts[1:]) else None


def _state(flow: Flow, source: Source, name: str) -> Candidate:
    nodes = flow.graph.calls[source]
    if source in flow.graph.fused_states:
        return Candidate(name, replace(source, state=TOP), nodes, is_state=True)
    if source not in flow.carried:
        return Candidate(name, source, nodes)
    return Candidate(name, source, nodes, is_state=True, opening=flow.opening(source), lags=flow.lags(source))


def _of_uncalled_modules(flow: Flow) -> Iterator[Candidate]:
    """A module's owner may apply its weights without calling it, as attention does with its output projection."""
    called = {source.module for source in flow.graph.calls}
    for module, source in flow.graph.weight_readers.items():
        function = source.operation.function if source.operation else ""
        is_its_output = function != "multi_head_attention_forward" or module.endswith("out_proj")
        if module not in called and function in LAYERS and is_its_output:
            yield Candidate(module, source, flow.graph.calls[source], module)


def _of_variables(flow: Flow, of_modules: list[Candidate], taken: set[str]) -> list[Candidate]:
    """A variable that a module returns keeps that module's hook, which is faster than watching operations."""
    graph = flow.graph
    found = list[Candidate]()
    finished = (flow.finished_form(one.nodes[-1]) for one in of_modules if one.module)
    wanted = {
        *flow.carried,
        *flow.residual_streams,
        *flow.read_by_weights,
        *flow.picked_for_weights,
        *(one.source for one in finished if one),
    }
    returned = {one.nodes[-1]: one for one in reversed(of_modules) if one.source.state is None}
    known = {one.source for one in of_modules}
    for source, nodes in graph.calls.items():
        if source in graph.fused_states:
            prefix = f"{source.module}:" if source.module else ""
            states = [replace(source, state=state) for state in graph.fused_states[source]]
            found += [Candidate(f"{prefix}{one.state}", one, nodes, None, True) for one in states if one not in known]
        elif source in wanted and source.operation and source.operation.function not in FUSED:
            names = (graph.variables.get(one) for one in (source, flow.carried.get(source, source)))
            variable = min(filter(None, names), key=lambda one: one.rank, default=None)
            module = variable.module if variable else source.module
            name = variable.name if variable else source.operation.function.strip("_")
            candidate = _state(flow, source, f"{module}:{name}" if module else name)
            same = returned.get(nodes[-1])
            if same is None or len(same.nodes) != len(nodes) or not same.module:
                found.append(candidate)
            elif candidate.is_state and variable:
                found.append(replace(candidate, source=same.source))
    return _with_distinct_names(found, taken)


def _with_distinct_names(candidates: list[Candidate], taken: set[str]) -> list[Candidate]:
    """Where a variable is assigned in several places, the places are numbered. A loop's only state keeps its name."""
    states = Counter(one.name for one in candidates if one.is_state)
    totals = Counter(one.name for one in candidates)
    counts = Counter[str]()
    renamed = []
    for one in candidates:
        counts[one.name] += 1
        is_shared = (totals[one.name] > 1 and not (one.is_state and states[one.name] == 1)) or one.name in taken
        renamed.append(replace(one, name=f"{one.name}#{counts[one.name]}") if is_shared else one)
    return renamed
