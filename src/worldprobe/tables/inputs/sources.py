"""From what a user gives for a table, to its cells."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from worldprobe.errors import InputError
from worldprobe.store.files import readable
from worldprobe.tables.inputs.cities import cities
from worldprobe.tables.inputs.files import read_sheet
from worldprobe.tables.inputs.sheet import Sheet, from_frame

TableSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame


def is_cities(table: TableSource) -> bool:
    return isinstance(table, str) and table == "cities" and not Path(table).is_file()


def open_sheet(
    table: TableSource, wanted: Collection[str], sheet: str | None, encoding: str | None, most_cities: int | None = None
) -> Sheet:
    if isinstance(table, pd.DataFrame):
        return from_frame(table)
    if not isinstance(table, str | os.PathLike):
        raise InputError(f"The table is a {type(table).__name__}. Give a pandas DataFrame, or the path of a file.")
    if is_cities(table):
        return cities(most_cities)
    cells = read_sheet(Path(table).expanduser(), wanted, sheet, encoding)
    return replace(cells, name=readable(cells.name), folder=Path(table).expanduser().parent)
