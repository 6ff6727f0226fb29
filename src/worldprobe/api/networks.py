"""From the network that a user gives, with its examples, to a subject."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from worldprobe.api.examples import are_texts, as_tensors, checked_examples, require_sound_truth
from worldprobe.core.dataset import Dataset
from worldprobe.core.splits import warn_of_leaks
from worldprobe.core.subject import Subject
from worldprobe.errors import InputError, as_list, require_known
from worldprobe.subjects.module.calls import borrowed, own_random_state
from worldprobe.subjects.module.subject import ModuleSubject


def is_loaded_language_model(given: Any) -> bool:
    """Told without importing transformers."""
    return hasattr(given, "tokenizer") and hasattr(given, "depth") and not isinstance(given, Subject | nn.Module)


@contextmanager
def subject_and_examples(
    network: Any,
    inputs: Any,
    truth: Any,
    *,
    mask: Any,
    groups: Any,
    split: Any,
    sites: Any,
    untrained: Callable[[], nn.Module] | None,
    seed: int,
    at: str = "last",
    **loading: Any,
) -> Iterator[tuple[Subject, Dataset]]:
    """The network is left as it was when the block ends. `loading` is for a model that is given by name."""
    is_named = isinstance(network, str | os.PathLike)
    if not is_named and (given := [name for name, value in loading.items() if value]):
        raise InputError(f"{given[0]} is for loading a model by name, and this one is loaded. Leave it out.")
    if not (is_named or isinstance(network, nn.Module) or is_loaded_language_model(network)):
        raise InputError(
            f"The network is a {type(network).__name__}. Give a torch.nn.Module, what load_model returns, or a hub id. "
            "For activations that you have already, use `probe` or `run`."
        )
    if isinstance(inputs, str):
        raise InputError("Give a list of texts, not one string.")
    if are_texts(inputs):
        if isinstance(network, nn.Module):
            raise InputError("Texts need a tokenizer. Give load_model(model, tokenizer=tokenizer), or give token ids.")
        if untrained is not None:
            raise InputError("A language model's twin is drawn from its config. Leave out `untrained`.")
        require_known("token to read", at, ("last", "mean"))
        examples = checked_examples(list(inputs), truth, mask, groups, split).replace(at=at, seed=seed)
        with own_random_state(), _language_model(network, examples, sites, loading) as pair:
            yield pair
        return

    if at != "last":
        raise InputError(
            "`at` is for texts. Leave it out: a site is read at its last step, or averaged if it looks ahead."
        )
    tensors = as_tensors(inputs)
    if mask is None and isinstance(tensors, dict) and tensors.get("attention_mask") is not None:
        mask = tensors["attention_mask"] if tensors["attention_mask"].ndim == 2 else None
    examples = _checked(checked_examples(tensors, truth, mask, groups, split).replace(seed=seed))
    if is_named:
        # Only a model by name needs transformers, which takes seconds to import.
        from worldprobe.subjects.language.loading import load_model

        network = load_model(network, **loading)
    module = network if isinstance(network, nn.Module) else network.model
    with borrowed(module):
        subject = ModuleSubject(module, examples, sites, untrained)
        yield subject, subject.with_steps(examples)


def _checked(examples: Dataset) -> Dataset:
    require_sound_truth(examples)
    warn_of_leaks(examples._split, examples.clusters)
    return examples


@contextmanager
def _language_model(
    network: Any, examples: Dataset, sites: Any, loading: dict[str, Any]
) -> Iterator[tuple[Subject, Dataset]]:
    from worldprobe.subjects.language.model import checked_layers
    from worldprobe.subjects.language.steps import token_mask
    from worldprobe.subjects.language.subject import language_subject

    subject = language_subject(network, **loading)
    layers = None if sites is None else checked_layers(as_list(sites), subject.shape.depth)
    per_step = [name for name, target in examples.truth.items() if target.per_step]
    if not per_step:
        _checked(examples)
    given = examples.mask
    tokens = token_mask(subject.lm, examples.inputs, 0 if given is None else given.shape[1])
    if given is not None:
        _require_a_step_for_each_token(examples, per_step, tokens)
        subject.steps = given.shape[1] if per_step else None
    examples = examples.replace(mask=tokens if given is None else tokens & given, sites=layers)
    with borrowed(subject.lm.model):
        yield subject, _checked(examples) if per_step else examples


def _require_a_step_for_each_token(examples: Dataset, per_step: list[str], tokens: Any) -> None:
    assert examples.mask is not None
    counts = tokens.sum(dim=1)
    for name in per_step:
        lengths = examples.truth[name]._lengths
        if lengths is not None and len(odd := (lengths != counts).nonzero()):
            text = int(odd[0])
            raise InputError(
                f"Text {text} has {counts[text]} tokens, and {name} has {lengths[text]} steps for it. Give one for "
                "each token of tokenizer(text)['input_ids']."
            )
    if examples.mask.shape != tokens.shape:
        raise InputError(
            f"The longest text has {tokens.shape[1]} tokens, and the truth or mask has shape "
            f"{tuple(examples.mask.shape)}. Give {tuple(tokens.shape)}, with a step for each token."
        )
