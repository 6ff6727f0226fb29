"""Where a claim's evidence links on to: the figure that shows the rest of its experiment."""

from collections.abc import Sequence
from typing import NamedTuple

from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.cards import NOT_LABELS, Card
from worldprobe.report.evidence import evidence_name
from worldprobe.report.view import RunView


class Onward(NamedTuple):
    """The `anchor` of a panel or a section, with the `layer` and the `choice` to select there."""

    anchor: str
    layer: int | str | None
    choice: str | None = None


def _rows_in(view: View) -> set[int | None]:
    lines = (line for table in view.tables for group in table.groups.values() for line in group)
    return {cell.row for line in lines for cell in line.cells}


def _onward(
    card: Card, run: RunView, sections: Sequence[Section], shown: Sequence[tuple[Panel, View, set[int | None]]]
) -> Onward | None:
    """Links to the first view that has the card's own score, or else to one with its experiment and its target."""
    layer = card.site if card.checkpoint is None else card.checkpoint
    wanted = []
    for score in card.measurements[:1]:
        # The table keeps fewer digits than the verdict does, so the row is found by its labels.
        wanted.append(run.rows.where(**{name: label for name, label in score.items() if name not in NOT_LABELS}))
        wanted.append(run.measured(card.experiment, item=score.get("item")))
    for rows in wanted:
        numbers = {row["row"] for row in rows}
        for panel, view, own in shown:
            if own & numbers:
                return Onward(panel.name, layer if view.layer is None else view.layer, view.choice)
    section = next((one for one in sections if one.panels and card.experiment in one.experiments), None)
    return Onward(section.name, layer) if section else None


def onward_links(run: RunView, sections: Sequence[Section], cards: Sequence[Card]) -> dict[str, Onward]:
    """Returns the link of each claim that has one, by the name of the claim's panel of evidence."""
    panels = [panel for section in sections for panel in section.panels]
    shown = [(panel, view, _rows_in(view)) for panel in panels for view in panel.views]
    return {evidence_name(card): found for card in cards if (found := _onward(card, run, sections, shown))}
