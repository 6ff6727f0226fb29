"""Numbers as people write them. One way of writing must fit a whole column, and a doubt is an error."""

import math
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from numbers import Number

import numpy as np

from worldprobe.tables.inputs.sheet import Sheet, as_text

DECIMALS = (".", ",")
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?", "-", "\u2013", "\u2014"}
_CURRENCY = re.compile(r"[$€£¥]")
# Between digits a symbol separates them, as in 10°30.
_SYMBOLS = re.compile(r"^([(+-]*)\s*[%$€£¥]\s*|\s*[%°$€£¥]\s*(\)?)$")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:[1-9]\d{{0,2}}(?:[\s'\u2019{other}]\d{{2,3}})*[\s'\u2019{other}]\d{{3}}|\d+|(?=[{mark}]\d))"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in (DECIMALS, DECIMALS[::-1])
}

Parse = Callable[[str], float | None]


def is_missing(text: str) -> bool:
    return text.casefold() in _MISSING


def number_of(text: str, decimal: str) -> float | None:
    plain = _SYMBOLS.sub(r"\1\2", text.replace("\N{MINUS SIGN}", "-"))
    if plain.startswith("(") and plain.endswith(")"):  # An accountant's minus.
        plain = "-" + plain[1:-1]
    if not _NUMBERS[decimal].fullmatch(plain):
        return None
    value = float(re.sub(rf"[^\deE+{decimal}-]", "", plain).replace(",", "."))
    return value if math.isfinite(value) else None


def read_each_way(
    sheet: Sheet, column: str, texts: list[str], ways: Mapping[str, Parse], problem: str
) -> dict[str, np.ndarray]:
    """The column's values (rows,), NaN where missing, under each of the `ways` that fits all of it."""
    readings = {}
    for way, parse in ways.items():
        once = cache(parse)
        readings[way] = [math.nan if is_missing(text) else once(text) for text in texts]
    if fitting := {way: np.array(values) for way, values in readings.items() if None not in values}:
        return fitting
    position = min(readings.values(), key=lambda values: values.count(None)).index(None)
    raise sheet.fault(column, position, problem)


def disagreement(readings: Mapping[str, np.ndarray]) -> int | None:
    """The first row that two ways read differently."""
    one, *others = map(np.nan_to_num, readings.values())
    return next((int(position) for other in others for position in np.flatnonzero(one != other)), None)


def read_numbers(sheet: Sheet, column: str, decimal: str | None) -> np.ndarray:
    """Returns the column's numbers, (rows,), with NaN where a cell is missing."""
    cells = sheet.values(column)
    # A cell that the file holds as a number has no decimal mark to be in doubt about.
    typed = np.array([isinstance(cell, Number) and not isinstance(cell, bool) for cell in cells])
    texts = ["" if known else as_text(cell) for cell, known in zip(cells, typed, strict=True)]
    ways: dict[str, Parse] = {mark: partial(number_of, decimal=mark) for mark in ([decimal] if decimal else DECIMALS)}
    problem = f"which is not a number written like the others. Correct or empty it, or give {column}:class for classes."
    readings = read_each_way(sheet, column, texts, ways, problem)
    if (position := disagreement(readings)) is not None:
        # Programs write 1.234 for a fraction. Then they write the point in every row, and no semicolons.
        written_by_a_program = sheet.delimiter != ";" and all("." in text for text in texts if not is_missing(text))
        if not written_by_a_program:
            one, other = (f"{values[position]:g}" for values in readings.values())
            raise sheet.fault(column, position, f"which may be {one} or {other}. Give --decimal='.' or --decimal=','.")
    values = next(iter(readings.values()))
    values[typed] = [cell for cell, known in zip(cells, typed, strict=True) if known]
    if np.isinf(values).any():
        raise sheet.fault(column, int(np.isinf(values).argmax()), "which is not finite. Correct or empty it.")
    _require_one_unit(sheet, column, texts, values)
    return values


def _require_one_unit(sheet: Sheet, column: str, texts: list[str], values: np.ndarray) -> None:
    """A symbol can be dropped only if it does not set some cells apart from the rest."""
    currencies = {position: found[0] for position, text in enumerate(texts) if (found := _CURRENCY.search(text))}
    first = next(iter(currencies.values()), None)
    for position, currency in currencies.items():
        if currency != first:
            raise sheet.fault(column, position, f"but an earlier cell is in {first}. Convert them to one currency.")
    percent = np.array(["%" in text for text in texts])
    bare = ~percent & (np.nan_to_num(values) != 0)
    if percent.any() and bare.any() and (np.abs(values[bare]) < 1).all():
        position = int(bare.argmax())
        either = f"{values[position]:g}% or {100 * values[position]:g}%"
        raise sheet.fault(column, position, f"which may be {either}. Write % in every cell or in none.")
