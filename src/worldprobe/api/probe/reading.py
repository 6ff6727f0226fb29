"""Reading a network on new examples, at the site and the position at which a run read it."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from worldprobe.api.examples import tokenized_by
from worldprobe.api.networks import is_loaded_model
from worldprobe.api.probe.terms import outputs_of
from worldprobe.core.dataset import Dataset
from worldprobe.core.subject import Subject, as_subject
from worldprobe.core.targets import Target
from worldprobe.errors import InputError, listed
from worldprobe.store.probes import ProbeFile, StoredProbe
from worldprobe.subjects.borrowing import borrowed
from worldprobe.subjects.module import rereading
from worldprobe.subjects.module.inputs import example_count, loaded_inputs
from worldprobe.subjects.network import NetworkSubject

_FROM_STATES = "Record its states at the probe's site, and give them to `predict_activations`."


@dataclass(frozen=True)
class NewExamples:
    """The examples that a saved probe is applied to.

    Named parts of the texts come as `spans`, in the form that `examine` takes, or as `characters`, in the form that a
    `Dataset` holds. Without `truth`, each example or step gets its own index as its truth, which later puts its
    prediction in place. The paths of image files are relative to `folder`.
    """

    inputs: Any
    truth: Mapping[str, Target] | None = None
    mask: Any = None
    groups: Any = None
    spans: Mapping[str, Any] = field(default_factory=dict)
    characters: Mapping[str, Any] = field(default_factory=dict)
    places: Any = None
    rows: Any = None
    folder: Path = Path()


@dataclass(frozen=True)
class ProbeOutputs:
    """A probe's `outputs` (m, k) for the `rows` of a dataset. If those are steps, `columns` is the most of them."""

    rows: Dataset
    outputs: Tensor
    columns: int | None = None


