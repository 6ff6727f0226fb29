"""From the network that a user gives, with its examples, to a subject."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from worldprobe.api.examples import are_texts, checked_examples, module_inputs, require_sound_truth, tokenized_by
from worldprobe.core.controls import Control
from worldprobe.core.dataset import Dataset
from worldprobe.core.steps import Steps
from worldprobe.core.study import Study
from worldprobe.core.subject import Subject
from worldprobe.errors import InputError, as_list, require_known
from worldprobe.subjects.borrowing import borrowed, own_random_state
from worldprobe.subjects.module.inputs import split_inputs
from worldprobe.subjects.module.subject import ModuleSubject

_NEEDS_TOKENIZER = "Texts need a tokenizer. Give load_model(model, tokenizer=tokenizer), or give token ids."


def is_loaded_model(given: Any) -> bool:
    """Whether `given` is a result of `load_model`. The test does not import transformers, which takes seconds."""
    return hasattr(given, "model") and hasattr(given, "depth") and not isinstance(given, Subject | nn.Module)


def _targets_named(dataset: Dataset, names: Any) -> dict[str, Any]:
    for name in as_list(names):
        require_known("target", name, dataset.truth, " in the dataset")
    return {name: dataset.truth[name] for name in as_list(names)}


@contextmanager
def module_in_study(network: nn.Module, study: Study) -> Iterator[tuple[Subject, Study]]:
    """Yields the network as a subject, and the study with the steps of padding masked out.

    The network's sites are found on the study's first dataset.
    """
    first = study._examples or study.dataset()
    examples = first.inputs.examples if isinstance(first.inputs, Steps) else first
    if are_texts(examples.inputs):
        raise InputError(_NEEDS_TOKENIZER)
    with borrowed(network):
        subject = ModuleSubject(network, split_inputs(examples.inputs, len(examples))[1], examples, first.sites)
        study = study._with_datasets(subject.with_steps)
        for name in study.datasets:
            require_sites_with_steps(subject, study.dataset(name))
        yield subject, study


def with_span_controls(study: Study, subject: Subject) -> Study:
    """Returns the study with a further control for each named span: the tokens of that span alone.

    They are added only to a study that has a control of the inputs already.
    """
    datasets = [study.dataset(name) for name in study.datasets]
    has_inputs = any(isinstance(control, Control) and control.role == "inputs" for control in study.controls.values())
    if not has_inputs or all(len(dataset.positions) == 1 for dataset in datasets):
        return study
    # Only a study of texts needs transformers, which takes seconds to import.
    from worldprobe.subjects.span_controls import span_controls

    study = copy.copy(study)
    study.controls = study.controls | span_controls(subject, datasets) | study.controls
    return study


def require_sites_with_steps(subject: Subject, dataset: Dataset) -> None:
    if len(dataset.positions) > 1 and not subject.sites_of(dataset.at_position(dataset.positions[-1])):
        with_words = subject.sites_of(dataset.replace(sites=None).at_position(dataset.positions[-1]))
        example = f", such as {with_words[-1]!r}" if with_words else ""
        raise InputError(
            f"None of the `sites` has the words of the text, so the span {dataset.positions[-1]} cannot be read. Add "
            f"one that has{example}. Or give whole texts, with no `spans` and no slots of a `template`."
        )
    if isinstance(dataset.inputs, Steps) and not subject.sites_of(dataset):
        name = next(iter(dataset.truth))
        examples = dataset.inputs.examples
        shape = tuple(examples.truth[name].values.shape)
        found = ", ".join(f"{site} has {reading}" for site, reading in subject.record["readings"].items())
        raise InputError(
            f"The target {name} has shape {shape}, and no site has {examples.mask.shape[1]} steps: {found}. Give a "
            "value for each step that the network takes, name other `sites`, or leave out per_step."
        )


def _require_network(network: Any, loading: Mapping[str, Any]) -> None:
    if isinstance(network, str | os.PathLike):
        return
    # A model that is loaded already may still send its forward passes to a scheduler.
    allowed = ["scheduler"] if is_loaded_model(network) else []
    if given := [name for name, value in loading.items() if value and name not in allowed]:
        raise InputError(f"{given[0]} is for loading a model by name, and this one is loaded. Leave it out.")
    if not (isinstance(network, nn.Module) or is_loaded_model(network)):
        raise InputError(
            f"The network is a {type(network).__name__}. Give a torch.nn.Module, what load_model returns, or a hub id. "
            "For activations that you have already, use `probe` or `run`."
        )


@contextmanager
def subject_and_examples(
    network: Any,
    inputs: Any,
    truth: Any,
    *,
    mask: Any,
    groups: Any,
    split: Any,
    time: Any,
    sites: Any,
    untrained: Callable[[], nn.Module] | None,
    seed: int,
    at: str | None = None,
    spans: Any = None,
    places: Any = None,
    axes: Mapping[str, str] | None = None,
    table: Any = None,
    **loading: Any,
) -> Iterator[tuple[Subject, Dataset]]:
    """Yields the network as a subject, and its examples as a dataset. When the block ends, the network is as it was.

    `spans` maps names to spans, or is the one span (n, 2) in which the texts are read. `table` is what the `inputs`
    were made from. `loading` has the options for a model that is given by name.
    """
    _require_network(network, loading)
    named_spans, read_span = (dict(spans), None) if isinstance(spans, Mapping) else ({}, spans)
    labels: dict[str, Any] = {"seed": seed}
    if isinstance(inputs, Dataset):
        truth = truth if isinstance(truth, Mapping) else _targets_named(inputs, truth)
        given_parts = (mask, groups, split, time, at, sites)
        own_parts: tuple[Any, ...] = (inputs.mask, inputs._groups, inputs._split, inputs._time, inputs.at, inputs.sites)
        mask, groups, split, time, at, sites = (
            own if one is None else one for one, own in zip(given_parts, own_parts, strict=True)
        )
        named_spans = inputs.spans | named_spans
        labels |= {"rows": inputs.rows, "blocks": inputs.blocks}
        inputs = inputs.inputs
    if isinstance(inputs, str):
        raise InputError("Give a list of texts, not one string.")
    if not isinstance(network, nn.Module):
        # Only such a model needs transformers, which takes seconds to import.
        from worldprobe.api.models import are_for, examples_for
        from worldprobe.api.prompts import matching_sites, with_places, with_spans
        from worldprobe.api.unseen_pictures import require_no_unseen_pictures
        from worldprobe.subjects.models import model_subject

        with own_random_state():
            subject: Any = model_subject(network, inputs=inputs, **loading)
            require_no_unseen_pictures(subject, inputs, table)
            if are_for(subject, inputs):
                if untrained is not None:
                    raise InputError(f"The twin of {subject.name} is drawn from its config. Leave out `untrained`.")
                if axes is not None:
                    raise InputError(f"The axes of {subject.name} are known. Leave out `axes`.")
                examples = checked_examples(subject.as_inputs(inputs), truth, mask, groups, split, time)
                examples = examples.replace(at=at or subject.default_place, **labels)
                examples = with_spans(examples, named_spans) if named_spans else examples
                examples = examples if places is None else with_places(subject, examples, places)
                sites = None if sites is None else matching_sites(subject, sites)
                examples = examples_for(subject, examples, sites, read_span)
                with borrowed(subject.module):
                    yield subject, examples
                return
            network = subject.module

    inputs = tokenized_by(network, inputs)
    if are_texts(inputs):
        raise InputError(_NEEDS_TOKENIZER)
    for_texts = {
        "spans": named_spans or spans is not None,
        "places": places is not None,
        "at": at not in (None, "last"),
    }
    if given := [name for name, is_given in for_texts.items() if is_given]:
        raise InputError(f"`{given[0]}` is for a model from load_model. Leave it out.")
    tensors, form = module_inputs(inputs, network, truth)
    examples = checked_examples(tensors, truth, mask, groups, split, time).replace(**labels)
    with borrowed(network):
        subject = ModuleSubject(network, form, examples, sites, untrained, axes)
        examples = subject.with_steps(examples)
        require_sound_truth(examples)
        yield subject, examples
