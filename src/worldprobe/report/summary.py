"""The report in plain words, for a terminal."""

from collections.abc import Sequence
from textwrap import fill

from worldprobe.report.blocks import Answer
from worldprobe.report.cards import Card, chance_of_error, read_cards
from worldprobe.report.figures import figures_of
from worldprobe.report.prose import sentence_case
from worldprobe.store.folder import Run

_WIDTH = 100
_MANY_CLAIMS = 12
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


def _answers_text(question: str, answers: Sequence[Answer]) -> str:
    lines = (f"{sentence_case(one.target)}: {one.headline}. {one.reasons}" for one in answers)
    return "\n".join([question, *(_wrapped(line, _INDENT, _INDENT) for line in lines)])


def summary_text(run: Run) -> str:
    cards = read_cards(run.record["verdicts"])
    claims = "\n".join(map(_claim_text, cards))
    caution = _wrapped(chance_of_error(cards)) if len(cards) >= _MANY_CLAIMS else ""
    overview = figures_of(run).overview(run)
    answers = [_answers_text(question, own) for question, own in overview.answers.items()]
    paragraphs = [_wrapped(overview.terms), *answers, *map(_wrapped, overview.paragraphs), claims, caution]
    return "\n\n".join(filter(None, paragraphs))
