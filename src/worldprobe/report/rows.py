"""Looking up measurements and exhibits by their labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

Record = dict[str, Any]


class Mark(NamedTuple):
    """A number to show. `row` is its place in `measurements.csv`, from 0; a published number has none."""

    value: float
    low: float | None = None
    high: float | None = None
    n: int | None = None
    row: int | None = None


@dataclass(frozen=True)
class Rows:
    """Rows of a table as plain dicts, since a page makes thousands of small look-ups and pandas is slow at those."""

    records: list[Record]

    @classmethod
    def of(cls, table: pd.DataFrame | None) -> "Rows":
        """Missing values become None."""
        if table is None:
            return cls([])
        cells = table.to_numpy(dtype=object, copy=True)
        cells[table.isna().to_numpy(dtype=bool)] = None
        names = table.columns.tolist()
        records = []
        for row, values in enumerate(cells.tolist()):
            plain = [value.item() if isinstance(value, np.generic) else value for value in values]
            records.append(dict(zip(names, plain, strict=True), row=row))
        return cls(records)

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def __add__(self, other: "Rows") -> "Rows":
        return Rows(self.records + other.records)

    def where(self, **labels: Any) -> "Rows":
        records = self.records
        for column, wanted in labels.items():
            records = [record for record in records if record.get(column) == wanted]
        return Rows(records)

    def distinct(self, column: str) -> list[Any]:
        """Returns the column's values in order of first appearance, without None."""
        return list(dict.fromkeys(record[column] for record in self if record.get(column) is not None))

    def each(self, column: str, names: Mapping[Any, str]) -> dict[str, "Rows"]:
        """The rows with each value of a column, under that value's readable name."""
        return {name: self.where(**{column: value}) for value, name in names.items()}

    def along(self, column: str) -> dict[float, "Rows"]:
        """The rows at each value of a numeric column, in rising order."""
        return {value: self.where(**{column: value}) for value in sorted(self.distinct(column))}

    def one(self) -> Record | None:
        """Returns the only row, or None. Several are an error, since picking one could show a wrong number."""
        if len(self) > 1:
            differing = [name for name, value in self.records[0].items() if value != self.records[1][name]]
            raise RuntimeError(f"The report wanted one row, and found {len(self)} that differ in {differing}.")
        return self.records[0] if self.records else None

    def mark(self) -> Mark | None:
        record = self.one()
        if record is None or record["value"] is None:
            return None
        return Mark(record["value"], record["low"], record["high"], record["n"], record["row"])
