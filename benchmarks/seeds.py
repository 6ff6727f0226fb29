"""Running a trial at many seeds, and counting its verdicts."""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas as pd
import torch


def over_seeds(
    one_seed: Callable[[int], list[dict]], usual: int, description: str | None, first: int = 1000
) -> tuple[pd.DataFrame, int]:
    """All rows, and the number of seeds, which the command line may change."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=usual)
    # The rules were settled on lower seeds.
    parser.add_argument("--first-seed", type=int, default=first)
    parser.add_argument("--workers", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with ProcessPoolExecutor(options.workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return pd.DataFrame([row for rows in pool.map(one_seed, seeds) for row in rows]), options.seeds


def verdict_shares(trials: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """The share of each verdict, in each group of the `trials`."""
    counted = trials.groupby(by, sort=False)["verdict"].value_counts(normalize=True).unstack(fill_value=0)
    return counted.reindex(columns=["supported", "inconclusive", "not supported"], fill_value=0)
