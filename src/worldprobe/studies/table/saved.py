"""The chosen probes as one file, and what they predict."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.analysis.streaming import in_order
from worldprobe.errors import InputError
from worldprobe.runs.activations import Activations, Site
from worldprobe.runs.files import versioned, write_whole
from worldprobe.studies.table.coding import Coding

FORMAT = 1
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
        tensors = {
            f"{number}/{part}": getattr(one.ridge, part).contiguous()
            for number, one in enumerate(self.probes)
            for part in ("weights", "bias")
        }
        record = {"format": FORMAT, "kind": "probe", "targets": targets, "source": self.source}
        write_whole(path, save(tensors, metadata={"worldprobe": json.dumps(record)}))

    @classmethod
    def load(cls, path: Path) -> "Saved":
        try:
            with safe_open(path, framework="pt") as file:
                record, probes = versioned(json.loads(file.metadata()["worldprobe"]), FORMAT, path), []
                for number, target in enumerate(record["targets"]):
                    site, alpha = target.pop("site"), target.pop("alpha")
                    ridge = RidgeProbe(file.get_tensor(f"{number}/weights"), file.get_tensor(f"{number}/bias"), alpha)
                    probes.append(Chosen(Coding(**target), site, ridge))
        except (OSError, SafetensorError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is not a saved probe. Give the folder of a finished `worldprobe probe`."
            ) from error
        return cls(probes, record["source"])
