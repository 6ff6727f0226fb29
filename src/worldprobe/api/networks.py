"""From the network that a user gives, with its examples, to a subject."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from worldprobe.api.examples import are_texts, checked_examples, module_inputs, require_sound_truth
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
    """Told without importing transformers."""
    return hasattr(given, "model") and hasattr(given, "depth") and not isinstance(given, Subject | nn.Module)


def _targets_named(dataset: Dataset, names: Any) -> dict[str, Any]:
    for name in as_list(names):
        require_known("target", name, dataset.truth, " in the dataset")
    return {name: dataset.truth[name] for name in as_list(names)}


@contextmanager
def module_in_study(network: nn.Module, study: Study) -> Iterator[tuple[Subject, Study]]:
    """It is measured on the first dataset. In the study that comes with it, no step of padding is scored."""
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


def require_sites_with_steps(subject: Subject, dataset: Dataset) -> None:
    if isinstance(dataset.inputs, Steps) and not subject.sites_of(dataset):
        name, examples = next(iter(dataset.truth)), dataset.inputs.examples
        shape = tuple(examples.truth[name].values.shape)
        found = ", ".join(f"{site} has {reading}" for site, reading in subject.record["readings"].items())
        raise InputError(
            f"The target {name} has shape {shape}, and no site has {examples.mask.shape[1]} steps: {found}. Give a "
            "value for each step that the network takes, name other `sites`, or leave out per_step."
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
    at: str = "last",
    spans: Any = None,
    axes: Mapping[str, str] | None = None,
    **loading: Any,
) -> Iterator[tuple[Subject, Dataset]]:
    """The network is left as it was when the block ends. `loading` is for a model that is given by name."""
    is_named = isinstance(network, str | os.PathLike)
    if not is_named and (given := [name for name, value in loading.items() if value]):
        raise InputError(f"{given[0]} is for loading a model by name, and this one is loaded. Leave it out.")
    if not (is_named or isinstance(network, nn.Module) or is_loaded_model(network)):
        raise InputError(
            f"The network is a {type(network).__name__}. Give a torch.nn.Module, what load_model returns, or a hub id. "
            "For activations that you have already, use `probe` or `run`."
        )
    if isinstance(inputs, Dataset):
        truth = truth if isinstance(truth, Mapping) else _targets_named(inputs, truth)
        given_parts, own_parts = (mask, groups, split, time), (inputs.mask, inputs._groups, inputs._split, inputs._time)
        mask, groups, split, time = (
            own if one is None else one for one, own in zip(given_parts, own_parts, strict=True)
        )
        inputs = inputs.inputs
    if isinstance(inputs, str):
        raise InputError("Give a list of texts, not one string.")
    if not isinstance(network, nn.Module):
        # Only such a model needs transformers, which takes seconds to import.
        from worldprobe.api.models import examples_for
        from worldprobe.subjects.models import model_subject

        with own_random_state():
            subject: Any = model_subject(network, **loading)
            if are_texts(inputs) or subject.reads_images:
                if untrained is not None:
                    raise InputError(f"The twin of {subject.name} is drawn from its config. Leave out `untrained`.")
                if axes is not None:
                    raise InputError(f"The axes of {subject.name} are known. Leave out `axes`.")
                examples = checked_examples(subject.as_inputs(inputs), truth, mask, groups, split, time)
                examples = examples_for(subject, examples.replace(at=at, seed=seed), sites, spans)
                with borrowed(subject.module):
                    yield subject, examples
                return
            network = subject.module

    # A model from sentence-transformers tokenizes for itself.
    if are_texts(inputs) and (tokenize := getattr(network, "preprocess", None) or getattr(network, "tokenize", None)):
        inputs = tokenize(list(inputs))
    if are_texts(inputs):
        raise InputError(_NEEDS_TOKENIZER)
    if at != "last" or spans is not None:
        raise InputError(f"`{'at' if spans is None else 'spans'}` is for a model from load_model. Leave it out.")
    tensors, form = module_inputs(inputs, network, truth)
    examples = checked_examples(tensors, truth, mask, groups, split, time).replace(seed=seed)
    with borrowed(network):
        subject = ModuleSubject(network, form, examples, sites, untrained, axes)
        examples = subject.with_steps(examples)
        require_sound_truth(examples)
        yield subject, examples
