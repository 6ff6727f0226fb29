"""Finding a network's sites, by running it on a few examples and watching every submodule."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from worldprobe.core.dataset import rows_of
from worldprobe.core.layouts import Layout, Place, TrialBatches, nearly_equal, tensors_in
from worldprobe.errors import InputError
from worldprobe.machine.devices import is_out_of_memory
from worldprobe.subjects.module.calls import Caller
from worldprobe.subjects.module.recurrent import OUTPUT, can_unroll, state_names
from worldprobe.subjects.module.taps import Tap
from worldprobe.subjects.pooling import Pooling

_CHANNELS_FIRST = (nn.Conv1d, nn.BatchNorm1d, nn.MaxPool1d, nn.AvgPool1d)


@dataclass
class _Trace:
    """What one pass gave: each submodule's tensors at each call, in the order that the submodules first finished."""

    tensors: dict[tuple[str, Place], list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    feeds: dict[str, str] = field(default_factory=dict)  # The submodule that next took each one's output.
    _makers: dict[int, tuple[str, Tensor]] = field(default_factory=dict)

    def keep(self, name: str, module: nn.Module, args: tuple, output: Any) -> None:
        if not any(module.children()):
            if args and id(args[0]) in self._makers:
                self.feeds.setdefault(self._makers[id(args[0])][0], name)
            self._makers[id(output)] = name, output
        for place, tensor in tensors_in(output).items():
            if tensor.layout == torch.strided and (tensor.is_floating_point() or not name):
                self.tensors[name, place].append(tensor.clone())


def _trace(call: Caller, inputs: Any) -> _Trace:
    trace = _Trace()
    with ExitStack() as hooks:
        for name, module in call.network.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(trace.keep, name)))
        call(inputs)
    return trace


@dataclass(frozen=True)
class NetworkSurvey:
    """The `taps` of all sites, by name and in the order that they run, and that of the network's `outputs`."""

    call: Caller
    steps: int | None
    taps: dict[str, Tap]
    outputs: Tap | None
    unreadable: dict[str, str]  # Submodules that run and give no site, each with the reason.
    samples: dict[str, Tensor]  # Each site's states (3, steps, ...).
    returned: list[Tensor]  # The tensors that the network gave out for those examples.
    feeds: dict[str, str]
    numbers: int  # That all submodules give out for one example.


