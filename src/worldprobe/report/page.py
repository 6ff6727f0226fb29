"""The report as one page that works offline."""

import base64
import gzip
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from worldprobe.errors import InputError
from worldprobe.report.blocks import Contents, Overview
from worldprobe.report.cards import Card, chance_of_error, read_cards
from worldprobe.report.citations import bibtex
from worldprobe.report.evidence import evidence_name
from worldprobe.report.figures import figures_of
from worldprobe.report.general import with_general_parts
from worldprobe.report.methods import methods_paragraphs
from worldprobe.report.onward import Onward, onward_links
from worldprobe.report.prose import sentence_case
from worldprobe.report.styles import ON_DARK
from worldprobe.report.view import RunView
from worldprobe.store.files import readable
from worldprobe.store.folder import Run, read_predictions
from worldprobe.store.spreadsheets import csv_bytes

_SCRIPTS = ("text.js", "charts.js", "space.js", "search.js", "files.js", "sheets.js", "panels.js", "page.js")
# Mail refuses a much larger page. A file that takes more bytes than this when packed is only linked to.
_LARGEST_CARRIED = 5_000_000


def _asset(name: str) -> str:
    return (files("worldprobe.report") / "assets" / name).read_text(encoding="utf-8")


def _methods(run: Run) -> list[str]:
    figures = figures_of(run)
    return methods_paragraphs(RunView(run), figures.splits(run), figures.procedures(run), figures.citations(run))


def methods_of(run: Run) -> str:
    return "\n\n".join(_methods(run))


def bibtex_of(run: Run) -> str:
    return bibtex(run.record["versions"].get("worldprobe", "unknown"), figures_of(run).citations(run))


def contents_of(run: Run) -> Contents:
    figures = figures_of(run)
    return with_general_parts(RunView(run), figures.contents(run), figures.legend, figures.pictures(run))


def _files(run: Run) -> dict[str, bytes]:
    found = {"measurements.csv": csv_bytes(run.measurements)}
    # Only a table's run has predictions, and the rest of its report does not need them.
    with suppress(InputError):
        found["predictions.csv"] = csv_bytes(read_predictions(run))
    found["verdicts.json"] = json.dumps(run.record["verdicts"], indent=2).encode()
    return found | {"references.bib": bibtex_of(run).encode()}


def render_page(run: Run) -> str:
    contents = replace(contents_of(run), methods=_methods(run), bibtex=bibtex_of(run), files=_files(run))
    cards = read_cards(run.record["verdicts"])
    return render(contents, figures_of(run).overview(run), cards, onward_links(RunView(run), contents.sections, cards))


def _packed(content: bytes) -> str:
    """Returns a file's content as `files.js` unpacks it, or "" if it is too large for the page."""
    packed = gzip.compress(content, compresslevel=6, mtime=0)
    return base64.b64encode(packed).decode() if len(packed) <= _LARGEST_CARRIED else ""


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
    templates.filters |= {"sentence_case": sentence_case, "evidence_name": evidence_name, "packed": _packed}
    return templates


def fill_template(name: str, **values: Any) -> str:
    return readable(_templates().get_template(name).render(**values))


def render(
    contents: Contents, overview: Overview, claims: Sequence[Card] = (), further: Mapping[str, Onward] | None = None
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
