"""The report as one page that works offline."""

from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from worldprobe.report.blocks import Contents
from worldprobe.report.claims import Claim, read_claims
from worldprobe.report.studies import reporter
from worldprobe.runs.files import readable
from worldprobe.runs.folder import Run

_SCRIPTS = ("charts.js", "space.js", "page.js")


def _asset(name: str) -> str:
    return (files("worldprobe.report") / "assets" / name).read_text(encoding="utf-8")


def render_page(run: Run) -> str:
    study = reporter(run)
    return render(study.contents(run), study.summary(run), read_claims(run.record["verdicts"]))


def render(contents: Contents, summary: Sequence[str], claims: Sequence[Claim]) -> str:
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
        anchors={name: section.name for section in sections for name in section.experiments},
        summary=summary,
        claims=claims,
        style=_asset("page.css"),
        scripts=[get_plotlyjs(), *map(_asset, _SCRIPTS)],
    )
    return readable(page)
