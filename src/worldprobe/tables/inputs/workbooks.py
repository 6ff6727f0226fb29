"""The cells of Excel and OpenDocument workbooks, with their dates from before 1900.

Excel's files hold such a date as a negative count of days, of which calamine keeps only the time of day. openpyxl keeps
all of it, but is slow and reads only the XML formats, so it is asked about those cells alone.
"""

from datetime import time
from pathlib import Path

import openpyxl
import pandas as pd

from worldprobe.errors import InputError
from worldprobe.tables.inputs.sheet import as_text, folded

_XML = (".xlsx", ".xlsm")
_BINARY = (".xls", ".xlsb")
SUFFIXES = (*_XML, *_BINARY, ".ods")


def restore_early_dates(path: Path, title: str, cells: pd.DataFrame, names: set[str]) -> None:
    """In the columns with these `names`. The index of `cells` holds the rows' numbers in the sheet `title`."""
    times: dict[int, list[int]] = {}
    for place, column in enumerate(cells.columns):
        if folded(column) in names:
            for number, cell in cells.iloc[:, place].items():
                if isinstance(cell, time):
                    times.setdefault(number, []).append(place)
    if times and path.suffix.lower() in _BINARY:
        number = min(times)
        place = times[number][0]
        raise InputError(
            f"{path.name}, row {number}: {cells.columns[place]} is read as {as_text(cells.loc[number].iloc[place])}, "
            f"and in a {path.suffix} file that may be a date before 1900. Save the workbook as .xlsx or .ods."
        )
    if times and path.suffix.lower() in _XML:
        with path.open("rb") as file:
            sheet = openpyxl.load_workbook(file, read_only=True, data_only=True)[title]
            rows = sheet.iter_rows(max_row=max(times), max_col=len(cells.columns), values_only=True)
            for number, row in enumerate(rows, start=1):
                for place in times.get(number, ()):
                    cells.iloc[cells.index.get_loc(number), place] = row[place]
