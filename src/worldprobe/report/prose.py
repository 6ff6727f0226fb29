"""Verdicts in plain words."""

from collections.abc import Mapping, Sequence
from typing import Any

from worldprobe.report.cards import VERDICTS

_UNANIMOUS = {
    "supported": "All {} claims are supported.",
    "not supported": "None of the {} claims is supported.",
    "inconclusive": "All {} claims are inconclusive.",
    "not run": "None of the {} claims was tested.",
}


def by_verdict(verdicts: Mapping[str, Mapping[str, Any]]) -> dict[str, list[str]]:
    return {verdict: [name for name in verdicts if verdicts[name]["verdict"] == verdict] for verdict in VERDICTS}


def sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]


def listed(parts: Sequence[str], conjunction: str) -> str:
    if len(parts) < 3:
        return f" {conjunction} ".join(parts)
    return f"{', '.join(parts[:-1])}, {conjunction} {parts[-1]}"


def tally(claims: dict[str, list[str]]) -> str:
    total = sum(map(len, claims.values()))
    counts = [(len(names), verdict) for verdict, names in claims.items() if names]
    if total == 1:
        return f"The one claim is {counts[0][1]}."
    if len(counts) == 1:
        return _UNANIMOUS[counts[0][1]].format(total)
    parts = []
    for count, verdict in counts:
        singular, plural = ("was", "were") if verdict == "not run" else ("is", "are")
        parts.append(f"{count} {singular if count == 1 else plural} {verdict}")
    return f"Of {total} claims, {listed(parts, 'and')}."
