"""A table's cells, before anything is made of them."""

import re
import unicodedata
from dataclasses import dataclass
from datetime import datetime, time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from worldprobe.errors import InputError, require_known

MOST_ROWS = 1_000_000


def folded(name: str) -> str:
    """What two spellings of one name have in common."""
    return re.sub(r"[\s_\ufeff\u200b]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _unpadded(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip(" \u200b\ufeff"))


def as_text(cell: Any) -> str:
    """A cell as a person would read it. An empty one gives ""."""
    if isinstance(cell, str):
        return _unpadded(cell.strip()).strip()
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, float | np.floating) and float(cell).is_integer():
        return str(int(cell))
    if isinstance(cell, pd.Timestamp) and not datetime.min.year <= cell.year <= datetime.max.year:
        return f"{cell.year:+05}-{cell.month:02}-{cell.day:02}" + (f" {cell.time()}" if cell.time() != time() else "")
    if isinstance(cell, datetime) and cell.time() == time():
        return cell.date().isoformat()
    return str(cell)


def require_few_rows(rows: int, name: str) -> None:
    if rows > MOST_ROWS:
        raise InputError(f"{name} has more than {MOST_ROWS:,} rows, which is the limit. Give a sample of them.")


@dataclass(frozen=True)
class Sheet:
    """The index of `cells` holds each row's number in the file, which counts in `unit`s.

    The text of a `padded` sheet may have been typed or pasted into cells, where spaces around it cannot be seen.
    """

    name: str
    cells: pd.DataFrame
    unit: str = "row"
    delimiter: str | None = None
    credit: str = ""
    padded: bool = False
    folder: Path = Path()  # The names of image files count from here.

    @property
    def columns(self) -> list[str]:
        return [as_text(name) for name in self.cells.columns]

    def __len__(self) -> int:
        return len(self.cells)

    def has(self, name: str) -> bool:
        return folded(name) in map(folded, self.columns)

    def find(self, name: str) -> str:
        """The column's own spelling of `name`."""
        exact = [column for column in self.columns if column == name]
        matches = exact or [column for column in self.columns if column and folded(column) == folded(name)]
        if not matches:
            require_known("column", name, filter(None, self.columns), f" in {self.name}")
        if len(matches) != 1:
            raise InputError(f"{self.name} has {len(matches)} columns named {name!r}. Rename all but one.")
        return matches[0]

    def values(self, name: str) -> list[Any]:
        return self.cells.iloc[:, self.columns.index(self.find(name))].tolist()

    def texts(self, name: str) -> list[str]:
        return [as_text(cell) for cell in self.values(name)]

    def exact_texts(self, name: str) -> list[str]:
        """Returns the cells as a model reads them. Only padding is removed, since a last line break is a token."""
        texts = []
        for cell in self.values(name):
            text = as_text(cell)
            if text and isinstance(cell, str):
                text = _unpadded(cell) if self.padded else cell
            texts.append(text)
        return texts

    def place(self, position: int) -> str:
        return f"{self.unit} {self.cells.index[position]}"

    def fault(self, column: str, position: int, problem: str) -> InputError:
        cell = self.texts(column)[position]
        shown = cell if len(cell) <= 60 else cell[:57] + "..."
        return InputError(f"{self.name}, {self.place(position)}: {column} is {shown!r}, {problem}")


def from_frame(frame: pd.DataFrame, name: str = "the table") -> Sheet:
    require_few_rows(len(frame), name)
    if frame.empty:
        raise InputError(f"There are no rows in {name}. Give a row for each example.")
    named = [level for level in frame.index.names if level is not None and level not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    return Sheet(name, frame.set_axis(range(1, len(frame) + 1)))
