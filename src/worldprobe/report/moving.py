"""The answer to "Does it move with the world?", from the claims about dynamics."""

from collections.abc import Mapping

from worldprobe.report.blocks import Answer
from worldprobe.report.cards import Card
from worldprobe.report.metrics import in_words

MOVES = "Does it move with the world?"
KINDS = ("persistent", "coherent", "lawful", "guides")
_SAID = {
    "persistent": "A few steps after an edit, the outputs show {own} of it, against {other} for {control}.",
    "coherent": "Histories that end with the same truth go on alike with a score of {own}, where {needed} is needed.",
    "guides": "Putting it back into another episode's state restores {own} of the return, and {control} {other}.",
    "lawful": "{routes}, its reading follows {own} of the world's movement.",
}
_METRICS = {
    "persistent": "share_carried",
    "coherent": "coherence",
    "guides": "share_restored",
    "lawful": "rule_followed",
}
_FAILURES = {
    "lawful": "No: it breaks the world's rule",
    "coherent": "No: the truth given does not decide how it goes on",
    "guides": "No sign that it guides behaviour",
    "persistent": "It is not carried from step to step",
}


def _headline(verdicts: Mapping[str, str]) -> tuple[str, str]:
    """Returns a verdict for the answer's colour, and its words, from the verdicts of the tests that were run."""
    passed, failed = (
        [kind for kind in _FAILURES if verdicts.get(kind) == one] for one in ("supported", "not supported")
    )
    # A wrong map passes every test on recorded routes, so those alone earn no plain yes.
    scope = "" if "lawful" in passed else " on the recorded routes"
    if "lawful" in failed or (failed and not passed):
        return "not supported", _FAILURES[failed[0]]
    if failed == ["persistent"] and "inconclusive" not in verdicts.values():
        return "supported", f"Yes{scope}, but it is not carried from step to step"
    if failed:
        return "inconclusive", "By some tests, but not by all"
    if not passed:
        return "inconclusive", "Not settled"
    if len(passed) < len(verdicts):
        return "inconclusive", f"By {'one test' if len(passed) == 1 else 'some tests'}, and the rest is not settled"
    return "supported", "Yes, it guides behaviour" if "guides" in passed else f"Yes{scope}"


def _said(kind: str, card: Card) -> str:
    if len(card.numbers) < 2 or card.numbers[0].metric != _METRICS[kind]:
        return f"{card.sentence.partition('. ')[0].rstrip('.')}."
    own, other = (in_words(card.numbers[0].metric, number.value) for number in card.numbers[:2])
    is_imagined = any(row.get("variant") == "imagined" for row in card.measurements)
    routes = "In what it imagines" if is_imagined else "On routes that its data seldom takes"
    lead = card.leads[0]
    said = _SAID[kind].format(own=own, other=other, control=lead.name, needed=lead.threshold_text, routes=routes)
    return f"{said} But {card.obstacle}." if card.obstacle else said


def moves(target: str, cards: Mapping[str, Card]) -> Answer:
    """Answers the question for one target. `cards` are its claims by kind, with at least one of the `KINDS`."""
    own = {kind: cards[kind] for kind in KINDS if kind in cards}
    tested = {kind: card for kind, card in own.items() if card.verdict != "not run"}
    if not tested:
        # `coherent` asks for the least, so what it lacks is what stands in the way.
        lacking = own.get("coherent", next(iter(own.values())))
        reasons = "This run has judged no test of how the state changes from step to step."
        return Answer(target, "not run", "Not tested", reasons, lacking.name)
    verdict, headline = _headline({kind: card.verdict for kind, card in tested.items()})
    # What has failed comes first, in the order in which a failure gives the headline.
    kinds = sorted(
        (kind for kind in _FAILURES if kind in tested), key=lambda kind: own[kind].verdict != "not supported"
    )
    reasons = " ".join(_said(kind, tested[kind]) for kind in kinds)
    return Answer(target, verdict, headline, reasons, tested[kinds[0]].name)
