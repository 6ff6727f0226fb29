"""The summary's answer to "Does it move with the world?"."""

import pytest

from worldprobe.report.cards import read_cards
from worldprobe.report.moving import moves

YES, NO, OPEN, UNTESTED = "supported", "not supported", "inconclusive", "not run"


@pytest.mark.parametrize(
    ("verdicts", "colour", "headline"),
    [
        ({"persistent": YES, "coherent": YES, "lawful": YES}, YES, "Yes"),
        ({"persistent": YES, "coherent": YES, "lawful": UNTESTED}, YES, "Yes on the recorded routes"),
        ({"persistent": YES, "coherent": YES, "lawful": NO}, NO, "No: it breaks the world's rule"),
        ({"persistent": NO, "coherent": YES, "lawful": YES}, YES, "Yes, but it is not carried from step to step"),
        ({"persistent": NO, "coherent": YES, "lawful": OPEN}, OPEN, "By some tests, but not by all"),
        ({"persistent": YES, "coherent": NO}, OPEN, "By some tests, but not by all"),
        ({"persistent": YES, "coherent": OPEN}, OPEN, "By one test, and the rest is not settled"),
        ({"coherent": UNTESTED, "guides": YES}, YES, "Yes, it guides behaviour"),
        ({"coherent": UNTESTED, "guides": NO}, NO, "No sign that it guides behaviour"),
        ({"coherent": YES, "guides": YES}, YES, "Yes, it guides behaviour"),
        ({"coherent": YES, "guides": NO}, OPEN, "By some tests, but not by all"),
        ({"persistent": UNTESTED, "coherent": UNTESTED}, UNTESTED, "Not tested"),
    ],
)
def test_the_headline_weighs_every_claim_that_was_tested(verdicts, colour, headline):
    records = {
        kind: {"verdict": verdict, "claim": "", "sentence": f"It is {kind}.", "experiment": kind}
        for kind, verdict in verdicts.items()
    }
    answer = moves("position", {card.name: card for card in read_cards(records)})
    assert (answer.verdict, answer.headline) == (colour, headline)
