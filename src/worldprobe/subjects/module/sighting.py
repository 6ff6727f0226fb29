"""Measuring one site in a call of the user's own, where nothing says which axis of the arguments holds the examples."""

import math
import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from worldprobe.core.layouts import Layout, Place, nearly_equal, tensors_in
from worldprobe.errors import InputError, did_you_mean
from worldprobe.subjects.borrowing import own_random_state, repeatable
from worldprobe.subjects.contract import STEPS, SiteInfo
from worldprobe.subjects.module.axes import Unreadable, example_layouts, loop_stream, measured_taps
from worldprobe.subjects.module.candidates import Candidate, find_candidates
from worldprobe.subjects.module.choice import listed_sites
from worldprobe.subjects.module.flow import Flow, reach
from worldprobe.subjects.module.graph import Graph, Source, trace
from worldprobe.subjects.module.own_calls import Call
from worldprobe.subjects.module.taps import Tap
from worldprobe.subjects.module.trials import (
    Recording,
    StepTrials,
    TrialPasses,
    along,
    difference,
    if_it_runs,
    is_confined,
    record,
    with_other_values,
)
from worldprobe.subjects.pooling import Pooling


@dataclass(frozen=True)
class Sighting:
    """The `taps` of a site in calls like one that was measured. There are none if the site does not run in those.

    The argument at the place `main` has the examples and the steps along the axes of those names, if it has any.
    """

    taps: dict[str, Tap] = field(default_factory=dict)
    absence: str = ""  # Why there are none.
    main: Place | None = None
    examples: int | None = None
    steps: int | None = None
    is_one_step: bool = False
    keeps_state: bool = False  # Whether a call leaves something on the network that the next one reads.
    is_assumed: bool = False  # Whether the examples and the steps could as well be the other way round.

    def count(self, call: Call) -> int:
        return 1 if self.main is None or self.examples is None else call.tensors[self.main].shape[self.examples]


_SIGHTINGS: WeakKeyDictionary[nn.Module, dict[Hashable, Sighting]] = WeakKeyDictionary()
_MOST_KEPT = 256


class SiteFinder:
    """Finds one `site` in each call. Only the first call of each form is measured, also over several blocks."""

    def __init__(self, network: nn.Module, site: str, axes: Sequence[str] = ()) -> None:
        self.site, self._axes = site, tuple(axes)
        self._names = {module: name for name, module in network.named_modules()}
        modules = dict(network.named_modules(remove_duplicate=False))
        owner, _, self._part = site.partition("#")[0].partition(":")
        self.module = modules.get(owner)
        if any(isinstance(one, torch.jit.ScriptModule) for one in [network, self.module]):
            raise InputError(
                f"{site or 'The network'} is TorchScript, which takes no hooks. Give the module that it was made of."
            )
        # A module that stands in two places goes by its first name.
        self._name = site if self.module is None else self._names[self.module] + site.removeprefix(owner)
        holder = self.module or network
        self._callers = {module for module in self._names if any(part is holder for part in module.modules())}
        self.absence = f"There is no site {site!r}.{did_you_mean(owner, modules)}" if self.module is None else ""
        self._was_found = False
        structure = hash(tuple((name, id(module), type(module)) for name, module in modules.items()))
        self._key, self._known = (structure, site, self._axes), _SIGHTINGS.setdefault(network, {})

    def find(self, call: Call) -> Sighting:
        if call.module not in self._callers:
            return Sighting()
        form = (self._key, self._names[call.module], *_form_of(call))
        exact = (form, tuple(tensor.shape for tensor in call.tensors.values()))
        found = self._known.get(form) or self._known.get(exact)
        if found is None:
            with call.in_private():
                found = self._measured(call)
            if len(self._known) > _MOST_KEPT:
                self._known.clear()
            # The calls of some loops are listed, and so hold for one length only. A gated site may run next time.
            is_listed = len(found.taps) > 1 or any(
                one.calls.stop < sys.maxsize and (len(one.calls) > 1 or one.opening) for one in found.taps.values()
            )
            if found.taps:
                self._known[exact if is_listed else form] = found
        if found.absence and not self._was_found and call.module is call.network:
            raise InputError(found.absence)
        self._was_found |= bool(found.taps)
        self.absence = found.absence or self.absence
        return found

    def _is_meant(self, candidate: Candidate) -> bool:
        if self.module is not None and candidate.module == self._names[self.module]:
            place = ".".join(map(str, candidate.source.place or ())) if candidate.source.operation is None else None
            if self._part in (candidate.name.partition(":")[2], place):
                return True
        return candidate.name in (self._name, self._name.rpartition("#")[0])

    def _measured(self, call: Call) -> Sighting:
        arguments = call.arguments({})
        graph = trace(call.network, arguments, call.on)
        every = find_candidates(call.network, Flow(graph))
        meant = [one for one in every if self._is_meant(one)]
        if not meant:
            if self.module is not None and not self._part:
                return Sighting()
            close = did_you_mean(self.site, [one.name for one in every])
            return Sighting(absence=f"There is no site {self.site!r}.{close} {listed_sites(every)}")
        outputs = [one for one in graph.calls if one.operation is None and one.module == self._names[call.module]]
        trials = _CallTrials(call, graph, meant, outputs)
        reason = ""
        for candidate in meant:
            try:
                return self._chosen(candidate, trials)
            except Unreadable as error:
                reason = reason or str(error)
        advice = "" if "`axes`" in reason else '. Name its axes, as in axes="steps examples units"'
        raise InputError(f"The site {self.site} cannot be read: {reason}{advice}.")

    def _chosen(self, candidate: Candidate, trials: "_CallTrials") -> Sighting:
        taps = _stated_taps(candidate, self._axes) or measured_taps(candidate, trials.trials)
        if "#" in self._name and candidate.name != self._name:
            name = f"{candidate.name}#{self._name.rpartition('#')[2]}"
            if name not in taps:
                raise InputError(f"There is no site {self.site!r}. Its calls are: {', '.join(list(taps)[:8])}.")
            taps = {name: taps[name]}
        first, count = next(iter(taps.values())), trials.trials.count
        tensors = [one for number, one in enumerate(trials.trials.base[first.source]) if number in first.calls]
        states = first.layout.view(tensors[0], count)
        has_places = (
            states.ndim == 4 and first.info.stream is None and math.prod(states.shape[2:]) > max(states.shape[2:])
        )
        is_one_step = len(tensors) * states.shape[1] == 1 and not has_places and len(taps) == 1
        return Sighting(
            taps,
            main=trials.main,
            examples=trials.examples,
            steps=trials.steps,
            is_one_step=is_one_step,
            keeps_state=is_one_step and _keeps_state(trials.call),
            is_assumed=trials.is_assumed and not self._axes and candidate.source.state is None,
        )


