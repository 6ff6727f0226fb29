"""Splitting rows for training, validation and testing, so that no cluster lies in two splits."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from worldprobe.analysis.seeds import generator_for
from worldprobe.errors import InputError, require_known
from worldprobe.machine.default_device import cpu_by_default

SPLITS = ("train", "validation", "test")
UNUSED = "unused"


def checked_split(split: Any) -> np.ndarray:
    names = np.asarray(split, dtype=object)
    for name in pd.unique(names):
        require_known("split", name, (*SPLITS, UNUSED))
    return names


def warn_of_leaks(split: np.ndarray | None, clusters: np.ndarray) -> None:
    """A `split` (n,) that the user gave may cut through the `clusters` (n, k)."""
    if split is None:
        return
    fitted = clusters[np.isin(split, SPLITS[:2])]
    tested = clusters[split == "test"]
    if shared := len(np.intersect1d(fitted, tested)):
        logging.getLogger("worldprobe").warning(
            "%d groups or repeated inputs lie both in the test rows and in those that probes are fitted on, so scores "
            "may be too high. Keep each in one split, or leave out `split`.",
            shared,
        )


def linked(labels: Sequence[np.ndarray]) -> np.ndarray:
    """A cluster for each row (n,), where rows that share a value of any of the `labels`, each (n, k), are in one."""
    rows = len(labels[0])
    ends = []
    nodes = rows  # The graph has a node for each row, and then one for each distinct label.
    for columns in labels:
        codes = pd.factorize(columns.T.ravel(), use_na_sentinel=False)[0]
        ends.append(nodes + codes)
        nodes += codes.max() + 1
    end = np.concatenate(ends)
    links = coo_array((np.ones(len(end)), (np.arange(len(end)) % rows, end)), shape=(nodes, nodes))
    return connected_components(links, directed=False)[1][:rows]


@cpu_by_default
def split_clusters(
    clusters: Any, seed: int, purpose: str = "split", *, validation: float = 0.15, test: float = 0.25
) -> np.ndarray:
    """The name of a split for each row, (n,). The shares are of the `clusters` (n,), which has a label for each row.

    Examples:
        >>> int((wp.split_clusters(torch.arange(400) // 10, seed=0) == "test").sum())
        100
    """
    names, member = np.unique(np.asarray(clusters), return_inverse=True)
    tested = round(len(names) * test)
    validated = round(len(names) * validation)
    if not tested or not validated:
        raise InputError(
            f"The rows form only {len(names)} clusters of equal inputs or groups, which is too few to split three "
            "ways. Give more distinct ones, or a split of your own."
        )
    place = torch.randperm(len(names), generator=generator_for(seed, purpose)).numpy()[member]
    return np.select([place < tested, place < tested + validated], ["test", "validation"], "train").astype(object)
