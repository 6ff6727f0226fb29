"""The preset `paper` settles its claims by cross-validation."""

import pytest
import torch

from tests.simulated import Planted, WordSums, corpus_of, study_of
from worldprobe.analysis import Jackknife
from worldprobe.core.claims import judge
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.spatial.experiments.folds import _mean
from worldprobe.store.findings import Findings


def test_every_noun_is_tested_once_and_never_in_the_fold_that_trains_on_it():
    corpus = corpus_of(0, "paper")
    halves = [half.objects for half in corpus.halves()]
    assert sorted(halves[0]["test"] + halves[1]["test"]) == sorted(corpus.world.paper_objects)
    for objects in halves:
        assert sorted(name for names in objects.values() for name in names) == sorted(corpus.world.paper_objects)


def test_the_mean_of_two_folds_has_the_error_of_all_their_rows():
    values = torch.randn(60, generator=torch.Generator().manual_seed(0)).double()
    pooled = _mean([Jackknife.over(range(30)).mean(half) for half in values.split(30)])
    assert pooled.value == pytest.approx(float(values.mean()))
    assert pooled.error == pytest.approx(float(values.std()) / 60**0.5, rel=0.05)


@pytest.mark.parametrize("kind", [Planted, WordSums])
@pytest.mark.thorough
def test_a_planted_model_earns_its_claims_and_word_sums_do_not(kind):
    study, context = study_of(kind(0, 0.2), preset="paper")
    for title in ("learned", "bound", "causal"):
        claim, log = study.claims[title], MeasurementLog(Findings(), {"experiment": "any"})
        found = judge(title, claim, claim.evidence(context), log, "objects")
        assert (found["verdict"] == "supported") == (kind is Planted), found["sentence"]
        assert "too few" not in found["sentence"]
