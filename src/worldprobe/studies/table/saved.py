"""The chosen probes as one file, and what they predict."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.analysis.streaming import in_order
from worldprobe.errors import InputError
from worldprobe.runs.activations import Activations, Site
from worldprobe.runs.tensors import open_tensors, write_tensors
from worldprobe.studies.table.coding import Coding

FILE = "probe.safetensors"


@dataclass(frozen=True, eq=False)
class Chosen:
    """A target's ridge probe, at the site that the validation rows chose."""

    coding: Coding
    site: Site
    ridge: RidgeProbe

    def predict(self, activations: Activations) -> Tensor:
        """(rows, len(columns))."""
        output = in_order(lambda: activations.blocks(self.site), len(activations), self.ridge.predict)
        return self.coding.decode(output)

    def columns(self, predicted: Tensor) -> dict[str, list[Any]]:
        return {f"predicted_{name}": cells for name, cells in self.coding.cells(predicted).items()}


@dataclass(frozen=True)
class Saved:
    """`source` says how the activations were made: the model, the prompt and the tokens."""

    probes: list[Chosen]
    source: Mapping[str, Any]

    def predictions(self, activations: Activations) -> pd.DataFrame:
        columns = (one.columns(one.predict(activations)) for one in self.probes)
        return pd.DataFrame({name: cells for part in columns for name, cells in part.items()})

    def save(self, path: Path) -> None:
        targets = [asdict(one.coding) | {"site": one.site, "alpha": one.ridge.alpha} for one in self.probes]
        # This stands apart because an earlier release, which reads the same format, fails on a new key in a target.
        crossing = [target.pop("crosses_180") for target in targets]
        tensors = {
            f"{number}/{part}": getattr(one.ridge, part)
            for number, one in enumerate(self.probes)
            for part in ("weights", "bias")
        }
        write_tensors(path, "probe", tensors, targets=targets, source=self.source, crosses_180=crossing)

    @classmethod
    def load(cls, path: Path) -> "Saved":
        if not path.is_file():
            raise InputError(f"{path} is not a saved probe. Give the folder of a finished `worldprobe probe`.")
        with open_tensors(path, "probe") as stored:
            probes = []
            for number, target in enumerate(stored.record["targets"]):
                site, alpha = target.pop("site"), target.pop("alpha")
                if "crosses_180" in stored.record:
                    target["crosses_180"] = stored.record["crosses_180"][number]
                ridge = RidgeProbe(stored[f"{number}/weights"], stored[f"{number}/bias"], alpha)
                probes.append(Chosen(Coding(**target), site, ridge))
            return cls(probes, stored.record["source"])
