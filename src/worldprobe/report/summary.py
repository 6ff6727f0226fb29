"""The report in plain words, for a terminal."""

from textwrap import fill

from worldprobe.report.cards import Card, read_cards
from worldprobe.report.figures import figures_of
from worldprobe.store.folder import Run

_WIDTH = 100
_INDENT = "    "


def _wrapped(text: str, first: str = "", rest: str = "") -> str:
    return fill(
        text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )


def _claim_text(claim: Card) -> str:
    lines = [
        _wrapped(f"{claim.name}: {claim.verdict.upper()}. {claim.statement}", rest=_INDENT),
        _wrapped(claim.sentence, _INDENT, _INDENT),
    ]
    # A command stays on one line, so that it can be pasted.
    return "\n".join(lines + ([_INDENT + claim.command] if claim.command else []))


def summary_text(run: Run) -> str:
    claims = "\n".join(map(_claim_text, read_cards(run.record["verdicts"])))
    return "\n\n".join([*map(_wrapped, figures_of(run).summary(run)), claims]).rstrip()
