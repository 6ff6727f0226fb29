"""From trial passes to a candidate's taps: which axis holds the examples, and which axis or calls are the steps."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from worldprobe.core.layouts import Layout, nearly_equal
from worldprobe.errors import InputError, require_known
from worldprobe.subjects.contract import SiteInfo
from worldprobe.subjects.module.candidates import Candidate
from worldprobe.subjects.module.graph import Source
from worldprobe.subjects.module.taps import Tap
from worldprobe.subjects.module.trials import Recording, StepTrials, TrialPasses, difference, is_confined
from worldprobe.subjects.pooling import Pooling

NAME_THE_AXES = 'Name its axes, as in axes="steps examples units".'
_ONWARD = sys.maxsize
_MOST_CALLS_A_STEP = 64


class Unreadable(Exception):
    """Says why a tensor is no site."""


def loop_stream(length: int) -> str:
    """The name of the steps of a loop that does not follow the inputs' own."""
    return f"loop of {length}"


def loop_length(stream: str) -> int:
    return int(stream.removeprefix("loop of "))


def checked_axes(axes: str) -> list[str]:
    """Splits a text such as "steps examples units", which names each axis of a site's tensor in turn."""
    words = str(axes).replace(",", " ").split()
    for word in words:
        require_known("kind of axis", word, ("examples", "steps", "units", "places"))
    if words.count("units") != 1 or max(words.count("examples"), words.count("steps")) > 1:
        raise InputError(f'`axes` is {axes!r}. Name "units" once, and "examples" and "steps" at most once.')
    return words


def example_layouts(tensor: Tensor, count: int) -> Iterator[Layout]:
    """Yields each way in which a tensor of this shape could hold `count` examples, the plainest first."""
    yield from (Layout(axis) for axis, size in enumerate(tensor.shape) if size == count)
    for axis, size in enumerate(tensor.shape):
        if size > count > 1 and size % count == 0:
            yield from (Layout(axis, merged=axis), Layout(axis + 1, merged=axis))


@dataclass(frozen=True)
class _Arrangement:
    """One way to see a candidate's tensors as states (examples, steps, ...)."""

    candidate: Candidate
    calls: range
    layout: Layout
    has_opening: bool = False
    is_reversed: bool = False
    order: Source | None = None

    @property
    def opening(self) -> tuple[Source, int] | None:
        """The source and the call of the state that stands before these calls' own, if there is one."""
        node = self.candidate.opening
        return (node.source, node.call) if self.has_opening and node and node.source else None

    def tensors(self, recording: Recording | None) -> list[Tensor]:
        """Returns the tensors of that pass, in the order of their steps."""
        if recording is None:
            return []
        every = recording.get(self.candidate.source, [])
        tensors = [tensor for call, tensor in enumerate(every) if call in self.calls]
        if self.calls.step < 0:
            tensors.reverse()
        if self.opening:
            source, call = self.opening
            return [*recording.get(source, [])[call : call + 1], *tensors]
        return tensors

    def states(self, recording: Recording | None, count: int) -> Tensor | None:
        """Returns the states (examples, steps, ...) of that pass, or None if its tensors cannot be seen so."""
        tensors = self.tensors(recording)
        if not tensors or not all(self.layout.fits(tensor, count) for tensor in tensors):
            return None
        views = [self.layout.view(tensor, count) for tensor in tensors]
        if len({view.shape[2:] for view in views}) != 1:
            return None
        states = torch.cat(views, dim=1)
        states = states[recording[self.order][0].argsort()] if recording and self.order else states
        return states.flip(1) if self.is_reversed else states


