"""Writing measurements down, under labels that nest."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.runs.findings import Findings

# By the last word of a metric's name. A symmetric interval can reach beyond what is possible.
_RANGES = {"cosine": (-1, 1), "angle": (0, 180), "distance": (0, math.inf), "margin": (0, 1), "r2": (-math.inf, 1)}
_RANGES |= {"spearman": (-1, 1), "skill": (-math.inf, 1), "km": (0, math.inf)}


@dataclass(frozen=True)
class Notes:
    """Adds to `findings`. Every measurement and exhibit carries the `labels`."""

    findings: Findings
    labels: dict[str, Any] = field(default_factory=dict)

    def under(self, **labels: Any) -> "Notes":
        return Notes(self.findings, self.labels | labels)

    def add(self, metric: str, estimate: Estimate, item: str = "all", **labels: Any) -> None:
        least, most = _RANGES.get(metric.rpartition("_")[2], (-math.inf, math.inf))
        low, high = (min(max(bound, least), most) if math.isfinite(bound) else bound for bound in estimate.bounds())
        self.add_value(metric, estimate.value, estimate.rows, item, (low, high), **labels)

    def add_value(
        self,
        metric: str,
        value: float,
        rows: int,
        item: str = "all",
        interval: tuple[float, float] = (math.nan, math.nan),
        **labels: Any,
    ) -> None:
        figures = {"value": finite(value), "low": finite(interval[0]), "high": finite(interval[1]), "n": rows}
        self.findings.measurements.append(self.labels | labels | {"item": item, "metric": metric} | figures)

    def exhibit(self, name: str, **record: Any) -> None:
        plain = {key: _rounded(value) if isinstance(value, Tensor) else value for key, value in record.items()}
        self.findings.exhibit(name, **(self.labels | plain))

    def keep(self, name: str, directions: Tensor) -> None:
        """Save the model's own directions for reuse, as `experiment/name/site`, and for an agent `/checkpoint`."""
        if self.labels["condition"] == "model":
            place = [str(self.labels[label]) for label in ("site", "checkpoint") if label in self.labels]
            self.findings.directions["/".join([self.labels["experiment"], name, *place])] = directions


def finite(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None


def _rounded(values: Tensor) -> Any:
    return values.double().nan_to_num().round(decimals=3).tolist()
