"""Activations that the user computed, as the subject of a study."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.core.costs import Costs, ridge_memory
from worldprobe.core.dataset import Dataset, rows_of
from worldprobe.core.fingerprints import content_key
from worldprobe.core.subject import Subject
from worldprobe.errors import InputError, require_known
from worldprobe.machine.devices import require_memory
from worldprobe.store.activations import Activations
from worldprobe.store.files import readable
from worldprobe.subjects.arrays import Survey, open_arrays


class GivenActivations(Subject):
    """Arrays with a row for each row of a table, of which the mask `used` (rows,) marks those that are studied.

    The same arrays from an `untrained` network are the twin. `dataset` is the one whose rows they are, for a run that
    may take other datasets from it.
    """

    def __init__(
        self,
        source: Any,
        used: np.ndarray,
        layers: list[Any] | None = None,
        untrained: Any = None,
        dataset: Dataset | None = None,
    ) -> None:
        self._dataset = dataset
        arrays = open_arrays(source, len(used))
        for layer in [] if layers is None else layers or [""]:
            require_known("layer", str(layer), map(str, arrays.sites), " in the activations")
        self.sites = [site for site in arrays.sites if layers is None or str(site) in map(str, layers)]
        self.survey = Survey(arrays, self.sites, used)
        widest = max(self.survey.widths.values())
        require_memory(ridge_memory(widest), f"A probe of {widest:,} features", "Free some, or pool them.")
        chosen = Activations(arrays.rows, self.sites, arrays.blocks, arrays.method)
        self._activations = chosen.take(torch.from_numpy(np.flatnonzero(used)))
        self._twin = None if untrained is None else GivenActivations(untrained, used, layers)
        if self._twin and self._twin.sites != self.sites:
            ours, theirs = (", ".join(map(str, one.sites)) for one in (self, self._twin))
            raise InputError(f"The activations have the sites {ours}, and the untrained ones {theirs}. Give the same.")
        self.key = {"activations": self.survey.key, "untrained": self._twin and self._twin.survey.key}
        self.name = readable(Path(source).name) if isinstance(source, str | os.PathLike) else "Given activations"

    @property
    def record(self) -> dict[str, Any]:
        return super().record | {"widths": {str(site): width for site, width in self.survey.widths.items()}}

    def untrained(self, seed: int) -> Subject | None:
        return self._twin

    def capture(self, dataset: Dataset, prefix: Path) -> Activations:
        places = dataset.numbers if self._dataset is None else self._dataset._places_of(dataset)
        if self._dataset is not None and dataset.inputs is not self._dataset.inputs:
            ours = rows_of(self._dataset.inputs, places.numpy())
            theirs = rows_of(dataset.inputs, np.arange(len(places)))
            if content_key(ours) != content_key(theirs):
                raise InputError("A control changes the inputs, and given activations cannot follow. Give a Subject.")
        rows = self._activations.take(places)
        return Activations(rows.rows, self.sites_of(dataset), rows.blocks, rows.method)

    def sample(self, dataset: Dataset) -> dict[str, Tensor]:
        """No sample is needed, since the key covers every number."""
        return {}

    def costs(self, dataset: Dataset) -> Costs:
        """Nothing is stored, and the probes are fitted on the CPU."""
        probing = super().costs(dataset)
        return Costs(cpu_operations=probing.probe_operations, memory=probing.memory)

    def _widths(self, dataset: Dataset) -> list[int]:
        return list(self.survey.widths.values())
