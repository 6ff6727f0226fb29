"""`capture`, for an encoder."""

import os
from typing import Any

import pandas as pd
import torch

from worldprobe.errors import InputError
from worldprobe.store.activations import Activations
from worldprobe.subjects.capturing import captured, dataset_to_read
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.encoders.subject import EncoderSubject


def capture_encoder(
    encoder: Encoder, given: Any, layers: Any, at: Any, out: str | os.PathLike[str] | None
) -> Activations:
    subject = EncoderSubject(encoder)
    inputs = subject.as_inputs(given)
    at = encoder.at if at is None else at
    if encoder.reads_images and not isinstance(at, str):
        raise InputError('An image has no characters. Give `at` as "last", "mean" or "first".')
    names = range(len(inputs)) if isinstance(inputs, torch.Tensor) else map(str, inputs)
    rows = pd.DataFrame({"image" if encoder.reads_images else "text": names})
    sites = subject.checked_sites(subject.sites if layers is None else layers)
    return captured(subject, dataset_to_read(inputs, rows, sites, at), out, "plain")
