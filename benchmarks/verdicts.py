"""How often each claim of each study is judged wrongly, on subjects whose answer is known."""

import logging
import sys
from collections.abc import Iterator

import pandas as pd

from benchmarks.seeds import over_seeds, verdict_shares
from tests import awkward, simulated, simulated_agent
from worldprobe.papers.spatial.study import CLAIMS

MOST_WRONG, MOST_FALSE_IN_A_CASE, LEAST_TRUE_SUPPORT = 0.01, 0.03, 0.9

Trial = tuple[str, str, str, bool, bool, str]
COLUMNS = ["study", "case", "claim", "is_true", "is_realistic", "verdict"]


def _any_network(seed: int) -> Iterator[Trial]:
    for name, case in awkward.CASES.items():
        for claim, found in awkward.verdicts_of(name, seed).items():
            yield "examine", name, claim, case.claims[claim], case.realistic, found["verdict"]


def _spatial(seed: int) -> Iterator[Trial]:
    """An impostor is asked only what is false of it."""
    for name, kind in (simulated.IMPOSTORS | {"planted": simulated.Planted}).items():
        context, is_planted = simulated.context_of(kind(seed)), name == "planted"
        for claim in CLAIMS:
            if claim == "relational" and issubclass(kind, simulated.WordSums):
                continue  # The search is costly, and of scenes they hold no more than noise does.
            if is_planted or claim not in kind.true_claims:
                yield "spatial", name, claim, is_planted, is_planted, simulated.verdict_of(context, claim)["verdict"]


def _agent(seed: int) -> Iterator[Trial]:
    for name, kind in simulated_agent.SUBJECTS.items():
        for claim, found in simulated_agent.verdicts_of(kind(seed), kind.tested_claims).items():
            is_true = claim in kind.true_claims
            yield "agent", name, claim, is_true, is_true, found["verdict"]


def one_seed(seed: int) -> list[dict]:
    logging.getLogger("worldprobe").setLevel(logging.ERROR)
    trials = [*_any_network(seed), *_spatial(seed), *_agent(seed)]
    return [dict(zip(COLUMNS, trial, strict=True)) for trial in trials]


def report(trials: pd.DataFrame) -> bool:
    """Prints the share of each verdict, and returns whether the rates are within their limits."""
    is_true, case = trials["is_true"], ["study", "case", "claim"]
    false, true = (verdict_shares(trials[chosen], case) for chosen in (~is_true, is_true))
    realistic = verdict_shares(trials[is_true & trials["is_realistic"]], case)
    tables = {
        "False claims": false,
        "True claims": true,
        "By claim": verdict_shares(trials, ["study", "claim", "is_true"]),
    }
    for title, table in tables.items():
        print(f"{title}\n{table.to_string(float_format='{:.1%}'.format)}\n")
    wrong = {"False claims are supported": false["supported"], 'True ones are "not supported"': true["not supported"]}
    for words, shares in wrong.items():
        print(f"{words} in {shares.mean():.2%}, and at most {shares.max():.1%} in a case.")
    found = realistic["supported"]
    print(f"Realistic true claims are supported in {found.mean():.1%}, and at least {found.min():.1%} in a case.")
    for kind, table in {"false": false, "true": true}.items():
        print(f"Of {kind} claims, {table['inconclusive'].mean():.0%} are inconclusive.")
    return (
        max(false["supported"].mean(), true["not supported"].mean()) <= MOST_WRONG
        and false["supported"].max() <= MOST_FALSE_IN_A_CASE
        and realistic["supported"].min() >= LEAST_TRUE_SUPPORT
    )


if __name__ == "__main__":
    sys.exit(int(not report(over_seeds(one_seed, 200, __doc__)[0])))
