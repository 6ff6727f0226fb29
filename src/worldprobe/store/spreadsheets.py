"""CSV in which text stays text. A cell that a spreadsheet would run as a formula gets an apostrophe in front."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

# Text that has such apostrophes of its own gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def _guarded(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unguarded(cell: Any) -> Any:
    return cell.removeprefix("'") if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _texts(table: pd.DataFrame) -> list[str]:
    return [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]


def csv_bytes(table: pd.DataFrame, digits: int = 6) -> bytes:
    guarded = table.assign(**{name: table[name].map(_guarded) for name in _texts(table)})
    return guarded.rename(columns=_guarded).to_csv(index=False, float_format=f"%.{digits}g").encode()


def read_csv(path: Path, dtype: Mapping[str, Any]) -> pd.DataFrame:
    """What `csv_bytes` was given. Only an empty cell is missing, so "NA" is a name.

    A column that is not in `dtype` is text, whatever it looks like.
    """
    table = pd.read_csv(path, dtype=defaultdict(lambda: str, dtype), keep_default_na=False, na_values=[""])
    return table.assign(**{name: table[name].map(_unguarded) for name in _texts(table)})
