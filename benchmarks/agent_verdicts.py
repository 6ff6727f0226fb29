"""How often each claim about an agent is supported of simulated ones, where it is true and where it is false."""

import sys

from benchmarks.seeds import LEAST_TRUE_SUPPORT, MOST_FALSE_SUPPORT, over_seeds
from tests.simulated_agent import SUBJECTS, verdicts_of


def one_seed(seed: int) -> list[dict]:
    return [
        {"subject": name, "claim": claim, "true": claim in kind.true_claims, "supported": one["verdict"] == "supported"}
        for name, kind in SUBJECTS.items()
        for claim, one in verdicts_of(kind(seed)).items()
    ]


def main() -> None:
    trials, seeds = over_seeds(one_seed, 40, __doc__)
    shares = trials.groupby(["claim", "subject"], sort=False).mean()
    is_true = shares["true"] > 0
    print(f"The share of {seeds} seeds in which a claim is supported. A star marks one that is false.")
    print((shares["supported"].map("{:.3f}".format) + is_true.map({True: " ", False: "*"})).unstack().to_string())
    worst_false, worst_true = shares["supported"][~is_true].max(), shares["supported"].xs("integrator", level=1).min()
    print(f"False claims: at most {worst_false:.1%}. True claims of the integrator: at least {worst_true:.1%}.")
    sys.exit(int(worst_false > MOST_FALSE_SUPPORT or worst_true < LEAST_TRUE_SUPPORT))


if __name__ == "__main__":
    main()
