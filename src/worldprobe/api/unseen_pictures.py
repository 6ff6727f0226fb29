"""Pictures that a user gives to a model that could see them, in a place where it would not."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import pandas as pd

from worldprobe.core.subject import Subject
from worldprobe.errors import InputError
from worldprobe.subjects.language.model import sees_pictures
from worldprobe.subjects.language.subject import LanguageSubject

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_CELLS_SEEN = 8


def _is_picture(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return bool(cell) and _is_picture(cell[0])
    if isinstance(cell, str | os.PathLike):
        return os.fspath(cell).lower().endswith(_SUFFIXES)
    is_array = getattr(cell, "ndim", 0) >= 2 and str(cell.dtype).endswith("uint8")
    return is_array or hasattr(cell, "getpalette")


def _are_pictures(cells: Any) -> bool:
    first = list(islice(cells, _CELLS_SEEN)) if isinstance(cells, Iterable) else []
    return bool(first) and all(map(_is_picture, first))


def _picture_columns(table: Any) -> list[Any]:
    names = table.keys() if isinstance(table, Mapping | pd.DataFrame) else getattr(table, "column_names", ())
    return [name for name in names if _are_pictures(table[name])]


def require_no_unseen_pictures(subject: Subject, inputs: Any, table: Any = None) -> None:
    """A vision-language model on plain texts would be judged blind, or on the names of the pictures' files.

    The `inputs` are what it is to read, and `table` is what those were made from.
    """
    if not isinstance(subject, LanguageSubject):
        return
    are_given = _are_pictures(inputs)
    columns = _picture_columns(table)
    if not (are_given or columns) or not sees_pictures(subject.lm):
        return
    if are_given:
        raise InputError(
            f"{subject.name} is given pictures in the place of its texts. It sees them only beside a question: give "
            '`examine` {"images": images, "text": "What is this?"}.'
        )
    raise InputError(
        f"The column {columns[0]} holds pictures, which {subject.name} would not see. To show them, give `examine` a "
        "table in which that column is named images. To study the texts alone, drop it."
    )
