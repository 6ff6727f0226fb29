"""How often each claim is supported of impostors, where it is false, and of planted world models, where it is true."""

import sys

from benchmarks.seeds import LEAST_TRUE_SUPPORT, MOST_FALSE_SUPPORT, over_seeds
from tests.simulated import IMPOSTORS, NOISE, Planted, context_of, verdicts_of
from worldprobe.studies.spatial.probes import relation_scan
from worldprobe.studies.spatial.study import CLAIMS

OTHER_NOISES = (0.2, 0.3, 0.5, 0.65, 0.9, 1.5)
# The curve against noise takes every so many seeds.
CURVE_STEP = 8


def one_seed(seed: int) -> list[dict]:
    subjects = [(name, kind(seed)) for name, kind in IMPOSTORS.items()] + [("planted", Planted(seed))]
    subjects += [("planted", Planted(seed, noise)) for noise in OTHER_NOISES if seed % CURVE_STEP == 0]
    rows = []
    for name, subject in subjects:
        context = context_of(subject)
        supported = {claim: found["verdict"] == "supported" for claim, found in verdicts_of(context).items()}
        accuracy = relation_scan(context, context.model).score().value
        rows.append({"subject": name, "noise": subject.noise, "accuracy": accuracy} | supported)
    return rows


def main() -> None:
    trials, _ = over_seeds(one_seed, 200, __doc__)
    groups = trials.groupby(["subject", "noise"])
    shares = groups.mean().assign(seeds=groups.size())
    print("The share of seeds in which each claim is supported. A star marks a claim that is false of the subject.")
    shown, false_shares = shares.map("{:.3f} ".format).assign(seeds=shares["seeds"]), []
    for name, kind in IMPOSTORS.items():
        for claim in CLAIMS.keys() - kind.true_claims:
            false_shares.append(shares.loc[(name, NOISE), claim])
            shown.loc[(name, NOISE), claim] = f"{false_shares[-1]:.3f}*"
    print(shown.to_string())
    worst_false, worst_true = max(false_shares), shares.loc[("planted", NOISE), list(CLAIMS)].min()
    print(f"False claims: at most {worst_false:.1%} (allowed: {MOST_FALSE_SUPPORT:.0%})")
    print(f"True claims at noise {NOISE}: at least {worst_true:.1%} (needed: {LEAST_TRUE_SUPPORT:.0%})")
    sys.exit(int(worst_false > MOST_FALSE_SUPPORT or worst_true < LEAST_TRUE_SUPPORT))


if __name__ == "__main__":
    main()
