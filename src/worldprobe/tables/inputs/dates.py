"""Dates as people write them, as years with their fractions.

Years are numbered as in ISO 8601 and astronomy, so that their differences are right: 1 BC is 0, and 480 BC is -479.
Python's calendar starts at the year 1, and dateutil drops a year's sign and takes 0079 for 1979. So the year is read
here, and they get a stand-in for it that has the same calendar.
"""

import calendar
import math
import re
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np
from dateutil import parser

from worldprobe.tables.inputs.quantities import Parse, disagreement, read_each_way
from worldprobe.tables.inputs.sheet import Sheet

DATE_ORDERS = ("dmy", "mdy")
_CYCLE_YEARS = 400
_NAMES = parser.parserinfo()
_DASHES = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{NON-BREAKING HYPHEN}", "---")
_NO_DATE = re.compile(r"0000-00-00([T ]00:00:00Z?)?")  # MySQL writes this for a missing date.
_ERA = re.compile(r"(?<![a-z])(?:(?P<before>b\.? ?c(?:\.? ?e)?)|a\.? ?d|c\.? ?e)(?![a-z])\.?", re.IGNORECASE)
_ERA_YEAR = r"(?<!\d)(?:\d{1,3}(?:,\d{3})+|\d{1,10})(?!\d)"

_PART = r"\d{1,2}|[Xx?]{2}"
_TIME = r"(?P<time>T\d.*|,? +\d{1,2}(?::\d\d| ?[AaPp][Mm]).*)?"
_YEAR_FIRST = [
    re.compile(r"(?P<year>\d{3,4}|[+-]\d{1,11})"),
    re.compile(rf"(?P<year>\d{{4}}|[+-]\d{{4,11}})[-/](?P<month>{_PART})"),
    re.compile(rf"(?P<year>\d{{3,4}}|[+-]\d{{3,11}})[-./ ] ?(?P<month>{_PART})[-./ ] ?(?P<day>{_PART})[.Z]?{_TIME}"),
    re.compile(rf"(?P<year>\d{{4}})(?P<month>\d\d)(?P<day>\d\d){_TIME}"),
]
_MONTH_AND_YEAR = re.compile(r"(?P<month>\d{1,2})[-/](?P<year>\d{4})")
_YEAR_LAST = {
    order: re.compile(rf"(?P<{first}>{_PART})[-./ ] ?(?P<{second}>{_PART})[-./ ] ?(?P<year>\d{{4}}){_TIME}")
    for order, first, second in [("dmy", "day", "month"), ("mdy", "month", "day")]
}
# Neither a part of a time, nor a time zone's offset, nor a number with a sign.
_YEAR_AMONG_WORDS = re.compile(r"(?<![\d+:])(?<!^-)(?<!\s-)(?<!\d\.)\d{3,4}(?![\d:])")


def _stand_in(year: int) -> int:
    return 2000 + year % _CYCLE_YEARS


def _fractional_year(moment: datetime, year: int) -> float:
    """`moment` is in the stand-in for `year`, unless its time zone takes it over a new year."""
    if moment.tzinfo:
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    fraction = (moment - datetime(moment.year, 1, 1)) / timedelta(365 + calendar.isleap(moment.year))
    return year + (moment.year - _stand_in(year)) + fraction


def _parse(text: str, year: int, last: bool) -> datetime:
    """What `text` leaves out is taken from the year's first moment, or its `last` second."""
    default = datetime(_stand_in(year), 12, 31, 23, 59, 59) if last else datetime(_stand_in(year), 1, 1)
    # dateutil would take UTC+3 for three hours behind, as POSIX does.
    return parser.parse(re.sub(r"(UTC|GMT)(?=[+-]\d)", "", text), default=default)


def _from_digits(parts: dict[str, str], last: bool) -> float | None:
    year = int(parts["year"])
    month, day = (int(parts[name]) if parts.get(name, "").isdigit() else 0 for name in ("month", "day"))
    if day and not month:
        return None
    month = month or (12 if last else 1)
    day = day or (calendar.monthrange(_stand_in(year), month)[1] if last else 1)
    moment = datetime(_stand_in(year), month, day)
    if parts.get("time") or last:
        moment = _parse(f"{moment.date()}{parts.get('time', '')}", year, last)
    return _fractional_year(moment, year)


