"""Numbers and dates as people write them. One way of writing must fit a whole column, and a doubt is an error."""

import calendar
import math
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from numbers import Number

import numpy as np
from dateutil import parser

from worldprobe.worlds.table.sheet import Sheet, as_text

DECIMALS = (".", ",")
DATE_ORDERS = ("dmy", "mdy")
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?", "-", "\u2013", "\u2014"}
_SYMBOLS = re.compile(r"\s*[%°$€£¥]\s*")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:[1-9]\d{{0,2}}(?:[\s'\u2019{other}]\d{{2,3}})*[\s'\u2019{other}]\d{{3}}|\d+|(?=[{mark}]\d))"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in (DECIMALS, DECIMALS[::-1])
}
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[-./] ?(\d{1,2})[-./] ?(\d{4})(\D.*)?")
_YEAR = re.compile(r"(?<![\d+])\d{4}(?!\d)|^\d{8}$")

Parse = Callable[[str], float | None]


def is_missing(text: str) -> bool:
    return text.casefold() in _MISSING


def number_of(text: str, decimal: str) -> float | None:
    plain = _SYMBOLS.sub("", text).replace("\N{MINUS SIGN}", "-")
    if plain.startswith("(") and plain.endswith(")"):  # An accountant's minus.
        plain = "-" + plain[1:-1]
    if not _NUMBERS[decimal].fullmatch(plain):
        return None
    value = float(re.sub(rf"[^\deE+{decimal}-]", "", plain).replace(",", "."))
    return value if math.isfinite(value) else None


def year_of(text: str, order: str) -> float | None:
    """A date as a year with its fraction."""
    if parts := _DAY_AND_MONTH.fullmatch(text):
        day, month = (parts[1], parts[2]) if order == "dmy" else (parts[2], parts[1])
        if int(month) > 12:  # dateutil would swap them, in this cell alone.
            return None
        text = f"{parts[3]}-{int(month):02}-{int(day):02}{parts[4] or ''}"
    if not _YEAR.search(text):
        return None
    try:
        iso = re.fullmatch(r"\d{8}|\d{4}(-\d\d){0,2}", text)  # The general parser takes 0079 for 1979.
        moment = parser.isoparse(text) if iso else parser.parse(text, default=datetime(1, 1, 1))
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return None
    return moment.year + (moment - datetime(moment.year, 1, 1)) / timedelta(365 + calendar.isleap(moment.year))


def date_text(year: float) -> str:
    """The day of a year with its fraction, or the year alone if it is outside the calendar."""
    whole = math.floor(year)
    if not datetime.min.year <= whole < datetime.max.year:
        return str(whole)
    days = (year - whole) * (365 + calendar.isleap(whole)) + 1e-6
    return (datetime(whole, 1, 1) + timedelta(days)).date().isoformat()


def _read(sheet: Sheet, column: str, texts: list[str], ways: Mapping[str, Parse], what: str) -> dict[str, np.ndarray]:
    """The column's values (rows,), NaN where missing, under each of the `ways` that fits all of it."""
    readings = {}
    for way, parse in ways.items():
        once = cache(parse)
        readings[way] = [math.nan if is_missing(text) else once(text) for text in texts]
    if fitting := {way: np.array(values) for way, values in readings.items() if None not in values}:
        return fitting
    position = min(readings.values(), key=lambda values: values.count(None)).index(None)
    raise sheet.fault(
        column,
        position,
        f"which is not {what} written like the others. Correct or empty it, or give {column}:class for classes.",
    )


def _disagreement(readings: Mapping[str, np.ndarray]) -> int | None:
    one, *others = map(np.nan_to_num, readings.values())
    return next((int(position) for other in others for position in np.flatnonzero(one != other)), None)


def read_numbers(sheet: Sheet, column: str, decimal: str | None) -> np.ndarray:
    """(rows,), NaN where missing."""
    cells = sheet.values(column)
    # A cell that the file holds as a number has no decimal mark to be in doubt about.
    typed = np.array([isinstance(cell, Number) and not isinstance(cell, bool) for cell in cells])
    texts = ["" if known else as_text(cell) for cell, known in zip(cells, typed, strict=True)]
    ways: dict[str, Parse] = {mark: partial(number_of, decimal=mark) for mark in ([decimal] if decimal else DECIMALS)}
    readings = _read(sheet, column, texts, ways, "a number")
    if (position := _disagreement(readings)) is not None:
        # Programs write 1.234 for a fraction. Then they write the point in every row, and no semicolons.
        written_by_a_program = sheet.delimiter != ";" and all("." in text for text in texts if not is_missing(text))
        if not written_by_a_program:
            one, other = (f"{values[position]:g}" for values in readings.values())
            raise sheet.fault(column, position, f"which may be {one} or {other}. Give --decimal . or --decimal ,")
    values = next(iter(readings.values()))
    values[typed] = [cell for cell, known in zip(cells, typed, strict=True) if known]
    if np.isinf(values).any():
        raise sheet.fault(column, int(np.isinf(values).argmax()), "which is not finite. Correct or empty it.")
    return values


def read_dates(sheet: Sheet, column: str, order: str | None) -> np.ndarray:
    """Years with their fractions (rows,), NaN where missing."""
    ways: dict[str, Parse] = {one: partial(year_of, order=one) for one in ([order] if order else DATE_ORDERS)}
    readings = _read(sheet, column, sheet.texts(column), ways, "a date with a year of four digits,")
    if (position := _disagreement(readings)) is not None:
        one, other = (date_text(values[position]) for values in readings.values())
        raise sheet.fault(column, position, f"which may be {one} or {other}. Give --date-order dmy or mdy.")
    return next(iter(readings.values()))
