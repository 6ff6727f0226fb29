"""The verdicts on three walkers whose answers are known, each trained afresh at every seed."""

import sys
from tempfile import TemporaryDirectory

import torch

import worldprobe as wp
from benchmarks.seeds import over_seeds
from benchmarks.timing import seconds
from tests.walkers import EXPECTED, TRAINING, examination


def one_walker(kind: str, seed: int) -> dict:
    torch.manual_seed(seed)
    given, found = examination(kind, TRAINING[kind](), 2_000), {}
    with TemporaryDirectory() as out:
        taken = seconds(lambda: found.update(wp.examine(**given, seed=seed, out=out).verdicts))
    verdicts = {name.removeprefix("position_"): one["verdict"] for name, one in found.items()}
    return {"walker": kind, "seconds": taken, "is_right": EXPECTED[kind].items() <= verdicts.items(), **verdicts}


def one_seed(seed: int) -> list[dict]:
    return [one_walker(kind, seed) for kind in TRAINING]


def main() -> None:
    table, seeds = over_seeds(one_seed, 10, __doc__, first=2000)
    for kind, rows in table.groupby("walker", sort=False):
        print(f"{kind}: right at {rows['is_right'].sum()} of {seeds} seeds, in at most {rows['seconds'].max():.0f} s")
        for claim in table.columns[3:]:
            print(f"    {claim}: {rows[claim].value_counts().to_dict()}")
    sys.exit(int(not table["is_right"].all()))


if __name__ == "__main__":
    main()