def _form_of(call: Call) -> Iterator[Hashable]:
    """What may send a call down another path, or give its tensors other axes."""
    for place, tensor in call.tensors.items():
        yield place, tensor.is_floating_point(), tuple(size == 1 for size in tensor.shape)
    for name, value in [*enumerate(call.args), *call.kwargs.items()]:
        yield name, value if isinstance(value, bool | str) else type(value)


def _stated_taps(candidate: Candidate, axes: Sequence[str]) -> dict[str, Tap]:
    """Those that need no trial: a fused operation defines its axes, and the user may have named them."""
    shape, is_fused = candidate.nodes[0].shape, candidate.source.state is not None
    if is_fused or not axes:
        return {}
    if len(axes) != len(shape):
        raise InputError(f"`axes` names {len(axes)} axes, and {candidate.name} has shape {shape}. Name each of them.")
    layout = Layout(*(axes.index(kind) if kind in axes else None for kind in ("examples", "steps")))
    rest = tuple(size for size, kind in zip(shape, axes, strict=True) if kind in ("units", "places"))
    units = layout.place_of(axes.index("units"))
    info = SiteInfo(Pooling(rest, channels_last=units == len(rest) - 1), STEPS if "steps" in axes else loop_stream(1))
    each = {
        f"{candidate.name}#{call + 1}": Tap(candidate.source, range(call, call + 1), layout, info, units=units)
        for call in range(len(candidate.nodes))
    }
    whole = Tap(candidate.source, range(sys.maxsize), layout, info, units=units)
    return {candidate.name: whole} | (each if len(each) > 1 else {})


def _keeps_state(call: Call) -> bool:
    outputs = []
    with repeatable(call.network, 0):
        for _ in range(2):
            args, kwargs = call.arguments({})
            with own_random_state(0):
                outputs.append(tensors_in(if_it_runs(partial(call.module, *args, **kwargs))))
    return not all(nearly_equal(one, outputs[1].get(place, one)) for place, one in outputs[0].items())