class NetworkReader:
    """Runs the network of a saved probe. `loading` has the options for a pretrained model that it loads itself."""

    def __init__(self, file: ProbeFile, model: Any, loading: Mapping[str, Any]) -> None:
        self._source = file.source
        self._sample = file.sample
        self._model = model
        self._loading = loading
        self._loaded: dict[str, Any] = {}

    def read(
        self, probes: Sequence[StoredProbe], given: NewExamples, model: Any, any_network: bool
    ) -> dict[str, ProbeOutputs]:
        """Probes that are read at the same position share one pass. A module's sites are each measured apart."""
        alike: dict[Any, list[StoredProbe]] = {}
        for probe in probes:
            position = (probe.per_step, probe.at, probe.span, probe.step, probe.reading and probe.site)
            alike.setdefault(position, []).append(probe)
        model = self._model if model is None else model
        found: dict[str, ProbeOutputs] = {}
        for some in alike.values():
            with self._opened(some, given, model, any_network) as (subject, examples, columns):
                found |= _outputs(subject, _rows(examples, some[0]), some, columns)
        return {probe.name: found[probe.name] for probe in probes}

    @contextmanager
    def _opened(
        self, probes: Sequence[StoredProbe], given: NewExamples, model: Any, any_network: bool
    ) -> Iterator[tuple[Subject, Dataset, int | None]]:
        if self._source.study in ("policy", "environment"):
            raise InputError(f"{self._source.name} was read while it acted in its environment. {_FROM_STATES}")
        if self._source.model is not None:
            subject = self._pretrained(model, given.inputs, any_network)
            with borrowed(subject.module):
                yield subject, *_pretrained_examples(subject, probes, given)
        elif probes[0].reading is not None:
            network = self._module(model, any_network)
            with borrowed(network):
                yield self._module_examples(network, probes, given, any_network)
        else:
            subject = self._own_subject(model, any_network)
            steps = _steps_given(given) if probes[0].per_step else None
            yield subject, _examples(probes, given, given.inputs, steps), steps

    def _refusal(self, name: str, difference: str) -> InputError:
        source = self._source
        wanted = f": {source.model} in {source.dtype}, with any adapter or pruning that it had" if source.model else ""
        return InputError(
            f"{name} has {difference} than the network that the probe was fitted on. Give that one as --model"
            f"{wanted}. In Python, any_network=True applies the probe to another on purpose."
        )

    def _pretrained(self, model: Any, inputs: Any, any_network: bool) -> Any:
        # Only such a model needs transformers, which takes seconds to import.
        from worldprobe.subjects.language.loading import load_model
        from worldprobe.subjects.models import model_subject

        source = self._source
        if model is None or isinstance(model, str | os.PathLike):
            name = os.fspath(model or str(source.model))
            if name not in self._loaded:
                revision = source.revision if name == source.model else None
                self._loaded[name] = load_model(name, dtype=source.dtype, revision=revision, **self._loading)
            model = self._loaded[name]
        if not is_loaded_model(model):
            raise InputError(f"The model is a {type(model).__name__}. Give what load_model returns, or a hub id.")
        subject = model_subject(model, inputs=inputs)
        changed = [part for part, key in source.identity.items() if subject.identity.get(part) != key]
        if changed and not any_network:
            raise self._refusal(subject.name, "other weights" if "weights" in changed else f"another {changed[0]}")
        return subject

    def _module(self, model: Any, any_network: bool) -> nn.Module:
        network = model.model if is_loaded_model(model) else model
        if not isinstance(network, nn.Module):
            raise InputError(f"A probe does not hold its network. Give the module {self._source.name} as `model`.")
        if not any_network and not rereading.has_same_weights(network, self._sample):
            raise self._refusal(f"This {type(network).__name__}", "other weights or layers")
        return network

    def _module_examples(
        self, network: nn.Module, probes: Sequence[StoredProbe], given: NewExamples, any_network: bool
    ) -> tuple[Subject, Dataset, int | None]:
        inputs = given.inputs
        site = str(probes[0].site)
        reading = probes[0].reading or {}
        if given.spans or given.places is not None:
            raise InputError("`spans` and `places` are for a model from load_model. Leave them out.")
        if isinstance(inputs, DataLoader):
            inputs = loaded_inputs(inputs, network, [target.values for target in (given.truth or {}).values()])
        tensors, form = rereading.as_in_the_run(tokenized_by(network, inputs), reading)
        measured = rereading.network_as_read(network, form, tensors, site, reading, self._sample)
        if not any_network and not rereading.computes_the_same(measured.survey, reading, self._sample):
            difference = "the same weights but, through a hook, an attribute or its code, other outputs"
            raise self._refusal(f"This {measured.name}", difference)
        subject = NetworkSubject(measured, [site])
        if measured.main_stream is None:
            return subject, _examples(probes, given, tensors, None, example_count(tensors)).replace(mask=None), None
        real = measured.real_steps(measured.main_stream, tensors)
        examples = _examples(probes, given, tensors, real.shape[1], len(real))
        return subject, _with_real_steps(examples, real), real.shape[1]

    def _own_subject(self, model: Any, any_network: bool) -> Subject:
        if not hasattr(model, "read"):
            raise InputError(f"Give {self._source.name}, the Subject of the run, as `model`. Or: {_FROM_STATES}")
        subject = as_subject(model)
        if not any_network and not _are_alike(subject.identity, self._source.identity):
            raise self._refusal(subject.name, "another key")
        return subject


def _are_alike(identity: Any, stored: Any) -> bool:
    """Compares a subject's key with a stored one, which has been through JSON and so has lists for tuples."""
    return json.loads(json.dumps(identity)) == stored


def _steps_given(given: NewExamples) -> int:
    shapes = [target.values.shape for target in (given.truth or {}).values() if target.per_step]
    if given.mask is None and not shapes:
        raise InputError("The probe reads each step, and the subject does not say how many there are. Give a `mask`.")
    return shapes[0][1] if shapes else len(given.mask[0])


