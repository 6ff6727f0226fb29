"""Writing measurements down, under labels that nest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.scan import Scan
from worldprobe.errors import InputError
from worldprobe.store.findings import VALUES, Findings
from worldprobe.store.spreadsheets import csv_bytes
from worldprobe.store.tensors import tensor_file

if TYPE_CHECKING:
    from worldprobe.core.subspace import Subspace

# The values that a metric can take, by the last word of its name. A symmetric interval can reach beyond them.
_RANGES = {"cosine": (-1, 1), "angle": (0, 180), "distance": (0, math.inf), "margin": (0, 1), "r2": (-math.inf, 1)}
_RANGES |= {"spearman": (-1, 1), "skill": (-math.inf, 1), "km": (0, math.inf), "accuracy": (0, 1)}
_RANGES |= {"coherence": (0, 1)}
_VARIED_IN_A_SCAN = ("condition", "probe", "site", "checkpoint")


@dataclass(frozen=True)
class MeasurementLog:
    """Where an experiment writes its results. Each carries the log's `labels`, whose values are text, numbers or None.

    Examples:
        >>> def room(context, log):
        ...     scan = context.model.scan("position")
        ...     log.add("r2", scan.score(), site=scan.site)
        ...     log.plot("The room, as it is read", scan.predict(), side)
        >>> study = wp.Study("mine", data, experiments={"room": room}, claims={})
        >>> wp.run(study, X, out="runs/log").measurements["metric"].tolist()
        ['r2']
    """

    _findings: Findings
    labels: dict[str, Any] = field(default_factory=dict)

    def under(self, **labels: Any) -> "MeasurementLog":
        """A log whose rows also carry these labels."""
        return MeasurementLog(self._findings, self.labels | labels)

    def add(self, metric: str, estimate: Estimate, item: str = "all", **labels: Any) -> Estimate:
        """Logs an `estimate` with its 95% interval.

        It is returned labelled, so that a verdict can point to this row.
        """
        if not isinstance(estimate, Estimate):
            raise InputError(f"The {metric} is not an Estimate. Log a plain number with add_value.")
        least, most = _RANGES.get(metric.rpartition("_")[2], (-math.inf, math.inf))
        low, high = (min(max(bound, least), most) if math.isfinite(bound) else bound for bound in estimate.bounds())
        self.add_value(metric, estimate.value, estimate.rows, item, (low, high), **labels)
        return estimate.labelled(**self.labels | labels | {"item": item, "metric": metric})

    def add_value(
        self,
        metric: str,
        value: float,
        rows: int,
        item: str = "all",
        interval: tuple[float, float] = (math.nan, math.nan),
        **labels: Any,
    ) -> None:
        """Logs a plain number that rests on so many `rows`, with an `interval` if you have one."""
        labels = self.labels | labels | {"item": item, "metric": metric}
        if taken := labels.keys() & set(VALUES):
            raise InputError(f"The label {min(taken)} is a column of every measurement. Give it another name.")
        figures = {"value": finite(value), "low": finite(interval[0]), "high": finite(interval[1]), "n": int(rows)}
        labels = {name: _plain(label) for name, label in labels.items()}
        if odd := [name for name, label in labels.items() if not isinstance(label, str | int | float | None)]:
            raise InputError(f"The label {odd[0]} is {labels[odd[0]]!r}. Give text or a number.")
        self._findings.measurements.append(labels | figures)

    def add_scan(
        self, scan: Scan, item: str | None = None, title: str | None = None, chance: float | None = None
    ) -> None:
        """Logs every score at every site. The report draws them beside those of the same scan on the controls."""
        here = self.under(**scan.labels)
        item = item or scan.name
        for site in scan.sites:
            for (column, metric), estimate in scan.scores(site).items():
                here.add(metric, estimate, column or item, site=site)
        here.show_by_site(title or scan.name, scan.target.metric, scan.site, item, scan.target.columns, chance)

    def add_subspace(self, subspace: "Subspace", item: str, variant: str = "chosen") -> None:
        """Logs the basis and the scores that `fit_subspace` has found. Its `evidence` then points to these rows."""
        self.under(site=subspace.site).save(item, subspace.basis.T)
        for condition, scores in subspace.scores.items():
            # A twin chooses its own site and rank.
            place = {} if condition == "untrained" else {"site": subspace.site, "dimensions": subspace.rank}
            here = self.under(variant=variant, condition=condition, **place)
            scores.update({metric: here.add(metric, estimate, item) for metric, estimate in scores.items()})

    def show_by_site(
        self,
        title: str,
        metric: str,
        chosen: int | str,
        item: str = "all",
        columns: Sequence[str] = (),
        chance: float | None = None,
    ) -> None:
        """Have the report, and `compare`, follow the measurements with these labels from site to site."""
        where = {name: label for name, label in self.labels.items() if name not in _VARIED_IN_A_SCAN}
        shown = {"title": title, "metric": metric, "item": item, "columns": list(columns), "chance": chance}
        here = self.under(condition=self.labels.get("condition", "model"))
        here.plot_data("scans", where=where, site=str(chosen), **shown)

    def plot(self, title: str, points: Any, labels: Sequence[Any], caption: str = "") -> None:
        """A figure for the report: `points` (m, 2) on equal axes, coloured by their `labels`, for this condition."""
        if np.shape(points) != (len(labels), 2):
            raise InputError(f"{title} has points of shape {np.shape(points)}. Give ({len(labels)}, 2), one a label.")
        self.plot_data("plots", title=title, points=points, names=[str(label) for label in labels], caption=caption)

    def plot_grids(self, title: str, grids: Mapping[str, Any], classes: Sequence[Any], caption: str = "") -> None:
        """A figure for the report: titled `grids` (rows, columns), such as boards, of places in `classes`."""
        boards = {name: np.asarray(grid).astype(int) for name, grid in grids.items()}
        if odd := [
            name for name, one in boards.items() if one.ndim != 2 or not np.isin(one, range(len(classes))).all()
        ]:
            raise InputError(f"The grid {odd[0]} is not (rows, columns) of numbers from 0 to {len(classes) - 1}.")
        listed = [[name, board.tolist()] for name, board in boards.items()]
        self.plot_data("boards", title=title, grids=listed, classes=list(map(str, classes)), caption=caption)

    def plot_data(self, name: str, /, **record: Any) -> None:
        """Keeps any other data that a figure needs, under this `name`. Arrays are rounded to three decimals."""
        self._findings.exhibit(name, **{key: _plain(value) for key, value in (self.labels | record).items()})

    def save(self, name: str, directions: Any) -> None:
        """Save the model's own directions for reuse, as `experiment/name/site`, and for a checkpoint `/step`."""
        if self.labels.get("condition", "model") == "model":
            place = [str(self.labels[label]) for label in ("site", "checkpoint") if label in self.labels]
            self._findings.directions["/".join([self.labels["experiment"], name, *place])] = torch.as_tensor(directions)

    def save_predictions(self, table: pd.DataFrame) -> None:
        """Saves the `table` as the run's `predictions`."""
        self._findings.files["predictions.parquet"] = table.to_parquet(index=False)
        self._findings.files["predictions.csv"] = csv_bytes(table, digits=10)

    def save_probes(self, tensors: Mapping[str, Tensor], **record: Any) -> None:
        """Saves the `tensors` and their `record` as the run's probe.safetensors."""
        self._findings.files["probe.safetensors"] = tensor_file("probe", tensors, **record)


def row_of(log: MeasurementLog, term: Estimate, labels: Mapping[str, Any]) -> dict[str, Any]:
    """The row of the table that is this very estimate. One that the experiment has not logged goes under "claims"."""
    apart = {"metric": "score", **labels, "experiment": "claims", "variant": log.labels["experiment"]}
    figures = {"value": finite(term.value), "n": term.rows}
    for wanted in ({**labels, **figures}, apart | figures):
        for row in log._findings.measurements:
            if all(row.get(name) == value for name, value in wanted.items()):
                return row
    log.add(estimate=term, **apart)
    return log._findings.measurements[-1]


def finite(value: float) -> float | None:
    """The `value`, or None in place of a NaN or an infinity, which JSON cannot hold."""
    return float(value) if math.isfinite(value) else None


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double().nan_to_num().round(decimals=3).tolist()
    if isinstance(value, np.ndarray | pd.DataFrame):
        return np.nan_to_num(np.asarray(value)).round(3).tolist()
    return value.item() if isinstance(value, np.generic) else value
