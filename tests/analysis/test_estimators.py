import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import worldprobe as wp
from tests.tables import noise

X = noise(200, 0, 8)


def test_ridge_cross_validates_as_scikit_learns_does():
    Y, alphas = X[:, :2] + noise(200, 1, 2), np.logspace(-2, 3, 6)
    ours, theirs = (make_pipeline(StandardScaler(), kind(alphas)) for kind in (wp.RidgeEstimator, RidgeCV))
    np.testing.assert_allclose(cross_val_score(ours, X, Y), cross_val_score(theirs, X, Y), atol=1e-5)
    fitted = wp.RidgeEstimator(alphas).fit(torch.tensor(X, requires_grad=True), torch.tensor(Y))
    np.testing.assert_allclose(fitted.coef_, RidgeCV(alphas).fit(X, Y).coef_, atol=1e-5)


@pytest.mark.parametrize("kind", [wp.SoftmaxEstimator, wp.MLPEstimator])
def test_a_classifier_finds_planted_labels_in_a_search_and_not_random_ones(kind):
    search = GridSearchCV(
        make_pipeline(StandardScaler(), kind(max_epochs=30)), {f"{kind.__name__.lower()}__learning_rate": [0.02]}, cv=3
    )
    assert search.fit(X, np.where(X[:, 0] > 0, "right", "left")).best_score_ > 0.9
    assert search.fit(X, np.where(noise(200, 1, 1)[:, 0] > 0, "right", "left")).best_score_ < 0.65


@pytest.mark.parametrize(
    "estimator",
    [
        wp.RidgeEstimator(),
        wp.SoftmaxEstimator(learning_rate=0.1, max_epochs=10),
        wp.MLPEstimator(hidden=16, learning_rate=0.05, max_epochs=10),
    ],
)
def test_scikit_learns_own_checks_pass(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert [(one["check_name"], one["exception"]) for one in results if one["status"] == "failed"] == []
