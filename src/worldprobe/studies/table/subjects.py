"""Where a table's activations come from: their common form, and a language model with its controls."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from worldprobe.errors import InputError
from worldprobe.language.model import LanguageModel
from worldprobe.language.neurons import Neurons, neuron_weights
from worldprobe.language.tokens import encode
from worldprobe.runs.activations import Activations, in_memory
from worldprobe.studies.readers import LanguageReader, bag_of_embeddings
from worldprobe.studies.table.presets import READINGS, Settings
from worldprobe.worlds.table.dataset import Dataset

PROMPT = ["text", "start", "end"]


@dataclass(frozen=True)
class Subject:
    """Each of the `conditions` gives activations for the dataset's readable rows. "model" comes first."""

    conditions: Mapping[str, Callable[[], Activations]]
    record: dict[str, Any]
    identity: dict[str, Any]
    device: str
    neurons: Callable[[], Iterable[Neurons] | None] = lambda: None


def _require_readable(lm: LanguageModel, dataset: Dataset) -> None:
    """Before the run begins, so that a corrected table can go into the same folder."""
    rows = dataset.rows[dataset.readable]
    encoded = encode(lm, rows["text"].tolist())
    for number in rows["row"]:
        try:
            next(encoded)
        except InputError as error:
            raise InputError(f"{dataset.name}, row {number} below the header. {error}") from error


def language_subject(reader: LanguageReader, dataset: Dataset, settings: Settings) -> Subject:
    _require_readable(reader.lm, dataset)
    rows = dataset.rows.loc[dataset.readable, PROMPT].reset_index(drop=True)
    how: tuple[Any, ...] = (rows, settings.layers, READINGS[str(settings.at)])
    conditions = {"model": lambda: reader.capture("model-table", *how)}
    if settings.controls:
        conditions["untrained"] = lambda: reader.untrained(settings.seed).capture("untrained-table", *how)
        conditions["embeddings"] = lambda: in_memory(rows, {0: bag_of_embeddings(reader.lm, rows)}, "bag")
    return Subject(conditions, reader.record, reader.identity, reader.lm.device.type, lambda: neuron_weights(reader.lm))
