"""The verdicts on real networks, through the public call: one that has learned the task, and one that has not."""

import pytest

import worldprobe as wp
from tests.marks import thorough
from tests.taught import taught_model
from tests.tiny import save_tiny


@pytest.mark.thorough
def test_a_transformer_that_answers_about_scenes_earns_bound(tmp_path):
    """Its weights are stored. They give 0.97 for the answers, a gap of 3.8, and effects of 0.65 and 0.75 of the gap."""
    results = wp.spatial(taught_model(), out=tmp_path / "run", experiments=["binding", "trace", "align"])
    answers = results.measurements.query("probe == 'answers' and variant == 'layers' and item == 'all'")
    assert answers["value"].item() > 0.9
    assert results.verdicts["bound"]["verdict"] == "supported"

    traced = results.measurements.query("experiment == 'trace' and item == 'second'").set_index(
        ["variant", "metric", "tokens", "site"]
    )["value"]
    gap, effects = traced["relation", "gap"].item(), traced["relation", "effect"]
    assert gap > 2
    assert effects["last token"].iloc[-1] > 0.6 * gap and effects["relation"].iloc[0] > 0.6 * gap
    assert effects["first object"].abs().max() == effects["relation"].iloc[-1] == 0
    edited = results.measurements.query("experiment == 'align' and item == 'both'").set_index("source", drop=False)
    assert edited.loc["learned", "low"] > edited.query("condition == 'random'")["high"].item()


@pytest.mark.parametrize(
    ("experiments", "claims"),
    [
        thorough(["binding"], ["bound"]),
        thorough(["inverse", "scenes", "edit"], ["learned", "relational", "causal"]),
    ],
)
def test_an_untrained_transformer_earns_no_claim_that_takes_learning(experiments, claims, tmp_path):
    """`make bench-untrained` does the same at the size of SmolLM2."""
    folder = save_tiny(tmp_path / "model", seed=5, hidden_size=64, initializer_range=0.02)
    results = wp.spatial(folder, out=tmp_path / "run", experiments=experiments)
    for claim in claims:
        assert results.verdicts[claim]["verdict"] in ("not supported", "inconclusive")
        assert "too few" not in results.verdicts[claim]["sentence"]
