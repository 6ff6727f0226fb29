"""Which side is the named object on? That takes the relation and the object's role, so words alone give 0.5."""

from functools import partial

import pandas as pd
from torch import Tensor

from worldprobe.analysis.geometry import cosine
from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.readout import Readout, best_class, classify
from worldprobe.studies.notes import Notes
from worldprobe.studies.spatial.answers import ask
from worldprobe.studies.spatial.probes import accuracy_of, at_best_layer
from worldprobe.studies.spatial.study import Condition, Reading, Study, codes, flags, per_layer, read
from worldprobe.studies.verdicts import Comparison, Evidence

_WORDS_ALONE = 0.5
_SMALLEST_GAIN = 0.05


def side_codes(reading: Reading, condition: Condition) -> Tensor:
    return codes(reading.rows["side"].tolist(), condition.world.names)


@per_layer
def side_probe(study: Study, condition: Condition, layer: int) -> Readout:
    reading = read(study, condition, "questions")
    return classify(reading.states(layer), side_codes(reading, condition), reading.train, reading.validation)


def best_accuracy(study: Study, condition: Condition) -> tuple[int, Estimate]:
    reading = read(study, condition, "questions")
    probe = partial(side_probe, study, condition)
    return at_best_layer(study.every_layer, probe, reading, side_codes(reading, condition))


def _transfer(study: Study, condition: Condition, layer: int, notes: Notes) -> None:
    retold, probe = read(study, condition, "retold"), side_probe(study, condition, layer).probe
    for telling in retold.rows["telling"].unique():
        reading = retold.where(telling=telling)
        right = best_class(probe.predict(reading.states(layer))) == side_codes(reading, condition)
        notes.add("accuracy", reading.jackknife.rate(right), telling, variant="transfer", probe="ridge")


def _converse(study: Study, condition: Condition, layer: int, notes: Notes) -> None:
    """ "A is above B" against "B is below A", the same scene, and against "B is above A", the same words.

    Each is read where the same object is asked about, and centred over the relations, which removes the objects.
    """
    converse = read(study, condition, "retold").where(telling="converse")
    relations, states = len(condition.world.names), converse.states(layer)
    direct = read(study, condition, "questions").where(split="test").states(layer)[: len(states)]
    # Rows run by pair, then relation, then the object that is asked about.
    direct, states = (values.double().unflatten(0, (-1, relations, 2)) for values in (direct, states))
    direct, same_words = (values - values.mean(dim=1, keepdim=True) for values in (direct, states.flip(2)))
    same_scene = same_words[:, [number ^ 1 for number in range(relations)]]
    weights = side_probe(study, condition, layer).probe.weights.double()
    for item, other in [("same scene", same_scene), ("same words", same_words)]:
        for space, cosines in [("raw", cosine(direct, other)), ("probe", cosine(direct @ weights, other @ weights))]:
            notes.add("cosine", converse.jackknife.mean(cosines.flatten()), item, variant="converse", space=space)


def _own_answers(study: Study, notes: Notes) -> None:
    world, corpus = study.model.world, study.corpus
    tellings = {"all": corpus.questions.query("split == 'test'")} | dict(list(corpus.retold.groupby("telling")))
    for telling, rows in tellings.items():
        # An answer may use the statement's wording or that of the worked examples.
        answers = ask(study, rows, relations=world.relations + world.wordings.get(telling, ()))
        variant = "layers" if telling == "all" else "transfer"
        notes.add("accuracy", answers.jackknife.rate(answers.give(rows["side"])), telling, variant=variant)
        if telling == "all":
            _by_role(rows, answers.give(rows["side"]), read(study, study.model, "questions"), notes)


def _by_role(rows: pd.DataFrame, right: Tensor, reading: Reading, notes: Notes) -> None:
    for asked in ("first", "second"):
        accuracy = reading.jackknife.only(flags(rows["asked"] == asked)).rate(right)
        notes.add("accuracy", accuracy, asked, variant="layers")


def run(study: Study, notes: Notes) -> None:
    for condition in study.conditions:
        reading = read(study, condition, "questions")
        test_rows, sides = reading.rows[reading.test.numpy()], side_codes(reading, condition)
        for layer in study.every_layer:
            here = notes.under(condition=condition.name, site=layer, probe="ridge")
            readout = side_probe(study, condition, layer)
            here.add("accuracy", accuracy_of(readout, reading, sides), variant="layers")
            _by_role(test_rows, (readout.labels == sides)[reading.test], reading, here)
        best, _ = best_accuracy(study, condition)
        notes.exhibit("best_layers", condition=condition.name, site=best)
        for layer in sorted({*study.layers, best}):
            here = notes.under(condition=condition.name, site=layer)
            _transfer(study, condition, layer, here)
            _converse(study, condition, layer, here)
            here.keep("ridge_weights", side_probe(study, condition, layer).probe.weights.T)
            here.keep("ridge_bias", side_probe(study, condition, layer).probe.bias)
    _own_answers(study, notes.under(condition="model", site=study.subject.depth, probe="answers"))


def bound(study: Study) -> Evidence:
    layer, accuracy = best_accuracy(study, study.model)
    untrained, bag = (best_accuracy(study, study.control(name))[1] for name in ("untrained", "embeddings"))
    comparisons = [
        Comparison("the relation's word alone", accuracy - _WORDS_ALONE, _SMALLEST_GAIN),
        Comparison("the untrained network", accuracy - untrained, _SMALLEST_GAIN),
        Comparison("the bag of embeddings", accuracy - bag, _SMALLEST_GAIN),
    ]
    finding = (
        f"At layer {layer}, the side of the named object is read in {accuracy.value:.0%} of questions about unseen "
        f"objects, against {untrained.value:.0%} untrained and {bag.value:.0%} from a bag of embeddings"
    )
    return Evidence(comparisons, finding, layer)
