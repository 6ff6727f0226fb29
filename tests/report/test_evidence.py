"""A card's link leads to the card's own numbers, in every kind of report."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.marks import thorough_except
from worldprobe.store.folder import read_run

STORED = Path(__file__).parents[1] / "stored"
# A percentage or a decimal. Whole numbers are layers, ranks and counts.
NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?%|[-+]?\d+\.\d+")


def numbers_in(text):
    """Each with how far it may be from what was rounded."""
    for written in NUMBER.findall(text.replace("\N{MINUS SIGN}", "-")):
        digits, factor = written.rstrip("%"), 0.01 if written.endswith("%") else 1
        yield float(digits) * factor, 0.5 * 10 ** -len(digits.partition(".")[2]) * factor


def is_among(number, drawn):
    return any(abs(number[0] - value) <= number[1] + slack + 1e-9 for value, slack in drawn)


def follow_every_link(report, verdicts):
    judged = {name: one for name, one in verdicts.items() if one.get("effect") is not None}
    assert judged
    for name, verdict in judged.items():
        card, panel = (report.page.locator(f'[id="{part}-{name}"]') for part in ("claim", "evidence"))
        card.get_by_text("See the evidence").click()
        expect(panel.locator(".textpoint").first).to_be_in_viewport()
        figure = " ".join(panel.locator(".view:not([hidden]) .figure text").all_text_contents())
        # The bounds' level and an obstacle's diagnosis are no results. An earlier release kept only the leads.
        said = verdict["sentence"].replace(verdict.get("obstacle", "\0"), "") if "figures" in verdict else ""
        on_card = f"{said} {' '.join(card.locator('.effect').all_text_contents())}".replace("99% bounds", "")
        drawn = list(numbers_in(figure))
        assert [number for number in numbers_in(on_card) if not is_among(number, drawn)] == [], (on_card, figure)
        # An edit that has no stake has no score to show at its site.
        if "figures" in verdict and verdict["site"] is not None and verdict.get("has_stake", True):
            assert re.search(rf"The model,\s*at\s*(layer)?\s*{verdict['site']}", figure), figure


def test_the_check_can_fail():
    assert is_among(*numbers_in("96%"), list(numbers_in("95.8% (91.4 to 98.0)")))
    assert not is_among(*numbers_in("0.71"), list(numbers_in("0.47 and 0.716")))


@pytest.mark.parametrize(
    "kind", thorough_except(["smoke_run", "table_run", "agent_run", "environment_run", "examined_run"], "table_run")
)
def test_every_link_lands_on_its_cards_numbers(kind, request, open_report):
    folder = request.getfixturevalue(kind)
    follow_every_link(open_report(folder / "report.html"), read_run(folder).record["verdicts"])


@pytest.mark.parametrize("stored", ["format1/spatial", "format2/own"])
@pytest.mark.thorough
def test_so_do_those_of_a_stored_run_and_of_a_users_own_study(stored, open_report):
    run = read_run(STORED / stored)
    follow_every_link(open_report(run), run.record["verdicts"])


@pytest.mark.thorough
def test_a_claim_is_drawn_as_a_curve_over_training(agent_run, open_report):
    report, points = open_report(agent_run / "report.html"), read_run(agent_run).record["verdicts"]["time_causal"]
    report.choose("evidence-time_causal", "Over training")
    curve = report.shown("evidence-time_causal", ".js-plotly-plot").evaluate(
        "plot => plot.data.find(one => one.name.startsWith('Lead') && one.hovertext)"
    )
    assert (curve["x"], curve["y"]) == ([0, 300], [one["effect"] for one in points["over_training"]])
