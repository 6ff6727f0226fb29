"""Reading the stated relation, and carrying its axes over to other words."""

from worldprobe.papers.spatial.figures.published import ACCURACY, LLAMA_3B
from worldprobe.papers.spatial.figures.view import CONDITIONS, SpatialView, compared, facet, items
from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import dots, heatmaps
from worldprobe.report.facets import Facet, table, word_table
from worldprobe.report.rows import Mark, Rows
from worldprobe.report.styles import NUMBER, SHARE

_LINEAR = "Linear (softmax)"
_MLP = "Non-linear (MLP)"
_PROBES = {"softmax": _LINEAR, "least_squares": "Linear (least squares)", "ridge": "Linear (ridge)", "mlp": _MLP}


def _probes(source: SpatialView) -> Panel:
    def view(rows: Rows, layer: int) -> View:
        theirs = LLAMA_3B.nearest(ACCURACY, layer / source.depth)
        paper = {LLAMA_3B.series(theirs): dict(zip((_LINEAR, _MLP), map(Mark, ACCURACY[theirs]), strict=True))}
        one = rows.where(variant="paper").each("probe", _PROBES) | {"Authors' code": rows.where(variant="code")}
        two = rows.where(variant="two_sentences").each("probe", _PROBES)
        facets = [
            facet("One sentence", SHARE, one, source.chance, source.if_papers(paper)),
            facet("The same probes, after an earlier sentence", SHARE, two, source.chance),
        ]
        note = "The authors' code reads at the period, and splits sentences at random, so its test objects are not new."
        return compared("Accuracy of each probe", facets, note)

    lines = {
        name: {LLAMA_3B.series(layer): Mark(pair[number]) for layer, pair in ACCURACY.items()}
        for number, name in enumerate((_LINEAR, _MLP))
    }
    published = View(tables=[table("The paper's Table 4", [Facet("", SHARE, lines)], aside=True)])
    views = source.by_layer(source.measured("decode"), view)
    return Panel(
        "probes",
        "Linear against non-linear probes",
        "Further right is more accurate and the dotted line is chance; a control that scores as well as the model "
        "shows how little this test asks.",
        [*views, published] if source.if_papers(views) else views,
    )


def _layers(source: SpatialView) -> Panel:
    rows = source.measured("decode", variant="layers")
    grids = {
        series.name: {
            name: {layer: cell.mark() for layer, cell in own.where(item=name).along("site").items()}
            for name in source.relations
        }
        for condition, series in CONDITIONS.items()
        if (own := rows.where(condition=condition))
    }

    def by_relation(here: Rows, layer: int) -> View:
        return View(tables=[table("Accuracy by relation", [facet("", SHARE, items(here, "All"))])])

    note = f"The paper's Figure 7, for {LLAMA_3B.name}, has high accuracy at every layer past the third."
    return Panel(
        "decode-heatmap",
        "Each relation at every layer",
        "Lighter is more accurate, so a dark row is a relation that the probe tends to miss.",
        [
            View(heatmaps(grids, SHARE, measure="Accuracy"), note=source.if_papers(note) or ""),
            *source.by_layer(rows, by_relation),
        ],
    )


def decoding_section(source: SpatialView) -> Section:
    return Section(
        ["decode"],
        "Reading the relation",
        f"A probe sees the model's state at the last word of {source.quoted('statement')}, and names the relation. "
        "It is tested on objects that it never saw. The answer is a word of the sentence, so this is the easy test.",
        [_probes(source), _layers(source)],
    )


def wording_name(source: SpatialView, wording: str) -> str:
    """A wording, by its first two phrases."""
    return "“{}”, “{}”, …".format(*source.phrases[wording].values())


def wording_section(source: SpatialView) -> Section:
    others = [name for name in source.phrases if name not in ("space", "antonyms")]
    names = {"same words": "The same words"} | {name: wording_name(source, name) for name in others}
    headings = {"space": "The same words"} | {name: f"Other wording {at}" for at, name in enumerate(others, start=1)}
    headings |= {"antonyms": "Antonyms"} if "antonyms" in source.phrases else {}
    phrases = [[source.phrases[name][side] for name in headings] for side in source.relations]
    topic = source.world["topic"]

    def view(rows: Rows, layer: int) -> View:
        lines = rows.each("item", names | {"other antonyms": "Opposites of another kind"})
        facets = [facet("Steps moved along the axis", NUMBER, lines, 1)]
        note = (
            f"Opposites of another kind are the antonyms for the model, and the words for {topic} for the antonym "
            "control. Each such pair is scored on whichever axis suits it best."
        )
        tables = [table("Steps moved", facets), word_table("The words", list(headings.values()), phrases, aside=True)]
        return View(dots(facets), tables, note if rows.where(item="other antonyms") else "")

    panel = Panel(
        "carry",
        "How far other words move along the axes",
        f"A score of 1 is a full step; axes that are about {topic} give other words for it a high score, and "
        "opposites of another kind a score near 0.",
        source.by_layer(source.measured("wording"), view),
    )
    opening = "A probe learns the axes from one set of words, and then reads sentences that use other words."
    return Section(["wording"], "Other wordings", opening, [panel])