def _examples(
    probes: Sequence[StoredProbe], given: NewExamples, inputs: Any, steps: Any, count: int | None = None
) -> Dataset:
    """Returns the dataset to read. `steps` is the number of steps in every example, or a list with one for each."""
    first = probes[0]
    count = len(Dataset(inputs)) if count is None else count
    if given.truth is not None:
        truth = {probe.name: given.truth[probe.name] for probe in probes}
        for name, target in truth.items():
            if len(target) != count:
                raise InputError(f"{name} has {len(target):,} values, for {count:,} examples. Give one for each.")
    elif first.per_step:
        lengths = steps if isinstance(steps, list) else [steps] * count
        truth = {first.name: Target([torch.arange(length) for length in lengths], per_step=True)}
    else:
        truth = {first.name: Target(torch.arange(count))}
    sites = list(dict.fromkeys(probe.site for probe in probes))
    labels: dict[str, Any] = {"groups": given.groups, "split": ["test"] * count, "rows": given.rows}
    examples = Dataset(inputs, truth, mask=given.mask, spans=given.characters, at=first.at, **labels)
    if first.span is None:
        return examples.replace(spans={}, sites=sites)
    if first.span in given.spans:
        from worldprobe.api.prompts import with_spans  # It imports transformers.

        examples = with_spans(examples, {first.span: given.spans[first.span]})
    if first.span not in examples.spans:
        raise InputError(
            f"The run read {listed(probe.name for probe in probes)} in the span {first.span}. Say where that lies in "
            f"each text, with spans={{{first.span!r}: ...}} or with the run's `template`."
        )
    return examples.replace(spans={"read": examples.spans[first.span]}, sites=sites)


def _with_real_steps(examples: Dataset, real: Tensor) -> Dataset:
    if examples.mask is not None and examples.mask.shape != real.shape:
        raise InputError(
            f"The truth or the mask has {examples.mask.shape[1]} steps, and the network takes {real.shape[1]}. Give a "
            "value for each of those."
        )
    scored = real if examples.mask is None else real & examples.mask
    if len(empty := (~scored.any(dim=1)).nonzero()):
        raise InputError(f"Example {int(empty[0])} has no step but padding. Leave it out.")
    return examples.replace(mask=scored)


def _pretrained_examples(subject: Any, probes: Sequence[StoredProbe], given: NewExamples) -> tuple[Dataset, int | None]:
    from worldprobe.api.models import are_for, grouped_by_picture
    from worldprobe.api.prompts import places_in, texts_of, with_places

    if isinstance(given.inputs, str) or not are_for(subject, given.inputs):
        raise InputError(f"The probe reads {subject.name} on texts. Give a list of them, as in [text].")
    inputs = subject.as_inputs(given.inputs, given.folder)
    if not probes[0].per_step:
        return subject.with_steps(grouped_by_picture(_examples(probes, given, inputs, None))), None
    if given.places is not None:
        lengths = list(map(len, places_in(texts_of(Dataset(inputs)), given.places)))
    elif subject.reads_images:
        lengths = [subject.network.patches_by_layer(Dataset(inputs))[probes[0].site]] * len(inputs)
    else:
        lengths = list(subject.count_tokens(inputs))
    examples = grouped_by_picture(_examples(probes, given, inputs, lengths))
    if given.places is not None:
        examples = with_places(subject, examples, given.places)
    return subject.with_steps(examples), max(lengths)


def _rows(examples: Dataset, probe: StoredProbe) -> Dataset:
    if probe.per_step:
        return examples.by_step()
    if probe.step is None:
        return examples
    if examples.mask is None:
        raise InputError(f"The run read {probe.name} at step {probe.step}. Give a `mask` of the examples' steps.")
    if not -(steps := examples.mask.shape[1]) <= probe.step < steps:
        raise InputError(f"The run read {probe.name} at step {probe.step}, and these inputs have only {steps} steps.")
    return examples.at_step(probe.step)


def _outputs(
    subject: Subject, rows: Dataset, probes: Sequence[StoredProbe], columns: int | None
) -> dict[str, ProbeOutputs]:
    """Returns each probe's outputs on the `rows`. Only one batch of states is held at a time."""
    outputs = {probe.name: torch.zeros(len(rows), len(probe.bias), dtype=torch.float64) for probe in probes}
    for number, batch in enumerate(subject.batches(rows)):
        states = subject.read_batch(rows, number, batch)
        for probe in probes:
            outputs[probe.name][batch] = outputs_of(probe, states[probe.site])
    return {name: ProbeOutputs(rows, found, columns if probes[0].per_step else None) for name, found in outputs.items()}
