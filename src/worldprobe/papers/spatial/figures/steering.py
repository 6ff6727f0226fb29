"""Steering: the paper's protocol, the tuned method, dose curves, and the search that chose them."""

from worldprobe.papers.spatial.figures.published import LLAMA_3B, STEERING
from worldprobe.papers.spatial.figures.view import CONDITIONS, SpatialView, compared, facet, items
from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import curves, dots
from worldprobe.report.facets import Facet, table, word_table
from worldprobe.report.rows import Record, Rows
from worldprobe.report.styles import NUMBER, SHARE

_SOURCES = {
    "paper": "Paper's PCA directions",
    "pca": "PCA at the answer",
    "probe": "Probe at the answer",
    "means": "Class means at the answer",
    "contrast": "Class means less half the opposite's",
}
_TOKENS = {"onward": "last token onward", "last": "last token only", "question": "whole question onward"}
_ALL = "All targets"
_SUCCESS = "Answers that name the target"
_DAMAGE = "Damage to unrelated text (extra nats per token)"


def _place(record: Record) -> str:
    return f"layer {record['site']}, {_TOKENS.get(record['tokens'], record['tokens'])}"


def _setting(record: Record) -> str:
    return f"{_place(record)}, strength {record['strength']:g}"


def success_by_target(source: SpatialView, title: str, rows: Rows) -> Facet:
    """Draws the success of each condition for each target, beside the paper's Figure 4."""
    paper = {LLAMA_3B.series(): {_ALL if item == "all" else item: mark for item, mark in STEERING.items()}}
    return facet(title, SHARE, items(rows.where(metric="success"), _ALL), paper=source.if_papers(paper))


def _protocol(source: SpatialView, experiment: str, variant: str) -> list[View]:
    rows = source.measured(experiment, variant=variant)
    method = rows.where(condition="model", metric="damage").one()
    if not method:
        return []
    success = [success_by_target(source, _SUCCESS, rows)]
    damage = [facet("", NUMBER, {"Extra nats per token": rows.where(metric="damage")})]
    note = f"Chosen on validation objects: {_SOURCES[method['source']]}, {_setting(method)}."
    for one in rows.where(metric="damage", source=None):
        note += f" {CONDITIONS[one['condition']].name}: {_setting(one)}."
    if able := rows.where(condition="unsteered", metric="accuracy").mark():
        note += f" Unsteered, the model gives the stated relation in {SHARE.value(able)} of these questions."
    samples = [
        [one["question"], one["target"], one["unsteered"], one["steered"]]
        for one in source.exhibit("answers", experiment=experiment, variant=variant)
    ]
    tables = [
        table("Success by target", success),
        table("Damage to unrelated text", damage),
        word_table("The first case for each target", ["Question", "Target", "Unsteered", "Steered"], samples),
    ]
    return [View(dots(success), tables, note)]


def _sources(rows: Rows) -> View:
    compared_rows = rows.where(variant="sources") + rows.where(variant="paper", condition="model")
    lines = {
        f"{_SOURCES[one['source']]} ({_setting(one)})": compared_rows.where(source=one["source"])
        for one in compared_rows.where(metric="damage")
    }
    controls = rows.where(variant="tuned", source=None)
    for one in controls.where(metric="damage"):
        lines[f"{CONDITIONS[one['condition']].name} ({_setting(one)})"] = controls.where(condition=one["condition"])
    facets = [
        facet(title, scale, {name: own.where(metric=metric, item="all") for name, own in lines.items()})
        for title, scale, metric in [(_SUCCESS, SHARE, "success"), (_DAMAGE, NUMBER, "damage")]
    ]
    by_target = [facet(name, SHARE, items(own.where(metric="success"), _ALL)) for name, own in lines.items()]
    return View(dots(facets), [table("Success and damage", facets), table("Success by target", by_target)])


def _doses(name: str, rows: Rows) -> Panel:
    controls = rows.where(source=None)
    views = []
    for kind, own in rows.each("source", _SOURCES).items():
        if own:
            facets = [
                facet(title, scale, (own + controls).where(metric=metric).along("strength"))
                for title, scale, metric in [(_SUCCESS, SHARE, "success"), (_DAMAGE, NUMBER, "damage")]
            ]
            note = f"{kind}: {_place(own.records[0])}."
            for control in controls.distinct("condition"):
                note += f" {CONDITIONS[control].name}: {_place(controls.where(condition=control).records[0])}."
            shown = curves(facets, "Strength", logarithmic=True)
            views.append(View(shown, [table("By strength", facets, "Strength")], note, choice=kind))
    reading = (
        "Strength is the steering vector's length as a share of the state's usual length; a good direction succeeds "
        "before it does much damage."
    )
    return Panel(name, "Success and damage by strength", reading, views)


def _search(rows: Rows) -> list[View]:
    views = []
    controls = rows.each("condition", {name: CONDITIONS[name].name for name in ("random", "answer_word")})
    for kind, own in (rows.each("source", _SOURCES) | controls).items():
        tried = sorted(own, key=lambda one: (one["site"], one["tokens"], one["strength"]))
        lines = {_setting(one).capitalize(): Rows([one]) for one in tried}
        views.append(compared("Settings tried", [facet(_SUCCESS, SHARE, lines)]).at(choice=kind))
    return views


def _section(source: SpatialView, experiment: str, title: str, opening: str) -> Section:
    rows = source.measured(experiment)
    panels = [
        Panel(
            f"{experiment}-paper",
            "The paper's protocol",
            "Each dot is the share of answers that name the target, with a Wilson interval, when the direction is "
            "taken from the statement's last word as in the paper's Figure 4, which names no layer.",
            _protocol(source, experiment, "paper"),
        ),
        Panel(
            f"{experiment}-tuned",
            "The tuned method",
            "Here the direction is fitted where the answer is about to come; the answer word's own direction shows "
            "how much is possible by merely raising that word's odds.",
            _protocol(source, experiment, "tuned"),
        ),
        Panel(
            f"{experiment}-sources",
            "Where the direction comes from",
            "Each source is shown at its own best setting; the better ones succeed more and damage less.",
            [_sources(rows)],
        ),
        _doses(f"{experiment}-doses", rows.where(variant="dose")),
        Panel(
            f"{experiment}-search",
            "The search on validation objects",
            "These scores chose the settings above, so the best of them are too hopeful and are not results. Only each "
            "source's leaders met all the cases.",
            _search(rows.where(variant="search")),
        ),
    ]
    return Section([experiment], title, opening, panels)


def steering_sections(source: SpatialView) -> list[Section]:
    opening = (
        "A relation's direction is added to the model's state while it answers. The target is never the relation "
        "that was stated, and a case succeeds when the answer names the target. The layer is chosen on validation "
        "objects, so the choice of layer above does not apply."
    )
    larger = "The same steering on more cases, up to the paper's 100 for each target, after a search of its own."
    doses = "Every source of directions, over a wider range of strengths."
    return [
        _section(source, "steer", "Steering", opening),
        _section(source, "steer100", "Steering, 100 cases", larger),
        Section(["dose"], "Full dose curves", doses, [_doses("doses", source.measured("dose"))]),
    ]
