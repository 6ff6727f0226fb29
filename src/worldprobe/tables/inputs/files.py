"""Reading a table from a file. The columns that the user named show which row is the header."""

import csv
import io
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import pandas as pd
import pyarrow
from pyarrow import parquet
from python_calamine import CalamineError, CalamineWorkbook

from worldprobe.errors import InputError, require_known
from worldprobe.tables.inputs import workbooks
from worldprobe.tables.inputs.sheet import MOST_ROWS, Sheet, as_text, folded, from_frame, require_few_rows

MOST_BYTES = 2**30
_ARCHIVES = (".zip", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar", ".tar")
_ARRAYS = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".ckpt")
_PICKLES = (".pkl", ".pickle")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50

Numbered = tuple[int, Sequence[Any]]


def read_sheet(path: Path, wanted: Collection[str], sheet: str | None = None, encoding: str | None = None) -> Sheet:
    """`wanted` are names that the header is expected to hold."""
    names = {folded(name) for name in wanted}
    suffix = path.suffix.lower()
    try:
        _require_table(path, sheet)
        # calamine and pyarrow get an open file, since they cannot open one whose name is not UTF-8.
        if suffix in workbooks.SUFFIXES:
            return _workbook(path, names, sheet)
        if suffix in (".parquet", ".pq"):
            return _parquet(path)
        text = path.read_text(encoding=encoding or "utf-8-sig")
    except PermissionError as error:
        raise InputError(f"There is no permission to read {path}. Get it, or give a copy that you may read.") from error
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not {encoding or 'UTF-8'} text. Save it as CSV UTF-8, or name its --encoding, such as "
            "cp1252, utf-16 or utf-16-le."
        ) from error
    except LookupError as error:
        raise InputError(f"There is no encoding {encoding!r}. Give one such as utf-8, cp1252 or utf-16.") from error
    except (OSError, BadZipFile, CalamineError, pyarrow.ArrowException) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        raise InputError(f"Cannot read {path.name} as a {suffix} file: {error}. Save it again.") from error
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_lines(path.name, text)
    return _delimited(path.name, text, names)


def _require_table(path: Path, sheet: str | None) -> None:
    suffix = path.suffix.lower()
    formats = "a CSV, TSV, Excel, Parquet or JSON Lines file"
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give {formats}, or cities.")
    if suffix in _ARCHIVES:
        raise InputError(f"{path.name} is an archive. Unpack it, and give the table that is in it.")
    if suffix in _ARRAYS:
        raise InputError(f"{path.name} is a file of arrays, not a table. Give {formats}; arrays go in --activations.")
    if suffix in _PICKLES:
        raise InputError(f"{path.name} is a pickle, which could run code and is never loaded. Save it as {formats}.")
    if sheet is not None and suffix not in workbooks.SUFFIXES:
        raise InputError(f"{path.name} is not a workbook, so it has no sheets. Leave out --sheet.")
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path.name} is over the limit of 1 GiB. Keep only the columns and rows that you need.")


def _parquet(path: Path) -> Sheet:
    with path.open("rb") as file:
        stored = parquet.ParquetFile(file)
        require_few_rows(stored.metadata.num_rows, path.name)
        # Python's own dates start at the year 1.
        return from_frame(stored.read().to_pandas(date_as_object=False), path.name)


def _header(rows: Iterable[Numbered], names: set[str]) -> tuple[tuple[int, int], int]:
    """How much the likeliest header looks like one, and its number. A title fills fewer cells than a header."""
    best = ((0, 0), 0)
    for number, row in islice(rows, _HEADER_WITHIN):
        cells = [folded(as_text(cell)) for cell in row]
        if (merit := (len(names & set(cells)), sum(map(bool, cells)))) > best[0]:
            best = (merit, number)
    return best


