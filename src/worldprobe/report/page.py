"""The report as one page that works offline."""

from collections.abc import Mapping, Sequence
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from worldprobe.report.blocks import Contents
from worldprobe.report.cards import Card, chance_of_error, read_cards
from worldprobe.report.figures import figures_of
from worldprobe.report.general import with_general_parts
from worldprobe.report.scores import panel_name
from worldprobe.report.view import RunView
from worldprobe.store.files import readable
from worldprobe.store.folder import Run

_SCRIPTS = ("charts.js", "space.js", "page.js")


def _asset(name: str) -> str:
    return (files("worldprobe.report") / "assets" / name).read_text(encoding="utf-8")


def contents_of(run: Run) -> Contents:
    figures = figures_of(run)
    return with_general_parts(run, figures.contents(run), figures.legend)


def render_page(run: Run) -> str:
    contents, cards, scans = contents_of(run), read_cards(run.record["verdicts"]), RunView(run).scans()
    sections = {name: section.name for section in contents.sections if section.panels for name in section.experiments}

    panels = {panel.name for section in contents.sections if "use" in section.experiments for panel in section.panels}

    def evidence(card: Card) -> str | None:
        """The panel that holds the card's first measurement, or else its experiment's section."""
        if card.verdict == "not run":
            return None
        for number, scan in enumerate(scans):
            for row in card.measurements[:1]:
                if row["item"] == scan.item and (own := f"{row['experiment']}-{number + 1}") in panels:
                    return own
                labels = {name: row.get(name) for name in ("experiment", "variant", "item", "metric")}
                if (row["item"], row["metric"]) == (scan.item, scan.metric) and scan.rows.where(**labels):
                    return panel_name(number)
        return sections.get(card.experiment) or sections.get("measurements" if card.measurements else "scores")

    return render(contents, figures_of(run).summary(run), cards, {card.name: evidence(card) for card in cards})


def render(
    contents: Contents, summary: Sequence[str], claims: Sequence[Card], anchors: Mapping[str, str | None]
) -> str:
    templates = Environment(
        loader=PackageLoader("worldprobe.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    sections = [section for section in contents.sections if section.panels]
    page = templates.get_template("page.html").render(
        contents=contents,
        sections=sections,
        anchors=anchors,
        summary=summary,
        claims=claims,
        chance_of_error=chance_of_error(claims),
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), *map(_asset, _SCRIPTS)],
    )
    return readable(page)
