"""The rules that turn contrasts into a verdict, and the standard claims on planted truth beside a null."""

import pytest
import torch

import worldprobe as wp
from tests.marks import thorough
from tests.planted import Network, study, verdicts
from worldprobe.analysis import Jackknife
from worldprobe.core.claims import judge
from worldprobe.store.findings import Findings


@pytest.mark.parametrize(
    ("effects", "clusters", "verdict", "deciding"),
    [
        ([0.5, 0.3], 30, "supported", 0.3),
        ([0.5, 0.11], 30, "inconclusive", 0.11),
        ([0.11, 0.0, 0.5], 30, "not supported", 0.0),
        ([0.5], 19, "inconclusive", 0.5),
        ([-0.5], 19, "inconclusive", -0.5),
    ],
)
def test_the_weakest_contrast_decides(effects, clusters, verdict, deciding):
    spread, jackknife = torch.linspace(-0.1, 0.1, clusters), Jackknife.over(range(clusters))
    contrasts = [wp.Contrast(f"control {effect}", jackknife.mean(spread + effect), 0, 0.1) for effect in effects]
    log = wp.MeasurementLog(Findings(), {"experiment": "decode"})
    found = judge("it", wp.Claim("It holds.", None), wp.Evidence(contrasts, "It was measured"), log, "groups")
    assert (found["verdict"], found["effect"]) == (verdict, pytest.approx(deciding, abs=1e-6))
    assert found["low"] < found["effect"] < found["high"]


def test_a_control_that_is_ahead_decides_before_one_that_is_only_uncertain():
    spread, jackknife = torch.linspace(-1, 1, 30), Jackknife.over(range(30))
    scores = {"uncertain": jackknife.mean(5 * spread + 0.3), "ahead": jackknife.mean(spread)}
    evidence = wp.Evidence([wp.Contrast(name, score, 0, 0.1) for name, score in scores.items()], "It was measured")
    log = wp.MeasurementLog(Findings(), {"experiment": "decode"})
    found = judge("it", wp.Claim("It holds.", None), evidence, log, "groups")
    assert (found["verdict"], found["effect"]) == ("inconclusive", pytest.approx(0, abs=1e-6))


def test_a_claim_whose_experiment_has_run_and_does_not_suit_names_no_command():
    claim, log = wp.Claim("It holds.", None, command="run it"), wp.MeasurementLog(Findings(), {"experiment": "decode"})
    found = judge("it", claim, wp.Evidence([], "other data"), log, "groups")
    assert found["sentence"] == "This needs other data." and "command" not in found


def test_a_planted_number_earns_the_standard_claims_and_noise_earns_none(tmp_path):
    planted = wp.run(study(), Network(), out=tmp_path / "planted")
    earned = dict.fromkeys(["height_decodable", "height_linear", "height_learned"], "supported")
    assert verdicts(planted) == earned | {"height_beyond_inputs": "not run", "height_beyond_output": "not run"}
    assert planted.verdicts["height_decodable"]["site"] == "late"
    assert planted.directions["decode/height/late"].abs().argmax() == 2
    assert "supported" not in verdicts(wp.run(study(), Network(0.0), out=tmp_path / "null")).values()


def test_without_a_twin_learned_is_not_run(tmp_path):
    results = wp.run(study(), Network().read(study().dataset()), out=tmp_path)
    assert list(verdicts(results).values()) == ["supported", "supported", "not run", "not run", "not run"]


@pytest.mark.parametrize(("strength", "verdict"), [(3.0, "not supported"), (0.0, "inconclusive")])
def test_a_claim_is_inconclusive_where_its_positive_control_fails(strength, verdict, tmp_path):
    def early(context):
        return wp.Evidence([wp.Contrast("0", context.model.scan().score("early"), 0, 0.5)], "It was read early")

    claims = wp.standard_claims("height") | {
        "early": wp.Claim("It is read early.", early, requires=["height_decodable"])
    }
    found = wp.run(study(claims=claims), Network(strength), out=tmp_path).verdicts["early"]
    assert found["verdict"] == verdict
    assert ("positive control" in found["sentence"]) == (verdict == "inconclusive")


@pytest.mark.parametrize("name", ["smoke_run", "table_run", thorough("agent_run")])
def test_every_verdict_rests_on_rows_of_the_table(name, request, smoke_run):
    results = wp.load_run(request.getfixturevalue(name))
    for found in results.verdicts.values():
        assert bool(found.get("measurements")) == (found["verdict"] != "not run")
        for row in found.get("measurements", ()):
            rows = results.measurements
            for label in set(rows) - {"value", "low", "high"}:
                column = rows[label]
                rows = rows[column.isna() if row.get(label) is None else column.astype(str) == str(row[label])]
            assert rows["value"].fillna(0).tolist() == [pytest.approx(row["value"] or 0, rel=1e-5, abs=1e-9)]
