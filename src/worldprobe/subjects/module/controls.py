"""A module's inputs and outputs, as controls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.core.layouts import Place, tensors_in
from worldprobe.core.steps import Steps, last_steps
from worldprobe.core.subject import Subject
from worldprobe.subjects.contract import STEPS
from worldprobe.subjects.features import WIDEST_STEP, Features, history, narrowed, places_in, with_softmax
from worldprobe.subjects.module.graph import Source
from worldprobe.subjects.module.inputs import Inputs, named_tensors
from worldprobe.subjects.module.network import ModuleNetwork
from worldprobe.subjects.module.taps import Tap
from worldprobe.subjects.pooling import WIDEST_ROW, Pooling
from worldprobe.subjects.positions import NOBODY, READ, select


class _InputEncoder:
    """Turns one input into rows of numbers. Integers are classes, unless they are an image's bytes."""

    def __init__(self, every: Tensor, steps_axis: int | None) -> None:
        self._axis = steps_axis
        self._widest = WIDEST_ROW if steps_axis is None else WIDEST_STEP
        self._are_classes = not every.is_floating_point() and every.dtype not in (torch.uint8, torch.bool)
        self._least = int(every.min()) if self._are_classes else 0
        self._classes = int(every.max()) - self._least + 1 if self._are_classes else 0

    def __call__(self, values: Tensor) -> Tensor:
        """Returns rows (b, steps, k), or (b, k) for an input that has no steps."""
        if self._axis is None:
            return self.rows(values)
        values = values.movedim(self._axis, 1)
        return self.rows(values.flatten(0, 1)).unflatten(0, values.shape[:2])

    def rows(self, values: Tensor) -> Tensor:
        """Maps `values` (m, ...) to rows (m, k)."""
        values = values if values.ndim > 1 else values[:, None]
        if not self._are_classes:
            channels_last = values.ndim == 4 and values.shape[-1] <= 4
            return narrowed(Pooling(tuple(values.shape[1:]), channels_last, self._widest).rows(values), self._widest)
        entries = math.prod(values.shape[1:])
        codes = values.flatten(1).long() - self._least + self._classes * torch.arange(entries)
        # 509 and 4,093 are primes, so that few codes collide.
        width = min(self._classes * entries, self._widest - 3)
        return torch.zeros(len(values), width).scatter_add_(1, codes % width, torch.ones(codes.shape))


class InputsSoFar(Features):
    """The inputs' steps so far, in the stream that the rows are read in. Any other input is there whole.

    Steps count if the network reads them, whether or not they are scored. `every` has the inputs of all examples.
    """

    def __init__(self, model: Subject, network: ModuleNetwork, every: Inputs) -> None:
        self._network = network
        streams = network.survey.possible_streams
        self._is_in_step = network.main_stream in streams and bool(streams[network.main_stream].axes)
        read = {network.survey.taps[str(site)].info.stream for site in model.sites}
        if self._is_in_step or network.main_stream is None:
            used = [name for name, one in streams.items() if name == network.main_stream or name in read or one.padding]
        else:
            used = list(streams)
        # An input that has several streams is encoded along the last of them, so the main one comes last.
        used.sort(key=lambda name: name == network.main_stream)
        self._streams = {name: stream for stream in used for name in streams[stream].axes}  # By the input's name.
        self._encoders = {
            name: _InputEncoder(part, streams[self._streams[name]].axes[name] if name in self._streams else None)
            for name, part in every.items()
        }
        infos = [network.sites()[site] for site in model.sites]
        self._looks_ahead = any(info.looks_ahead for info in infos if info.stream == STEPS)
        self._has_site_without_steps = any(info.stream != STEPS for info in infos)
        axes = {name: list(map(str, stream.axes.items())) for name, stream in streams.items()}
        key = {"looks_ahead": [self._looks_ahead, self._has_site_without_steps], "axes": axes}
        super().__init__("inputs", key, self._rows, model)

    def _rows(self, dataset: Dataset) -> Tensor:
        examples, place, step = places_in(dataset)
        inputs = named_tensors(examples.inputs)
        main = self._network.main_stream
        encoded = {name: encode(inputs[name]) for name, encode in self._encoders.items()}
        parts = [rows[place] for name, rows in encoded.items() if name not in self._streams]
        for stream in dict.fromkeys(filter(None, [main, *self._streams.values()])):
            real = self._network.real_steps(stream, inputs)
            stepped = [encoded[name] for name, own in self._streams.items() if own == stream]
            features = torch.cat(stepped, dim=2) if stepped else torch.ones(*real.shape, 1)
            rows_at = partial(history, features, real, place, steps=real.shape[1])
            if stream == main and step is not None:
                parts.append(rows_at(step, looks_ahead=self._looks_ahead))
            if stream != main and isinstance(dataset.inputs, Steps) and not self._is_in_step:
                # No input has the rows' steps, so each may lie beside them in any of the usual ways.
                beside = _steps_beside(dataset.inputs, real.shape[1])
                parts += [rows_at(one.clamp(0, real.shape[1] - 1), looks_ahead=self._looks_ahead) for one in beside]
                continue
            # A site that lacks these steps has seen them to their end, which may lie past the last one that is scored.
            is_seen_whole = self._has_site_without_steps and not isinstance(dataset.inputs, Steps)
            if stream != main or step is None or is_seen_whole:
                parts.append(rows_at(last_steps(real)[place]))
        return torch.cat(parts, dim=1)

    def own_input(self, dataset: Dataset) -> Tensor | None:
        """Returns each input as it was given, at the row's step if it has those steps: (len(dataset), k)."""
        examples, place, step = places_in(dataset)
        inputs = named_tensors(examples.inputs)
        main = self._network.main_stream
        parts = []
        for name, part in inputs.items():
            if (stream := self._streams.get(name)) is None:
                parts.append(self._encoders[name].rows(part[place]))
                continue
            if stream != main and isinstance(dataset.inputs, Steps) and not self._is_in_step:
                continue
            is_at_the_row = stream == main and step is not None
            latest = step if is_at_the_row else last_steps(self._network.real_steps(stream, inputs))[place]
            by_step = part.movedim(self._network.survey.possible_streams[stream].axes[name], 1)
            parts.append(self._encoders[name].rows(by_step[place, latest]))
        return torch.cat(parts, dim=1) if parts else None


