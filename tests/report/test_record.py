"""A card, its evidence, the summary and the methods all say what the record of the verdict says."""

from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import worldprobe as wp
from tests.report.browsing import Report
from tests.tables import holding
from worldprobe.api.described import inputs_and_loss
from worldprobe.core.claims import FailedCheck
from worldprobe.report.cards import read_cards
from worldprobe.report.page import contents_of, methods_of
from worldprobe.store.folder import read_run

STORED = sorted(path.parent for path in (Path(__file__).parents[1] / "stored").glob("*/*/run.json"))
ROWS = 400


def claim(statement, smallest, obstacle=None, presumed=None, **options):
    """Its lead is the probe's R² of about 0.8, under a metric that the report does not know."""

    def evidence(context):
        score = context.model.scan("x").score().labelled(metric="neatness")
        presumes = [wp.Contrast("the bare minimum", score, 0, presumed)] if presumed else []
        contrast = wp.Contrast("the best random shuffle", score, 0, smallest, obstacle=obstacle)
        return wp.Evidence([contrast], "It was set against shuffles", presumes=presumes, random_controls=7)

    return wp.Claim(statement, evidence, **options)


def without_a_stake(context):
    score = context.model.scan("x").score()
    share = wp.Contrast("a random edit", score.labelled(metric="share_lost"), 0, 0.125)
    presumes = [wp.Contrast("the bare minimum", score, 0, 0.25)]
    return wp.Evidence([share], "It was erased", None, "it has no skill", presumes, has_stake=False)


CLAIMS = {
    "x_needed": wp.Claim("It is needed.", without_a_stake),
    "x_tidy": claim("It is tidy.", 0.5, rule=3),
    "x_perfect": claim("It is perfect.", 0.97),
    "x_checked": claim("It is checked.", 0.5, FailedCheck.of("the test is weak", "its power", 0.44, "reach", 0.6)),
    "x_hindered": claim("It is hindered.", 0.5, "the data is odd. Mend it"),
    "x_presuming": claim("It presumes much.", 0.5, presumed=0.98),
    "x_dependent": claim("It depends.", 0.5, requires=["x_perfect"]),
}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    x = np.random.default_rng(0).normal(size=ROWS)
    states = holding(x)
    decodable = {"x_decodable": wp.standard_claims("x")["x_decodable"]}
    study = wp.Study("own", wp.Dataset(None, {"x": x}), claims=decodable | CLAIMS)
    return wp.run(study, states, out=tmp_path_factory.mktemp("runs") / "judged")


@pytest.fixture(scope="module")
def report(judged, browser, tmp_path_factory):
    """The page lies alone in a folder, as when it has been sent by mail."""
    alone = tmp_path_factory.mktemp("mail") / "report.html"
    alone.write_bytes(judged.report.read_bytes())
    report = Report(browser.new_page(viewport={"width": 1280, "height": 800}, offline=True), alone)
    yield report
    report.page.close()
    assert report.faults == []


def first_plot(run, name):
    """Its title, its threshold, and the name and the place of each dot."""
    panels = {panel.name: panel for section in contents_of(run).sections for panel in section.panels}
    plot = panels[f"evidence-{name}"].views[0].figure["plots"][0]
    (line,) = (shape for shape in plot["shapes"] if shape["type"] == "line")
    return plot["title"], line["x0"], [(one["name"], x) for one in plot["traces"] for x in one["x"] if "text" in one]