class _Trial:
    """The passes that tell a network's axes apart."""

    def __init__(self, call: Caller, inputs: Any, batches: TrialBatches, is_guess: bool) -> None:
        self.call, self.batches, self._is_guess = call, batches, is_guess
        small = rows_of(inputs, batches.small)
        # Otherwise a later axis that is as long as the steps is so by chance, and holds units.
        sizes = [size for part in tensors_in(small).values() for size in part.shape[1:]]
        self._steps_may_be_late = not is_guess and any(map(batches.is_length, sizes))
        self.small, again = _trace(call, small), _trace(call, small)
        for key, calls in self.small.tensors.items():
            if len(calls) != len(again.tensors[key]) or not all(map(nearly_equal, calls, again.tensors[key])):
                raise InputError(
                    f"The network gives other values from one call to the next, first at {key[0] or 'its output'}. "
                    "Turn off its noise, sampling or dropout when it is in eval mode, and keep no state between calls."
                )
        self.large = _trace(call, rows_of(inputs, batches.large))
        # The first example gets other later steps. What comes before them can only change by looking ahead.
        self._kept = 0 if batches.real is None else int(batches.real[0].nonzero().float().median().ceil())
        self.other_ending = _trace(call, self._with_other_ending(small)) if self._kept else self.small

    def _with_other_ending(self, inputs: Any, name: Any = "") -> Any:
        if isinstance(inputs, Mapping):
            return {name: self._with_other_ending(part, name) for name, part in inputs.items()}
        assert self.batches.real is not None
        if inputs.shape[1:2] != self.batches.real.shape[1:] or inputs.dtype == torch.bool or "mask" in str(name):
            return inputs
        changed = inputs.clone()
        later = self.batches.real[0] & (torch.arange(inputs.shape[1]) >= self._kept)
        changed[0, later] = inputs[0, later].roll(1, dims=0)
        changed[0, later & self.batches.real[1]] = inputs[1, later & self.batches.real[1]]
        return changed

    def taps(self, module: str, place: Place, name: str) -> Iterator[tuple[Tap, Tensor]]:
        """One if the calls are steps, and otherwise one for each call. Each has its states in the large batch."""
        traces = [trace.tensors.get((module, place), []) for trace in (self.small, self.large, self.other_ending)]
        calls = len(traces[0])
        if any(len(tensors) != calls for tensors in traces):
            return
        if calls > 1 and (found := self._tap(Tap(name, module, place, None, Layout(0), Pooling(()), True), traces)):
            yield found
            return
        for call in range(calls):
            tap = Tap(f"{name}#{call + 1}" if calls > 1 else name, module, place, call, Layout(0), Pooling(()), False)
            if found := self._tap(tap, [tensors[call : call + 1] for tensors in traces]):
                yield found

    def _layouts(self, tap: Tap, small: Tensor, large: Tensor) -> list[Layout]:
        module = self.call.network.get_submodule(tap.module)
        layouts = list(self.batches.layouts(small, large))
        if tap.call is None:
            plain = [layout for layout in layouts if layout.steps is None]
            in_chunks = isinstance(module, nn.RNNBase) and tap.place == (0,) and small.ndim == 3
            return [Layout(one.examples, 1 - one.examples) for one in plain if one.examples < 2] if in_chunks else plain
        # A site needs an axis of units, though the outputs may be one number a step.
        least = 3 if tap.module or self._is_guess else 2
        return [
            one
            for one in layouts
            if one.steps is None or (small.ndim + one.merged >= least and (one.steps < 2 or self._steps_may_be_late))
        ]

    def _tap(self, tap: Tap, traces: list[list[Tensor]]) -> tuple[Tap, Tensor] | None:
        found = []
        for layout in self._layouts(tap, traces[0][0], traces[1][0]):
            views = [[layout.view(one, count) for one in calls] for calls, count in zip(traces, (2, 3, 2), strict=True)]
            if any(len({(len(view), *view.shape[2:]) for view in calls}) > 1 for calls in views):
                continue
            small, large, other_ending = (torch.cat(calls, dim=1) for calls in views)
            has_steps = layout.steps is not None or tap.call is None
            if (has_steps and not self.batches.is_length(small.shape[1])) or not self.batches.agree(
                small, large, has_steps
            ):
                continue
            early = slice(self._kept)
            looks_ahead = has_steps and not nearly_equal(small[0, early], other_ending[0, early])
            pooling = self._pooling(tuple(small.shape[2:]) or (1,))
            found.append(
                (replace(tap, layout=layout, pooling=pooling, has_steps=has_steps, looks_ahead=looks_ahead), large)
            )
        # Where two axes are as long as the steps, the true one is the one along which nothing looks ahead.
        return min(found, key=lambda pair: (not pair[0].has_steps, pair[0].looks_ahead), default=None)

    def _pooling(self, shape: tuple[int, ...]) -> Pooling:
        if len(shape) == 2:
            parts = self.call.network.modules()
            return Pooling(shape, channels_last=not any(isinstance(part, _CHANNELS_FIRST) for part in parts))
        return Pooling(shape, channels_last=len(shape) == 3 and shape[0] == shape[1] != shape[2])


def _site_name(network: nn.Module, module: str, place: Place, is_first: bool) -> str:
    part = network.get_submodule(module)
    base = module or (type(part).__name__.lower() if isinstance(part, nn.RNNBase) else "output")
    if is_first:
        return base
    return f"{base}:c" if isinstance(part, nn.LSTMCell) else f"{base}:{'.'.join(map(str, place))}"


