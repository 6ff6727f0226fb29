"""Latitudes and longitudes as people write them: in decimal degrees, or with minutes, seconds and a hemisphere."""

import math
import re

import numpy as np

from worldprobe.tables.inputs.quantities import DECIMALS, is_missing, number_of, read_numbers
from worldprobe.tables.inputs.sheet import Sheet

_HEMISPHERES = {"latitude": ("n", "s"), "longitude": ("e", "w")}  # The positive one comes first.
_EXAMPLES = {"latitude": "-33.86 or 33°51'36\"S", "longitude": "-70.65 or 70°39'W"}
# Keyboards and word processors put these in place of the proper marks.
_PLAIN_MARKS = str.maketrans(
    dict.fromkeys("\u00ba\u02da\u2070\u1d52*", "°")
    | dict.fromkeys("\u2032\u2019\u2018\u00b4\u02b9\u02bc`", "'")
    | dict.fromkeys("\u2033\u201d\u201c\u02ba", '"')
    | dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-")
)
_HEMISPHERE = r"north|south|east|west|[nsew]"
_FRACTION = r"(?:[.,]\d+)?"
_ANGLE = re.compile(
    rf"""
    (?:(?P<before>{_HEMISPHERE})\.?\ ?)?
    (?P<sign>[+-])?
    (?P<degrees>\d{{1,3}}{_FRACTION})(?!\d) (?:\ ?(?:°|degrees|deg|d|o))?
    (?:
        [ :-]? (?P<minutes>\d{{1,2}}{_FRACTION})(?!\d) (?:\ ?(?:'|(?P<lettered>min|m)))?
        # After the m of 10d30m15s, the s stands for seconds and not for south.
        (?: [ :-]? (?P<seconds>\d{{1,2}}{_FRACTION}) (?:\ ?(?:"|''|(?(lettered)(?:sec|s)|sec)))? )?
    )?
    (?:,?\ ?(?P<after>{_HEMISPHERE})\.?)?
    """,
    re.VERBOSE,
)


def _plain(text: str) -> str:
    return " ".join(text.translate(_PLAIN_MARKS).lower().split())


def _hemisphere(angle: re.Match[str]) -> str:
    return (angle["before"] or angle["after"] or "")[:1]


def axis_of(text: str) -> str | None:
    """Which of latitude and longitude a cell says that it is. With no degree mark, 60 W may be watts."""
    angle = _ANGLE.fullmatch(plain := _plain(text))
    if not angle or "°" not in plain:
        return None
    return next((axis for axis, letters in _HEMISPHERES.items() if _hemisphere(angle) in letters), None)


def degrees_of(text: str, axis: str) -> float | None:
    """North and east are positive. None if `text` is not an angle along `axis`, or may be one of two."""
    angle = _ANGLE.fullmatch(plain := _plain(text))
    if not angle:
        return number_of(text, ".")
    hemisphere = _hemisphere(angle)
    if sum(bool(angle[name]) for name in ("before", "sign", "after")) > 1:
        return None
    if hemisphere and hemisphere not in _HEMISPHERES[axis]:
        return None
    if not hemisphere and "-" in plain[1:]:  # 10-30 may be a range.
        return None
    parts = [angle[name].replace(",", ".") for name in ("degrees", "minutes", "seconds") if angle[name]]
    if any("." in part for part in parts[:-1]) or any(float(part) >= 60 for part in parts[1:]):
        return None
    size = sum(float(part) / 60**place for place, part in enumerate(parts))
    return -size if angle["sign"] == "-" or hemisphere == _HEMISPHERES[axis][1] else size


def read_degrees(sheet: Sheet, column: str, axis: str, decimal: str | None) -> np.ndarray:
    """Returns the column in degrees, (rows,), with NaN where a cell is missing."""
    texts = sheet.texts(column)
    if all(is_missing(text) or any(number_of(text, mark) is not None for mark in DECIMALS) for text in texts):
        return read_numbers(sheet, column, decimal)
    values = [math.nan if is_missing(text) else degrees_of(text, axis) for text in texts]
    if None in values:
        positive, negative = map(str.upper, _HEMISPHERES[axis])
        problem = (
            f"which is no {axis}. Write it as {_EXAMPLES[axis]}, with either a sign or {positive} or {negative}, and "
            "with minutes and seconds below 60. Check the columns' order too."
        )
        raise sheet.fault(column, values.index(None), problem)
    return np.array(values)
