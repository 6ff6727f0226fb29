"""Is the offset between two objects read from the difference of their states, however many sentences part them?"""

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.readout import Readout, regress
from worldprobe.studies.notes import Notes
from worldprobe.studies.spatial.study import Condition, Study, flags, over_objects, per_layer, read, remembered
from worldprobe.studies.verdicts import Comparison, Evidence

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


def _fit(pairs: pd.DataFrame, states: Tensor) -> Readout:
    differences = states[_numbers(pairs, "a")] - states[_numbers(pairs, "b")]
    return regress(differences, _places(pairs), _still(pairs, "train"), _still(pairs, "validation"))


@per_layer
def _offset_probe(study: Study, condition: Condition, layer: int) -> Readout:
    return _fit(condition.corpus.scene_pairs, read(study, condition, "scenes").states(layer))


@remembered
def _one_hop_probe(study: Study, condition: Condition) -> Readout:
    """The same probe on objects that hold only the sum of the relations stated about them, and the mean."""
    rows = condition.corpus.scenes
    sums = _places(rows, "sum_")
    return _fit(condition.corpus.scene_pairs, torch.cat([sums, sums / _numbers(rows, "links")[:, None]], dim=1))


def _r2(pairs: pd.DataFrame, readout: Readout, chosen: Tensor) -> Estimate:
    part = pairs[chosen.numpy()]
    return over_objects(part).r2(readout.output[chosen], _places(part))


def _far(pairs: pd.DataFrame, split: str) -> Tensor:
    return _still(pairs, split) & flags(pairs["hops"] >= 2)


def _by_hops(pairs: pd.DataFrame, readout: Readout, notes: Notes) -> None:
    notes, test = notes.under(variant="still"), _still(pairs, "test")
    notes.add("r2", _r2(pairs, readout, test), "offset", hops="all")
    for hops, (fewest, most) in _HOPS.items():
        if (chosen := test & flags(pairs["hops"].between(fewest, most))).any():
            notes.add("r2", _r2(pairs, readout, chosen), "offset", hops=hops)
    for dimensions in sorted(set(pairs["dimensions"])):
        if (chosen := _far(pairs, "test") & flags(pairs["dimensions"] == dimensions)).any():
            notes.add("r2", _r2(pairs, readout, chosen), "offset", hops="2+", dimensions=dimensions)


def _after_a_move(pairs: pd.DataFrame, readout: Readout, notes: Notes) -> None:
    """On test pairs that a move changed: does the probe, which saw no move in training, follow?"""
    test = pairs.assign(pair=range(len(pairs))).query("split == 'test'")
    both = test.query("read == 'moved'").merge(
        test.query("read == 'still'"), on=["scene", "first", "second"], suffixes=("", "_before")
    )
    truth = _places(pairs)
    both = both[(truth[_numbers(both, "pair")] != truth[_numbers(both, "pair_before")]).any(dim=1).numpy()]
    now, before, jackknife = _numbers(both, "pair"), _numbers(both, "pair_before"), over_objects(both)
    notes = notes.under(variant="moved")
    notes.add("r2", jackknife.r2(readout.output[now], truth[now]), "new offset")
    notes.add("r2", jackknife.r2(readout.output[now], truth[before]), "old offset")
    _add_following(readout.output[now] - readout.output[before], truth[now] - truth[before], jackknife, notes)


def _add_following(decoded: Tensor, true: Tensor, jackknife: Jackknife, notes: Notes) -> None:
    along = (decoded * true).sum(dim=1)
    notes.add("share_followed", jackknife.mean(along / true.square().sum(dim=1)), "move")
    notes.add("accuracy", jackknife.rate(along > 0), "move")


def _draw(study: Study, condition: Condition, layer: int, notes: Notes) -> None:
    """The first large test scenes that have a move, if any do, whatever the probe makes of them."""
    reading = read(study, condition, "scenes")
    places = _offset_probe(study, condition, layer).probe.predict(reading.states(layer))
    kind, large = "moved" if condition.world.phrasing.move else "still", min(4, len(condition.corpus.objects["test"]))
    moved = reading.rows.query(f"split == 'test' and read == '{kind}' and size >= {large}")
    drawn = reading.rows[reading.rows["scene"].isin(moved["scene"].unique()[:_DRAWN_SCENES])]
    for (scene, state), rows in drawn.groupby(["scene", "read"], sort=False):
        true, decoded = _places(rows), places[torch.tensor(rows.index.tolist())]
        notes.exhibit(
            "scenes",
            scene=int(scene),
            state=state,
            text=rows["text"].iloc[0][: rows["told"].iloc[0]],
            objects=rows["object"].tolist(),
            moved=rows["is_mover"].tolist(),
            true=true - true.mean(dim=0),
            decoded=decoded - decoded.mean(dim=0),
        )


def run(study: Study, notes: Notes) -> None:
    for layer in study.layers:
        baseline = notes.under(condition="one_hop", site=layer, probe="ridge")
        _by_hops(study.corpus.scene_pairs, _one_hop_probe(study, study.model), baseline)
        for condition in study.conditions:
            here = baseline.under(condition=condition.name)
            pairs, readout = condition.corpus.scene_pairs, _offset_probe(study, condition, layer)
            _by_hops(pairs, readout, here)
            if condition.world.phrasing.move:
                _after_a_move(pairs, readout, here)
            _draw(study, condition, layer, here)
            here.keep("ridge_weights", readout.probe.weights.T)


def relational(study: Study) -> Evidence:
    pairs = study.corpus.scene_pairs

    def score(layer: int, split: str) -> Estimate:
        return _r2(pairs, _offset_probe(study, study.model, layer), _far(pairs, split))

    layer = max(study.layers, key=lambda layer: score(layer, "validation").value)
    r2, baseline = score(layer, "test"), _r2(pairs, _one_hop_probe(study, study.model), _far(pairs, "test"))
    finding = (
        f"At layer {layer}, offsets between objects that are never mentioned together are read with an R² of "
        f"{r2.value:.2f}, against {baseline.value:.2f} from adding up what was said of each object"
    )
    return Evidence([Comparison("the one-hop baseline", r2 - baseline, _SMALLEST_GAIN)], finding, layer)
