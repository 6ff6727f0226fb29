"""Can the stated relation be read, on unseen objects? The paper's Table 4 and Figure 7."""

from typing import Any

from torch import Tensor
from torch.nn.functional import one_hot

from worldprobe.analysis import best_class
from worldprobe.analysis.ridge import RidgeProbe, fit_least_squares
from worldprobe.analysis.trained import MLPProbe, fit_mlp
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.comparisons import against_floors, planted_code_found
from worldprobe.core.context import Condition
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan
from worldprobe.papers.spatial.experiments.conditions import SpatialContext, over_objects, per_layer, world_of
from worldprobe.papers.spatial.experiments.probes import (
    code_probe,
    code_split,
    paper_probe,
    relation_codes,
    relation_scan,
    statements,
)

_SMALLEST_GAIN = 0.1


@per_layer
def least_squares_probe(context: SpatialContext, condition: Condition, layer: int) -> RidgeProbe:
    data = statements(context, condition)
    targets = one_hot(relation_codes(context, data)).double()
    return fit_least_squares(data.states(layer)[data.train], targets[data.train])


@per_layer
def _mlp_probe(context: SpatialContext, condition: Condition, layer: int) -> MLPProbe:
    data = statements(context, condition)
    states = data.states(layer)
    labels = relation_codes(context, data)
    held_out = (states[data.validation], labels[data.validation])
    return fit_mlp(states[data.train], labels[data.train], validation=held_out, seed=context.seed)


def _predictions(context: SpatialContext, condition: Condition, layer: int, states: Tensor) -> dict[str, Tensor]:
    return {
        "softmax": paper_probe(context, condition, layer).predict(states),
        "mlp": _mlp_probe(context, condition, layer).predict(states),
        "least_squares": best_class(least_squares_probe(context, condition, layer).predict(states)),
        "ridge": best_class(relation_scan(context, condition).probe(layer).predict(states)),
    }


def _table(context: SpatialContext, condition: Condition, layer: int, log: MeasurementLog) -> None:
    tests = {"paper": statements(context, condition).where(split="test")}
    tests["two_sentences"] = condition.read("continued")
    for variant, test in tests.items():
        for probe, predicted in _predictions(context, condition, layer, test.states(layer)).items():
            right = predicted == relation_codes(context, test)
            log.add("accuracy", test.jackknife.rate(right), variant=variant, probe=probe)

    data = statements(context, condition, "period")
    held_out = ~code_split(len(data.rows), context.seed)
    right = code_probe(context, condition, layer).predict(data.states(layer)) == relation_codes(context, data)
    accuracy = over_objects(data.rows[held_out.numpy()]).rate(right[held_out])
    log.add("accuracy", accuracy, variant="code", probe="softmax")

    softmax = paper_probe(context, condition, layer)
    ridge = relation_scan(context, condition).probe(layer)
    for name, weights, bias in [("softmax", softmax.weights, softmax.bias), ("ridge", ridge.weights, ridge.bias)]:
        log.save(f"{name}_weights", weights.T)
        log.save(f"{name}_bias", bias)


def run(context: SpatialContext, log: MeasurementLog) -> None:
    for condition in context.conditions:
        log.under(variant="layers").add_scan(
            relation_scan(context, condition), title="the stated relation", chance=1 / len(world_of(context).names)
        )
        for layer in context.shared.layers:
            _table(context, condition, layer, log.under(condition=condition.name, site=layer))


def above_chance(context: SpatialContext) -> list[Contrast]:
    """The positive control of the claims about the probe's weights. It needs none of the study's controls."""
    chance = 1 / len(world_of(context).names)
    return against_floors(relation_scan(context, context.model), {"chance": chance}, _SMALLEST_GAIN)


def relation_read(context: SpatialContext) -> str:
    """What `above_chance` gave, in words."""
    accuracy = relation_scan(context, context.model).score().value
    chance = 1 / len(world_of(context).names)
    return f"the stated relation is read in {accuracy:.0%} of sentences, where chance is {chance:.0%}"


def planted_code(scan: Scan) -> dict[str, Any]:
    """The positive control of a claim that rests on this scan, as arguments of its `Evidence`."""
    found = planted_code_found(scan)
    words = f"the probe finds {found:.0%} of a weak code that is planted in the same states"
    return {"positive_control": words, "quoted": {"what the probe finds of a planted code": found}}


def decodable(context: SpatialContext) -> Evidence:
    scan = relation_scan(context, context.model)
    shuffled = relation_scan(context, context.controls["shuffled"]).score()
    contrasts = [*against_floors(scan, {"shuffled labels": shuffled}, _SMALLEST_GAIN), *above_chance(context)]
    finding = (
        f"A linear probe at layer {scan.site} reads the relation in {scan.score().value:.0%} of sentences about unseen "
        f"objects, against {shuffled.value:.0%} with shuffled labels at their own best layer"
    )
    return Evidence(contrasts, finding, scan.site, **planted_code(scan))
