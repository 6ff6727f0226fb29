"""Which side the named object is on."""

from worldprobe.papers.spatial.figures.decoding import wording_name
from worldprobe.papers.spatial.figures.view import CONDITIONS, SpatialView, compared, facet, per_condition
from worldprobe.report.blocks import Panel, Section, View
from worldprobe.report.rows import Rows
from worldprobe.report.styles import COSINE, SHARE

_WORDS_ALONE = 0.5
_ROLES = {"all": "Either object", "first": "The first object", "second": "The second object"}
_CHOSEN = "At the chosen layer"
_BEST = "At the best layer"


def binding_section(source: SpatialView) -> Section:
    rows = source.measured("binding")
    answers = rows.where(probe="answers")
    probed = Rows([row for row in rows if row["probe"] != "answers"])
    best = {name: record["site"] for name, record in per_condition(source.exhibit("best_layers"))}
    at_best = Rows([row for row in probed if row["site"] == best.get(row["condition"])])
    which = ", ".join(f"{CONDITIONS[name].name.lower()} {layer}" for name, layer in best.items())
    best_note = f"The best layers, chosen on validation objects: {which}."

    templates = source.world["shapes"] | {"converse": source.world["converse"]}
    stated, same_scene, same_words = map(source.quoted, ("statement", "converse", "swapped"))

    def transfer(here: Rows, layer: int | None = None) -> View:
        here += answers
        retold = here.where(variant="transfer")
        names = {
            item: wording_name(source, item) if item in source.phrases else f"“{templates[item]}”"
            for item in retold.distinct("item")
        }
        facets = [
            facet("Told as in training", SHARE, here.where(variant="layers").each("item", _ROLES), _WORDS_ALONE),
            facet("Told another way", SHARE, retold.each("item", names), _WORDS_ALONE),
        ]
        return compared("Accuracy", facets, best_note if layer is None else "")

    def converse(here: Rows, layer: int | None = None) -> View:
        names = {"same scene": f"Same scene: {same_scene}", "same words": f"Same words: {same_words}"}
        spaces = here.where(variant="converse").each("space", {"raw": "Full space", "probe": "As the probe reads it"})
        facets = [facet(title, COSINE, own.each("item", names), 0) for title, own in spaces.items()]
        return compared(f"Cosine with {stated}", facets, best_note if layer is None else "")

    panels = [
        Panel(
            "transfer",
            "The probe beside the model's answers, and on new wordings",
            "A probe that reads the scene keeps its accuracy when the same scene is told another way.",
            [*source.by_layer(probed, transfer, _CHOSEN), transfer(at_best).at(choice=_BEST)],
        ),
        Panel(
            "converse",
            "Same scene, or same words?",
            f"Each dot is a cosine with the state after {stated}; a state that holds the scene is nearer to "
            f"{same_scene} than to {same_words}.",
            [*source.by_layer(probed, converse, _CHOSEN), converse(at_best).at(choice=_BEST)],
        ),
    ]
    opening = (
        f"After {source.world['examples']} worked examples, the model reads {stated}, and then "
        f"“{source.world['question']}”. The answer, “{source.relations[1]}”, "
        "depends on the relation and on which object is named. The paper has no such test."
    )
    return Section(["binding"], "Which object is where", opening, panels)
