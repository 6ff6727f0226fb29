"""The one error that users are expected to meet, and the checks that every command makes."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

_MOST_LISTED = 30
_SEEDS = 2**31


class InputError(ValueError):
    """Something that the user can put right. The message names the cause and the fix."""


def did_you_mean(given: object, known: Iterable[str]) -> str:
    """A sentence to append, with its leading space, or nothing if no name is near."""
    names = {name.casefold(): name for name in known}
    return "".join(f" Did you mean {names[near]}?" for near in get_close_matches(str(given).casefold(), names, n=1))


def require_known(kind: str, given: object, known: Iterable[str], where: str = "") -> None:
    names = list(known)
    if given not in names:
        listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
        raise InputError(f"There is no {kind} {given!r}{where}.{did_you_mean(given, names)} Choose from: {listed}.")


def checked_seed(seed: Any) -> int:
    if not hasattr(seed, "__index__") or not 0 <= seed < _SEEDS:
        raise InputError(f"The seed is {seed!r}. Give a whole number from 0 to {_SEEDS - 1}.")
    return int(seed)