def _names_a_month(text: str) -> bool:
    return any(map(_NAMES.month, re.findall(r"[A-Za-z]+", text)))


def _from_words(text: str, last: bool) -> float | None:
    found = _YEAR_AMONG_WORDS.search(text)
    if not found or not _names_a_month(text):
        return None
    year = int(found[0])
    moment = _parse(f"{text[: found.start()]}{_stand_in(year)}{text[found.end() :]}", year, last)
    return _fractional_year(moment, year) if moment.year == _stand_in(year) else None


def _without_era(text: str, order: str, last: bool) -> float | None:
    weekday = re.match(r"([A-Za-z]+)[.,]? (?=\d+\W+\d+\W+\d)", text)
    if weekday and _NAMES.weekday(weekday[1]) is not None:
        text = text[weekday.end() :]
    for pattern in (*_YEAR_FIRST, _MONTH_AND_YEAR, _YEAR_LAST[order]):
        if found := pattern.fullmatch(text):
            return _from_digits({name: part for name, part in found.groupdict().items() if part}, last)
    return _from_words(text, last)


def _with_era(text: str, era: re.Match[str], order: str, last: bool) -> float | None:
    before = text[: era.start()].strip()
    after = text[era.end() :].strip()
    rest = f"{before} {after}".strip()
    if re.match(r"\d{3,4}-\d\d-\d\d", rest):  # PostgreSQL writes 0044-03-15 BC.
        found = re.match(r"\d+", rest)
    else:
        found = re.search(rf"{_ERA_YEAR}$", rest)
        lead = rest[: found.start()] if found else ""
        # Otherwise the range 12-11 BC would be December of 11 BC.
        if lead and not (_names_a_month(lead) or re.fullmatch(r"(\d{1,2}[./] ?){2}", lead)):
            return None
    if not found or not (counted := int(found[0].replace(",", ""))):
        return None
    year = 1 - counted if era["before"] else counted
    value = _without_era(f"{rest[: found.start()]}{_stand_in(year)}{rest[found.end() :]}", order, last)
    return None if value is None else year + (value - _stand_in(year))


def has_era(text: str) -> bool:
    return bool(_ERA.search(text))


def year_of(text: str, order: str, last: bool = False) -> float | None:
    """The start of the year, month or day that `text` names, or its `last` second. None if it is no date."""
    text = " ".join(text.translate(_DASHES).split())
    if _NO_DATE.fullmatch(text):
        return math.nan
    try:
        era = _ERA.search(text)
        return _with_era(text, era, order, last) if era else _without_era(text, order, last)
    except (ValueError, OverflowError):
        return None


def date_text(year: float) -> str:
    """The day of a year with its fraction, in ISO 8601, which gives a sign to years outside 0 to 9999."""
    whole = math.floor(year)
    days = (year - whole) * (365 + calendar.isleap(whole)) + 1e-6
    day = datetime(_stand_in(whole), 1, 1) + timedelta(days)
    whole += day.year - _stand_in(whole)
    return f"{whole:04}-{day:%m-%d}" if 0 <= whole <= 9999 else f"{whole:+05}-{day:%m-%d}"


def read_dates(sheet: Sheet, column: str, order: str | None) -> np.ndarray:
    """Years with their fractions (rows,), NaN where missing."""
    ways: dict[str, Parse] = {one: partial(year_of, order=one) for one in ([order] if order else DATE_ORDERS)}
    problem = (
        "which is not a date written like the others. Write one date, with a year of four digits or an era, such as "
        f"1879-03-14, 1879-03, AD 79 or 44 BC; or empty it; or give {column}:class for classes."
    )
    readings = read_each_way(sheet, column, sheet.texts(column), ways, problem)
    if (position := disagreement(readings)) is not None:
        one, other = (date_text(values[position]) for values in readings.values())
        raise sheet.fault(column, position, f"which may be {one} or {other}. Give --date-order=dmy or mdy.")
    return next(iter(readings.values()))
