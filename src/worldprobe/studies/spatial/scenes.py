"""Is the offset between two objects read from the difference of their states, however many sentences part them?"""

from collections.abc import Mapping

import pandas as pd
import torch
from torch import Tensor

import worldprobe as wp
from worldprobe.analysis import Jackknife
from worldprobe.studies.spatial.conditions import (
    RIDGE,
    SpatialContext,
    corpus_of,
    flags,
    over_objects,
    remembered,
    world_of,
)

_SMALLEST_GAIN = 0.02
_DRAWN_SCENES = 4
_HOPS = {"1": (1, 1), "2": (2, 2), "3": (3, 3), "4+": (4, 99), "2+": (2, 99)}


def _numbers(rows: pd.DataFrame, column: str) -> Tensor:
    return torch.tensor(rows[column].to_numpy())


def _places(rows: pd.DataFrame, prefix: str = "") -> Tensor:
    """(rows, coordinates)."""
    return torch.tensor(rows.filter(regex=rf"^{prefix}([xyz]|x\d+)$").to_numpy(), dtype=torch.float64)


def _still(pairs: pd.DataFrame, split: str) -> Tensor:
    return flags((pairs["read"] == "still") & (pairs["split"] == split))


class _Offsets(wp.Target):
    """A layer is chosen by the pairs that are never mentioned together."""

    def __init__(self, pairs: pd.DataFrame) -> None:
        super().__init__(_places(pairs))
        self.far = flags(pairs["hops"] >= 2)

    def merit(self, output: Tensor, validation: Tensor) -> float:
        return super().merit(output, validation & self.far)


def _scan(pairs: pd.DataFrame, states: Mapping[int, Tensor]) -> wp.Scan:
    """On the differences between the two objects' `states`, which have a row for each row of the scenes."""
    split = pairs["split"].where(pairs["read"] == "still", "unused")
    dataset = wp.Dataset(None, {"offset": _Offsets(pairs)}, groups=pairs[["first", "second"]], split=split)
    differences = {layer: own[_numbers(pairs, "a")] - own[_numbers(pairs, "b")] for layer, own in states.items()}
    return wp.scan(differences, dataset, probe=RIDGE)["offset"]


def _offset_scan(context: SpatialContext, condition: wp.Condition) -> wp.Scan:
    """Not remembered, since it holds the differences of all pairs."""
    states = {layer: condition.read("scenes").states(layer) for layer in context.shared.layers}
    return _scan(corpus_of(context, condition).scene_pairs, states)


@remembered
def _one_hop_output(context: SpatialContext) -> Tensor:
    """The same probe on objects that hold only the sum of the relations stated about them, and the mean."""
    corpus = context.shared.corpus
    sums = _places(corpus.scenes, "sum_")
    return _scan(
        corpus.scene_pairs, {0: torch.cat([sums, sums / _numbers(corpus.scenes, "links")[:, None]], 1)}
    ).predict()


def _r2(pairs: pd.DataFrame, output: Tensor, chosen: Tensor) -> wp.Estimate:
    part = pairs[chosen.numpy()]
    return over_objects(part).r2(output[chosen], _places(part))


def _far(pairs: pd.DataFrame, split: str) -> Tensor:
    return _still(pairs, split) & flags(pairs["hops"] >= 2)


def _by_hops(pairs: pd.DataFrame, output: Tensor, log: wp.MeasurementLog) -> None:
    log, test = log.under(variant="still"), _still(pairs, "test")
    log.add("r2", _r2(pairs, output, test), "offset", hops="all")
    for hops, (fewest, most) in _HOPS.items():
        if (chosen := test & flags(pairs["hops"].between(fewest, most))).any():
            log.add("r2", _r2(pairs, output, chosen), "offset", hops=hops)
    for dimensions in sorted(set(pairs["dimensions"])):
        if (chosen := _far(pairs, "test") & flags(pairs["dimensions"] == dimensions)).any():
            log.add("r2", _r2(pairs, output, chosen), "offset", hops="2+", dimensions=dimensions)


