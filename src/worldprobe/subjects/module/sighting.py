"""Measuring one site in a call of the user's own, where nothing says which axis of the arguments holds the examples."""

import math
import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import nn

from worldprobe.core.layouts import Layout, Place, nearly_equal, tensors_in
from worldprobe.errors import InputError, did_you_mean
from worldprobe.subjects.borrowing import own_random_state, repeatable
from worldprobe.subjects.contract import STEPS, SiteInfo
from worldprobe.subjects.module.axes import NAME_THE_AXES, Unreadable, loop_stream, measured_taps
from worldprobe.subjects.module.call_trials import CallTrials
from worldprobe.subjects.module.candidates import Candidate, find_candidates
from worldprobe.subjects.module.choice import listed_sites
from worldprobe.subjects.module.flow import Flow
from worldprobe.subjects.module.graph import trace
from worldprobe.subjects.module.own_calls import Call
from worldprobe.subjects.module.taps import PassSize, Tap
from worldprobe.subjects.module.trials import if_it_runs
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
    holds_for_others: bool = True  # A batch that comes sorted does not show whether the network would sort it.

    def size(self, call: Call) -> PassSize:
        shape = () if self.main is None else call.tensors[self.main].shape
        steps = {} if self.steps is None else {STEPS: shape[self.steps]}
        return PassSize(1 if self.examples is None else shape[self.examples], steps)


_SIGHTINGS: WeakKeyDictionary[nn.Module, dict[Hashable, Sighting]] = WeakKeyDictionary()
_MOST_KEPT = 256


class SiteFinder:
    """Finds one `site` in each call. Only the first call of each form is measured, also over several blocks."""

    def __init__(self, network: nn.Module, site: str, axes: Sequence[str] = ()) -> None:
        self.site = site
        self._axes = tuple(axes)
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
        paths = [name.split(".") for name, module in modules.items() if module is holder]
        self._callers = {modules[".".join(path[:depth])] for path in paths for depth in range(len(path) + 1)}
        self.absence = f"There is no site {site!r}.{did_you_mean(owner, modules)}" if self.module is None else ""
        self._was_found = False
        structure = hash(tuple((name, id(module), type(module)) for name, module in modules.items()))
        self._key = (structure, site, self._axes)
        self._known = _SIGHTINGS.setdefault(network, {})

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
            if found.taps and found.holds_for_others:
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
        trials = CallTrials(call, graph, meant, outputs)
        reason = ""
        for candidate in meant:
            try:
                return self._chosen(candidate, trials)
            except Unreadable as error:
                reason = reason or str(error)
        raise InputError(f"The site {self.site} cannot be read: {reason}. {NAME_THE_AXES}")

    def _chosen(self, candidate: Candidate, trials: CallTrials) -> Sighting:
        if candidate.source.state is not None and trials.examples is None:
            taps = _stated_taps(candidate, trials, ("examples", "steps", "units"))  # As the operation defines them.
        elif self._axes and candidate.source.state is None:
            taps = _stated_taps(candidate, trials, self._axes)
        else:
            taps = measured_taps(candidate, trials.trials)
        if "#" in self._name and candidate.name != self._name:
            name = f"{candidate.name}#{self._name.rpartition('#')[2]}"
            if name not in taps:
                raise InputError(f"There is no site {self.site!r}. Its calls are: {', '.join(list(taps)[:8])}.")
            taps = {name: taps[name]}
        first = next(iter(taps.values()))
        count = trials.trials.count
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
            holds_for_others=not trials.trials.orders,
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


def _stated_taps(candidate: Candidate, trials: CallTrials, axes: Sequence[str]) -> dict[str, Tap]:
    shape = tuple(trials.trials.base[candidate.source][0].shape)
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