def _with_inner_states(rnn: Any, tap: Tap) -> list[Tap]:
    taps = []
    for state in state_names(rnn):
        width = rnn.hidden_size if state.startswith("c") else rnn.proj_size or rnn.hidden_size
        name = tap.name if state == OUTPUT else f"{tap.name}:{state}"
        taps.append(replace(tap, name=name, state=state, pooling=Pooling((width,))))
    return taps


def _survey(trial: _Trial) -> NetworkSurvey:
    network, taps, samples = trial.call.network, dict[str, Tap](), dict[str, Tensor]()
    firsts: dict[str, Place] = {}
    unreadable, outputs = {}, list[Tap]()
    for module, place in list(trial.small.tensors):
        name = _site_name(network, module, place, is_first=module not in firsts)
        found = list(trial.taps(module, place, name))
        if found:
            firsts.setdefault(module, place)
        part = network.get_submodule(module)
        for tap, states in found:
            is_unrolled = can_unroll(part) and place == (0,) and tap.has_steps and not tap.layout.merged
            taps |= {one.name: one for one in (_with_inner_states(part, tap) if is_unrolled else [tap])}
            samples[tap.name] = states
            outputs += [] if module else [tap]
        if module not in firsts:
            shape = tuple(trial.large.tensors.get((module, place), trial.small.tensors[module, place])[0].shape)
            unreadable[module] = f"for 3 examples it gives {shape}, in which no row belongs to one example alone"
    has_steps = any(tap.has_steps for tap in taps.values())
    return NetworkSurvey(
        trial.call,
        trial.batches.real.shape[1] if has_steps and trial.batches.real is not None else None,
        taps,
        max(outputs, key=lambda tap: tap.place[-1:] == ("logits",), default=None),
        {name: reason for name, reason in unreadable.items() if name not in firsts},
        samples,
        [calls[0] for (module, _), calls in trial.large.tensors.items() if not module],
        trial.large.feeds,
        sum(tensor.numel() for calls in trial.small.tensors.values() for tensor in calls) // 2,
    )


def _likely_mask(network: nn.Module, inputs: Any) -> Tensor | None:
    """Where nothing says that there are steps: tokens, vectors or frames in a row probably are."""
    first = next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs
    is_sequence = first.ndim in (3, 5) or (first.ndim == 2 and not first.is_floating_point())
    opening = next((part for part in network.modules() if list(part.parameters(recurse=False))), None)
    are_channels = isinstance(opening, nn.Conv1d) and first.ndim == 3 and opening.in_channels == first.shape[1]
    return torch.ones(first.shape[:2], dtype=torch.bool) if is_sequence and not are_channels else None


def survey_network(network: nn.Module, inputs: Any, count: int, mask: Tensor | None) -> NetworkSurvey:
    """`inputs` have `count` examples. If the network mixes them up or fails, it is tried with the steps first."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in network.modules()):
        raise InputError("The network holds TorchScript, which takes no hooks. Give the module that it was made of.")
    steps = _likely_mask(network, inputs) if mask is None else mask
    batches, failures = TrialBatches.of(count, steps), []
    for call in [Caller(network), *([] if steps is None else [Caller(network, steps.shape[1])])]:
        try:
            found = _survey(_Trial(call, inputs, batches, is_guess=mask is None))
        except Exception as error:  # The user's code can fail in any way.
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            failures.append(error)
            continue
        if found.outputs or (found.taps and not found.returned):
            return found
    shapes = ", ".join(str(tuple(part.shape)) for part in tensors_in(rows_of(inputs, batches.small)).values())
    if failures:
        raise InputError(
            f"The network fails on a batch of inputs of shape {shapes} ({type(failures[0]).__name__}: {failures[0]}). "
            "Give the inputs as it takes them, with one row for each example."
        ) from failures[0]
    raise InputError(
        f"On inputs of shape {shapes}, an example's outputs depend on the others in its batch. Give one row for each "
        "example, and use no statistics of the batch in eval mode."
    )
