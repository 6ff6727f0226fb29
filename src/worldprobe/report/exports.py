"""A run for a paper or a notebook. All of it is drawn from the same data as the page."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from worldprobe.errors import InputError, require_known
from worldprobe.report.blocks import Contents, Figure, Overview, Table
from worldprobe.report.cards import Card, read_cards
from worldprobe.report.evidence import evidence_name
from worldprobe.report.facets import word_table
from worldprobe.report.figures import figures_of
from worldprobe.report.latex import escaped
from worldprobe.report.links import link_to
from worldprobe.report.metrics import in_words
from worldprobe.report.page import contents_of, fill_template
from worldprobe.report.view import RunView, site_name
from worldprobe.store.folder import Run

if TYPE_CHECKING:
    from worldprobe.report.printable import PaperFigure

_LARGEST_PICTURE = 300_000
_MOST_LISTED = 100
_COLUMNS = ["Claim", "Verdict", "Site", "Score", "Closest control", "Lead (99% bounds)"]


def _named_figures(run: Run, contents: Contents) -> dict[str, dict[str | None, list[Figure]]]:
    """Returns the figures that `plot` can draw, by name and then by choice.

    The names are those of the targets, the claims and the page's panels. A panel is taken at its last layer.
    """
    named: dict[str, dict[str | None, list[Figure]]] = {}
    for panel in (panel for section in contents.sections for panel in section.panels):
        if views := [view for view in panel.views if view.figure and view.figure["kind"] == "plots"]:
            named[panel.name] = {view.choice: [view.figure] for view in views if view.figure}
    claims = {card.name: named.pop(evidence_name(card), None) for card in read_cards(run.record["verdicts"])}
    pictures = {view.choice: view.figure for view in contents.picture.views} if contents.picture else {}
    targets: dict[str, dict[str | None, list[Figure]]] = {}
    for number, scan in enumerate(RunView(run).scans(), start=1):
        predicted = named.get("predicted", {}).get(scan.title)
        drawn = [*(predicted or named.get(f"where-{number}", {}).get("What the probe reads", []))]
        # A study's own picture may be that very figure of the predictions.
        if (picture := pictures.get(scan.title)) and picture not in drawn:
            drawn.append(picture)
        if drawn:
            targets[scan.title] = {None: drawn}
    return named | {name: own for name, own in claims.items() if own} | targets


def plot(run: Run, name: str, choice: str | None) -> "PaperFigure":
    from worldprobe.report.printable import paper_figure  # Matplotlib takes a second to import.

    named = _named_figures(run, contents_of(run))
    if name not in named and (verdict := run.record["verdicts"].get(name)):
        raise InputError(f"{name} has no numbers to draw, and is {verdict['verdict']}. {verdict['sentence']}")
    require_known("target, claim or figure", name, reversed(named))
    if choice is not None:
        require_known("choice", choice, filter(None, named[name]), f" for {name}")
    return paper_figure(named[name][choice or next(iter(named[name]))])


def _verdict_row(card: Card) -> list[str]:
    lead = card.deciding
    own = card.numbers[0] if lead and card.numbers else None
    return [
        card.name.replace("_", " "),
        card.verdict,
        "" if card.site is None else site_name(card.site),
        in_words(own.metric, own.value) if own else "",
        lead.name if lead else "",
        f"{lead.value_text} ({lead.bounds_text or 'too few rows'})" if lead else "",
    ]


def latex_table(run: Run) -> str:
    rows = [list(map(escaped, row)) for row in map(_verdict_row, read_cards(run.record["verdicts"]))]
    table = pd.DataFrame(rows, columns=list(map(escaped, _COLUMNS)))
    return table.to_latex(index=False, escape=False, column_format="lllrlr")


def notebook_summary(overview: Overview, figure: Figure | None, tables: Sequence[Table], report: Path | None) -> str:
    from worldprobe.report.printable import paper_figure

    png = paper_figure([figure])._repr_png_() if figure else b""
    return fill_template(
        "notebook.html",
        overview=overview,
        picture=base64.b64encode(png).decode() if len(png) < _LARGEST_PICTURE else "",
        tables=tables,
        report=report,
        link=report and link_to(report, Path()),
    )


def run_summary(run: Run, report: Path) -> str:
    cards = read_cards(run.record["verdicts"])
    picture = contents_of(run).picture
    caption = "Verdicts" if len(cards) <= _MOST_LISTED else f"The first {_MOST_LISTED} of {len(cards):,} verdicts"
    verdicts = word_table(caption, _COLUMNS, [_verdict_row(card) for card in cards[:_MOST_LISTED]])
    figure = picture.views[0].figure if picture and picture.views else None
    return notebook_summary(figures_of(run).overview(run), figure, [verdicts], report)
