"""The one error that users are expected to meet, and the checks of arguments that every command makes."""

import math
import os
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Real
from typing import Any

_MOST_LISTED = 30
_SEEDS = 2**31


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the fix."""


def did_you_mean(given: object, known: Iterable[str]) -> str:
    """A sentence to append, with its leading space, or nothing if no name is near."""
    names = {name.casefold(): name for name in known}
    return "".join(f" Did you mean {names[near]}?" for near in get_close_matches(str(given).casefold(), names, n=1))


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def require_known(kind: str, given: object, known: Iterable[str], where: str = "") -> None:
    names = list(known)
    if given not in names:
        listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
        raise InputError(f"There is no {kind} {given!r}{where}.{did_you_mean(given, names)} Choose from: {listed}.")


def checked_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        bounds = f", {least} or more" if most == math.inf else f" from {least} to {most}"
        raise InputError(f"{name} is {value!r}. Give a whole number{bounds}.")
    return int(value)


def checked_amount(name: str, value: Any, may_be_zero: bool = False) -> float:
    amount = float(value) if isinstance(value, Real) else math.nan
    if not (0 < amount < math.inf or (may_be_zero and amount == 0)):
        raise InputError(f"{name} is {value!r}. Give a number{', 0 or more' if may_be_zero else ' above 0'}.")
    return amount


def checked_seed(seed: Any) -> int:
    return checked_count("The seed", seed, 0, _SEEDS - 1)


def as_list(given: Any) -> list[Any]:
    """For an argument that takes one value or several."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | os.PathLike) else [given]
