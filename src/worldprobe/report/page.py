"""The report as one page that works offline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from worldprobe.report.blocks import Contents, Overview
from worldprobe.report.cards import Card, chance_of_error, read_cards
from worldprobe.report.evidence import evidence_name, sentence_case
from worldprobe.report.figures import figures_of
from worldprobe.report.general import with_general_parts
from worldprobe.report.methods import methods_paragraph
from worldprobe.report.scores import panel_name
from worldprobe.report.styles import ON_DARK
from worldprobe.report.view import RunView
from worldprobe.store.files import readable
from worldprobe.store.folder import Run

_SCRIPTS = ("text.js", "charts.js", "space.js", "search.js", "panels.js", "page.js")


def _asset(name: str) -> str:
    return (files("worldprobe.report") / "assets" / name).read_text(encoding="utf-8")


def methods_of(run: Run) -> str:
    figures = figures_of(run)
    return methods_paragraph(RunView(run), figures.splits(run), figures.citations)


def contents_of(run: Run) -> Contents:
    figures = figures_of(run)
    contents = with_general_parts(RunView(run), figures.contents(run), figures.legend, figures.pictures(run))
    return replace(contents, methods_paragraph=methods_of(run))


def _further_figures(run: Run, contents: Contents, cards: Sequence[Card]) -> dict[str, tuple[str, Any]]:
    """For each claim's evidence, where the rest of its experiment is drawn, and the layer or step to show there."""
    sections = {name: section.name for section in contents.sections if section.panels for name in section.experiments}
    scans, further = RunView(run).scans(), {}
    for card in cards:
        anchor = sections.get(card.experiment)
        for number, scan in enumerate(scans):
            for row in card.measurements[:1]:
                labels = {name: row.get(name) for name in ("experiment", "variant", "item", "metric")}
                if (row["item"], row["metric"]) == (scan.item, scan.metric) and scan.rows.where(**labels):
                    anchor = panel_name(number)
        if anchor:
            further[evidence_name(card)] = (anchor, card.site if card.checkpoint is None else card.checkpoint)
    return further


def render_page(run: Run) -> str:
    contents, cards = contents_of(run), read_cards(run.record["verdicts"])
    return render(contents, figures_of(run).overview(run), cards, _further_figures(run, contents, cards))


@cache
def _templates() -> Environment:
    """One environment serves every page, so that each template is compiled once."""
    templates = Environment(
        loader=PackageLoader("worldprobe.report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.filters |= {"sentence_case": sentence_case, "evidence_name": evidence_name}
    return templates


def fill_template(name: str, **values: Any) -> str:
    return readable(_templates().get_template(name).render(**values))


def render(
    contents: Contents, overview: Overview, claims: Sequence[Card] = (), further: Mapping[str, Any] | None = None
) -> str:
    sections = [section for section in contents.sections if section.panels]
    # The page opens at the layer that most verdicts use, or at the newest checkpoint.
    used = Counter(card.site for card in claims if card.checkpoint is None and card.site in contents.layers)
    return fill_template(
        "page.html",
        contents=contents,
        sections=sections,
        panels={panel.name for section in sections for panel in section.panels},
        layer=max(reversed(contents.layers), key=used.__getitem__, default=None),
        overview=overview,
        claims=claims,
        further=further or {},
        chance_of_error=chance_of_error(claims),
        on_dark=ON_DARK,
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), *map(_asset, _SCRIPTS)],
    )
