import numpy as np
import pytest
import torch
from scipy.stats import binomtest, ttest_1samp
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from worldprobe.analysis.jackknife import Jackknife, jackknife_weights, wilson
from worldprobe.papers.spatial.inputs.objects import draw_pairs

PAIRS = np.repeat(np.array(draw_pairs(range(40), 24, 3)), 6, axis=0)
JACKKNIFE = Jackknife.over(*PAIRS.T)


def without_each_object():
    yield np.ones(len(PAIRS), bool)
    for name in sorted(set(PAIRS.ravel()), key=str):
        yield (name != PAIRS).all(axis=1)


def test_independent_rows_give_students_interval():
    values = np.random.default_rng(0).normal(size=25)
    bounds = Jackknife.over(range(25)).mean(torch.tensor(values)).bounds()
    assert bounds == pytest.approx(tuple(ttest_1samp(values, 0).confidence_interval()))


@pytest.mark.parametrize(("hits", "cases"), [(0, 30), (5, 100), (62, 100), (100, 100)])
def test_wilson_agrees_with_scipy(hits, cases):
    assert wilson(hits / cases, cases) == pytest.approx(tuple(binomtest(hits, cases).proportion_ci(method="wilson")))


def test_replicates_are_the_statistics_without_each_object_in_either_slot():
    draw = np.random.default_rng(0)
    truth, labels = draw.normal(size=(len(PAIRS), 3)), np.arange(len(PAIRS)) % 6
    predicted = truth + draw.normal(size=truth.shape)
    r2 = JACKKNIFE.r2(torch.tensor(predicted), torch.tensor(truth)).replicates
    means = JACKKNIFE.class_means(torch.tensor(truth), torch.tensor(labels), 6)
    for number, kept in enumerate(without_each_object()):
        assert r2[number] == pytest.approx(r2_score(truth[kept], predicted[kept], multioutput="variance_weighted"))
        np.testing.assert_allclose(means[number, 4], truth[kept & (labels == 4)].mean(axis=0))


@pytest.mark.parametrize("slot", [0, 1])
def test_intervals_cover_where_those_over_sentences_do_not(slot):
    draw, by_row, covered = np.random.default_rng(slot), Jackknife.over(range(len(PAIRS))), []
    for _ in range(300):
        values = torch.tensor(draw.normal(size=40)[PAIRS[:, slot]] + draw.normal(size=len(PAIRS)) / 2)
        covered.append([low < 0 < high for low, high in (way.mean(values).bounds() for way in (JACKKNIFE, by_row))])
    over_objects, over_sentences = np.mean(covered, axis=0)
    assert over_objects > 0.93
    assert over_sentences < 0.6


def test_a_perfect_rate_is_still_uncertain():
    low, high = JACKKNIFE.rate(torch.ones(len(PAIRS), dtype=torch.bool)).bounds()
    assert 0.85 < low < 0.95
    assert high == pytest.approx(1)


def test_a_difference_cancels_what_the_objects_share():
    draw = np.random.default_rng(0)
    one = torch.tensor(draw.normal(size=40)[PAIRS[:, 0]])
    other = one + torch.tensor(draw.normal(size=len(PAIRS))) / 10
    assert (JACKKNIFE.mean(one) - JACKKNIFE.mean(other)).error < JACKKNIFE.mean(one).error / 10


def test_two_objects_give_no_interval():
    assert Jackknife.over(["a", "b"]).mean(torch.tensor([1.0, 2.0])).bounds() == (-np.inf, np.inf)


def test_jackknifed_weights_are_those_of_a_fit_without_the_object():
    draw = np.random.default_rng(0)
    states, targets = draw.normal(size=(len(PAIRS), 20)) + 5, draw.normal(size=(len(PAIRS), 6))
    weights = jackknife_weights(torch.tensor(states), torch.tensor(targets), 3.0, JACKKNIFE)
    states, targets = states - states.mean(axis=0), targets - targets.mean(axis=0)
    for found, kept in zip(weights, without_each_object(), strict=True):
        expected = Ridge(3.0, fit_intercept=False).fit(states[kept], targets[kept]).coef_
        np.testing.assert_allclose(found, expected, atol=1e-9)
