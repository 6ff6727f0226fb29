import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from worldprobe.analysis import RidgeSearch, streamed_mlp
from worldprobe.analysis.streamed_mlp import fit_streamed_mlp
from worldprobe.analysis.streaming import only

PENALTY_SHARES = np.logspace(-4, 3, 15)


def fit_ridges(X, train, targets):
    every = streams(X, torch.ones_like(train))[0]
    return {name: one.probe for name, one in RidgeSearch(-4, refit=False).fit(every, train, ~train, targets).items()}


def streams(X, train):
    def blocks():
        return zip(torch.arange(len(X)).split(37), X.split(37), strict=True)

    return only(blocks, train), only(blocks, ~train)


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("rows", "width"), [(400, 20), (150, 300)])
def test_streamed_ridge_is_scikit_learns_at_the_best_penalty(rows, width):
    X, train = 100 + normal(0, rows, width), torch.arange(rows) % 3 > 0
    targets = {"signal": X[:, :2] + 0.3 * normal(1, rows, 2), "noise": normal(2, rows, 1)}
    probes = fit_ridges(X, train, targets)
    inputs = X.double().numpy()
    alphas = PENALTY_SHARES * inputs[train].var(0).mean() * int(train.sum())
    for name, target in targets.items():
        fits = [Ridge(alpha).fit(inputs[train], target[train].double()) for alpha in alphas]
        guesses = [fit.predict(inputs[~train]).reshape(target[~train].shape) for fit in fits]
        best = np.argmin([np.square(guess - target[~train].numpy()).sum() for guess in guesses])
        assert probes[name].alpha == pytest.approx(alphas[best])
        np.testing.assert_allclose(probes[name].predict(inputs[~train]), guesses[best], atol=1e-4)
    assert probes["noise"].alpha > probes["signal"].alpha


def test_rows_that_differ_only_by_rounding_give_the_mean():
    Y, train = normal(0, 300, 1), torch.arange(300) < 200
    X = normal(1, 1, 8) * (1 + 2e-7 * Y.sign())
    ridge = fit_ridges(X, train, {"y": Y})["y"]
    mlp = fit_streamed_mlp(*streams(X, train), Y, [0.1], seed=0)
    torch.testing.assert_close(ridge.predict(X), Y[train].mean().expand(300, 1))
    assert mlp.predict(X).std() < 1e-6


def test_the_mlp_reads_a_product_that_ridge_cannot_and_finds_nothing_in_noise(monkeypatch):
    monkeypatch.setattr(streamed_mlp, "_SHUFFLED_NUMBERS", 3_000)
    X, train = normal(0, 3_000, 6), torch.arange(2_500) < 2_000
    product, noise = 50 + 20 * X[:, :1] * X[:, 1:2], normal(1, 3_000, 1)
    parts = streams(X[:2_500], train)

    def score(probe, Y):
        return r2_score(Y[2_500:], probe.predict(X[2_500:]))

    assert score(fit_streamed_mlp(*parts, product, [0.01, 0.3], seed=0), product) > 0.95
    assert score(fit_ridges(X[:2_500], train, {"y": product[:2_500]})["y"], product) < 0.05
    assert score(fit_streamed_mlp(*parts, noise, [0.01], seed=0), noise) < 0.02


def test_validation_rows_choose_the_weight_decay():
    X, train = normal(0, 1_000, 4), torch.arange(1_000) < 800
    assert fit_streamed_mlp(*streams(X, train), X[:, :1], [300, 0.01, 100], seed=0).weight_decay == 0.01