@pytest.mark.parametrize(
    ("name", "verdict", "title", "threshold", "standing"),
    [
        ("x_tidy", "supported", "The lead in neatness must exceed 0.5", 0.5, "Clears it"),
        ("x_perfect", "not supported", "The lead in neatness must exceed 0.97", 0.97, "Falls short"),
        ("x_checked", "inconclusive", "since the test is weak. This check must reach 60%", 0.6, "Leaves it open"),
        ("x_hindered", "inconclusive", "Inconclusive, since the data is odd. The lead", 0.5, "Set aside"),
        ("x_presuming", "not supported", "Presumed: the lead in neatness must exceed 0.98", 0.98, "Falls short"),
        ("x_dependent", "inconclusive", "its positive control, x_perfect, is not supported", 0.5, "Set aside"),
    ],
)
def test_the_evidence_starts_with_what_decided(judged, name, verdict, title, threshold, standing):
    drawn_title, line, ((drawn_standing, value),) = first_plot(read_run(judged.path), name)
    assert judged.verdicts[name]["verdict"] == verdict
    assert title in drawn_title
    assert (line, drawn_standing) == (threshold, standing)
    assert value == (0.44 if name == "x_checked" else judged.verdicts[name]["effect"])


def test_a_share_of_no_stake_is_given_nowhere(judged, report):
    card = report.page.locator('[id="claim-x_needed"]').text_content()
    assert "must exceed 0.25" in card
    assert "12.5%" not in card
    assert first_plot(read_run(judged.path), "x_needed")[1] == 0.25
    assert "“It is needed” is inconclusive, since it has no skill." in " ".join(str(judged).split())
    assert "needed & inconclusive &  &  &  &  \\\\" in judged.to_latex()
    assert "a lead above 12.5% over a random edit" in judged.methods


