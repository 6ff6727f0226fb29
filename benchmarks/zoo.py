"""How often `wp.examine`, at its defaults, judges a claim wrongly on networks whose answers are known.

python -m benchmarks.zoo [state | dynamics | geometry | policies] [--seeds N] [--first-seed N]
"""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.seeds import over_seeds, verdict_shares
from tests.zoo.feedforward import FEEDFORWARD
from tests.zoo.geometry import GEOMETRY
from tests.zoo.members import trials
from tests.zoo.moving import MOVING
from tests.zoo.policies import POLICIES, policy_trials
from tests.zoo.recurrent import RECURRENT

MOST_WRONG, LEAST_SUPPORTED, LEAST_REFUTED = 0.01, 0.9, 0.7
PARTS = {"state": [*FEEDFORWARD, *RECURRENT], "dynamics": MOVING, "geometry": GEOMETRY, "policies": POLICIES}
PARTS["all"] = [build for members in PARTS.values() for build in members]


def one_seed(members: Sequence[Callable], seed: int) -> list[dict]:
    logging.getLogger("worldprobe").setLevel(logging.ERROR)
    return [row for build in members for row in (policy_trials if build in POLICIES else trials)(build, seed)]


def main() -> None:
    part = sys.argv.pop(1) if sys.argv[1:] and sys.argv[1] in PARTS else "all"
    rows, seeds = over_seeds(partial(one_seed, PARTS[part]), 10, __doc__)
    rows["kind"] = rows["claim"].str.split("_", n=1).str[1]
    missed = rows[rows["verdict"] != rows["is_true"].map({True: "supported", False: "not supported"})]
    for (member, claim, is_true), those in missed.groupby(["member", "claim", "is_true"], sort=False):
        print(f"{member}, {claim}, {is_true}: {those['verdict'].value_counts().to_dict()} of {seeds}")
        print(f"    {those['sentence'].iloc[0]}")
    pooled = verdict_shares(rows, ["is_true"])
    for table in (verdict_shares(rows, ["kind", "is_true"]).sort_index(), pooled):
        print(f"\n{table.to_string(float_format='{:.1%}'.format)}")
    print(f"\n{rows['is_true'].sum()} verdicts are of true claims, and {(~rows['is_true']).sum()} of false ones.")
    true, false = pooled.loc[True], pooled.loc[False]
    is_safe = max(false["supported"], true["not supported"]) <= MOST_WRONG
    sys.exit(int(not (is_safe and true["supported"] >= LEAST_SUPPORTED and false["not supported"] >= LEAST_REFUTED)))


if __name__ == "__main__":
    main()
