"""`capture`, for an encoder."""

import os
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from worldprobe.core.dataset import Dataset
from worldprobe.errors import InputError
from worldprobe.keys import digest
from worldprobe.store.activations import MANIFEST, Activations, Store, in_memory
from worldprobe.store.files import claim
from worldprobe.subjects.encoders.model import Encoder
from worldprobe.subjects.encoders.subject import EncoderSubject
from worldprobe.subjects.language.tokens import checked_spans


def capture_encoder(
    encoder: Encoder, given: Any, layers: Any, at: Any, out: str | os.PathLike[str] | None, spans: Any = None
) -> Activations:
    """`at` says where to read within the `spans` (n, 2), or is itself spans, whose tokens are then averaged."""
    subject = EncoderSubject(encoder)
    inputs = subject.as_inputs(given)
    if not isinstance(at, str):
        if encoder.reads_images or len(checked_spans(at)) != len(inputs):
            raise InputError('Give `at` as "last", "mean" or "first", or for texts one (start, end) span each.')
        spans, at = checked_spans(at), "mean"
    names = range(len(inputs)) if isinstance(inputs, torch.Tensor) else map(str, inputs)
    rows = pd.DataFrame({"image" if encoder.reads_images else "text": names})
    sites = subject.checked_sites(subject.sites if layers is None else layers)
    dataset = Dataset(
        inputs,
        spans=None if spans is None else {"read": spans},
        at=at,
        sites=sites,
        rows=rows,
        split=["unused"] * len(rows),
    )
    if out is not None:
        with claim(Path(out), MANIFEST):
            return subject._stored(
                dataset, Store(Path(out), digest(subject.key, dataset._inputs_key)), "inputs", "plain"
            )
    parts = [subject.read_batch(dataset, number, batch) for number, batch in enumerate(subject.batches(dataset))]
    return in_memory(rows, {site: torch.cat([part[site] for part in parts]) for site in sites}, "plain")
