import pytest

from tests.report.changes import only, with_verdicts
from worldprobe.papers.spatial.figures.summary import spatial_overview
from worldprobe.report.answers import HOLDS, USES, WHERE
from worldprobe.report.summary import summary_text

YES, NO, OPEN, SKIPPED = "supported", "not supported", "inconclusive", "not run"


@pytest.mark.parametrize(
    ("verdicts", "holds", "uses", "tally"),
    [
        ([YES] * 8, "Yes, by every test here", "Yes", "All 8 claims are supported."),
        ([NO] * 8, "No sign of it", "No sign of it", "None of the 8 claims is supported."),
        ([OPEN] * 8, "Not settled", "Not settled", "All 8 claims are inconclusive."),
        ([YES] * 3 + [NO] * 5, "only what the words give away", "No sign of it", "3 are supported and 5"),
        ([YES] * 4 + [NO] * 4, "but not the whole", "No sign of it", "4 are supported and 4"),
        ([YES] * 6 + [SKIPPED] * 2, "the rest is open", "Not tested", "6 are supported and 2 were not run."),
        ([YES] * 5 + [NO, SKIPPED, OPEN], "but not the whole", "Not settled", "1 is not supported, 1 is"),
    ],
)
def test_the_answers_follow_the_verdicts(run, verdicts, holds, uses, tally):
    overview = spatial_overview(with_verdicts(run, verdicts))
    assert holds in overview.answers[HOLDS][0].headline
    assert overview.answers[USES][0].headline == uses
    assert tally in overview.paragraphs[-1]
    assert ("It places objects" in overview.answers[HOLDS][0].reasons) == (verdicts[6] == YES)


@pytest.mark.parametrize(("verdict", "where"), [(YES, "At layer"), (NO, "Nowhere"), (OPEN, "Nowhere")])
def test_a_run_of_scenes_alone_gives_its_figures_and_says_where(run, verdict, where):
    scenes = only(run, "scenes")
    own, baseline = (figure["value"] for figure in scenes.record["verdicts"]["relational"]["figures"][:2])
    answers = spatial_overview(with_verdicts(scenes, [SKIPPED] * 6 + [verdict, SKIPPED])).answers
    reasons = answers[HOLDS][0].reasons.replace("\N{MINUS SIGN}", "-")
    assert f"an R² of {own:z.2f}." in reasons and reasons.endswith(f"gives {baseline:z.2f}.")
    assert [answer.headline.startswith(where) for answer in answers[WHERE]] == [True]


def test_answers_about_scenes_stand_beside_the_baselines(run):
    scenes = only(run, "scenes")
    table = scenes.measurements
    for rows, value in [("probe == 'answers'", 0.62), ("condition == 'one_hop'", 0.89), ("condition == 'guess'", 0.3)]:
        table.loc[table.eval(f"tokens == 'examples' and hops == '2+' and {rows}"), "value"] = value
    said = spatial_overview(scenes).paragraphs[0]
    assert "right 62% of the time. Adding up what was said of each object gives 89%, and guessing 30%." in said


def test_each_figure_stands_with_its_strongest_control(run):
    changed = only(run, "decode", "steer100")
    table = changed.measurements
    for rows, value in [
        ("variant == 'tuned' and condition == 'model'", 0.87),
        ("variant == 'tuned' and condition == 'random'", 0.2),
        ("variant == 'tuned' and condition == 'answer_word'", 0.7),
        ("variant == 'layers' and condition == 'embeddings'", 0.1),
        ("variant == 'layers' and condition == 'untrained'", 0.99),
    ]:
        table.loc[table.eval(rows), "value"] = value
    text = " ".join(summary_text(changed).split())
    assert "in 87% of cases. The strongest control, the answer word's own direction, does so in 70%" in text
    assert "The strongest control, the same network untrained, has 99%" in text
    assert "chosen relation" not in summary_text(only(run, "decode"))


def test_the_terminal_text_wraps_all_but_commands(run):
    run = only(run, "decode")
    text, verdicts = summary_text(run), run.record["verdicts"]
    commands = {verdict["command"] for verdict in verdicts.values() if "command" in verdict}
    assert {line.strip() for line in text.splitlines() if len(line) > 100} == commands
    for name, verdict in verdicts.items():
        assert f"{name}: {verdict['verdict'].upper()}. {verdict['claim']} {verdict['sentence']}" in " ".join(
            text.split()
        )
