"""Every row of a table with its prediction, for `search.js`."""

from typing import Any

import pandas as pd

_MOST_ROWS = 50_000
_SPLITS = {"train": "training"}


def _cells(table: pd.DataFrame) -> list[list[Any]]:
    """Numbers to six digits, and None where a cell is missing."""
    rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    return [[float(f"{cell:.6g}") if isinstance(cell, float) else cell for cell in row] for row in rows]


def _splits(predictions: pd.DataFrame, target: str, has_left_out: bool) -> pd.Series:
    """What became of each row, in words. An earlier run does not mark the rows that it has left out."""
    words = predictions["split"].astype(str).replace(_SPLITS)
    is_seen = (predictions["split"] == "train") & predictions[f"error_{target}"].notna()
    if f"left_out_{target}" in predictions:
        is_left_out = predictions[f"left_out_{target}"]
        words = words.mask(is_left_out, words + ", but left out as an outlier")
        is_seen &= ~is_left_out
    elif has_left_out:
        return words
    return words.mask(is_seen, words + ", so the probe has seen it")


def searchable(
    predictions: pd.DataFrame, target: dict[str, Any], error_heading: str | None, has_left_out: bool
) -> dict[str, Any]:
    """Each row is [name, split, true cells, predicted cells, error]. The test rows come first."""
    ordered = predictions.sort_values("split", key=lambda split: split != "test", kind="stable")[:_MOST_ROWS]
    names = ordered["text"].fillna("").astype(str) if "text" in ordered else "row " + ordered["row"].astype(str)
    sides = (_cells(ordered[[f"{side}_{column}" for column in target["columns"]]]) for side in ("true", "predicted"))
    codes, splits = pd.factorize(_splits(ordered, target["name"], has_left_out))
    errors = [error for (error,) in _cells(ordered[[f"error_{target['name']}"]])]
    note = f"Only the first {_MOST_ROWS:,} of {len(predictions):,} rows can be searched here."
    return {
        "rows": list(zip(names, codes.tolist(), *sides, errors, strict=True)),
        "splits": splits.tolist(),
        "error": error_heading,
        "isPlace": target["kind"] == "place",
        "note": note if len(predictions) > _MOST_ROWS else "",
    }
