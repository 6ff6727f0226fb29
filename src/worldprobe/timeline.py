"""Splitting by blocks of time, for rows that were recorded one after another."""

import numpy as np
import pandas as pd

_BLOCKS = 100
# The first block of each. One block lies unused before the test rows, since neighbours in time are alike.
_SPLITS = {"train": 0, "validation": 60, "unused": 74, "test": 75}


def time_blocks(time: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """A block for each row, by its `time` (n,). Equal times stay together, and so do `groups` (n,), at their middle."""
    ranks = pd.Series(time).rank()
    ranks = ranks if groups is None else ranks.groupby(groups).transform("median")
    return ((ranks.rank() - 0.5) * _BLOCKS // len(ranks)).to_numpy(dtype=int)


def split_of_blocks(blocks: np.ndarray) -> np.ndarray:
    """The earliest train, the next validate, and the last quarter test."""
    return np.array(list(_SPLITS), dtype=object)[np.digitize(blocks, list(_SPLITS.values())) - 1]
