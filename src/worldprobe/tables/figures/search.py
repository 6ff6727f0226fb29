"""Every row of a table with its prediction, for `search.js`."""

from typing import Any

import pandas as pd

_MOST_ROWS = 50_000
_SPLITS = {"test": "test", "validation": "validation", "train": "training, so the probe has seen it"}


def _cells(table: pd.DataFrame) -> list[list[Any]]:
    """Numbers to six digits, and None where a cell is missing."""
    rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    return [[float(f"{cell:.6g}") if isinstance(cell, float) else cell for cell in row] for row in rows]


def searchable(predictions: pd.DataFrame, target: dict[str, Any], error_heading: str | None) -> dict[str, Any]:
    """Each row is [name, split, true cells, predicted cells, error]. The test rows come first."""
    ordered = predictions.sort_values("split", key=lambda split: split != "test", kind="stable")[:_MOST_ROWS]
    names = ordered["text"].fillna("").astype(str) if "text" in ordered else "row " + ordered["row"].astype(str)
    sides = (_cells(ordered[[f"{side}_{column}" for column in target["columns"]]]) for side in ("true", "predicted"))
    splits = list(ordered["split"].unique())
    errors = [error for (error,) in _cells(ordered[[f"error_{target['name']}"]])]
    note = f"Only the first {_MOST_ROWS:,} of {len(predictions):,} rows can be searched here."
    return {
        "rows": list(zip(names, map(splits.index, ordered["split"]), *sides, errors, strict=True)),
        "splits": [_SPLITS.get(split, str(split)) for split in splits],
        "error": error_heading,
        "isPlace": target["kind"] == "place",
        "note": note if len(predictions) > _MOST_ROWS else "",
    }
