"""Pairs of prompts for patching: their tokens, their answers, and which token of one answers to which of the other."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from worldprobe.core.sites import checked_positions
from worldprobe.errors import InputError, quoted
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.patching import Place
from worldprobe.subjects.language.tokens import Encoded, Text, checked_spans, encode, encode_continued, split_answer
from worldprobe.subjects.positions import step_numbers

log = logging.getLogger("worldprobe")

_ALIGN = 'Name what answers to what, as spans={"subject": (clean_spans, corrupt_spans)}, or patch at="last".'


class AnsweredPrompts(NamedTuple):
    """Prompts, and the tokens of the answer that follows each."""

    texts: list[Encoded]
    answers: list[tuple[int, ...]]


def encode_answered(lm: LanguageModel, prompts: Sequence[Text], answers: Any, chat: bool) -> AnsweredPrompts:
    """`answers` is one text for each prompt, one for all, or None."""
    if answers is None:
        return AnsweredPrompts(list(encode(lm, prompts, chat)), [()] * len(prompts))
    joined = encode_continued(lm, prompts, [answers] * len(prompts) if isinstance(answers, str) else answers, chat)
    parts = [split_answer(text, start) for text, start in joined]
    return AnsweredPrompts([text for text, _ in parts], [answer for _, answer in parts])


def align(
    clean: Sequence[Encoded], corrupt: Sequence[Encoded], at: Any, spans: Mapping[str, Any] | None
) -> dict[int | str, list[Place]]:
    """Returns each pair's tokens in each column of the grid, as (position in clean, position in corrupt)."""
    lengths = [(len(one.tokens), len(other.tokens)) for one, other in zip(clean, corrupt, strict=True)]
    columns: dict[int | str, list[Place]] = {}
    if spans is not None:
        if not isinstance(spans, Mapping) or not spans or not all(isinstance(name, str) for name in spans):
            raise InputError('Give spans by name, as {"subject": (clean_spans, corrupt_spans)}.')
        if taken := {"all", "last"} & set(spans):
            raise InputError(f"A span is named {min(taken)!r}, which is a value of `at`. Rename the span.")
        columns |= {name: _by_span(name, given, clean, corrupt) for name, given in spans.items()}
        if at is None:
            return columns
    positions = None if at is None else checked_positions(at)
    if positions == "last":
        return columns | {"last": [[(one - 1, other - 1)] for one, other in lengths]}
    if not isinstance(positions, tuple) or max(positions) >= 0:
        _require_equal(lengths, clean, across_pairs=positions is None)
    if isinstance(positions, str):
        return columns | {"all": [[(at, at) for at in range(length)] for length, _ in lengths]}
    for position in positions or range(min(map(min, lengths))):
        columns[position] = [[(_token(position, one), _token(position, other))] for one, other in lengths]
    return columns


def _token(position: int, length: int) -> int:
    return step_numbers([position], length, "a prompt")[0]


def _require_equal(lengths: Sequence[tuple[int, int]], clean: Sequence[Encoded], across_pairs: bool) -> None:
    for number, (one, other) in enumerate(lengths):
        if one != other:
            raise InputError(
                f"Pair {number}, {quoted(clean[number].text)}, has {one} tokens when clean and {other} when corrupt, "
                f"so their positions do not answer to each other. {_ALIGN}"
            )
    for number, (one, _) in enumerate(lengths if across_pairs else ()):
        if one != lengths[0][0]:
            raise InputError(
                f"Pair 0 has {lengths[0][0]} tokens and pair {number} has {one}, so a position means another thing in "
                f"each. {_ALIGN}"
            )


def _by_span(name: str, given: Any, clean: Sequence[Encoded], corrupt: Sequence[Encoded]) -> list[Place]:
    """Pairs the tokens from the span's end, where a causal model has seen all of it."""
    if not isinstance(given, Sequence) or len(given) != 2:
        raise InputError(f"Give the span {name!r} as two lists of (start, end): (clean_spans, corrupt_spans).")
    sides = []
    for texts, spans in zip((clean, corrupt), map(checked_spans, given), strict=True):
        if len(spans) not in (1, len(texts)):
            raise InputError(f"The span {name!r} has {len(spans)} entries, for {len(texts)} pairs. Give one each.")
        sides.append([text.positions(spans[number % len(spans)]) for number, text in enumerate(texts)])
    pairs = list(zip(*sides, strict=True))
    if unequal := sum(len(one) != len(other) for one, other in pairs):
        log.warning(
            "In %d of %d pairs, the span %r has more tokens in one prompt. Its first ones there are left out.",
            *(unequal, len(pairs), name),
        )
    return [list(zip(one[-len(other) :], other[-len(one) :], strict=True)) for one, other in pairs]
