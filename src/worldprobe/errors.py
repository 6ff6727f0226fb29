"""The one error that users are expected to meet, and the checks of arguments that every command makes."""

import math
import os
import re
from collections.abc import Iterable
from contextvars import ContextVar
from difflib import get_close_matches
from numbers import Real
from typing import Any

_MOST_LISTED = 30
_SEEDS = 2**31
_LARGEST_INTEGER = 2**64 - 1
_LONGEST_NAME = 200


# A message names an option as --flag or --flag=value. Text in quotes is the user's own, and matches only to be kept.
_OPTION = re.compile(
    r"""(?<![\w=])'[^']*'(?!\w)|(?<![^\s(])--(?P<flag>[a-z]+(-[a-z]+)*)(=(?P<value>'[^']*'|\S*[^\s.,;]))?(?![\w=-])"""
)
_SWITCHES = {"no-controls": "controls=False", "trust-remote-code": "trust_remote_code=True"}
_FLAGS_OF_DASK = ("nthreads", "memory-limit")

on_command_line: ContextVar[bool] = ContextVar("on_command_line", default=False)


def with_options(message: str) -> str:
    """The message with its options as the caller writes them: flags on the command line, and keywords in Python."""

    def keyword(match: re.Match[str]) -> str:
        flag = match["flag"]
        value = match["value"]
        if flag is None or flag in _FLAGS_OF_DASK:
            return match[0]
        name = flag.replace("-", "_")
        if value is None:
            return _SWITCHES.get(flag, f"`{name}`")
        return f"{name}={value}" if re.fullmatch(r"[\d.]+|'.*'", value) else f"{name}={value!r}"

    return message if on_command_line.get() else _OPTION.sub(keyword, message)


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the fix.

    Examples:
        >>> try:
        ...     wp.fit_ridge(X, Y[:10])
        ... except wp.InputError as error:
        ...     message = str(error)
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(with_options(part) if isinstance(part, str) else part for part in args))


def did_you_mean(given: object, known: Iterable[str]) -> str:
    """A sentence to append, with its leading space, or nothing if no name is near."""
    names = {name.casefold(): name for name in known}
    return "".join(f" Did you mean {names[near]}?" for near in get_close_matches(str(given).casefold(), names, n=1))


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(names: Iterable[str]) -> str:
    """As in "a, b and c"."""
    *earlier, last = names
    return f"{', '.join(earlier)} and {last}" if earlier else last


def require_known(kind: str, given: object, known: Iterable[object], where: str = "") -> None:
    if given not in (known := list(known)):
        names = list(map(str, known))
        shown = ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
        raise InputError(f"There is no {kind} {given!r}{where}.{did_you_mean(given, names)} Choose from: {shown}.")


def checked_count(name: str, value: Any, least: int = 1, most: float = _LARGEST_INTEGER) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        is_too_large = hasattr(value, "__index__") and value > most
        bounds = f" from {least} to {most}" if is_too_large or most < _LARGEST_INTEGER else f", {least} or more"
        # Python refuses to print an integer of thousands of digits.
        shown = "too large" if is_too_large and value > _LARGEST_INTEGER else repr(value)
        raise InputError(f"{name} is {shown}. Give a whole number{bounds}.")
    return int(value)


def checked_name(kind: str, name: Any, longest: int = _LONGEST_NAME) -> str:
    """A name is repeated in every row and sentence that is about its thing."""
    if len(text := str(name)) > longest:
        raise InputError(f"The name of the {kind} {quoted(text)} has {len(text):,} characters. Give at most {longest}.")
    return text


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
