"""The quick part of `make bench-verdicts`, and what a verdict on awkward data tells its reader."""

import re

import numpy as np
import pytest
import torch

import worldprobe as wp
from tests import awkward
from worldprobe.analysis import Jackknife
from worldprobe.analysis.dependence import traded_orders
from worldprobe.core.folds import score_over_folds

LARGE = ("10,000 rows", "4,096")


@pytest.mark.parametrize("name", [name for name in awkward.CASES if not any(size in name for size in LARGE)])
def test_no_case_gets_a_wrong_verdict(name):
    case = awkward.CASES[name]
    for claim, found in awkward.verdicts_of(name, seed=0).items():
        assert found["verdict"] != ("not supported" if case.claims[claim] else "supported"), found["sentence"]
        assert found["verdict"] == "supported" or not case.realistic, found["sentence"]


@pytest.mark.parametrize(
    ("name", "claim", "words"),
    [
        ("near copies", "decodable", "near copies.*--group"),
        ("a split through groups", "decodable", "--group"),
        ("unrelated walks", "decodable", "shifted in time.*--time"),
        ("four huge rows", "decodable", r"outlying activations \(row \d+"),
        ("two targets of -999", "decodable", r"extreme targets \(row \d+"),
        ("100 rows of 4,096", "decodable", "lies between"),
        ("a code in strong directions", "linear", r"rules out a product.*finds \d+% of a planted one"),
        ("leads of 0.04", "learned", "untrained networks"),
    ],
)
def test_the_sentence_names_the_cause_and_the_remedy(name, claim, words):
    assert re.search(words, awkward.verdicts_of(name, seed=0)[claim]["sentence"])


def product_among_few_rows(share, **layout):
    """The contrast of `linear` on 600 rows, of which the 150 test rows leave a product of 0.12 open."""
    subject, y, _ = awkward.product(np.random.default_rng(0), rows=600, width=8, share=share, noise=0.2)
    data = wp.Dataset(None, {"y": y}, **layout)
    linear, rival = (wp.scan(subject.states, data, probe=probe)["y"] for probe in ("ridge", "nonlinear"))
    return wp.against_nonlinear(linear, rival)


def test_folds_refute_linear_where_the_test_rows_are_too_few_unless_the_split_was_given():
    folded = product_among_few_rows(0.12)
    assert (folded.verdict, folded.score.rows) == ("not supported", 600)
    assert -folded.effect.value == pytest.approx(0.12, abs=0.04)
    given = product_among_few_rows(0.12, split=wp.Dataset(None, {"y": np.arange(600.0)}).split)
    assert (given.verdict, given.score.rows) == ("inconclusive", 150)


def test_no_fold_is_read_by_a_probe_that_has_seen_its_groups():
    subject, y, layout = awkward.copies(np.random.default_rng(0), cut=True)
    scan = wp.scan(subject.states, wp.Dataset(None, {"y": y}, groups=layout["groups"]))["y"]
    assert score_over_folds(scan, scan.site).value < 0.1


def test_an_open_verdict_gives_its_bounds_and_promises_no_amount_of_data():
    found = awkward.verdicts_of("R² 0.045, 2,000 rows", seed=0)["decodable"]
    assert found["verdict"] == "inconclusive"
    assert f"between {found['low']:.3f} and {found['high']:.3f}" in found["sentence"]
    assert "times" not in found["sentence"]


def test_a_rate_of_nothing_against_nothing_has_an_interval():
    never = Jackknife.over(range(72)).rate(torch.zeros(72, dtype=torch.bool))
    low, high = wp.Contrast("random edits", never, never, 0.05).bounds
    assert low < -0.03 and high > 0.03


@pytest.mark.parametrize(
    ("twins", "verdict"),
    [
        ([0.50, 0.51, 0.49, 0.50], "supported"),
        ([0.2, 0.65, 0.4, 0.1], "inconclusive"),
        ([0.1, 0.8, 0.4], "not supported"),
    ],
)
def test_the_spread_of_twins_is_in_the_bounds(twins, verdict):
    noise, jackknife = torch.linspace(-0.01, 0.01, 50), Jackknife.over(range(50))
    draws = [jackknife.mean(twin - noise) for twin in twins]
    best = max(draws, key=lambda draw: draw.value)
    assert wp.Contrast("twins", jackknife.mean(0.7 + noise), best, 0.02, draws=draws).verdict == verdict


def test_a_split_by_time_tests_the_latest_rows_whatever_their_order():
    time = np.random.default_rng(0).permutation(1_000)
    data = wp.Dataset(None, {"y": np.sin(time)}, time=time)
    train, validation, test = (time[mask.numpy()] for mask in (data.train, data.validation, data.test))
    assert train.max() < validation.min() and validation.max() + 10 < test.min()
    assert len(test) == 250 and len(np.unique(data.clusters[data.test.numpy()])) == 25


def test_no_cluster_keeps_its_own_labels_in_a_trade():
    clusters = torch.tensor([0] * 30 + [1, 2, 2, 3])
    for order in traded_orders(clusters, torch.Generator().manual_seed(0)):
        assert (clusters[order] != clusters).all()
        assert len(clusters[order][:30].unique()) == 1
