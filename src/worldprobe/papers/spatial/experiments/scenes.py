"""Offsets between objects where they are named again: by hops, after a move, and beside the controls."""

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis import Jackknife
from worldprobe.analysis.ridge import RidgeProbe
from worldprobe.core.context import Condition
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.spatial.experiments import scene_search
from worldprobe.papers.spatial.experiments.conditions import (
    SpatialContext,
    conditions_on,
    corpus_of,
    flags,
    over_objects,
    world_of,
)
from worldprobe.papers.spatial.experiments.offsets import (
    HOPS,
    coordinates,
    difference_scan,
    numbers,
    offset_r2,
    one_hop_output,
    still,
)

_DRAWN_SCENES = 4


def _by_hops(pairs: pd.DataFrame, output: Tensor, log: MeasurementLog) -> None:
    log = log.under(variant="still")
    log.add("r2", offset_r2(pairs, output, still(pairs, "test")), "offset", hops="all")
    for hops in HOPS:
        if (chosen := still(pairs, "test", hops)).any():
            log.add("r2", offset_r2(pairs, output, chosen), "offset", hops=hops)
    for dimensions in sorted(set(pairs["dimensions"])):
        if (chosen := still(pairs, "test", "2+") & flags(pairs["dimensions"] == dimensions)).any():
            log.add("r2", offset_r2(pairs, output, chosen), "offset", hops="2+", dimensions=dimensions)


def _after_a_move(pairs: pd.DataFrame, output: Tensor, log: MeasurementLog) -> None:
    """On test pairs that a move changed: does the probe, which saw no move in training, follow?"""
    test = pairs.assign(pair=range(len(pairs))).query("split == 'test'")
    both = test.query("read == 'moved'").merge(
        test.query("read == 'still'"), on=["scene", "first", "second"], suffixes=("", "_before")
    )
    truth = coordinates(pairs)
    both = both[(truth[numbers(both, "pair")] != truth[numbers(both, "pair_before")]).any(dim=1).numpy()]
    now = numbers(both, "pair")
    before = numbers(both, "pair_before")
    jackknife = over_objects(both)
    log = log.under(variant="moved")
    log.add("r2", jackknife.r2(output[now], truth[now]), "new offset")
    log.add("r2", jackknife.r2(output[now], truth[before]), "old offset")
    _add_following(output[now] - output[before], truth[now] - truth[before], jackknife, log)


def _add_following(decoded: Tensor, true: Tensor, jackknife: Jackknife, log: MeasurementLog) -> None:
    along = (decoded * true).sum(dim=1)
    log.add("share_followed", jackknife.mean(along / true.square().sum(dim=1)), "move")
    log.add("accuracy", jackknife.rate(along > 0), "move")


def _draw(context: SpatialContext, condition: Condition, layer: int, probe: RidgeProbe, log: MeasurementLog) -> None:
    """The first large test scenes that have a move, if any do, whatever the probe makes of them."""
    data = condition.read("scenes").where(read=["still", "moved"])
    places = probe.predict(data.states(layer))
    kind = "moved" if world_of(context, condition).phrasing.move else "still"
    large = min(4, len(corpus_of(context, condition).objects["test"]))
    moved = data.rows.query(f"split == 'test' and read == '{kind}' and size >= {large}")
    drawn = data.rows[data.rows["scene"].isin(moved["scene"].unique()[:_DRAWN_SCENES])]
    for (scene, state), rows in drawn.groupby(["scene", "read"], sort=False):
        true = coordinates(rows)
        decoded = places[torch.tensor(rows.index.tolist())]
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


def run(context: SpatialContext, log: MeasurementLog, further: bool = False) -> None:
    for layer in () if further else context.shared.layers:
        here = log.under(probe="ridge", condition="one_hop", site=layer)
        _by_hops(context.shared.corpus.scene_pairs, one_hop_output(context), here)
    for condition in conditions_on(context, "scenes", further):
        pairs = corpus_of(context, condition).scene_pairs
        for layer in context.shared.layers:
            scan = difference_scan(pairs, condition.read("scenes").states(layer))
            here = log.under(probe="ridge", condition=condition.name, site=layer)
            output = scan.predict()
            _by_hops(pairs, output, here)
            if world_of(context, condition).phrasing.move:
                _after_a_move(pairs, output, here)
            _draw(context, condition, layer, scan.probe(), here)
            here.save("ridge_weights", scan.probe().weights.T)
    if not further:
        scene_search.run(context, log)