class Outputs(Features):
    """The network's outputs at the `places` given, and any that the loss reads, each with its softmax."""

    def __init__(self, model: Subject, network: ModuleNetwork, places: list[Place]) -> None:
        self._network = network
        self._places = dict.fromkeys(places, False)
        super().__init__("outputs", None, self._rows, model)
        self.cover({})

    def batches(self, dataset: Dataset) -> Sequence[Tensor]:
        """A network's noise is drawn batch by batch, and these must be the outputs of the states that were read."""
        return self._model.batches(dataset)

    def cover(self, read: Mapping[Place, bool]) -> None:
        """`read` says of each output that the loss reads whether it reads more steps of it than the last."""
        for place in (place for place in self._network.survey.outputs if place in read):
            self._places[place] = read[place] or self._places.get(place, False)
        self.key = {"network": self._network.key, "outputs": str(self._places)}

    def _rows(self, dataset: Dataset) -> Tensor:
        examples, place, _ = places_in(dataset)
        batch = self._network.encode(examples)
        parts = []
        with torch.no_grad():
            outputs = tensors_in(self._network.forward(batch, (), lambda _, states, __: states))
        for at, has_all_steps in self._places.items():
            tap = self._network.survey.outputs[at]
            info = replace(tap.info, stream=self._network.stream_name(tap.info.stream))
            states = self._as_logits(at, tap.layout.view(outputs[at], batch.count).float().cpu())
            rows = dataset if info.stream == STEPS else examples
            found = [with_softmax(_means(states, select(batch, info, READ, rows), len(rows)))]
            if has_all_steps and info.stream is not None and not isinstance(rows.inputs, Steps):
                real = batch.masks[info.stream][(..., *[None] * (states.ndim - 2))]
                found.append(with_softmax(states.where(real, 0)))
            if rows is dataset:
                parts += found
            else:
                parts += [part[place] for part in found] + _near_each_step(states, tap, place, dataset.inputs)
        return torch.cat(parts, dim=1)

    def _as_logits(self, place: Place, states: Tensor) -> Tensor:
        """Takes the logarithm of an output that holds probabilities. With its softmax the control then has both."""
        sample: Any = self._network.survey.samples[Source("", place)][-1].float()
        are_shares = sample.ndim > 1 and sample.min() >= 0 and (sample.sum(dim=-1) - 1).abs().max() < 1e-3
        return states.clamp_min(1e-30).log() if are_shares and sample.shape[-1] == states.shape[-1] > 1 else states


def _near_each_step(states: Tensor, tap: Tap, place: Tensor, steps: Steps) -> list[Tensor]:
    """For an output that lacks the dataset's `steps`, returns rows (m, d) from each of its own that may match them."""
    own = _along_own_steps(states, tap, steps.examples.mask.shape[1])
    if own is None:
        return []
    rows = with_softmax(own.flatten(0, 1)).unflatten(0, own.shape[:2])
    return [_at_steps(rows, place, step) for step in _steps_beside(steps, own.shape[1])]


def _along_own_steps(states: Tensor, tap: Tap, steps: int) -> Tensor | None:
    """Returns the states as (examples, own steps, ...), if the output may have steps other than the dataset's."""
    shape = tap.info.pooling.shape
    if tap.info.stream is not None:
        return states
    if len(shape) > 1:
        return states[:, 0].movedim(2 if tap.units == 0 else 1, 1)
    return states[:, 0, :, None] if states.ndim == 3 and steps < 2 * shape[0] else None


def _steps_beside(rows: Steps, others: int) -> list[Tensor]:
    """Returns, for each way in which two sequences may match, the step (m,) among so many `others` of each row's step.

    They match at their starts, or at their ends as after a start token, or all along if there are several to a step.
    """
    step = rows.step
    steps = rows.examples.mask.shape[1]
    if others == steps:
        return [step]
    return [step, step + others - steps, (step + 1) * others // steps - 1]


def _at_steps(rows: Tensor, place: Tensor, step: Tensor) -> Tensor:
    """Picks (m, d) from `rows` (examples, steps, d) at each `place` and `step` (m,). A missing step gives zeros."""
    within = step.clamp(0, rows.shape[1] - 1)
    return rows[place, within] * (within == step)[:, None]


def _means(states: Tensor, rows: Tensor, count: int) -> Tensor:
    """Returns the mean (count, ...) of the `states` (examples, steps, ...) that `rows` assigns to each row."""
    chosen = rows != NOBODY
    sums = states.new_zeros(count, *states.shape[2:]).index_add_(0, rows[chosen], states[chosen])
    return (sums.movedim(0, -1) / rows[chosen].bincount(minlength=count)).movedim(-1, 0)
