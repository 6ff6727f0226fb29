"""Where is the scene? Every layer is probed at several places, and validation scenes choose among them all."""

from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.spatial.experiments import offsets
from worldprobe.papers.spatial.experiments.answers import ask, can_answer, fits
from worldprobe.papers.spatial.experiments.conditions import (
    SpatialContext,
    codes,
    flags,
    over_objects,
    remembered,
    world_of,
)
from worldprobe.papers.spatial.experiments.offsets import HOPS, coordinates, numbers, offset_r2, one_hop_output, still

_SMALLEST_GAIN = 0.02
_ANSWERED_SCENES = 60
# Each place has its table, its reader, and its words.
_PLACES = {
    "statement": ("scenes", offsets.at_statements, "at each object's name in its last statement"),
    "mention": ("scenes", offsets.at_mentions, "where each object is named again"),
    "end": ("scenes", offsets.at_the_end, "at the end of the scene"),
    "question": ("scenes", offsets.at_questions, "at the end of a question"),
    "examples": ("primed", offsets.at_questions, "at the end of a question that follows worked examples"),
}


class _Spot(NamedTuple):
    place: str
    layer: int

    @property
    def labels(self) -> dict[str, str | int]:
        return {"variant": "places", "tokens": self.place, "site": self.layer}

    def __str__(self) -> str:
        return f"layer {self.layer}, {_PLACES[self.place][2]}"


def _places(context: SpatialContext) -> list[str]:
    """Questions need a template that names both objects, and worked examples need room in the context."""
    if not world_of(context).phrasing.comparison:
        return list(_PLACES)[:3]
    return list(_PLACES) if fits(context, "primed") else list(_PLACES)[:4]


@remembered
def _outputs(context: SpatialContext) -> dict[_Spot, Tensor]:
    """Returns the offsets (pairs, coordinates) that are read at each place and layer."""
    corpus = context.shared.corpus
    found = dict[_Spot, Tensor]()
    for place in _places(context):
        table, reader, _ = _PLACES[place]
        data = context.model.read(table)
        read = reader(data.rows, corpus.scene_pairs)
        found |= {_Spot(place, int(layer)): read(data.states(layer)) for layer in data.activations.sites}
    return found


def _best(context: SpatialContext, hops: str, place: str | None = None) -> _Spot:
    """Returns the place and layer that err least on the validation pairs that are so many `hops` apart."""
    pairs = context.shared.corpus.scene_pairs
    outputs = _outputs(context)
    chosen = still(pairs, "validation", hops)
    truth = coordinates(pairs)[chosen]
    spots = [spot for spot in outputs if place in (None, spot.place)]
    return min(spots, key=lambda spot: float((outputs[spot][chosen] - truth).square().sum()))


def _add_answers(context: SpatialContext, place: str, log: MeasurementLog) -> None:
    """An answer is right if its relation holds along its own axis. A probe answers with its longest component."""
    world = world_of(context)
    pairs = context.shared.corpus.scene_pairs
    rows = context.dataset(_PLACES[place][0]).rows
    rows = rows[(rows["read"] == "question") & (rows["split"] == "test")]
    rows = rows[rows["scene"].isin(rows["scene"].unique()[:_ANSWERED_SCENES])]
    pair = numbers(rows, "pair")
    rows = rows.assign(first=rows["object"], second=rows["partner"])
    vectors = torch.tensor([relation.vector for relation in world.relations]).double()
    holds = coordinates(rows) @ vectors.T > 0

    def is_right(output: Tensor) -> Tensor:
        return holds.gather(1, (numbers(rows, "sign")[:, None] * output[pair] @ vectors.T).argmax(1, True))[:, 0]

    spot = _best(context, "2+", place)
    right = {
        ("model", "ridge"): is_right(_outputs(context)[spot]),
        ("one_hop", "ridge"): is_right(one_hop_output(context)),
    }
    if can_answer(context):
        named = pd.Series(ask(context, rows, {"unedited": []})["unedited"].named)
        answered = codes(named.fillna(world.names[0]), world.names)
        right["model", "answers"] = holds.gather(1, answered[:, None])[:, 0] & flags(named.notna())
    log = log.under(**spot.labels | {"variant": "answers"})
    for hops in HOPS:
        if (chosen := still(pairs, "test", hops)[pair]).any():
            jackknife = over_objects(rows).only(chosen)
            log.add("accuracy", jackknife.mean(holds.double().mean(dim=1)), condition="guess", hops=hops)
            for (condition, probe), hits in right.items():
                log.add("accuracy", jackknife.rate(hits), condition=condition, probe=probe, hops=hops)


def run(context: SpatialContext, log: MeasurementLog) -> None:
    pairs = context.shared.corpus.scene_pairs
    for hops in ("1", "2+"):
        if not (chosen := still(pairs, "test", hops)).any():
            continue
        here = log.under(probe="ridge", hops=hops)
        baseline = offset_r2(pairs, one_hop_output(context), chosen)
        here.add("r2", baseline, "offset", condition="one_hop", variant="places")
        for spot, output in _outputs(context).items():
            here.add("r2", offset_r2(pairs, output, chosen), "offset", condition="model", **spot.labels)
        best = _best(context, hops)
        for place in _places(context):
            here.plot_data("scene_places", **_best(context, hops, place).labels, is_best=best.place == place)
    for place in _places(context)[3:]:
        _add_answers(context, place, log)


def _against_the_baseline(context: SpatialContext, hops: str) -> tuple[_Spot, Estimate, Estimate]:
    pairs = context.shared.corpus.scene_pairs
    spot = _best(context, hops)
    labels = {"variant": "places", "item": "offset", "hops": hops, "metric": "r2"}
    own, baseline = (
        offset_r2(pairs, output, still(pairs, "test", hops))
        for output in (_outputs(context)[spot], one_hop_output(context))
    )
    return (
        spot,
        own.labelled(condition="model", **labels | spot.labels),
        baseline.labelled(condition="one_hop", **labels),
    )


def relational(context: SpatialContext) -> Evidence:
    spot, far, baseline = _against_the_baseline(context, "2+")
    finding = (
        f"Offsets between objects that are never mentioned together are read best at {spot}: with an R² of "
        f"{far.value:z.2f}, against {baseline.value:.2f} from adding up what was said of each object"
    )
    contrast = Contrast("the one-hop baseline", far, baseline, _SMALLEST_GAIN)
    obstacle = None
    # Where even stated offsets are not read, the probe may have looked in the wrong places.
    stated_spot, stated, readable = _against_the_baseline(context, "1")
    control = Contrast("half the baseline, on stated offsets", stated, readable, 0, weight=0.5)
    if contrast.verdict != "supported" and control.verdict != "supported":
        obstacle = (
            "even stated offsets are not clearly read over half as well as that sum reads them, so the scene may be "
            "elsewhere"
        )
    gave = (
        f"stated offsets are read with an R² of {stated.value:z.2f} at {stated_spot}, against {readable.value:.2f} "
        "from that sum"
    )
    quoted = {"the model, on stated offsets": stated, "the one-hop baseline, on stated offsets": readable}
    return Evidence([contrast], finding, spot.layer, obstacle, positive_control=gave, quoted=quoted)
