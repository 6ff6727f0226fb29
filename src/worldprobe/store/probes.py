"""A run's probes on disk, with all that it takes to read a network as the run did."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName
from worldprobe.store.migrations import upgrade_probes
from worldprobe.store.tensors import open_tensors

PROBES = "probe.safetensors"
_ARRAYS = ("weights", "bias", "patterns", "class_outputs", "class_shares", "test_examples")
_SAMPLE = "sample/"


@dataclass(frozen=True, eq=False)
class StoredProbe:
    """A linear probe, whose output is `x @ weights + bias`. A number is that output times `scale`, plus `mean`."""

    name: str
    kind: str  # "number", "angle" or "class", and in a table also "date" or "place".
    site: SiteName
    weights: Tensor  # (d, k)
    bias: Tensor  # (k,)
    alpha: float
    shape: list[int]  # Of one value of the target.
    columns: list[str] = field(default_factory=list)
    classes: list[Any] = field(default_factory=list)
    mean: list[float] = field(default_factory=list)
    scale: float = 1.0
    axis: str | None = None  # "latitude" or "longitude", for a number that is one.
    crosses_180: bool = False  # Whether the last column is a longitude that runs on past 180°.
    metric: str | None = None

    period: float | None = None
    harmonics: list[int] = field(default_factory=list)
    middle: list[float] = field(default_factory=list)  # Each angle or longitude lies within half a turn of this.

    is_logistic: bool = False  # Whether the outputs are logits.
    class_shares: Tensor | None = None  # (classes,)
    class_outputs: Tensor | None = None  # (cells, classes, classes): each cell's mean output for each true class.
    patterns: Tensor | None = None  # (k, d): how the training states move with each output.
    test_examples: Tensor | None = None  # (m,)

    per_step: bool = False
    at: str = "last"
    span: str | None = None
    step: int | None = None
    reading: dict[str, Any] | None = None  # What was measured of a module's site.


@dataclass(frozen=True, eq=False)
class ProbeSource:
    """The network that the probes were fitted on. `model` is the name that loads it, if it is a pretrained model."""

    study: str
    name: str
    identity: dict[str, Any]
    model: str | None = None
    revision: str | None = None
    dtype: str | None = None
    text: str | None = None  # A table's column of names.
    template: str | None = None
    spelling: dict[str, str | None] = field(default_factory=dict)  # Of a table's numbers and dates.


@dataclass(frozen=True, eq=False)
class ProbeFile:
    """The `sample` has a few of a module's inputs, and its outputs for them."""

    source: ProbeSource
    probes: Sequence[StoredProbe]
    sample: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def record(self) -> dict[str, Any]:
        plain = [one.name for one in fields(StoredProbe) if one.name not in _ARRAYS]
        targets = [{name: getattr(probe, name) for name in plain} for probe in self.probes]
        return {"source": asdict(self.source), "targets": targets}

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Copies of all tensors by name, since safetensors refuses tensors that share their memory."""
        named = {f"{number}/{name}": getattr(one, name) for number, one in enumerate(self.probes) for name in _ARRAYS}
        named |= {_SAMPLE + name: tensor for name, tensor in self.sample.items()}
        return {name: tensor.clone() for name, tensor in named.items() if tensor is not None}


def read_probes(path: Path) -> ProbeFile:
    with open_tensors(path, "probe") as stored:
        tensors = {name: stored[name].clone() for name in stored}
        record = stored.record
    try:
        # A study's own experiment may write the layout of format 1, under today's number.
        record = record if "identity" in record["source"] else upgrade_probes(record)
        probes = []
        for number, target in enumerate(record["targets"]):
            arrays = {name: tensors[key] for name in _ARRAYS if (key := f"{number}/{name}") in tensors}
            probes.append(StoredProbe(**target | arrays))
        sample = {name.removeprefix(_SAMPLE): one for name, one in tensors.items() if name.startswith(_SAMPLE)}
        return ProbeFile(ProbeSource(**record["source"]), probes, sample)
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} does not have the layout of worldprobe's probes. If an experiment of your own wrote it with "
            "`save_probes`, open it with safetensors."
        ) from error
