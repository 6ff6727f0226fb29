"""Each row's prediction, as a table for the user and as points for the report."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan, fit_at
from worldprobe.tables.inputs.prepared import PreparedTable
from worldprobe.tables.targets import TableTarget

_DRAWN = 4_000
_MISSES = 15
_DRAWN_CLASSES = 12


def prediction_table(table: PreparedTable, scans: Sequence[Scan], predicted: Sequence[Tensor]) -> pd.DataFrame:
    """A row for every row of the user's table. Each of `predicted` (n, columns) covers those that are readable."""
    rows = table.rows
    read = np.flatnonzero(table.readable)
    parts = [rows.filter(["row", "name", "text", "split"]).rename(columns={"name": "text", "text": "prompt"})]
    for columns, scan, values in zip(table.targets, scans, predicted, strict=True):
        target = scan.target
        left_out = fit_at(scan).left_out
        error = {f"error_{columns.name}": target.errors(values).tolist()}
        parts.append(pd.DataFrame(target.encoder.cells(torch.from_numpy(columns.values), "true_")))
        parts.append(pd.DataFrame(target.encoder.cells(values, "predicted_") | error, index=read))
        if left_out.any() and not target.classes:
            parts.append(pd.DataFrame({f"left_out_{columns.name}": np.isin(range(len(rows)), read[left_out.numpy()])}))
    return pd.concat(parts, axis=1)


def log_predictions(
    target: TableTarget, dataset: Dataset, predicted: Tensor, names: list[str], log: MeasurementLog
) -> None:
    test = (dataset.test & target.known).nonzero()[:, 0]
    errors = target.errors(predicted)
    drawn = test[torch.randperm(len(test), generator=torch.Generator().manual_seed(dataset.seed))]

    def points(rows: Tensor) -> dict[str, list]:
        both = {"true": target.values[rows], "predicted": predicted[rows]}
        rounded = {
            kind: [[float(f"{x:.10g}") for x in row] for row in values.tolist()] for kind, values in both.items()
        }
        return rounded | {"names": [names[row] for row in rows]}

    if target.classes:
        truth = target.values[test, 0].long()
        guess = predicted[test, 0].long()
        shown = [
            code for code in truth.bincount().argsort(descending=True, stable=True)[:_DRAWN_CLASSES] if code in truth
        ]
        counts = [[int(((truth == one) & (guess == other)).sum()) for other in shown] for one in shown]
        sizes = [int((truth == one).sum()) for one in shown]
        log.plot_data("confusion", classes=[target.classes[code] for code in shown], counts=counts, sizes=sizes)
    else:
        log.plot_data("points", **points(drawn[:_DRAWN]))
    # Drawn first, so that equal errors do not favour the top of the table.
    worst = drawn[errors[drawn].argsort(descending=True, stable=True)[:_MISSES]]
    worst = worst[errors[worst] > 0]
    words = {
        f"{kind}_cells": list(target.encoder.cells(values[worst]).values())
        for kind, values in [("true", target.values), ("predicted", predicted)]
    }
    log.plot_data("misses", errors=errors[worst].tolist(), **points(worst), **words)
