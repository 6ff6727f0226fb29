"""The quick version of `make bench-verdicts`."""

import re

import pytest

from tests.marks import thorough, thorough_except
from tests.simulated import IMPOSTORS, Planted, SimilarAntonyms, Simulated, context_of, verdict_of, verdicts_of
from worldprobe.papers.spatial.experiments import axes
from worldprobe.papers.spatial.experiments.binding import side_scan
from worldprobe.papers.spatial.experiments.probes import relation_scan
from worldprobe.papers.spatial.study import CLAIMS


def supported(subject):
    return {claim for claim, found in verdicts_of(context_of(subject)).items() if found["verdict"] == "supported"}


on_two_seeds = pytest.mark.parametrize("seed", [0, thorough(1)])


@on_two_seeds
def test_a_planted_model_earns_every_claim(seed):
    assert supported(Planted(seed)) == set(CLAIMS)


@pytest.mark.parametrize("name", thorough_except(IMPOSTORS, "noise", "word sums"))
@on_two_seeds
def test_an_impostor_earns_no_false_claim(seed, name):
    earned = supported(IMPOSTORS[name](seed))
    assert earned <= IMPOSTORS[name].true_claims
    assert ("decodable" in earned) == (name != "noise")


def test_the_planted_model_is_as_noisy_as_stated():
    context = context_of(Planted(0))
    assert relation_scan(context, context.model).score().value == pytest.approx(0.8, abs=0.05)


def test_axes_that_a_refit_on_few_objects_loses_are_still_reported():
    def finding(preset):
        return axes.geometric(context_of(SimilarAntonyms(0, noise=0.1), layers=[1], preset=preset)).finding

    on_training, on_test, _ = map(float, re.findall(r"\d\.\d\d", finding("paper")))
    assert on_test < 0.1 and on_training > 0.6
    assert "training" not in finding("quick")


@pytest.mark.thorough
def test_the_best_of_many_layers_of_noise_is_at_chance():
    class Deep(Simulated):
        sites = range(41)

    contexts = [context_of(Deep(seed)) for seed in range(6)]
    # Chosen on the test objects, the best of 41 layers would lie about 0.04 above chance.
    for scan in (lambda context: relation_scan(context, context.model), lambda context: side_scan(context.model)):
        accuracies = [scan(context).score().value for context in contexts]
        assert sum(accuracies) / len(accuracies) == pytest.approx(1 / 6, abs=0.02)


def test_a_model_that_cannot_answer_leaves_causal_inconclusive():
    class Mute(Planted):
        def answer(self, row, edits):
            return super().answer(row, edits) if edits else " nice"

    verdict = verdict_of(context_of(Mute(0)), "causal")
    assert verdict["comparisons"][0]["verdict"] == "supported"
    assert verdict["verdict"] == "inconclusive"
    assert "unedited" in verdict["sentence"]
