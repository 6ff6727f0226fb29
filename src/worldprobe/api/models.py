"""Examples for a model whose sites are numbered layers, and whose steps are tokens or patches."""

from typing import Any

import torch
from torch import Tensor

from worldprobe.api.examples import require_sound_truth
from worldprobe.core.dataset import Dataset
from worldprobe.errors import InputError, as_list, require_known
from worldprobe.subjects.encoders.subject import EncoderSubject
from worldprobe.subjects.language.model import checked_layers
from worldprobe.subjects.language.subject import LanguageSubject
from worldprobe.subjects.language.tokens import checked_spans


def examples_for(subject: LanguageSubject | EncoderSubject, examples: Dataset, sites: Any, spans: Any) -> Dataset:
    """With its layers, and the mask of its tokens. The subject is told how many steps its outputs must have."""
    is_encoder = isinstance(subject, EncoderSubject)
    require_known("place to read", examples.at, ("last", "mean", "first") if is_encoder else ("last", "mean"))
    layers = None if sites is None else checked_layers(as_list(sites), len(subject.sites) - 1)
    examples, per_step = examples.replace(sites=layers), [name for name, one in examples.truth.items() if one.per_step]
    if spans is not None:
        if is_encoder or per_step or len(pairs := checked_spans(spans)) != len(examples):
            raise InputError("Give `spans` as one (start, end) for each text of a language model, with truth per text.")
        examples = examples.replace(spans={"read": pairs}, at="mean")
    if not per_step:  # Then no model has to be loaded for it.
        require_sound_truth(examples)

    if isinstance(subject, EncoderSubject) and subject.encoder.reads_images:
        examples = _with_layers_of_patches(subject, examples, per_step[0]) if per_step else examples.replace(mask=None)
    elif per_step or not is_encoder:
        counts = torch.tensor(list(subject.count_tokens(examples.inputs)))
        _require_a_step_for_each_token(examples, per_step, counts)
        given = torch.ones(len(counts), int(counts.max()), dtype=torch.bool) if examples.mask is None else examples.mask
        examples = examples.replace(mask=given & (torch.arange(given.shape[1]) < counts[:, None]))
        subject.steps = given.shape[1] if per_step else None
    if per_step:
        require_sound_truth(examples)
    return examples


def _require_a_step_for_each_token(examples: Dataset, per_step: list[str], counts: Tensor) -> None:
    for name in per_step:
        lengths = examples.truth[name]._lengths
        if lengths is not None and len(odd := (lengths != counts).nonzero()):
            text = int(odd[0])
            raise InputError(
                f"Text {text} has {counts[text]} tokens, and {name} has {lengths[text]} steps for it. Give one for "
                "each token of tokenizer(text)['input_ids']."
            )
    if examples.mask is not None and examples.mask.shape[1] < counts.max():
        raise InputError(
            f"The longest text has {counts.max()} tokens, and the truth or mask has shape "
            f"{tuple(examples.mask.shape)}. Give ({len(counts)}, {counts.max()}), with a step for each token."
        )


def _with_layers_of_patches(subject: EncoderSubject, examples: Dataset, target: str) -> Dataset:
    """A convolutional network's grid gets coarser from stage to stage, so only some of its layers can match."""
    shape, patches = tuple(examples.truth[target].values.shape), subject.patches_by_layer(examples)
    layers = [layer for layer in subject.sites_of(examples) if patches[int(layer)] == shape[1]]
    if not layers:
        counts = " or ".join(map(str, dict.fromkeys(patches[int(layer)] for layer in subject.sites_of(examples))))
        raise InputError(
            f"The target {target} has shape {shape}, and the layers have {counts} patches. "
            "Give (images, patches, ...), with the patches row by row."
        )
    return examples.replace(sites=layers)
