"""Which side is the named object on? That takes the relation and the object's role, so words alone give 0.5."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch import Tensor

from worldprobe.analysis import best_class, cosine
from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Evidence
from worldprobe.core.comparisons import against_floors, against_twins
from worldprobe.core.context import Condition
from worldprobe.core.dataset import Dataset
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan
from worldprobe.papers.spatial.experiments.answers import ask
from worldprobe.papers.spatial.experiments.conditions import (
    SpatialContext,
    codes,
    conditions_on,
    flags,
    language_model,
    opposites,
    world_of,
)
from worldprobe.papers.spatial.experiments.decode import planted_code

_WORDS_ALONE = 0.5
_SMALLEST_GAIN = 0.05
# Twins of real networks score from 0.47 to 0.54, which is about what words alone give.
_TWINS_SPREAD = 0.05


def side_codes(context: SpatialContext, data: Dataset) -> Tensor:
    return codes(data.rows["side"].tolist(), world_of(context).names)


def side_scan(condition: Condition) -> Scan:
    return condition.scan(dataset="questions")


def _transfer(context: SpatialContext, condition: Condition, layer: int, log: MeasurementLog) -> None:
    retold = condition.read("retold")
    probe = side_scan(condition).probe(layer)
    for template in retold.rows["telling"].unique():
        data = retold.where(telling=template)
        right = best_class(probe.predict(data.states(layer))) == side_codes(context, data)
        log.add("accuracy", data.jackknife.rate(right), template, variant="transfer", probe="ridge")


def _converse(context: SpatialContext, condition: Condition, layer: int, log: MeasurementLog) -> None:
    """ "A is above B" against "B is below A", the same scene, and against "B is above A", the same words.

    Each is read where the same object is asked about, and centred over the relations, which removes the objects.
    """
    converse = condition.read("retold").where(telling="converse")
    relations = len(world_of(context, condition).names)
    states = converse.states(layer)
    direct = condition.read("questions").where(split="test").states(layer)[: len(states)]
    # Rows run by pair, then relation, then the object that is asked about.
    direct, states = (values.double().unflatten(0, (-1, relations, 2)) for values in (direct, states))
    direct, same_words = (values - values.mean(dim=1, keepdim=True) for values in (direct, states.flip(2)))
    same_scene = same_words[:, opposites(world_of(context))]
    weights = side_scan(condition).probe(layer).weights.double()
    for item, other in [("same scene", same_scene), ("same words", same_words)]:
        for space, cosines in [("raw", cosine(direct, other)), ("probe", cosine(direct @ weights, other @ weights))]:
            log.add("cosine", converse.jackknife.mean(cosines.flatten()), item, variant="converse", space=space)


def _own_answers(context: SpatialContext, templates: Mapping[str, pd.DataFrame], log: MeasurementLog) -> None:
    world = world_of(context)
    for template, rows in templates.items():
        # An answer may use the statement's wording or that of the worked examples.
        (answers,) = ask(context, rows, {"unedited": []}, world.relations + world.wordings.get(template, ())).values()
        right = answers.give(rows["side"])
        variant = "layers" if template == "all" else "transfer"
        log.add("accuracy", answers.jackknife.rate(right), template, variant=variant)
        for role in ("first", "second") if template == "all" else ():
            log.add("accuracy", answers.jackknife.only(flags(rows["asked"] == role)).rate(right), role, variant=variant)


def run_probes(context: SpatialContext, log: MeasurementLog, further: bool = False) -> None:
    for condition in conditions_on(context, "questions", further):
        scan = side_scan(condition)
        log.under(variant="layers").add_scan(scan, title="the named object's side", chance=_WORDS_ALONE)
        log.plot_data("best_layers", condition=condition.name, site=scan.site)
    for condition in conditions_on(context, "retold", further):
        scan = side_scan(condition)
        for layer in sorted({*context.shared.layers, int(scan.site)}):
            here = log.under(condition=condition.name, site=layer)
            _transfer(context, condition, layer, here)
            _converse(context, condition, layer, here)
            here.save("ridge_weights", scan.probe(layer).weights.T)
            here.save("ridge_bias", scan.probe(layer).bias)


def run(context: SpatialContext, log: MeasurementLog) -> None:
    corpus = context.shared.corpus
    model = language_model(context)
    templates = {"all": corpus.questions.query("split == 'test'")} | dict(list(corpus.retold.groupby("telling")))
    with model.about_to_continue([text for rows in templates.values() for text in rows["text"]]):
        run_probes(context, log)
        _own_answers(context, templates, log.under(condition="model", site=model.depth, probe="answers"))


def bound(context: SpatialContext) -> Evidence:
    def measure(twin: Condition) -> tuple[Any, Estimate]:
        return side_scan(twin).merit(), side_scan(twin).score()

    scan = side_scan(context.model)
    bag = side_scan(context.controls["embeddings"]).score()
    floors: dict[str, Estimate | float] = {"the relation's word alone": _WORDS_ALONE, "the bag of embeddings": bag}
    contrasts = against_floors(scan, floors, _SMALLEST_GAIN)
    accuracy = scan.score()
    is_read = all(one.verdict == "supported" for one in contrasts)
    twins = against_twins(context, accuracy, measure, _SMALLEST_GAIN, spread=_TWINS_SPREAD, most=6 if is_read else 1)
    finding = (
        f"At layer {scan.site}, the side of the named object is read in {accuracy.value:.0%} of questions about unseen "
        f"objects, against {(accuracy - twins.effect).value:.0%} for the untrained network at its own best layer, and "
        f"{bag.value:.0%} from a bag of embeddings"
    )
    return Evidence([twins], finding, scan.site, presumes=contrasts, **planted_code(scan))
