"""Where the objects lie in the relations' subspace: in the plane, and in a view that turns."""

from functools import partial
from typing import Any

from worldprobe.papers.spatial.figures.published import LLAMA_3B, OBJECT_ABOVE_COSINE, OBJECT_PURITY, OBJECTS_LAYER
from worldprobe.papers.spatial.figures.view import CONDITIONS, SpatialView, facet, items, per_condition
from worldprobe.report import planes
from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.charts import dots, figure
from worldprobe.report.facets import table
from worldprobe.report.rows import Mark, Rows
from worldprobe.report.styles import COSINE, SHARE

_MENTIONS = {"first": "First object", "second": "Second object", "first mention": "Before the relation (null)"}


def _clouds(source: SpatialView, rows: Rows, layer: int) -> View:
    plots = []
    for name, record in per_condition(rows):
        traces = []
        for number, side in enumerate(source.sides[: len(record["items"])]):
            chosen = [at for at, label in enumerate(record["labels"]) if label == number]
            names = [f"{record['objects'][at]} (stated: {source.sides_in(name)[number].name})" for at in chosen]
            traces.append(planes.cloud(side, [record["points"][at] for at in chosen], hovertext=names))
        plots.append(planes.plane(CONDITIONS[name].name, traces, planes.reach(record["points"])))
    return View(figure(plots, source.sides[:4], 140, 5))


def _scores(source: SpatialView, dimensions: int, rows: Rows, layer: int) -> View:
    cosines = rows.where(metric="cosine")
    above = f"{_MENTIONS['first']}, {source.relations[0]}"
    series = LLAMA_3B.series(OBJECTS_LAYER)
    numbers = {above: Mark(OBJECT_ABOVE_COSINE)}, {_MENTIONS["first"]: Mark(OBJECT_PURITY)}
    alignment, purity = ({series: marks} if source.if_papers(dimensions == 2) else None for marks in numbers)
    aligned = cosines.where(item="all").each("tokens", _MENTIONS)
    aligned[above] = cosines.where(tokens="first", item=source.relations[0])
    pure = rows.where(metric="purity").each("tokens", _MENTIONS)
    facets = [
        facet("Cosine with the direction of the object's side", COSINE, aligned, 0, alignment),
        facet("Purity of k-means clusters", SHARE, pure, 1 / (2 * dimensions), purity),
        facet("Mirroring", COSINE, {"First object, second reversed": rows.where(metric="mirror_cosine")}, 0),
        facet("Variance explained", SHARE, {"Top three components": rows.where(metric="variance_explained")}),
    ]
    sides = [facet(name, COSINE, items(own, "Mean")) for name, own in cosines.each("tokens", _MENTIONS).items()]
    note = (
        f"For {LLAMA_3B.name} at layer {OBJECTS_LAYER}, the paper puts the variance explained at close to 100%. "
        "In the plane that always holds: three components span any four centred vectors."
    )
    return View(
        dots(facets, 2),
        [table("Object positions", facets), table("Cosines by side", sides)],
        source.if_papers(note) or "",
    )


def objects_section(source: SpatialView) -> Section:
    flat = source.exhibit("objects", dimensions=2)
    rows = source.measured("objects")
    panels = [
        Panel(
            "object-clouds",
            "Objects in the plane",
            "Each point is an object, marked by the relation that was stated; if objects have positions, the marks "
            "cluster, and the second object's picture mirrors the first's.",
            [
                view
                for name, own in flat.each("tokens", _MENTIONS).items()
                for view in source.by_layer(own, partial(_clouds, source), name)
            ],
        ),
        Panel(
            "object-scores",
            "Alignment, clusters and mirroring",
            "Further right is better, and the null should stay near the dotted line, which is chance.",
            [
                view
                for size in sorted(rows.distinct("dimensions"))
                for view in source.by_layer(rows.where(dimensions=size), partial(_scores, source, size), f"{size}-D")
            ],
        ),
    ]
    opening = (
        f"After {source.quoted('statement')}, each object is named again, and its state there is projected onto the "
        "relations' subspace. The first object's first mention comes before the relation, so it serves as a null."
    )
    return Section(["objects"], "Where the objects are", opening, panels)


def _space(source: SpatialView, control: str, rows: Rows, layer: int) -> View:
    """The figure that `space.js` draws: the model beside one control, if that was measured."""
    names = [name for name in dict.fromkeys(["model", control]) if rows.where(condition=name)]
    return View({"kind": "space", "scenes": [_scene(source, name, rows.where(condition=name)) for name in names]})


def _scene(source: SpatialView, condition: str, rows: Rows) -> dict[str, Any]:
    """Each dot is [x, y, z, side, hollow, name]."""
    tips = rows.where(experiment="inverse").one()
    points: list[list[Any]] = []
    for second, mention in enumerate(("first", "second")):
        if record := rows.where(experiment="objects", tokens=mention).one():
            # The second object is on the side opposite to the stated one, and opposites differ in their last bit.
            columns = zip(record["points"], record["labels"], record["objects"], strict=True)
            points += [[*point, label ^ second, second, name] for point, label, name in columns]
    sides = [{"name": side.name, "colour": side.colour, "path": side.path} for side in source.sides_in(condition)[:6]]
    return {
        "title": CONDITIONS[condition].name,
        "sides": sides,
        "arrows": tips["points"] if tips else [],
        "dots": points,
    }


def space_section(source: SpatialView) -> Section:
    rows = source.exhibit("vectors", variant="paper", source="softmax") + source.exhibit("objects")
    rows = rows.where(dimensions=3)
    controls = [name for name in CONDITIONS if name != "model" and rows.where(condition=name)]
    panel = Panel(
        "space",
        "Relations and objects",
        "In a map the arrows form three straight axes at right angles, and each object lies toward the "
        "arrow of its own colour; drag, or use the arrow keys, to turn the view.",
        [
            view
            for name in controls or ["model"]
            for view in source.by_layer(rows, partial(_space, source, name), f"Beside: {CONDITIONS[name].name}")
        ],
    )
    opening = (
        "The weights of the paper's probe for up to six relations, reduced to three dimensions by PCA, and the test "
        "objects projected into the same space. Compare the controls before trusting the shape. The verdicts use a "
        "ridge probe, whose axes may differ from these."
    )
    return Section(["three-dimensions"], "The space in 3-D", opening, [panel])
