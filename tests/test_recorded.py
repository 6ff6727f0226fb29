"""The comparisons of `python -m benchmarks.recorded`, with room for another processor's rounding."""

import pandas as pd
import pytest

import worldprobe as wp
from benchmarks.recorded import changes, figures_of, read_record, run_case
from tests.planted import verdicts
from tests.walkers import EXPECTED

TOLERANCE = 1e-3
RIDGE_R2 = "experiment=decode .*metric=r2 .*probe=ridge"


def assert_as_recorded(name, results, exact, may_move=0.1):
    """Every verdict is as recorded, and so is every row whose name matches the pattern `exact`.

    Other rounding breaks a tie or stops a trained probe differently, which moves some ranks and accuracies. With other
    matrix kernels up to 3 rows in 100 moved, so only the share `may_move` of all rows may differ.
    """
    recorded, found = read_record(name), figures_of(results)
    claims = recorded.index[recorded["verdict"] != ""]
    assert {claim: one["verdict"] for claim, one in results.verdicts.items()}.items() >= {
        claim.removeprefix("claim="): recorded.at[claim, "verdict"].partition(" at ")[0] for claim in claims
    }.items()

    steady = recorded[recorded.index.str.contains(exact)]
    assert len(steady) > 5
    strictly = changes(steady, found, TOLERANCE)
    assert strictly.different + strictly.missing == []

    overall = changes(recorded, found, TOLERANCE)
    moved = overall.different + overall.missing
    assert len(moved) <= may_move * len(recorded), moved[:20]


def test_the_spatial_study_measures_what_is_recorded(smoke_run):
    # Under 1 in 1,000 of this study's rows moved with other kernels.
    assert_as_recorded("spatial", wp.load_run(smoke_run), exact="metric=cosine .*source=means space=raw", may_move=0.01)


def test_a_walker_that_uses_its_position_gets_its_known_verdicts_and_what_is_recorded(tmp_path):
    results = run_case("module", tmp_path)
    found = verdicts(results)
    assert {claim: found[f"position_{claim}"] for claim in EXPECTED["walls"]} == EXPECTED["walls"]
    assert_as_recorded("module", results, exact=f"{RIDGE_R2}|experiment=erase|experiment=swap")


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["table", "agent", "language", "encoder"])
def test_the_other_cases_measure_what_is_recorded(name, tmp_path):
    assert_as_recorded(name, run_case(name, tmp_path), exact=RIDGE_R2)


@pytest.mark.parametrize(("column", "changed"), [("value", 0.51), ("low", 0.0), ("n", 10_001), ("verdict", "not run")])
def test_the_comparison_names_what_differs_is_missing_or_is_new(column, changed):
    row = {"value": 0.5, "low": float("nan"), "high": 0.6, "n": 10_000, "verdict": "supported"}
    recorded = pd.DataFrame([row] * 3, index=["rounded", "changed", "lost"])
    found = pd.DataFrame([row | {"value": 0.5001}, row | {column: changed}, row], index=["rounded", "changed", "added"])
    named = changes(recorded, found, TOLERANCE)
    assert named.different == [f"changed: {column} was {row[column]} and is {changed}"]
    assert (named.missing, named.new) == (["lost"], ["added"])
