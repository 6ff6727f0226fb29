"""Do the axes carry over to other words for space, and not to other antonyms?

A ridge probe reads a sentence's coordinates. The transfer score of two opposite phrases is how far apart it puts them
along an axis, where 1 is as far as the true positions are.
"""

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Condition, Observations
from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan
from worldprobe.core.targets import Target
from worldprobe.papers.spatial.experiments.conditions import (
    RIDGE,
    SpatialContext,
    conditions_on,
    over_objects,
    remembered,
    world_of,
)
from worldprobe.papers.spatial.experiments.decode import above_chance, relation_read
from worldprobe.papers.spatial.experiments.probes import relation_codes, statements

_SMALLEST_TRANSFER = 0.1
# Other words for space must transfer at least this many times as far as other antonyms.
_ANTONYM_WEIGHT = 2


@remembered
def _axis_scan(context: SpatialContext, condition: Condition) -> Scan:
    data = statements(context, condition)
    axes = world_of(context).axes
    ends = torch.kron(torch.eye(axes), torch.tensor([[1.0], [-1.0]])).double()
    return data.replace(truth={"axes": Target(ends[relation_codes(context, data)])}).scan(RIDGE)["axes"]


def _transfers(context: SpatialContext, condition: Condition, layer: int, data: Observations) -> Tensor:
    """Returns the transfer score of each pair of opposites along each axis, with shape (replicates, pairs, axes)."""
    places = _axis_scan(context, condition).probe(layer).predict(data.states(layer))
    labels = relation_codes(context, data)
    means = over_objects(data.rows).class_means(places, labels, len(world_of(context, condition).names))
    return (means[:, 0::2] - means[:, 1::2]) / 2


def _own_axis(context: SpatialContext, condition: Condition, layer: int, data: Observations) -> Estimate:
    transfers = _transfers(context, condition, layer, data)
    return Estimate(transfers.diagonal(dim1=1, dim2=2).mean(dim=1), len(data.rows))


def _any_axis(context: SpatialContext, condition: Condition, layer: int, data: Observations) -> Estimate:
    """Words of another kind have no axis of their own, so each pair gets the axis and sign that suit it best."""
    return Estimate(_transfers(context, condition, layer, data).abs().amax(dim=2).mean(dim=1), len(data.rows))


def run(context: SpatialContext, log: MeasurementLog, further: bool = False) -> None:
    has_antonyms = bool(context.controls and world_of(context).antonyms)
    for condition in conditions_on(context, "reworded", further):
        for layer in context.shared.layers:
            here = log.under(variant="carry", condition=condition.name, site=layer, probe="ridge")
            same = statements(context, condition).where(split="test")
            here.add("carry", _own_axis(context, condition, layer, same), "same words")
            here.save("axes", _axis_scan(context, condition).probe(layer).weights.T)
            for wording in world_of(context, condition).wordings:
                reworded = condition.read("reworded").where(split="test", wording=wording)
                here.add("carry", _own_axis(context, condition, layer, reworded), wording)
            if has_antonyms and condition.name in ("model", "antonyms"):
                other = context.controls["antonyms"] if condition is context.model else context.model
                foreign = statements(context, other).where(split="test")
                here.add("carry", _any_axis(context, condition, layer, foreign), "other antonyms")


def specific(context: SpatialContext) -> Evidence:
    def transfers(layer: int, split: str) -> tuple[Estimate, Estimate]:
        reworded = context.model.read("reworded").where(split=split)
        antonyms = statements(context, context.controls["antonyms"]).where(split=split)
        return _own_axis(context, context.model, layer, reworded), _any_axis(context, context.model, layer, antonyms)

    def lead(layer: int | str, _: RidgeProbe) -> float:
        spatial, antonyms = transfers(int(layer), "validation")
        return spatial.value - _ANTONYM_WEIGHT * antonyms.value

    layer = int(_axis_scan(context, context.model).choose(lead, context.shared.layers))
    labels = {"variant": "carry", "condition": "model", "site": layer, "probe": "ridge", "metric": "carry"}
    spatial, antonyms = transfers(layer, "test")
    spatial = spatial.labelled(item="other words", **labels)
    antonyms = antonyms.labelled(item="other antonyms", **labels)
    # The words alone may already lie along the axes, and then the network has added nothing.
    bag = context.controls["embeddings"]
    in_words = _own_axis(context, bag, layer, bag.read("reworded").where(split="test"))
    in_words = in_words.labelled(item="other words", **labels | {"condition": bag.name})
    topic = world_of(context).topic
    one, other, *_ = world_of(context, context.controls["antonyms"]).relations
    finding = (
        f"At layer {layer}, other words for {topic} move a sentence {spatial.value:.2f} of a step along the axes, "
        f"against {in_words.value:.2f} in a bag of embeddings, and antonyms such as {one.word} and {other.word} move "
        f"it {antonyms.value:.2f}"
    )
    contrasts = [
        Contrast("twice other antonyms", spatial, antonyms, _SMALLEST_TRANSFER, _ANTONYM_WEIGHT),
        Contrast("the bag of embeddings", spatial, in_words, _SMALLEST_TRANSFER),
    ]
    return Evidence(
        contrasts,
        finding,
        layer,
        presumes=above_chance(context),
        positive_control=relation_read(context),
        quoted={"other antonyms": antonyms},
    )
