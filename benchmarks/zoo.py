"""How often `wp.examine`, at its defaults, judges a claim wrongly on networks whose answers are known."""

import logging
import sys

from benchmarks.seeds import over_seeds, verdict_shares
from tests.zoo.feedforward import FEEDFORWARD
from tests.zoo.members import trials
from tests.zoo.policies import POLICIES, policy_trials
from tests.zoo.recurrent import RECURRENT

MOST_WRONG, LEAST_SUPPORTED, LEAST_REFUTED = 0.01, 0.9, 0.7


def one_seed(seed: int) -> list[dict]:
    logging.getLogger("worldprobe").setLevel(logging.ERROR)
    played = [row for build in POLICIES for row in policy_trials(build, seed)]
    return [row for build in (*FEEDFORWARD, *RECURRENT) for row in trials(build, seed)] + played


def main() -> None:
    rows, seeds = over_seeds(one_seed, 10, __doc__)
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