def _below_header(name: str, rows: Iterable[Numbered], header_at: int, unit: str) -> pd.DataFrame:
    header: list[str] = []
    body: dict[int, list[Any]] = {}
    for number, row in rows:
        if number == header_at:
            header = [as_text(cell) for cell in row]
        elif header and any(map(as_text, row)) and not _repeats(row, header):
            if any(map(as_text, row[len(header) :])):
                raise InputError(
                    f"{name}, {unit} {number}: there are {len(row)} cells, and the header has {len(header)}. "
                    "Put quotes around a value that holds the separator."
                )
            body[number] = [*row[: len(header)], *[""] * (len(header) - len(row))]
            require_few_rows(len(body), name)
    if not body:
        raise InputError(f"{name} has no rows below a header. Give column names, and then a row for each example.")
    return pd.DataFrame(list(body.values()), index=list(body), columns=header, dtype=object)


def _repeats(row: Sequence[Any], header: list[str]) -> bool:
    """Joined files have their header twice."""
    return as_text(row[0]) == header[0] and [as_text(cell) for cell in row] == header


def _records(name: str, text: str, delimiter: str) -> Iterator[Numbered]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}: the quotes do not pair up ({error}). "
            "Put quotes around the whole value, and write each quote inside it twice."
        ) from error


def _delimited(name: str, text: str, names: set[str]) -> Sheet:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{name}, line {line}: there is a NUL character (a byte of 0). Remove it. If every line has them, the "
            "file is UTF-16: give --encoding=utf-16-le or utf-16-be."
        )

    def opening(delimiter: str) -> Iterator[Numbered]:
        with suppress(InputError):  # Quotes seem unpaired under the wrong delimiter.
            yield from _records(name, text, delimiter)

    # A column that is not used, such as an outline of a place, may be far longer than the usual limit.
    usual = csv.field_size_limit(MOST_BYTES)
    try:
        headers = {delimiter: _header(opening(delimiter), names) for delimiter in _DELIMITERS}
        delimiter = max(headers, key=lambda one: headers[one][0])
        if text.count("\n") > MOST_ROWS:  # Counting takes a tenth of the time that reading does.
            require_few_rows(sum(any(row) for _, row in _records(name, text, delimiter)) - _HEADER_WITHIN, name)
        cells = _below_header(name, _records(name, text, delimiter), headers[delimiter][1], "line")
    finally:
        csv.field_size_limit(usual)
    return Sheet(name, cells, "line", delimiter, padded=True)


def _workbook(path: Path, names: set[str], sheet: str | None) -> Sheet:
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:

        def rows(title: str, most: int) -> Iterator[Numbered]:
            return enumerate(book.get_sheet_by_name(title).to_python(skip_empty_area=False, nrows=most), start=1)

        if sheet is not None:
            require_known("sheet", sheet, book.sheet_names, f" in {path.name}")
        titles = book.sheet_names if sheet is None else [sheet]
        headers = {title: _header(rows(title, _HEADER_WITHIN), names) for title in titles}
        best = max(headers, key=lambda title: headers[title][0])
        alike = [title for title, ((found, _), _) in headers.items() if 0 < found == headers[best][0][0]]
        if len(alike) > 1:
            raise InputError(f"Several sheets of {path.name} have these columns: {', '.join(alike)}. Give a --sheet.")
        cells = _below_header(path.name, rows(best, MOST_ROWS + 2 * _HEADER_WITHIN), headers[best][1], "row")
    workbooks.restore_early_dates(path, best, cells, names)
    return Sheet(path.name, cells, padded=True)


def _json_lines(name: str, text: str) -> Sheet:
    records = {}
    for number, line in enumerate(io.StringIO(text), start=1):
        if line.strip():
            with suppress(ValueError):
                records[number] = json.loads(line)
            if not isinstance(records.get(number), dict):
                raise InputError(
                    f"{name}, line {number}: this is not a JSON object. Write one whole object on each line, as "
                    "pandas does with to_json(orient='records', lines=True)."
                )
            require_few_rows(len(records), name)
    if not records:
        raise InputError(f"{name} is empty. Give a line for each example.")
    return Sheet(name, pd.DataFrame(list(records.values()), index=list(records), dtype=object), "line")
