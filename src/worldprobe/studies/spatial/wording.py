"""Do the axes carry over to other words for space, and not to other antonyms?

A ridge probe reads a sentence's coordinates. The carry of two opposite phrases is how far apart it puts them along
an axis, where 1 is as far as the true positions are.
"""

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.readout import regress
from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.studies.notes import Notes
from worldprobe.studies.spatial.probes import relation_codes, statements
from worldprobe.studies.spatial.study import Condition, Reading, Study, over_objects, per_layer, read
from worldprobe.studies.verdicts import Comparison, Evidence

_SMALLEST_CARRY = 0.1
# Other words for space must carry at least this many times as far as other antonyms.
_ANTONYM_WEIGHT = 2


@per_layer
def _axis_probe(study: Study, condition: Condition, layer: int) -> RidgeProbe:
    reading, relations = statements(study, condition), len(condition.world.names)
    ends = torch.kron(torch.eye(relations // 2), torch.tensor([[1.0], [-1.0]]))
    targets = ends[relation_codes(reading, condition)]
    return regress(reading.states(layer), targets, reading.train, reading.validation).probe


def _carries(study: Study, condition: Condition, layer: int, reading: Reading) -> Tensor:
    """Of each pair of opposites along each axis: (replicates, pairs, axes)."""
    places = _axis_probe(study, condition, layer).predict(reading.states(layer))
    labels = relation_codes(reading, condition)
    means = over_objects(reading.rows).class_means(places, labels, len(condition.world.names))
    return (means[:, 0::2] - means[:, 1::2]) / 2


def _own_axis(study: Study, condition: Condition, layer: int, reading: Reading) -> Estimate:
    carries = _carries(study, condition, layer, reading)
    return Estimate(carries.diagonal(dim1=1, dim2=2).mean(dim=1), len(reading.rows))


def _any_axis(study: Study, condition: Condition, layer: int, reading: Reading) -> Estimate:
    """Words of another kind have no axis of their own, so each pair gets the axis and sign that suit it best."""
    return Estimate(_carries(study, condition, layer, reading).abs().amax(dim=2).mean(dim=1), len(reading.rows))


def run(study: Study, notes: Notes) -> None:
    has_antonyms = bool(study.controls and study.model.world.antonyms)
    for condition in study.conditions:
        for layer in study.layers:
            here = notes.under(variant="carry", condition=condition.name, site=layer, probe="ridge")
            same = statements(study, condition).where(split="test")
            here.add("carry", _own_axis(study, condition, layer, same), "same words")
            here.keep("axes", _axis_probe(study, condition, layer).weights.T)
            for wording in condition.world.wordings:
                reworded = read(study, condition, "reworded").where(split="test", wording=wording)
                here.add("carry", _own_axis(study, condition, layer, reworded), wording)
            if has_antonyms and condition.reader is study.subject and not condition.shuffled:
                other = study.control("antonyms") if condition is study.model else study.model
                foreign = statements(study, other).where(split="test")
                here.add("carry", _any_axis(study, condition, layer, foreign), "other antonyms")


def specific(study: Study) -> Evidence:
    def carries(layer: int, split: str) -> tuple[Estimate, Estimate]:
        reworded = read(study, study.model, "reworded").where(split=split)
        antonyms = statements(study, study.control("antonyms")).where(split=split)
        return _own_axis(study, study.model, layer, reworded), _any_axis(study, study.model, layer, antonyms)

    def lead(spatial: Estimate, antonyms: Estimate) -> Estimate:
        return spatial - antonyms * _ANTONYM_WEIGHT

    layer = max(study.layers, key=lambda layer: lead(*carries(layer, "validation")).value)
    spatial, antonyms = carries(layer, "test")
    topic, (one, other, *_) = study.model.world.topic, study.control("antonyms").world.relations
    finding = (
        f"At layer {layer}, other words for {topic} move a sentence {spatial.value:.2f} of a step along the axes, "
        f"and antonyms such as {one.word} and {other.word} move it {antonyms.value:.2f}"
    )
    return Evidence([Comparison("twice other antonyms", lead(spatial, antonyms), _SMALLEST_CARRY)], finding, layer)