class _Measure:
    """Tries each arrangement of one candidate's tensors against the `trials`. `axes` are the user's words for them."""

    def __init__(self, candidate: Candidate, trials: TrialPasses, axes: Sequence[str]) -> None:
        self._candidate = candidate
        self._trials = trials
        self._axes = axes
        self._is_output = candidate.module == ""
        self._units = axes.index("units") if axes else candidate.nodes[-1].units
        self._tensors = trials.base.get(candidate.source, [])
        self._is_fused = candidate.source.state is not None

    def _base(self, arrangement: _Arrangement) -> Tensor:
        states = arrangement.states(self._trials.base, self._trials.count)
        assert states is not None
        return states

    def _change(self, arrangement: _Arrangement, recording: Recording | None) -> Tensor | None:
        """Returns how far each step's states have moved in that pass, with shape (examples, steps)."""
        base = self._base(arrangement)
        states = arrangement.states(recording, self._trials.count)
        if states is None or states.shape != base.shape:
            return None
        return difference(base, states).reshape(*base.shape[:2], -1).norm(dim=2).cpu()

    def by_examples(self, calls: range) -> _Arrangement | None:
        """The arrangement in which one example's inputs move only its own states."""
        trials = self._trials
        for layout in example_layouts(self._tensors[calls[0]], trials.count) if trials.count > 1 else self._alone():
            arrangement = _Arrangement(self._candidate, calls, layout)
            if self._axes and (len(self._axes) != self._tensors[calls[0]].ndim or layout.merged is not None):
                continue
            if self._is_fused:
                if layout.examples != 0 and layout.merged != 0:
                    continue
                arrangement = replace(arrangement, layout=replace(layout, steps=1 if layout.merged is None else 2))
            for order in (None, *trials.orders) if arrangement.states(trials.base, trials.count) is not None else ():
                if self._keeps_examples_apart(ordered := replace(arrangement, order=order)):
                    return ordered
        return None

    def _alone(self) -> list[Layout]:
        """A single example may have no axis at all."""
        return [*example_layouts(self._tensors[0], 1), Layout(None)]

    def _keeps_examples_apart(self, arrangement: _Arrangement) -> bool:
        trials = self._trials
        change = self._change(arrangement, self._trials.other)
        if change is None or not is_confined(change, torch.arange(trials.count)[:, None] == trials.changed):
            return False
        if trials.larger is None:
            return True
        base = self._base(arrangement)
        larger = arrangement.states(trials.larger, trials.larger_count)
        return larger is not None and larger.shape[1:] == base.shape[1:]

    def _holds_in_a_larger_batch(self, arrangement: _Arrangement, stream: StepTrials | None) -> bool:
        """A network that sorts its batch may leave a few examples in their order, and move those of a larger one."""
        trials = self._trials
        larger = arrangement.states(trials.larger, trials.larger_count)
        if larger is None or trials.larger_rows is None:
            return True
        base = self._base(arrangement)
        real = torch.ones(base.shape[:2], dtype=torch.bool) if stream is None else stream.real[:, : base.shape[1]]
        return nearly_equal(base[real], larger[trials.larger_rows][real])

    def _moves_only(self, arrangement: _Arrangement, stream: StepTrials, later: bool) -> bool | None:
        """Whether changing the later steps' inputs, or the earlier ones', moves only those steps' states.

        None if nothing moves.
        """
        change = self._change(arrangement, stream.later if later else stream.earlier)
        if change is None or not (change := change * stream.real[:, : change.shape[1]]).any():
            return None
        return is_confined(change, (torch.arange(change.shape[1]) >= stream.middle) == later)

    def _shrinks(self, arrangement: _Arrangement, stream: StepTrials) -> bool | None:
        """Whether the states have fewer steps if the inputs have. It is None if that cannot be told."""
        shorter = arrangement.states(stream.shorter, self._trials.count)
        if shorter is not None and shorter.shape[1] < self._base(arrangement).shape[1]:
            return True
        # A network that pads may pad to a fixed length.
        return None if stream.shorter is None or not stream.real.all() else False

    def tap(self, arrangement: _Arrangement, stream: StepTrials | None = None, is_loop: bool = False) -> Tap:
        if not self._holds_in_a_larger_batch(arrangement, stream):
            raise Unreadable("an example's states there change with the others in its batch")
        states = self._base(arrangement)
        shape = tuple(states.shape[2:]) or (1,)
        units = len(shape) - 1 if self._is_fused or len(shape) == 1 else arrangement.layout.place_of(self._units)
        pooling = Pooling(shape, channels_last=len(shape) > 1 and units == len(shape) - 1)
        name = stream.name if stream else loop_stream(states.shape[1]) if is_loop else None
        looks_ahead = stream is not None and self._moves_only(arrangement, stream, later=True) is False
        is_stepped = self._is_fused or len(arrangement.calls) > 1
        info = SiteInfo(
            pooling, name, looks_ahead, carried=self._candidate.is_state and name is not None and is_stepped
        )
        return Tap(
            self._candidate.source,
            arrangement.calls,
            arrangement.layout,
            info,
            arrangement.opening,
            units,
            arrangement.is_reversed,
            arrangement.order,
        )

    def of_one_call(self, call: int) -> Tap:
        if (arrangement := self.by_examples(range(call, call + 1))) is None:
            shape = tuple(self._tensors[call].shape)
            count = self._trials.count
            raise Unreadable(f"for {count} examples it gives {shape}, in which no row belongs to one example alone")
        found = sorted(self._axes_of_steps(arrangement), key=lambda one: one[0], reverse=True)
        if not found:
            return self.tap(arrangement, is_loop=self._is_fused)
        (evidence, best, stream), *others = found
        is_tied = any(theirs == evidence and other != best for theirs, other, _ in others)
        if is_tied and (self._units is None or not any(evidence)) and not self._is_output:
            shape = tuple(self._tensors[call].shape)
            raise Unreadable(f"it has shape {shape}, and two of those axes could be its steps")
        return self.tap(self._oriented(best, stream), stream)

    def _oriented(self, arrangement: _Arrangement, stream: StepTrials) -> _Arrangement:
        """Steps that depend only on earlier ones, or only on later ones, show which way round they lie."""

        def is_one_way(one: _Arrangement, trials: StepTrials) -> bool:
            return any(self._moves_only(one, trials, later) for later in (True, False))

        turned = replace(arrangement, is_reversed=True)
        if is_one_way(arrangement, stream) or is_one_way(turned, stream):
            return arrangement if is_one_way(arrangement, stream) else turned
        unpadded = replace(stream, real=stream.real & stream.real.all(dim=1, keepdim=True))
        if unpadded.real.any() and is_one_way(turned, unpadded) and not is_one_way(arrangement, unpadded):
            raise Unreadable("each example's steps are reversed there, within its own length")
        return arrangement

    def _of_chunks(self) -> Tap | None:
        """Returns a tap in which each call takes the next few steps, if the calls do that."""
        first = self.by_examples(range(1))
        if first is None or first.layout.merged is not None:
            return None
        for axis in range(self._tensors[0].ndim):
            chunks = replace(first, calls=range(_ONWARD), layout=replace(first.layout, steps=axis))
            if (
                axis in (first.layout.examples, self._units)
                or chunks.states(self._trials.base, self._trials.count) is None
            ):
                continue
            for stream in self._trials.streams:
                if self._base(chunks).shape[1] in stream.lengths and self._moves_only(chunks, stream, later=True):
                    return self.tap(chunks, stream)
        return None

    def _axes_of_steps(self, arrangement: _Arrangement) -> Iterator[tuple[tuple[bool, bool], _Arrangement, StepTrials]]:
        """Yields each axis that could be a stream's steps, with whether the states shrink and are causal along it."""
        layout = arrangement.layout
        rest = self._base(arrangement).ndim - 2
        every = [axis for axis in range(rest if layout.examples is None else rest + 1) if axis != layout.examples]
        if self._axes:
            every = [axis for axis in every if self._axes[axis] == "steps"]
        if rest <= 1 and not self._is_output:  # The one axis beside the examples holds the units.
            every = []
        is_known = self._is_fused or bool(self._axes)
        for axis in [layout.steps] if self._is_fused else every:
            stepped = replace(arrangement, layout=replace(layout, steps=axis))
            has_known_units = not self._is_fused and self._units is not None and rest > 1
            is_units = has_known_units and stepped.layout.place_of(self._units) is None
            for stream in (one for one in self._trials.streams if self._base(stepped).shape[1] in one.lengths):
                shrinks = self._shrinks(stepped, stream)
                is_causal = self._moves_only(stepped, stream, later=True)
                if stream.may_be_rows and rest > 2 and layout.merged is None and not is_known:
                    continue
                is_plausible = shrinks is None and not is_units and (rest > 1 or stream.is_declared)
                if shrinks or (is_causal and not (is_units and shrinks is False)) or is_plausible or is_known:
                    yield (bool(shrinks), bool(is_causal) and not is_units), stepped, stream

    def of_calls_as_steps(self) -> Sequence[Tap]:
        """Returns a tap for each call within a step, if the calls follow the steps of one of the inputs' streams."""
        every = self.by_examples(range(_ONWARD))
        if every is None:
            return []
        total = self._base(every).shape[1]
        found = []
        for stream in self._trials.streams:
            for length in stream.lengths:
                for arrangements in self._arrangements(every, total, length):
                    evidence = min(self._follows(one, stream, len(arrangements)) for one in arrangements)
                    if any(evidence):
                        found.append((evidence, arrangements, stream))
        if not found:
            return []
        _, arrangements, stream = max(found, key=lambda one: one[0])
        return [self.tap(self._turned_if_backwards(one, stream), stream) for one in arrangements]

    def _arrangements(self, every: _Arrangement, total: int, length: int) -> Iterator[list[_Arrangement]]:
        is_lagging = total == length == len(self._tensors) and self._candidate.lags
        opened = replace(every, calls=range(length - 1) if is_lagging else every.calls, has_opening=True)
        states = opened.states(self._trials.base, self._trials.count) if is_lagging or total == length - 1 else None
        if states is not None and states.shape[1] == length:
            yield [opened]
        elif total == length:
            yield [every]
        elif total % length == 0 and total == len(self._tensors) and (each := total // length) <= _MOST_CALLS_A_STEP:
            # Layers or substeps within each step, or else one whole loop after another.
            yield [replace(every, calls=range(first, _ONWARD, each)) for first in range(each)]
            yield [replace(every, calls=range(first, first + length)) for first in range(0, total, length)]

    def _backwards(self, arrangement: _Arrangement) -> _Arrangement:
        calls = range(arrangement.calls.start, len(self._tensors))[: len(arrangement.calls)]
        return replace(arrangement, calls=calls[::-1])

    def _runs_backwards(self, arrangement: _Arrangement, stream: StepTrials) -> bool:
        is_plain = arrangement.calls.step == 1 and not arrangement.has_opening and len(self._tensors) > 1
        return is_plain and bool(self._moves_only(self._backwards(arrangement), stream, later=False))

    def _turned_if_backwards(self, arrangement: _Arrangement, stream: StepTrials) -> _Arrangement:
        if not self._moves_only(arrangement, stream, later=True) and self._runs_backwards(arrangement, stream):
            return self._backwards(arrangement)
        return arrangement

    def _follows(self, arrangement: _Arrangement, stream: StepTrials, calls_a_step: int) -> tuple[bool, bool, bool]:
        """Returns three signs that these calls are the stream's steps, the surest first."""
        is_causal = bool(self._moves_only(arrangement, stream, later=True)) or self._runs_backwards(arrangement, stream)
        shrinks = self._shrinks(arrangement, stream)
        # Calls that each hold all the steps are layers, and as many as the steps by chance.
        has_own_steps = any(size in stream.lengths for size in self._base(arrangement).shape[2:-1])
        is_plausible = shrinks is None and stream.is_declared and not has_own_steps
        return is_causal, bool(shrinks), is_plausible and (calls_a_step == 1 or arrangement.calls.step > 1)

    def taps(self) -> dict[str, Tap]:
        name = self._candidate.name
        count = len(self._tensors)
        if not count:
            raise Unreadable("it gives no dense tensor of numbers")
        if count == 1:
            return {name: self.of_one_call(0)}
        if stepped := self.of_calls_as_steps():
            return {name if len(stepped) == 1 else f"{name}#{number}": tap for number, tap in enumerate(stepped, 1)}
        if chunks := self._of_chunks():
            return {name: chunks}
        taps = {}
        if every := self.by_examples(range(_ONWARD)):
            taps[name] = self.tap(every, is_loop=True)
        for call in range(count):
            # The calls of a long loop are alike, so they are not measured one by one.
            is_alike = every and call >= _MOST_CALLS_A_STEP
            last = next(reversed(taps.values()), None)
            taps[f"{name}#{call + 1}"] = (
                replace(last, calls=range(call, call + 1)) if is_alike and last else self.of_one_call(call)
            )
        return taps


def measured_taps(candidate: Candidate, trials: TrialPasses, axes: Sequence[str] = ()) -> dict[str, Tap]:
    """Returns the candidate's taps by name, or raises `Unreadable`.

    Calls that are not steps are numbered, as in "relu#2".
    """
    return _Measure(candidate, trials, axes).taps()
