"""Examples for a pretrained model, whose steps are tokens or patches."""

from typing import Any

from worldprobe.api.examples import require_sound_truth
from worldprobe.core.dataset import Dataset
from worldprobe.errors import InputError, require_known
from worldprobe.subjects.abilities import Pretrained
from worldprobe.subjects.language.tokens import checked_spans


def examples_for(subject: Pretrained, examples: Dataset, sites: Any, spans: Any) -> Dataset:
    """With the `sites` that are read, and the mask of the subject's own steps."""
    require_known("place to read", examples.at, subject.places_to_read)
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
