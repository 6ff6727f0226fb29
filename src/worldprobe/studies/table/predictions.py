"""Each row's prediction, as a table for the user and as points for the report."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from worldprobe.studies.notes import Notes
from worldprobe.studies.table.questions import Question
from worldprobe.studies.table.saved import Chosen
from worldprobe.worlds.table.dataset import Dataset

_DRAWN, _MISSES, _DRAWN_CLASSES = 4_000, 15, 12


def prediction_table(dataset: Dataset, predicted: Mapping[Question, tuple[Chosen, Tensor]]) -> pd.DataFrame:
    """A row for every row of the user's table. `predicted` covers those that are readable."""
    rows, read = dataset.rows, np.flatnonzero(dataset.readable)
    parts = [rows[["row", "name", "text", "split"] if "name" in rows else ["row", "split"]]]
    parts[0] = parts[0].rename(columns={"name": "text", "text": "prompt"})
    for target, (question, (chosen, values)) in zip(dataset.targets, predicted.items(), strict=True):
        truth = chosen.coding.cells(torch.from_numpy(target.values))
        error = {f"error_{question.name}": question.errors(values).tolist()}
        parts.append(pd.DataFrame({f"true_{name}": cells for name, cells in truth.items()}))
        parts.append(pd.DataFrame(chosen.columns(values) | error, index=read))
    return pd.concat(parts, axis=1)


def exhibit_predictions(question: Question, predicted: Tensor, names: list[str], seed: int, notes: Notes) -> None:
    test, coding, errors = question.test.nonzero()[:, 0], question.coding, question.errors(predicted)
    drawn = test[torch.randperm(len(test), generator=torch.Generator().manual_seed(seed))]

    def points(rows: Tensor) -> dict[str, list]:
        sides = {"true": question.values[rows], "predicted": predicted[rows]}
        rounded = {
            side: [[float(f"{x:.10g}") for x in row] for row in values.tolist()] for side, values in sides.items()
        }
        return rounded | {"names": [names[row] for row in rows]}

    if coding.classes:
        truth, guess = question.values[test, 0].long(), predicted[test, 0].long()
        shown = [
            code for code in truth.bincount().argsort(descending=True, stable=True)[:_DRAWN_CLASSES] if code in truth
        ]
        counts = [[int(((truth == one) & (guess == other)).sum()) for other in shown] for one in shown]
        sizes = [int((truth == one).sum()) for one in shown]
        notes.exhibit("confusion", classes=[coding.classes[code] for code in shown], counts=counts, sizes=sizes)
    else:
        notes.exhibit("points", **points(drawn[:_DRAWN]))
    # Drawn first, so that equal errors do not favour the top of the table.
    worst = drawn[errors[drawn].argsort(descending=True, stable=True)[:_MISSES]]
    worst = worst[errors[worst] > 0]
    words = {
        f"{side}_cells": list(coding.cells(values[worst]).values())
        for side, values in [("true", question.values), ("predicted", predicted)]
    }
    notes.exhibit("misses", errors=errors[worst].tolist(), **points(worst), **words)
