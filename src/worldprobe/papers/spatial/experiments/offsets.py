"""Reading the offset between two objects of a scene, at any of the places where it might be held."""

from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.api.scan import scan as scan_arrays
from worldprobe.core.dataset import Dataset
from worldprobe.core.scan import Scan
from worldprobe.papers.spatial.experiments.conditions import RIDGE, SpatialContext, flags, over_objects, remembered

HOPS = {"1": (1, 1), "2": (2, 2), "3": (3, 3), "4+": (4, 99), "2+": (2, 99)}

Reader = Callable[[Tensor], Tensor]
"""From one layer's states for a table's rows (n, d), to the offset that a probe reads for each pair (pairs, k)."""


def numbers(rows: pd.DataFrame, column: str) -> Tensor:
    return torch.tensor(rows[column].to_numpy(dtype=int))


def coordinates(rows: pd.DataFrame, prefix: str = "") -> Tensor:
    """Returns the columns x, y, z and any further ones that have this `prefix`, with shape (rows, coordinates)."""
    return torch.tensor(rows.filter(regex=rf"^{prefix}([xyz]|x\d+)$").to_numpy(), dtype=torch.float64)


def still(pairs: pd.DataFrame, split: str, hops: str | None = None) -> Tensor:
    """A mask of the pairs in which nothing has moved."""
    within = pairs["hops"].between(*HOPS[hops]) if hops else True
    return flags((pairs["read"] == "still") & (pairs["split"] == split) & within)


def offset_r2(pairs: pd.DataFrame, output: Tensor, chosen: Tensor) -> Estimate:
    part = pairs[chosen.numpy()]
    return over_objects(part).r2(output[chosen], coordinates(part))


def difference_scan(pairs: pd.DataFrame, states: Tensor) -> Scan:
    """Fits a probe for each pair's offset to the difference between its two objects' states.

    `states` has shape (objects of all scenes, d). The scan's one site is named 0.
    """
    differences = states[numbers(pairs, "a")] - states[numbers(pairs, "b")]
    split = pairs["split"].where(pairs["read"] == "still", "unused")
    dataset = Dataset(None, {"offset": coordinates(pairs)}, groups=pairs[["first", "second"]], split=split)
    return scan_arrays({0: differences}, dataset, probe=RIDGE)["offset"]


def at_mentions(rows: pd.DataFrame, pairs: pd.DataFrame) -> Reader:
    return lambda states: difference_scan(pairs, states).predict(0)


def at_statements(rows: pd.DataFrame, pairs: pd.DataFrame) -> Reader:
    own, stated = (flags(rows["read"] == read) for read in ("still", "statement"))
    return lambda states: difference_scan(pairs, states.index_put((own,), states[stated])).predict(0)


def at_the_end(rows: pd.DataFrame, pairs: pd.DataFrame) -> Reader:
    """One state must hold all objects. So each has a probe by its order of mention, for its offset from the first."""
    ends = rows[rows["read"] == "end"]
    objects = rows[rows["read"] == "still"].sort_values(["scene", "first_named"])
    scene = numbers(objects, "scene")
    order = torch.tensor(objects.groupby("scene").cumcount().to_numpy())
    places = torch.full((len(ends), int(order.max()) + 1, coordinates(objects).shape[1]), torch.nan).double()
    places[scene, order] = coordinates(objects)
    places = places - places[:, :1]
    is_known = pd.DataFrame(places[:, 1:, 0].isfinite().numpy()).groupby(ends["split"].to_numpy()).any().all()
    truth = {str(at + 1): places[:, at + 1] for at in is_known.index[is_known]}
    dataset = Dataset(None, truth, split=ends["split"])

    def read(states: Tensor) -> Tensor:
        by_order = torch.zeros_like(places)
        by_row = places.new_zeros(len(rows), places.shape[2])
        for at, scan in scan_arrays({0: states[ends.index.tolist()]}, dataset, probe=RIDGE).items():
            by_order[:, int(at)] = scan.predict(0)
        by_row[objects.index.tolist()] = by_order[scene, order]
        return by_row[numbers(pairs, "a")] - by_row[numbers(pairs, "b")]

    return read


def at_questions(rows: pd.DataFrame, pairs: pd.DataFrame) -> Reader:
    asked = rows[rows["read"] == "question"]
    pair = numbers(asked, "pair")
    sign = numbers(asked, "sign")[:, None]
    dataset = Dataset(None, {"offset": coordinates(asked)}, groups=asked["scene"], split=asked["split"])

    def read(states: Tensor) -> Tensor:
        output = scan_arrays({0: states[asked.index.tolist()]}, dataset, probe=RIDGE)["offset"].predict(0)
        return output.new_zeros(len(pairs), output.shape[1]).index_copy(0, pair, sign * output)

    return read


@remembered
def one_hop_output(context: SpatialContext) -> Tensor:
    """Returns the baseline's offsets (pairs, k): the same probe on only what is stated about each object.

    An object's features are the sum and the mean of the relations that are stated about it.
    """
    corpus = context.shared.corpus
    sums = coordinates(corpus.scene_objects, "sum_")
    states = torch.cat([sums, sums / numbers(corpus.scene_objects, "links")[:, None]], dim=1)
    return difference_scan(corpus.scene_pairs, states).predict(0)