@pytest.mark.parametrize("folder", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_no_lead_of_a_stored_run_stands_against_its_verdict(folder):
    cards = [card for card in read_cards(read_run(folder).record["verdicts"]) if card.verdict != "not run"]
    assert cards
    for card in cards:
        assert card.deciding.standing == ("set aside" if card.obstacle else card.verdict)
        assert ("too few to judge" in card.sentence) <= bool(card.obstacle)


def test_only_a_verdict_of_an_earlier_release_is_read_by_its_sentence(judged):
    rows = "Rows with extreme targets (row 3) were left out"
    today = judged.verdicts["x_tidy"] | {"sentence": f"It beats the best of 9 random shuffles. {rows}."}
    earlier = {name: value for name, value in today.items() if name not in ("left_out", "random_controls")}
    found = [(card.leads[0].name, card.left_out) for card in read_cards({"today": today, "earlier": earlier})]
    assert found == [("the best of 7 random shuffles", None), ("the best of 9 random shuffles", rows)]


def test_the_methods_give_each_claims_rule_and_what_overruled_it(judged):
    for words in (
        "The claim “tidy” says: It is tidy. By version 3 of its rule it needed a lead above 0.5 over the best of 7 "
        "random shuffles, in neatness. It was supported.",
        "It was inconclusive, since the test is weak.",
        "presumed a lead above 0.98 over the bare minimum, in neatness. It was not supported, for want of what it",
        "It was inconclusive, since the data is odd. The",
    ):
        assert words in judged.methods


def test_the_methods_give_the_inputs_the_loss_and_the_edits(examined_run):
    methods = methods_of(read_run(examined_run))
    for words in ("array of int64 with shape", "the function `loss`", "erased from the activations", "its donor"):
        assert words in methods
    assert "presumed “decodable”" in methods


@pytest.mark.parametrize(("experiments", "is_told"), [(["paper", "history"], True), (["history"], False)])
def test_the_methods_give_the_papers_protocol_only_if_it_was_run(experiments, is_told):
    run = read_run(Path(__file__).parents[1] / "stored/format2/agent")
    run.record["experiments"] = experiments
    assert ("single frames" in methods_of(run)) == is_told


def test_inputs_and_losses_are_put_in_words():
    def walls(outputs, truth):
        """How wrong it is
        about the walls.

        Not this."""

    assert inputs_and_loss({"moves": torch.zeros(5, 3, 2), "text": ["a"]}, walls) == {
        "inputs": "an array of float32 with shape (3, 2) as moves and a text as text",
        "loss": "the function `walls`, which is documented as “How wrong it is about the walls”",
    }


@pytest.mark.thorough
def test_a_linear_verdict_that_a_planted_code_leaves_open_draws_that_code(tmp_path):
    x = np.random.default_rng(0).normal(size=3_000)
    noise = np.random.default_rng(1).normal(size=(3_000, 300)).astype(np.float32)
    noise[:, 0] += 1.5 * x
    run = read_run(wp.run(wp.Study("weak", wp.Dataset(None, {"x": x})), noise, out=tmp_path).path)
    title, needed, ((_, found),) = first_plot(run, "x_linear")
    assert f"find only {found:.0%} of a planted code" in title
    assert found < needed >= 0.6


def test_the_first_screen_links_every_answer_and_a_card_shows_a_failed_check(report):
    page = report.page
    answers = page.locator(".question p")
    assert answers.count() == 3 + len(CLAIMS.keys() - {"x_needed"})  # That one answers the third usual question.
    assert "wp." not in page.inner_text("#summary")
    answers.filter(has_text="X checked").get_by_role("link", name="Inconclusive").click()
    card = page.locator("#claim-x_checked")
    expect(card).to_be_in_viewport()
    check, lead = card.locator(".effect").all_inner_texts()
    assert all(words in check for words in ("its power is 44.0%", "must reach 60%"))
    assert all(words in lead for words in ("over the best of 7 random shuffles, in neatness", "Set aside"))
    card.get_by_text("See the evidence").click()
    expect(report.shown("evidence-x_checked", ".textpoint").first).to_have_text("44.0%")
    expect(report.shown("evidence-x_checked", ".legendtext").last).to_have_text("The threshold")
    assert report.spoilt_texts("#evidence-x_checked") == []


def test_chance_has_a_line_and_a_legend_answers_the_keyboard(report):
    assert [shape["x0"] for shape in report.plot("scores-1")["layout"]["shapes"] if shape["type"] == "line"] == [0]
    expect(report.shown("scores-1", ".legendtext").last).to_have_text("Chance")
    button = report.page.locator("#scores-1").get_by_role("button", name="Shuffled labels")
    for key, is_shown in (("Enter", False), ("Space", True)):
        button.press(key)
        expect(button).to_have_attribute("aria-pressed", str(is_shown).lower())
        expect(button).to_be_focused()
        shuffled = [one for one in report.plot("scores-1")["data"] if one["name"] == "Shuffled labels"]
        assert {one["visible"] is True for one in shuffled} == {is_shown}


def test_the_page_alone_gives_the_table_and_the_citation(judged, report):
    assert report.download("measurements.csv") == (judged.path / "measurements.csv").read_bytes()
    assert report.download("references.bib").decode() == report.page.text_content("#bibtex")
    assert report.page.text_content("#bibtex").startswith("@misc{worldprobe,")
    assert report.page.locator("#every-row tbody tr:not(.group)").count() == len(judged.measurements)


def test_escape_closes_the_menu(report):
    report.page.set_viewport_size({"width": 390, "height": 800})
    report.page.click(".menu summary")
    report.page.keyboard.press("Tab")
    report.page.keyboard.press("Escape")
    expect(report.page.locator(".menu nav")).to_be_hidden()
    expect(report.page.locator(".menu summary")).to_be_focused()


def test_the_summary_gives_no_share_of_a_skill_that_the_network_lacks(tmp_path):
    inputs = torch.randn(200, 3)
    network = torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), torch.nn.Linear(3, 1, bias=False))
    network.load_state_dict({"0.weight": torch.eye(3), "1.weight": -torch.eye(3)[:1]})

    def loss(outputs, truth):
        return (outputs[:, 0] - truth["x"]).square()

    options = {"loss": loss, "experiments": ["decode", "erase"], "controls": False, "out": tmp_path}
    results = wp.examine(network, inputs, {"x": inputs[:, 0]}, **options)
    summary = " ".join(results.summary.split())
    use = summary.partition("Does it use it?")[2].partition("x_decodable")[0]
    assert "not shown to beat a constant output" in use
    assert "%" not in use
    (row,) = (line for line in results.to_latex().splitlines() if "needed" in line)
    assert row.replace(" ", "").endswith("layer0&&&\\\\")
