"""`capture`, for a subject that reads in plain batches."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from worldprobe.core.dataset import Dataset
from worldprobe.core.subject import Subject
from worldprobe.keys import digest
from worldprobe.machine.progress import progress
from worldprobe.store.activations import MANIFEST, Activations, SiteName, Store, in_memory
from worldprobe.store.files import claim
from worldprobe.subjects.language.tokens import one_span_each
from worldprobe.subjects.positions import READ


def dataset_to_read(inputs: Any, rows: pd.DataFrame, sites: Sequence[SiteName], at: Any) -> Dataset:
    """`at` names where to read, or is a span of characters for each row, whose tokens are then averaged."""
    spans = None if isinstance(at, str) else {READ: one_span_each(at, len(rows))}
    place = at if spans is None else "mean"
    return Dataset(inputs, spans=spans, at=place, sites=sites, rows=rows, split=["unused"] * len(rows))


def captured(subject: Subject, dataset: Dataset, out: str | os.PathLike[str] | None, method: str) -> Activations:
    """Reads the `dataset` into memory, or streams it to the folder `out`."""
    if out is not None:
        with claim(Path(out), MANIFEST):
            store = Store(Path(out), digest(subject.key, dataset._inputs_key))
            return subject._stored(dataset, store, "inputs", method)
    parts = []
    with progress("Reading inputs", len(dataset)) as advance:
        for number, rows in enumerate(subject.batches(dataset)):
            parts.append(subject.read_batch(dataset, number, rows))
            advance(len(rows))
    return in_memory(dataset.rows, {site: torch.cat([part[site] for part in parts]) for site in parts[0]}, method)
