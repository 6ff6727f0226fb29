"""Reading a report as people do: by keyboard, on a phone, in the dark, and on paper."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.report.changes import only
from worldprobe.store.folder import read_run

_LUMINANCE = """(element, property) => {
  const [red, green, blue] = getComputedStyle(element)[property].match(/[\\d.]+/g).map(Number);
  return (0.21 * red + 0.72 * green + 0.07 * blue) / 255;
}"""


@pytest.fixture(scope="module")
def short(run):
    return only(run, "decode", "wording")


@pytest.mark.thorough
def test_the_first_screen_answers_three_questions_beside_a_picture(table_run, agent_run, smoke_run, open_report):
    for folder in (smoke_run, agent_run):
        page = open_report(folder / "report.html").page
        for question in ("Does it hold it?", "Where?", "Does it use it?"):
            expect(page.get_by_role("heading", name=question, exact=True)).to_be_in_viewport()
        expect(page.locator("#finding .point").first).to_be_in_viewport()
        text = page.inner_text("#summary")
        assert text.index("A probe is") < text.index("A probe reads") < text.index("The strongest control")


@pytest.mark.thorough
def test_back_reload_and_the_keyboard_keep_the_readers_place(short, open_report):
    report = open_report(short)
    page, link = report.page, report.page.locator("#claim-specific a")
    link.focus()
    at_the_card = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(page.locator("#evidence-specific h3")).to_be_in_viewport()
    page.keyboard.press("Tab")
    expect(page.locator("#evidence-specific .save")).to_be_focused()
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == at_the_card

    report.choose("scores-1", "At the chosen site")
    page.evaluate("document.getElementById('carry').scrollIntoView()")
    place = page.locator("#carry").bounding_box()["y"]
    report.page.locator(".bar input:checked").focus()
    page.keyboard.press("ArrowLeft")
    layer = page.locator(".bar input:checked").input_value()
    expect(page.locator("#carry .tag")).to_have_text(f"Layer {layer}")
    assert page.locator("#carry").bounding_box()["y"] == pytest.approx(place, abs=1)
    page.reload()
    expect(page.locator("#carry .tag")).to_have_text(f"Layer {layer}")
    assert page.locator("#scores-1 input:checked").input_value() == "At the chosen site"
    assert page.locator("#carry").bounding_box()["y"] == pytest.approx(place, abs=1)


@pytest.mark.thorough
def test_the_page_opens_at_a_verdicts_layer_and_a_link_leads_to_anothers(short, open_report):
    for claim, layer in (("decodable", 2), ("specific", 1)):
        short.record["verdicts"][claim]["site"] = layer
    page = open_report(short).page
    assert page.locator(".bar input:checked").input_value() == "2"
    page.click("#evidence-specific .more a")
    expect(page.locator("#carry .tag")).to_have_text("Layer 1")
    expect(page.locator("#carry")).to_be_in_viewport()


def test_a_phone_has_a_menu_and_every_label(agent_run, open_report):
    report = open_report(agent_run / "report.html", width=390)
    page = report.page
    page.click(".menu summary")
    page.click('.menu a[href="#history"]')
    expect(page.locator("#history h2")).to_be_in_viewport()
    expect(page.locator(".menu nav")).to_be_hidden()
    expect(report.shown("sites", ".xtick").last).to_have_text("pixels")
    assert report.shown("sites", ".xtick").count() == 7
    for panel in ("finding", "evidence-time_beyond_screen", "sites", "erasure"):
        expect(report.shown(panel, ".main-svg").first).to_be_visible()
        assert report.spoilt_texts(f"#{panel}") == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.thorough
def test_a_dark_page_has_light_ink_and_prints_whole_on_white(short, open_report):
    report = open_report(short, color_scheme="dark")
    page, title = report.page, report.page.locator("#finding .annotation-text").first
    assert page.locator("body").evaluate(_LUMINANCE, "backgroundColor") < 0.2
    assert page.locator("#finding .main-svg").first.evaluate(_LUMINANCE, "backgroundColor") < 0.2
    assert title.evaluate(_LUMINANCE, "fill") > 0.8

    folded = page.locator("main details:not([open])").count()
    report.start_printing()
    assert title.evaluate(_LUMINANCE, "fill") < 0.2
    assert page.locator("main details:not([open])").count() == 1 < folded
    assert page.locator(".view:not([hidden]) .figure:empty").count() == 0
    assert page.locator("#scores-1 .view:visible").count() == 2, "paper gets every choice"
    assert report.spoilt_texts() == []
    too_wide = "all => all.filter((one) => one.scrollWidth > one.clientWidth + 1).length"
    assert page.locator("html, .command, .scroll").evaluate_all(too_wide) == 0
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator("main details:not([open])").count() == folded
    assert page.locator("#scores-1 .view:not([hidden])").count() == 1


@pytest.mark.thorough
def test_printing_may_end_before_its_figures_are_finished(short, open_report):
    report = open_report(short)
    report.page.evaluate("for (const event of ['beforeprint', 'afterprint']) dispatchEvent(new Event(event))")
    report.page.evaluate("new Promise((done) => requestIdleCallback(done))")
    assert report.faults == []


@pytest.mark.thorough
def test_a_saved_figure_is_what_is_on_the_screen(short, open_report):
    report = open_report(short)
    report.shown("scores-1", ".traces:has-text('Untrained') .legendtoggle").click()
    report.shown("scores-1", ".traces[style*='opacity: 0.5']").wait_for()
    text = " ".join(report.save("scores-1")[1].itertext())
    assert "Untrained" not in text
    assert all(words in text for words in ("Shuffled labels", "Accuracy", "Chance", "on test rows"))
    assert not any(words in text for words in ("chosen for the page", "means little"))


@pytest.mark.thorough
def test_a_legend_and_a_colour_bar_each_have_their_own_room(short, open_report):
    report = open_report(short)
    expect(report.shown("decode-heatmap", ".legendtext")).to_contain_text("chosen for the page")
    assert report.spoilt_texts("#decode-heatmap") == []
    assert "Accuracy" in report.save("decode-heatmap")[1].itertext()


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["agent_run", "examined_run"])
def test_no_text_in_a_figure_is_cut_or_overprinted_on_a_phone(kind, request, open_report):
    report = open_report(request.getfixturevalue(kind) / "report.html", width=390)
    assert report.empty_figures() == []
    assert report.spoilt_texts() == []


def test_an_agent_with_several_checkpoints_prints_every_table_of_the_paper(agent_run, open_report):
    run = only(read_run(agent_run), "decode")
    report = open_report(replace(run, measurements=run.measurements.query("variant == 'paper'"), exhibits={}))
    report.start_printing()
    shown = report.page.locator("#tables .view:visible")
    choices = report.page.locator("#tables .pills input").count()
    assert shown.evaluate_all("all => all.map((view) => view.dataset.layer)") == ["300"] * choices
    assert shown.locator(".figure:has(.point)").count() == choices >= 4
