"""Measuring a network on a few of its examples: how it is called, its streams of steps, its sites and its outputs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, islice, product
from typing import Any, Self

import torch
from torch import Tensor, nn

from worldprobe.core.dataset import rows_of
from worldprobe.core.fingerprints import content_key
from worldprobe.core.layouts import Layout, Place, nearly_equal, tensors_in
from worldprobe.errors import InputError
from worldprobe.machine.devices import is_out_of_memory
from worldprobe.subjects.module.axes import Unreadable, example_layouts, measured_taps
from worldprobe.subjects.module.calls import Caller
from worldprobe.subjects.module.candidates import Candidate, find_candidates
from worldprobe.subjects.module.flow import Flow
from worldprobe.subjects.module.graph import Graph, Source, is_dense, trace
from worldprobe.subjects.module.inputs import Inputs, example_count
from worldprobe.subjects.module.padding import Padding, is_declared, is_ignored, possible_paddings
from worldprobe.subjects.module.streams import Stream, find_streams, paddings_of, possible_lengths, step_trials
from worldprobe.subjects.module.taps import PassSize, Tap
from worldprobe.subjects.module.trials import Recording, TrialPasses, difference, if_it_runs, is_confined, record

# What all submodules together may give out in one pass.
_BATCH_NUMBERS = 2**25
_MOST_EXAMPLES = 1_024
_MOST_WAYS_TO_TURN = 16
_LARGER_BATCH = 23
# Ranks count among the larger batch, from its longest example.
_BASE_RANKS = (0, 6, 14, 22)
_OTHER_RANK = 11
_CHANGED = 1  # The row of the base batch in which the other example is put.


@dataclass
class NetworkSurvey:
    """The `taps` of all sites, by name and in the order that they run, and those of the `outputs`, by their place."""

    call: Caller
    flow: Flow
    trial: Inputs  # A few examples, on which all this was measured.
    batch_size: int
    is_noisy: bool
    sorted_by: tuple[Padding, int] | None = None  # For a network that needs falling lengths, with the number of steps.
    streams: dict[str, Stream] = field(default_factory=dict)
    possible_streams: dict[str, Stream] = field(default_factory=dict)  # Also those that no site has.
    taps: dict[str, Tap] = field(default_factory=dict)
    outputs: dict[Place, Tap] = field(default_factory=dict)
    candidates: dict[Candidate, list[str]] = field(default_factory=dict)  # Each with the names of its taps.
    unreadable: dict[Candidate, str] = field(default_factory=dict)  # Each with the reason.
    untraced: list[str] = field(default_factory=list)  # Modules that work on the inputs where no trace can follow.
    samples: Recording = field(default_factory=dict)

    def size_of(self, inputs: Inputs) -> PassSize:
        steps = {name: stream.steps_in(inputs) for name, stream in self.streams.items()}
        return PassSize(example_count(inputs), steps)


@dataclass(frozen=True)
class _TrialRows:
    """The numbers of the examples that are tried. A network that packs its batch may need them by falling length."""

    by_rank: Sequence[int]  # Distinct examples as far as there are any, from the longest to the shortest.
    padding: tuple[Padding, int] | None  # What gave their lengths, with the number of steps.
    ranks: Sequence[int] = range(_LARGER_BATCH)  # In the order in which they stand in a batch.

    @classmethod
    def of(cls, inputs: Inputs, mask: Tensor | None) -> Self:
        count = example_count(inputs)
        declared = None if mask is None else mask.shape[1]
        suggested = (
            (one, steps) for steps in possible_lengths(inputs, declared) for one in possible_paddings(inputs, steps)
        )
        padding = next(suggested, None)
        real = mask if padding is None else padding[0].real(inputs, padding[1])
        order = torch.arange(count) if real is None else real.sum(dim=1).argsort(descending=True, stable=True)
        first_by_content: dict[str, int] = {}
        for row in order[torch.linspace(0, count - 1, min(count, 4 * _LARGER_BATCH)).long()].tolist():
            first_by_content.setdefault(content_key(rows_of(inputs, [row])), row)
        distinct = list(first_by_content.values())
        spread = torch.linspace(0, len(distinct) - 1, _LARGER_BATCH).long().tolist()
        return cls([distinct[at] for at in spread], padding)

    def shuffled(self) -> Self:
        """Returns the same examples, in an order that any sorting by length moves the changed example out of."""
        return replace(self, ranks=sorted(self.ranks, key=lambda rank: (5 * rank + 16) % _LARGER_BATCH))

    @property
    def base(self) -> list[int]:
        return [self.by_rank[rank] for rank in self.ranks if rank in _BASE_RANKS]

    @property
    def other(self) -> list[int]:
        return [*self.base[:_CHANGED], self.by_rank[_OTHER_RANK], *self.base[_CHANGED + 1 :]]

    def larger(self, most: int) -> tuple[list[int], Tensor]:
        """Returns a batch with at least one more example than the base, and the places of the base's in it."""
        further = [rank for rank in self.ranks if rank not in _BASE_RANKS][: max(1, most - len(_BASE_RANKS))]
        ranks = [rank for rank in self.ranks if rank in (*_BASE_RANKS, *further)]
        places = torch.tensor([place for place, rank in enumerate(ranks) if rank in _BASE_RANKS])
        return [self.by_rank[rank] for rank in ranks], places


