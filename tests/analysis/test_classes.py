"""Probes and scores for classes, against scikit-learn's."""

import logging

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

import worldprobe as wp
from worldprobe.analysis.logistic import PrincipalRows, fit_logistic


def unequal_classes(rows=900):
    draw = np.random.default_rng(0)
    labels = draw.choice(4, rows, p=[0.7, 0.15, 0.1, 0.05])
    return (draw.normal(size=(4, 12))[labels] / 2 + draw.normal(size=(rows, 12))) @ draw.normal(size=(12, 12)), labels


def on_a_line(rows=800):
    draw = np.random.default_rng(0)
    labels = draw.integers(8, size=rows)
    return draw.normal(size=(rows, 16)) + 8 * labels[:, None] * np.eye(16)[0], labels


def test_logistic_regression_equals_scikit_learns_at_the_penalty_that_it_chose():
    X, labels = unequal_classes()
    one_hot, validation = torch.eye(4)[labels], torch.arange(len(X)) % 5 == 0
    probe, _ = fit_logistic(PrincipalRows.of(torch.tensor(X)), one_hot, validation, classes=4, alpha=100)
    reference = LogisticRegression(C=1 / probe.alpha, tol=1e-10, max_iter=10_000).fit(X, labels)
    assert np.abs(probe.predict(torch.tensor(X)).numpy() - reference.predict_proba(X)).mean() < 0.003


def test_a_scan_finds_classes_that_lie_between_others():
    X, labels = on_a_line()
    data = wp.Dataset(None, {"class": wp.Target(labels, kind="class")})
    logistic, one_hot = (
        wp.scan({0: X}, data, probe=wp.analysis.RidgeSearch(logistic=logistic))["class"].score().value
        for logistic in (True, False)
    )
    assert logistic > 0.97 and one_hot < 0.5


def test_balanced_accuracy_equals_scikit_learns():
    X, labels = unequal_classes()
    data = wp.Dataset(None, {"class": wp.Target(labels, kind="class")})
    scan = wp.scan({0: X}, data)["class"]
    named = (scan.predict().numpy() / np.bincount(labels)).argmax(axis=1)[data.test.numpy()]
    assert scan.score().value == pytest.approx(balanced_accuracy_score(labels[data.test.numpy()], named))


def test_a_softmax_probe_says_when_it_has_not_converged(caplog):
    with caplog.at_level(logging.WARNING, "worldprobe"):
        X, labels = unequal_classes()
        wp.fit_softmax(X, labels, learning_rate=0.03)
        assert not caplog.text
        wp.fit_softmax(*on_a_line(), max_epochs=20)
    assert "has not converged" in caplog.text
