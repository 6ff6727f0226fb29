"""Can the stated relation be read, on unseen objects? The paper's Table 4 and Figure 7."""

from functools import partial

from torch import Tensor
from torch.nn.functional import one_hot

from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.readout import best_class
from worldprobe.analysis.ridge import RidgeProbe, fit_least_squares
from worldprobe.analysis.trained import MLPProbe, fit_mlp
from worldprobe.studies.notes import Notes
from worldprobe.studies.spatial.probes import (
    at_best_layer,
    code_probe,
    code_split,
    paper_probe,
    relation_codes,
    ridge_probe,
    statements,
)
from worldprobe.studies.spatial.study import Condition, Study, over_objects, per_layer, read
from worldprobe.studies.verdicts import Comparison, Evidence

_SMALLEST_GAIN = 0.1


@per_layer
def least_squares_probe(study: Study, condition: Condition, layer: int) -> RidgeProbe:
    reading = statements(study, condition)
    targets = one_hot(relation_codes(reading, condition)).double()
    return fit_least_squares(reading.states(layer)[reading.train], targets[reading.train])


@per_layer
def _mlp_probe(study: Study, condition: Condition, layer: int) -> MLPProbe:
    reading = statements(study, condition)
    states, labels = reading.states(layer), relation_codes(reading, condition)
    held_out = (states[reading.validation], labels[reading.validation])
    return fit_mlp(states[reading.train], labels[reading.train], validation=held_out, seed=study.seed)


def _predictions(study: Study, condition: Condition, layer: int, states: Tensor) -> dict[str, Tensor]:
    return {
        "softmax": paper_probe(study, condition, layer).predict(states),
        "mlp": _mlp_probe(study, condition, layer).predict(states),
        "least_squares": best_class(least_squares_probe(study, condition, layer).predict(states)),
        "ridge": best_class(ridge_probe(study, condition, layer).probe.predict(states)),
    }


def _table(study: Study, condition: Condition, layer: int, notes: Notes) -> None:
    tests = {"paper": statements(study, condition).where(split="test")}
    tests["two_sentences"] = read(study, condition, "continued")
    for variant, test in tests.items():
        for probe, predicted in _predictions(study, condition, layer, test.states(layer)).items():
            right = predicted == relation_codes(test, condition)
            notes.add("accuracy", test.jackknife.rate(right), variant=variant, probe=probe)

    reading = statements(study, condition, "period")
    held_out = ~code_split(len(reading.rows), study.seed)
    right = code_probe(study, condition, layer).predict(reading.states(layer)) == relation_codes(reading, condition)
    accuracy = over_objects(reading.rows[held_out.numpy()]).rate(right[held_out])
    notes.add("accuracy", accuracy, variant="code", probe="softmax")

    softmax, ridge = paper_probe(study, condition, layer), ridge_probe(study, condition, layer).probe
    for name, weights, bias in [("softmax", softmax.weights, softmax.bias), ("ridge", ridge.weights, ridge.bias)]:
        notes.keep(f"{name}_weights", weights.T)
        notes.keep(f"{name}_bias", bias)


def run(study: Study, notes: Notes) -> None:
    for condition in study.conditions:
        reading = statements(study, condition)
        truth = relation_codes(reading, condition)[reading.test]
        for layer in study.every_layer:
            here = notes.under(variant="layers", condition=condition.name, site=layer, probe="ridge")
            right = ridge_probe(study, condition, layer).labels[reading.test] == truth
            here.add("accuracy", reading.jackknife.rate(right))
            for number, name in enumerate(condition.world.names):
                here.add("accuracy", reading.jackknife.only(truth == number).rate(right), name)
        for layer in study.layers:
            _table(study, condition, layer, notes.under(condition=condition.name, site=layer))


def best_accuracy(study: Study, condition: Condition) -> tuple[int, Estimate]:
    reading = statements(study, condition)
    probe = partial(ridge_probe, study, condition)
    return at_best_layer(study.every_layer, probe, reading, relation_codes(reading, condition))


def decodable(study: Study) -> Evidence:
    layer, accuracy = best_accuracy(study, study.model)
    _, shuffled = best_accuracy(study, study.control("shuffled"))
    comparisons = [
        Comparison("shuffled labels", accuracy - shuffled, _SMALLEST_GAIN),
        Comparison("chance", accuracy - 1 / len(study.model.world.names), _SMALLEST_GAIN),
    ]
    finding = (
        f"A linear probe at layer {layer} reads the relation in {accuracy.value:.0%} of sentences about unseen "
        f"objects, against {shuffled.value:.0%} with shuffled labels"
    )
    return Evidence(comparisons, finding, layer)