def _ways_to_turn(inputs: Inputs, declared: int | None) -> Iterator[frozenset[Any]]:
    """Yields the sets of inputs to try with their steps first: none, those with the likeliest steps, then others."""
    turnable = [name for name, part in inputs.items() if part.ndim > 1]
    lengths = possible_lengths(inputs, declared)[:1]
    likeliest = [name for name in turnable if inputs[name].shape[1] in lengths]
    others = (subset for size in range(len(turnable), 0, -1) for subset in combinations(turnable, size))
    return iter(dict.fromkeys(map(frozenset, [(), likeliest, *islice(others, _MOST_WAYS_TO_TURN)])))


def _ways_to_place(call: Caller, inputs: Inputs) -> list[frozenset[Any]]:
    """The inputs that stay on the CPU: none, or some that may be lengths, which PyTorch wants there to pack a batch."""
    counts = [name for name, part in inputs.items() if part.ndim == 1 and not part.is_floating_point()]
    ways = [()] if call.like.is_cpu else [(), *([name] for name in counts), counts]
    return list(dict.fromkeys(map(frozenset, ways)))


def _keeps_examples_apart(call: Caller, inputs: Inputs, rows: _TrialRows) -> bool:
    """Whether another example in one row moves only that row of each output."""
    base, again, other, fewer = (
        tensors_in(call(rows_of(inputs, some))) for some in (rows.base, rows.base, rows.other, rows.base[:-1])
    )
    if base.keys() != again.keys() or not all(nearly_equal(base[place], again[place]) for place in base):
        raise InputError(
            "The network gives other outputs from one call to the next, although its random numbers are seeded. Draw "
            "its noise from PyTorch, NumPy or Python, and keep no state between calls outside its own attributes."
        )
    count = len(rows.base)
    is_changed_row = torch.arange(count)[:, None] == _CHANGED
    verdicts = []
    for place, tensor in base.items():
        is_comparable = place in other and place in fewer and other[place].shape == tensor.shape
        if is_comparable and (layouts := _layouts_of_both(tensor, fewer[place], count)):
            changes = (one.view(difference(tensor, other[place]), count).flatten(1) for one in layouts)
            verdicts.append(any(is_confined(change, is_changed_row) for change in changes))
    return all(verdicts) and (bool(verdicts) or not base)


def _layouts_of_both(tensor: Tensor, fewer: Tensor, count: int) -> list[Layout]:
    """Returns the ways in which `tensor` holds `count` examples, and `fewer` holds one less of the same shape."""
    fitting = (one for one in example_layouts(tensor, count) if one.fits(fewer, count - 1))
    return [one for one in fitting if one.view(tensor, count)[0].shape == one.view(fewer, count - 1)[0].shape]


def _caller(network: nn.Module, form: Any, inputs: Inputs, rows: _TrialRows, declared: int | None) -> Caller:
    """If the network mixes up the examples or fails, it is tried with the steps of some inputs first."""
    failure = None
    has_run = False
    for turned, on_cpu in product(_ways_to_turn(inputs, declared), _ways_to_place(Caller(network, form), inputs)):
        try:
            if _keeps_examples_apart(call := Caller(network, form, turned, on_cpu), inputs, rows):
                return call
            has_run |= not turned
        except Exception as error:  # The user's code can fail in any way.
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            failure = failure or error
    shapes = ", ".join(str(tuple(part.shape)) for part in rows_of(inputs, rows.base).values())
    if has_run:
        raise InputError(
            f"On inputs of shape {shapes}, an example's outputs depend on the others in its batch, or have no row for "
            "each. Give one row for each example, and use no statistics of the batch in eval mode."
        )
    constants = ", ".join(str(tuple(part.shape)) for part in tensors_in(form).values())
    whole = f" Those of shape {constants} have no such rows, so they were given whole." if constants else ""
    raise InputError(
        f"The network fails on a batch of inputs of shape {shapes} ({type(failure).__name__}: {failure}). "
        f"Give the inputs as it takes them, with one row for each example.{whole}"
    ) from failure


