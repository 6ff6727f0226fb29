"""The quick version of `make bench-verdicts`, and the rules that turn comparisons into a verdict."""

import re

import pytest
import torch

from tests.simulated import IMPOSTORS, Planted, SimilarAntonyms, Simulated, study_of, verdicts_of
from tests.space import SPACE
from worldprobe.analysis.jackknife import Jackknife
from worldprobe.studies.spatial import axes, binding, decode
from worldprobe.studies.spatial.corpus import Corpus
from worldprobe.studies.spatial.experiments import CLAIMS
from worldprobe.studies.spatial.presets import PRESETS
from worldprobe.studies.spatial.study import Study
from worldprobe.studies.verdicts import Comparison, Evidence, judge


def supported(subject):
    return {claim for claim, found in verdicts_of(study_of(subject)).items() if found["verdict"] == "supported"}


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_planted_model_earns_every_claim_and_no_impostor_a_false_one(seed):
    assert supported(Planted(seed)) == set(CLAIMS)
    for name, kind in IMPOSTORS.items():
        earned = supported(kind(seed))
        assert earned <= kind.true_claims, name
        assert ("decodable" in earned) == (name != "noise")


def test_the_planted_model_is_as_noisy_as_stated():
    study = study_of(Planted(0))
    assert decode.best_accuracy(study, study.model)[1].value == pytest.approx(0.8, abs=0.05)


def test_axes_that_a_refit_on_few_objects_loses_are_still_reported():
    def finding(preset):
        study = Study(SimilarAntonyms(0, noise=0.1), Corpus(SPACE, PRESETS[preset], 0), [], layers=[1])
        return axes.geometric(study).finding

    on_training, on_test, _ = map(float, re.findall(r"\d\.\d\d", finding("paper")))
    assert on_test < 0.1 and on_training > 0.6
    assert "training" not in finding("quick")


def test_the_best_of_many_layers_of_noise_is_at_chance():
    class Deep(Simulated):
        depth = 40

    studies = [study_of(Deep(seed)) for seed in range(6)]
    # Chosen on the test objects, the best of 41 layers would lie about 0.04 above chance.
    for claim in (decode, binding):
        accuracies = [claim.best_accuracy(study, study.model)[1].value for study in studies]
        assert sum(accuracies) / len(accuracies) == pytest.approx(1 / 6, abs=0.02)


def test_a_model_that_cannot_answer_leaves_causal_inconclusive():
    class Mute(Planted):
        def answer(self, rows, edits, relations):
            answers = super().answer(rows, edits, relations)
            return [answer if its else " nice" for answer, its in zip(answers, edits, strict=True)]

    verdict = judge(CLAIMS["causal"].evidence(study_of(Mute(0))))
    assert verdict["comparisons"][0]["verdict"] == "supported"
    assert verdict["verdict"] == "inconclusive"
    assert "unedited" in verdict["sentence"]


@pytest.mark.parametrize(
    ("effects", "objects", "verdict", "deciding"),
    [
        ([0.5, 0.3], 30, "supported", 0.3),
        ([0.5, 0.11], 30, "inconclusive", 0.11),
        ([0.11, 0.0, 0.5], 30, "not supported", 0.0),
        ([0.5], 19, "inconclusive", 0.5),
        ([-0.5], 19, "inconclusive", -0.5),
    ],
)
def test_the_weakest_comparison_decides(effects, objects, verdict, deciding):
    spread, jackknife = torch.linspace(-0.1, 0.1, objects), Jackknife.over(range(objects))
    comparisons = [Comparison("a control", jackknife.mean(spread + effect), 0.1) for effect in effects]
    found = judge(Evidence(comparisons, "It was measured", 1))
    assert (found["verdict"], found["effect"]) == (verdict, pytest.approx(deciding, abs=1e-6))
    assert found["low"] < found["effect"] < found["high"]