class _CallTrials:
    """Passes with other values in the `main` argument, the first that the site is computed from.

    Its axis of `examples` is the first along which the network keeps the entries apart.
    """

    def __init__(self, call: Call, graph: Graph, meant: Sequence[Candidate], outputs: Sequence[Source]) -> None:
        self.call, self._outputs = call, outputs
        self._sources = [
            *outputs,
            *(one.source for one in meant),
            *(one.opening.source for one in meant if one.opening),
        ]
        self._site, self._base = meant[0].source, self._recorded({})
        feeding = set(reach(meant[0].nodes[-1:], lambda node: node.parents))
        places = [at for at, tensor in call.tensors.items() if tensor.ndim and graph.inputs.get(at) in feeding]
        places = places or [at for at, tensor in call.tensors.items() if tensor.ndim]
        self.main = max(places, key=lambda at: call.tensors[at].ndim > 1, default=None)
        self.examples: int | None = None
        self.steps: int | None = None
        self.is_assumed = False
        self.trials = TrialPasses(1, self._base, self._base, 0)
        if self.main is not None:
            given, node = call.tensors[self.main], graph.inputs.get(self.main)
            is_packed = node is not None and len(node.shape) != given.ndim
            units = None if node is None or is_packed else node.units
            self._measure(
                self.main, given.ndim - 1 if units is None and given.is_floating_point() and given.ndim > 2 else units
            )

    def _recorded(self, changes: dict[Place, Tensor]) -> Recording:
        return record(self.call.network, filter(None, self._sources), partial(self.call.again, changes))

    def _with_others(self, main: Place, axis: int, chosen: Tensor) -> Recording | None:
        given = self.call.tensors[main]
        return if_it_runs(lambda: self._recorded({main: with_other_values(given, along(given, (axis,), chosen))}))

    def _measure(self, main: Place, units: int | None) -> None:
        given = self.call.tensors[main]
        axes = [axis for axis in range(given.ndim) if axis != units]
        apart = ((axis, trials) for axis in axes[:2] if axis < 2 and (trials := self._apart_along(main, axis)))
        self.examples, self.trials = next(apart, (None, self.trials))
        if self.call.module is not self.call.network and given.ndim == 3 and min(given.shape[:2]) > 1:
            takes_steps_first = any(getattr(one, "batch_first", True) is False for one in self.call.network.modules())
            self.is_assumed = takes_steps_first and self.examples == 0 and next(apart, None) is not None
        self.steps = next((axis for axis in axes if axis != self.examples), None)
        if self.steps is not None and (length := given.shape[self.steps]) > 1:
            stream = StepTrials(STEPS, torch.ones(self.trials.count, length, dtype=torch.bool))
            is_later = torch.arange(length) >= stream.middle
            later, earlier = (self._with_others(main, self.steps, chosen) for chosen in (is_later, ~is_later))
            stream = replace(stream, later=later, earlier=earlier, may_be_rows=given.ndim == 4)
            self.trials.streams.append(stream)

    def _apart_along(self, main: Place, axis: int) -> TrialPasses | None:
        count = self.call.tensors[main].shape[axis]
        if count == 1:
            return self.trials if self._may_be_one_example(main, axis) else None
        # A causal network keeps its last step apart too, so another is changed.
        changed = (count - 1) // 2
        other = self._with_others(main, axis, torch.arange(count) == changed)
        if other is None or not _are_apart(self._base, other, [self._site, *self._outputs], count, changed):
            return None
        return TrialPasses(count, self._base, other, changed)

    def _may_be_one_example(self, main: Place, axis: int) -> bool:
        """It is doubled, alone or with all other arguments that have one entry there. A single step would mix."""
        tensors = self.call.tensors
        for places in ([main], [at for at, one in tensors.items() if one.shape[axis : axis + 1] == (1,)]):
            doubled = {at: torch.cat([tensors[at]] * 2, dim=axis) for at in places}
            changed = with_other_values(doubled[main], along(doubled[main], (axis,), torch.tensor([True, False])))
            base, other = (if_it_runs(partial(self._recorded, one)) for one in (doubled, doubled | {main: changed}))
            if base is not None and other is not None:
                return _are_apart(base, other, [self._site, *self._outputs], 2, 0)
        return axis == 1 or tensors[main].ndim < 3 or self._apart_along(main, 1) is None


def _are_apart(base: Recording, other: Recording, sources: Sequence[Any], count: int, changed: int) -> bool:
    """Whether the site, which is the first of the `sources`, and each output that has rows moved in one row alone."""
    allowed = torch.arange(count)[:, None] == changed
    for source in (one for one in sources if one in base):
        before, after = base[source][-1], other.get(source, [torch.empty(0)])[-1]
        layouts = list(example_layouts(before, count)) if before.shape == after.shape else []
        changes = (one.view(difference(before, after), count).reshape(count, -1) for one in layouts)
        if (layouts or source == sources[0]) and not any(is_confined(change, allowed) for change in changes):
            return False
    return True
