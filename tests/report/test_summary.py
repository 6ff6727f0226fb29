from itertools import product

import pytest

from tests.report.changes import only, with_verdicts
from worldprobe.report.spatial.summary import spatial_summary
from worldprobe.report.summary import summary_text

YES, NO, OPEN, SKIPPED = "supported", "not supported", "inconclusive", "not run"


@pytest.mark.parametrize(
    ("verdicts", "opening"),
    [
        ([YES] * 7, "passes every test here for a linear model of space. All 7 claims are supported."),
        ([NO] * 7, "no evidence that the model holds a linear model of space. None of the 7 claims is supported."),
        ([OPEN] * 7, "does not settle whether the model holds a linear model of space. All 7 claims are inconclusive."),
        ([SKIPPED] * 7, "None of the 7 claims was tested."),
        ([YES, YES] + [NO] * 5, "passes only tests that need no model of space. Of 7 claims, 2 are supported and 5"),
        ([YES] + [SKIPPED] * 6, "the others are still open. Of 7 claims, 1 is supported and 6 were not run."),
        ([YES] * 5 + [SKIPPED, YES], "the rest is still open. Of 7 claims, 6 are supported and 1 was not run."),
        ([YES] * 4 + [NO, SKIPPED, OPEN], "but not the whole. Of 7 claims, 4 are supported, 1 is not supported, 1 is"),
    ],
)
def test_the_opening_follows_the_verdicts(run, verdicts, opening):
    assert opening in spatial_summary(with_verdicts(run, verdicts))[0]


def test_a_claim_is_asserted_only_when_it_is_supported(run):
    run = only(run, "erase")
    verbs = {YES: "shows", NO: "too little sign", OPEN: "cannot tell", SKIPPED: "did not test"}
    for rest, bound in product(verbs, repeat=2):
        if rest != bound:
            findings = spatial_summary(with_verdicts(run, [rest] * 4 + [bound] + [rest] * 2))[1]
            (sentence,) = (one for one in findings.split(". ") if "which object is on which side" in one)
            assert verbs[bound] in sentence


def test_the_summary_quotes_the_measurements(run):
    changed = only(run, *run.record["experiments"])
    tuned = changed.measurements.eval("experiment == 'steer100' and variant == 'tuned' and condition == 'model'")
    changed.measurements.loc[tuned, "value"] = 0.87
    assert "in 87% of cases" in spatial_summary(changed)[-1]
    assert "steering" not in summary_text(only(run, "decode"))


def test_the_terminal_text_wraps_all_but_commands(run):
    run = only(run, "decode")
    text, verdicts = summary_text(run), run.record["verdicts"]
    commands = {verdict["command"] for verdict in verdicts.values() if "command" in verdict}
    assert {line.strip() for line in text.splitlines() if len(line) > 100} == commands
    for name, verdict in verdicts.items():
        assert f"{name}: {verdict['verdict'].upper()}. {verdict['claim']} {verdict['sentence']}" in " ".join(
            text.split()
        )
