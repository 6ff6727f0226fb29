"""Features that need no network, as controls that `beyond_inputs` must lead."""

from functools import partial

from torch import Tensor

from worldprobe.core.controls import Control, Controlled
from worldprobe.core.dataset import Dataset
from worldprobe.core.fingerprints import content_key
from worldprobe.core.subject import Subject
from worldprobe.subjects.features import Features, baseline_rows
from worldprobe.subjects.positions import READ


def inputs_control(features: Subject, description: str | None = None) -> Control:
    return Control(partial(_with_features, features), "inputs", description)


def _with_features(features: Subject, _: Subject, dataset: Dataset) -> Controlled:
    return features, dataset.replace(sites=None)


def baseline_control(name: str, values: Tensor, has_steps: bool, model: Subject) -> Control:
    """`values` is (n, ...), or if it `has_steps` (n, steps, ...)."""
    return inputs_control(Features(name, content_key(values), partial(_rows, values, has_steps, model), model))


def _rows(values: Tensor, has_steps: bool, model: Subject, dataset: Dataset) -> Tensor:
    """In a span, a baseline is read at the span's last token, as the network is."""
    if has_steps and READ in dataset.spans:
        dataset = dataset.replace(mask=model.steps_at(dataset, READ))
    return baseline_rows(values, has_steps, dataset)