def survey_network(
    network: nn.Module, form: Any, inputs: Inputs, mask: Tensor | None, axes: Mapping[str, Sequence[str]]
) -> NetworkSurvey:
    """`mask` (n, steps) is the dataset's, if it has steps. `axes` are those that the user has named, by site."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in network.modules()):
        raise InputError("The network holds TorchScript, which takes no hooks. Give the module that it was made of.")
    declared = None if mask is None else mask.shape[1]
    rows = _TrialRows.of(inputs, mask)
    call = _caller(network, form, inputs, rows, declared)
    takes_any_order = if_it_runs(partial(_keeps_examples_apart, call, inputs, rows.shuffled()))
    rows = rows.shuffled() if takes_any_order else rows
    trial = rows_of(inputs, rows.base)
    flow = Flow(trace(network, call.prepared(trial), call.on_prepared))
    candidates = find_candidates(network, flow)
    sources = {one.source for one in candidates} | {one.opening.source for one in candidates if one.opening}
    sources.update(orders := flow.graph.orders(len(rows.base)))

    def recorded(given: Inputs, seed: int = 0) -> Recording:
        return record(network, filter(None, sources), partial(call, given, seed))

    base = recorded(trial)
    numbers = sum(tensor.numel() for calls in base.values() for tensor in calls) // len(rows.base)
    batch_size = max(2, min(_BATCH_NUMBERS // max(1, numbers), _MOST_EXAMPLES))
    survey = NetworkSurvey(call, flow, trial, batch_size, is_noisy=not _agree(base, recorded(trial, 1)), samples=base)
    survey.sorted_by = None if takes_any_order else rows.padding

    larger, places = rows.larger(batch_size)
    other = rows_of(inputs, rows.other)
    trials = TrialPasses(
        count=len(rows.base),
        base=base,
        other=recorded(other),
        changed=_CHANGED,
        orders=orders,
        larger=recorded(rows_of(inputs, larger)),
        larger_count=len(larger),
        larger_rows=None if survey.is_noisy else places,
    )
    survey.untraced = _untraced(call, flow.graph, other)
    for length in possible_lengths(inputs, declared):
        for stream, shorter in find_streams(trial, length, length == declared, base, recorded):
            name = f"stream {len(survey.streams) + 1}"
            survey.streams[name] = stream = replace(stream, padding=_padding(stream, inputs, trial, call))
            trials.streams.append(step_trials(name, stream, trial, recorded, shorter, length == declared))

    _add_taps(survey, [one for one in candidates if one.module != "" or one.is_state], trials, axes)
    _add_outputs(survey, candidates, trials, axes)
    survey.taps = _in_running_order(survey)
    return survey


def _add_outputs(
    survey: NetworkSurvey, candidates: Collection[Candidate], trials: TrialPasses, axes: Mapping[str, Sequence[str]]
) -> None:
    """An output is not taken to have steps that no site before it has, unless the user's truth has them."""
    used = {tap.info.stream for tap in survey.taps.values()}
    trials = replace(trials, streams=[one for one in trials.streams if one.name in used or one.is_declared])
    survey.possible_streams = survey.streams
    survey.streams = {one.name: survey.streams[one.name] for one in trials.streams}
    returned = [one for one in candidates if one.module == "" and one.source == Source("", one.source.place)]
    survey.outputs = {one.source.place or (): tap for one in returned for tap in _taps_or_none(one, trials).values()}
    _add_taps(survey, [one for one in returned if one.nodes[0].is_float], trials, axes)


def _in_running_order(survey: NetworkSurvey) -> dict[str, Tap]:
    starts = {
        name: one.nodes[min(survey.taps[name].calls[0], len(one.nodes) - 1)].number
        for one, names in survey.candidates.items()
        for name in names
    }
    return {name: survey.taps[name] for name in sorted(survey.taps, key=starts.__getitem__)}


def _agree(one: Recording, other: Recording) -> bool:
    return all(
        len(calls) == len(other.get(source, [])) and all(map(nearly_equal, calls, other[source]))
        for source, calls in one.items()
    )


def _untraced(call: Caller, graph: Graph, other: Inputs) -> list[str]:
    """A tensor that comes from nowhere is a constant or noise, unless it changes with the inputs."""
    theirs = trace(call.network, call.prepared(other), call.on_prepared).foreign if graph.foreign else {}
    floats = {source: one for source, one in graph.foreign.items() if one.is_floating_point() and is_dense(one)}
    changed = (
        source
        for source, one in floats.items()
        if source in theirs and one.shape == theirs[source].shape and not one.equal(theirs[source])
    )
    return list(dict.fromkeys(source.module or type(call.network).__name__ for source in changed))


def _padding(stream: Stream, inputs: Inputs, trial: Inputs, call: Caller) -> Padding | None:
    for padding in paddings_of(stream, inputs):
        if is_declared(padding, inputs, call.network) or is_ignored(padding, stream.axes, trial, call):
            return padding
    return None


def _taps_or_none(candidate: Candidate, trials: TrialPasses) -> dict[str, Tap]:
    try:
        return measured_taps(candidate, trials)
    except Unreadable:
        return {}


def _add_taps(
    survey: NetworkSurvey, candidates: Collection[Candidate], trials: TrialPasses, axes: Mapping[str, Sequence[str]]
) -> None:
    for candidate in candidates:
        if any(candidate.name == other.name for other in survey.candidates):
            continue
        try:
            taps = measured_taps(candidate, trials, axes.get(candidate.name, ()))
        except Unreadable as reason:
            survey.unreadable[candidate] = str(reason)
        else:
            survey.taps |= taps
            survey.candidates[candidate] = list(taps)
    readable = {one.name for one in survey.candidates}
    survey.unreadable = {one: reason for one, reason in survey.unreadable.items() if one.name not in readable}