def _after_a_move(pairs: pd.DataFrame, output: Tensor, log: wp.MeasurementLog) -> None:
    """On test pairs that a move changed: does the probe, which saw no move in training, follow?"""
    test = pairs.assign(pair=range(len(pairs))).query("split == 'test'")
    both = test.query("read == 'moved'").merge(
        test.query("read == 'still'"), on=["scene", "first", "second"], suffixes=("", "_before")
    )
    truth = _places(pairs)
    both = both[(truth[_numbers(both, "pair")] != truth[_numbers(both, "pair_before")]).any(dim=1).numpy()]
    now, before, jackknife = _numbers(both, "pair"), _numbers(both, "pair_before"), over_objects(both)
    log = log.under(variant="moved")
    log.add("r2", jackknife.r2(output[now], truth[now]), "new offset")
    log.add("r2", jackknife.r2(output[now], truth[before]), "old offset")
    _add_following(output[now] - output[before], truth[now] - truth[before], jackknife, log)


def _add_following(decoded: Tensor, true: Tensor, jackknife: Jackknife, log: wp.MeasurementLog) -> None:
    along = (decoded * true).sum(dim=1)
    log.add("share_followed", jackknife.mean(along / true.square().sum(dim=1)), "move")
    log.add("accuracy", jackknife.rate(along > 0), "move")


def _draw(
    context: SpatialContext, condition: wp.Condition, layer: int, probe: wp.RidgeProbe, log: wp.MeasurementLog
) -> None:
    """The first large test scenes that have a move, if any do, whatever the probe makes of them."""
    data = condition.read("scenes")
    places = probe.predict(data.states(layer))
    kind, large = (
        "moved" if world_of(context, condition).phrasing.move else "still",
        min(4, len(corpus_of(context, condition).objects["test"])),
    )
    moved = data.rows.query(f"split == 'test' and read == '{kind}' and size >= {large}")
    drawn = data.rows[data.rows["scene"].isin(moved["scene"].unique()[:_DRAWN_SCENES])]
    for (scene, state), rows in drawn.groupby(["scene", "read"], sort=False):
        true, decoded = _places(rows), places[torch.tensor(rows.index.tolist())]
        log.plot_data(
            "scenes",
            scene=int(scene),
            state=state,
            text=rows["text"].iloc[0][: rows["told"].iloc[0]],
            objects=rows["object"].tolist(),
            moved=rows["is_mover"].tolist(),
            true=true - true.mean(dim=0),
            decoded=decoded - decoded.mean(dim=0),
        )


def run(context: SpatialContext, log: wp.MeasurementLog) -> None:
    log = log.under(probe="ridge")
    for layer in context.shared.layers:
        _by_hops(
            context.shared.corpus.scene_pairs, _one_hop_output(context), log.under(condition="one_hop", site=layer)
        )
    for condition in context.conditions:
        pairs, scan = corpus_of(context, condition).scene_pairs, _offset_scan(context, condition)
        for layer in context.shared.layers:
            here, output = log.under(condition=condition.name, site=layer), scan.predict(layer)
            _by_hops(pairs, output, here)
            if world_of(context, condition).phrasing.move:
                _after_a_move(pairs, output, here)
            _draw(context, condition, layer, scan.probe(layer), here)
            here.save("ridge_weights", scan.probe(layer).weights.T)


def relational(context: SpatialContext) -> wp.Evidence:
    pairs, scan = context.shared.corpus.scene_pairs, _offset_scan(context, context.model)
    layer, labels = scan.site, {"variant": "still", "site": scan.site, "item": "offset", "hops": "2+", "metric": "r2"}
    outputs = (scan.predict(), _one_hop_output(context))
    r2, baseline = (_r2(pairs, output, _far(pairs, "test")) for output in outputs)
    r2, baseline = r2.labelled(condition="model", **labels), baseline.labelled(condition="one_hop", **labels)
    stated, readable = (_r2(pairs, output, _still(pairs, "test") & flags(pairs["hops"] == 1)) for output in outputs)
    finding = (
        f"At layer {layer}, offsets between objects that are never mentioned together are read with an R² of "
        f"{r2.value:.2f}, against {baseline.value:.2f} from adding up what was said of each object"
    )
    contrast, obstacle = wp.Contrast("the one-hop baseline", r2, baseline, _SMALLEST_GAIN), None
    # Stated offsets are the positive control. Where even they are not read, the probe has looked in the wrong place.
    control = wp.Contrast("half the baseline, on stated offsets", stated, readable, 0, weight=0.5)
    if contrast.verdict != "supported" and control.verdict != "supported":
        obstacle = (
            f"even the offsets that are stated are hardly read at this token, with an R² of {stated.value:.2f} where "
            f"that sum has {readable.value:.2f}, so the scene may be held elsewhere"
        )
    return wp.Evidence([contrast], finding, layer, obstacle)
