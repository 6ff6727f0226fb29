"""Examples for a pretrained model, whose steps are tokens or patches."""

from collections.abc import Mapping
from typing import Any

from worldprobe.api.examples import are_texts, require_sound_truth
from worldprobe.core.dataset import Dataset
from worldprobe.errors import InputError, require_known
from worldprobe.subjects.abilities import Pretrained
from worldprobe.subjects.language.tokens import checked_spans, pictures_of
from worldprobe.subjects.pictures.prompts import has_pictures


def are_for(subject: Pretrained, inputs: Any) -> bool:
    """Whether the subject reads these inputs itself. Tensors for a model of texts go to its module instead."""
    is_named = isinstance(inputs, Mapping) and ("images" in inputs or "text" in inputs)
    return subject.reads_images or is_named or are_texts(inputs)


def with_prompts(subject: Pretrained, dataset: Dataset) -> Dataset:
    """Where a dataset has its prompts in parts, such as images and texts, joins those into one prompt for each row."""
    if isinstance(dataset.inputs, Mapping):
        return grouped_by_picture(dataset.replace(inputs=subject.as_inputs(dataset.inputs)))
    return dataset


def grouped_by_picture(examples: Dataset) -> Dataset:
    """Keeps all questions about a picture in one split, since a probe could know the picture again."""
    if examples._groups is not None or not has_pictures(examples.inputs):
        return examples
    keys = [" ".join(picture.key for picture in pictures_of(text)) for text in examples.inputs]
    if len(set(keys)) == 1:  # Only the texts can tell these examples apart.
        return examples
    grouped = examples.replace(groups=keys)
    grouped._has_own_groups = False  # The user has not said that the pictures are independent.
    return grouped


def examples_for(subject: Pretrained, examples: Dataset, sites: Any, spans: Any) -> Dataset:
    """Returns the examples with the `sites` that are read, and with a mask of the model's own tokens or patches."""
    require_known("place to read", examples.at, subject.places_to_read)
    examples = grouped_by_picture(examples)
    if sites is not None:
        examples = examples.replace(sites=subject.checked_sites(sites))
    has_truth_for_steps = any(target.per_step for target in examples.truth.values())
    if spans is not None:
        if subject.reads_images or has_truth_for_steps or len(pairs := checked_spans(spans)) != len(examples):
            raise InputError("Give `spans` as one (start, end) for each text, with truth per text.")
        examples = examples.replace(spans={"read": pairs}, at="mean")
    if has_truth_for_steps:
        examples = subject.with_steps(examples)
    # Truth for whole examples is checked first, since no model has to be loaded for that.
    require_sound_truth(examples)
    return examples if has_truth_for_steps else subject.with_steps(examples)
