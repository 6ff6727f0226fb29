"""Editing the scene, and erasing it."""

from itertools import product

from worldprobe.papers.spatial.figures.view import SpatialView, compared, facet
from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import dots
from worldprobe.report.facets import table, word_table
from worldprobe.report.rows import Record, Rows
from worldprobe.report.styles import POINTS, SHARE

_OPERATIONS = {"add": "Add a direction", "swap": "Swap in another scene"}
_TOKENS = {"statement": "from the relation's word on", "after": "after the relation's word"}
_OUTCOMES = {
    "both": "Both answers",
    "first": "First object",
    "second": "Second object",
    "both, same axis": "Both: target is the opposite",
    "both, other axis": "Both: target on another axis",
}
_PLACES = {"answer": "Erased where it answers", "statement": "Erased in the statement"}


def _setting(record: Record) -> str:
    return f"layer {record['site']}, strength {record['strength']:g}"


def _methods(rows: Rows) -> dict[str, Rows]:
    return {
        f"{_OPERATIONS[operation]}, {_TOKENS[tokens]}": own
        for operation, tokens in product(_OPERATIONS, _TOKENS)
        if (own := rows.where(variant=operation, tokens=tokens))
    }


def _tests(source: SpatialView) -> View:
    rows = source.measured("edit", split="test")
    plain = rows.where(condition="unedited")
    samples = source.exhibit("edits")
    methods = {f"{name} ({_setting(own.records[0])})": own + plain for name, own in _methods(rows).items()}
    facets = [facet(name, SHARE, own.where(metric="success").each("item", _OUTCOMES)) for name, own in methods.items()]
    kept = facet("", SHARE, {name: own.where(metric="accuracy") for name, own in methods.items()})
    lines = [[one[name] for name in ("question", "wanted", "unedited", "edited")] for one in samples]
    tables = [
        table("Answers that follow the edit", facets),
        table("Both answers still fit the scene as it was stated", [kept], aside=True),
        word_table("The first cases, under the chosen edit", ["Question", "Wanted", "Unedited", "Edited"], lines),
    ]
    note = "".join(
        f"The verdict rests on the edit that validation objects chose: {name.lower()} ({_setting(own.records[0])})."
        for name, own in _methods(samples).items()
    )
    return View(dots(facets, 2), tables, note)


def _subspaces(rows: Rows) -> View:
    lines = rows.each(
        "source", {"learned": "Learned from the answers", "means": "The relations' means", None: "Random"}
    )
    facets = [
        facet(title, SHARE, {name: own.where(item=item) for name, own in lines.items()})
        for item, title in _OUTCOMES.items()
    ]
    return compared("Answers that follow the edit", facets, "".join(f"At layer {at}." for at in rows.distinct("site")))


def edits_section(source: SpatialView) -> Section:
    search = [
        facet(name, SHARE, {_setting(one).capitalize(): Rows([one]) for one in sorted(own, key=_order)})
        for name, own in _methods(source.measured("edit", split="validation")).items()
    ]
    panels = [
        Panel(
            "edits",
            "Do both answers follow the edit?",
            "Each dot is the share of cases whose answers fit the new scene; only “both answers” shows that the "
            "scene changed, and not just the odds of a word.",
            [_tests(source)],
        ),
        Panel(
            "edit-subspaces",
            "A learned subspace beside that of the means",
            "Each swaps the same tokens for the same training statement's. The learned one was trained, on other "
            "objects, to make the answers follow, so it shows how much an edit of this rank can do at all.",
            [_subspaces(source.measured("align"))],
        ),
        Panel(
            "edit-search",
            "The search on validation objects",
            "Each dot is the share of cases in which both answers followed; these chose the settings above, and are "
            "not results.",
            [compared("Settings tried", search, columns=2)],
        ),
    ]
    opening = (
        "Only the statement's tokens are changed, and then the model is asked about each object in turn. If one "
        "is now on another side, the other must be opposite. An edit that starts at the relation's word may simply "
        "replace that word; one that starts after it cannot. Layers are chosen on validation objects."
    )
    return Section(["edit", "align"], "Editing the scene", opening, panels)


def _order(record: Record) -> tuple[int, float]:
    return record["site"], record["strength"]


def _erased(rows: Rows, layer: int) -> View:
    def lines(metric: str) -> dict[str, Rows]:
        return rows.where(metric=metric).each("tokens", _PLACES)

    accuracy = facet("Right answers", SHARE, lines("accuracy"))
    lost = facet("Percentage points lost", POINTS, lines("accuracy_lost"))
    beyond = facet("Percentage points lost beyond random", POINTS, lines("lost_beyond_random"))
    return View(dots([accuracy]), [table("Answers after erasure", [accuracy, lost, beyond])])


def erasure_section(source: SpatialView) -> Section:
    panel = Panel(
        "erasure",
        "Answers after erasure",
        "If the model relies on the subspace, its dot falls well to the left of both the random and the unedited one.",
        source.by_layer(source.measured("erase"), _erased),
    )
    opening = (
        "Whatever a linear probe could read about the relation is removed at one layer (LEACE), and the model "
        "is then asked the same questions. The control is a random edit of the same rank."
    )
    for chosen in source.exhibit("erasure"):
        opening += (
            " It moves each state as far as the erasure does. On validation objects the erasure at layer "
            f"{chosen['site']}, in the {chosen['tokens']}, cost most, and its control is the worst of its random edits."
        )
    return Section(["erase"], "Erasing the subspace", opening, [panel])
