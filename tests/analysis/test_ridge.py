import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneGroupOut
from sklearn.preprocessing import StandardScaler

from worldprobe import InputError, fit_least_squares, fit_ridge
from worldprobe.analysis.inputs import centre
from worldprobe.analysis.leave_out import held_out_errors
from worldprobe.analysis.mixed import _clear_winner, is_worthwhile, solve_mixed
from worldprobe.analysis.ridge_path import RidgePath
from worldprobe.analysis.spectrum import decompose

ALPHAS = np.logspace(-2, 4, 12)
SHAPES = [(30, 80), (40, 40), (41, 40), (42, 40), (150, 10)]


def path_of(X, Y, alphas):
    def rows():
        return zip(torch.arange(len(X)).split(37), torch.tensor(X).split(37), strict=True)

    Y = torch.tensor(Y)
    solver = RidgePath(Y)
    solver.add(rows)
    return solver.weights(torch.tensor(alphas, dtype=torch.float64))


def planted(n, d, k=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 4)) @ rng.normal(size=(4, d)) / 2 + rng.normal(size=(n, d))
    return X + 2, X @ rng.normal(size=(d, k)) / d**0.5 + rng.normal(size=(n, k)) / 2 + 5


def like_activations(X):
    X = X + 300
    X[:, :2] *= 1e3
    return X.astype(np.float32)


def refit(X, Y, alpha):
    """Ridge as NumPy's least squares on extra rows, which forms no Gram matrix."""
    X, d = X.astype(np.float64), X.shape[1]
    rows = np.vstack([X - X.mean(0), alpha**0.5 * np.eye(d)])
    weights = np.linalg.lstsq(rows, np.vstack([Y - Y.mean(0), np.zeros((d, Y.shape[1]))]), rcond=1e-13)[0]
    return lambda new: (new - X.mean(0)) @ weights + Y.mean(0)


def refitted_error(X, Y, alpha, groups):
    folds = [groups == group for group in np.unique(groups)]
    return np.mean([np.mean((refit(X[~out], Y[~out], alpha)(X[out]) - Y[out]) ** 2) for out in folds])


@pytest.mark.parametrize("shape", [*SHAPES, (400, 300), (280, 300)])
@pytest.mark.parametrize("columns", [0, slice(1), slice(3)])
def test_agrees_with_ridgecv(shape, columns):
    X, Y = planted(*shape)
    probe, reference = fit_ridge(X, Y[:, columns], ALPHAS), RidgeCV(ALPHAS).fit(X, Y[:, columns])
    assert probe.alpha == reference.alpha_
    assert probe.predict(X).shape == Y[:, columns].shape
    np.testing.assert_allclose(probe.weights.squeeze(), reference.coef_.T.squeeze(), atol=1e-8)
    np.testing.assert_allclose(probe.bias, reference.intercept_, atol=1e-8)


@pytest.mark.parametrize("shape", [(30, 80), (150, 10)])
def test_groups_agree_with_ridgecv(shape):
    X, Y = planted(*shape)
    groups = np.random.default_rng(0).choice(4, len(X), p=[0.6, 0.2, 0.1, 0.1])
    splits = list(LeaveOneGroupOut().split(X, groups=groups))
    reference = RidgeCV(ALPHAS, cv=splits, scoring="neg_mean_squared_error").fit(X, Y)
    mixed = [["a", 1, (2, 3), 4.5][group] for group in groups]
    for labels in (groups, torch.tensor(groups), list(torch.tensor(groups)), pd.Series(groups).astype(str), mixed):
        probe = fit_ridge(X, Y, ALPHAS, labels)
        assert probe.alpha == reference.alpha_
        np.testing.assert_allclose(probe.predict(X), reference.predict(X), atol=1e-8)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(2, 20), st.integers(1, 25), st.integers(0, 6), st.booleans(), st.integers(0, 1000))
def test_held_out_errors_equal_refits(n, d, count, repeats, seed):
    X, Y = planted(n, d, seed=seed)
    if repeats and n > 2:
        X[-1], X[:, -1] = X[0], X[:, 0]
    groups = np.arange(n) if count < 2 else np.minimum(np.arange(n) % (2 * count), count - 1)
    members = None if count < 2 else [np.flatnonzero(groups == group).tolist() for group in np.unique(groups)]
    alphas = [1e-3, 1.0, 100.0]
    spectrum = decompose(centre(torch.tensor(X))[0])
    errors = held_out_errors(spectrum, centre(torch.tensor(Y))[0], torch.tensor(alphas, dtype=torch.float64), members)
    np.testing.assert_allclose(errors, [refitted_error(X, Y, alpha, groups) for alpha in alphas], rtol=1e-6)


def test_groups_stop_a_leak():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(20), 5)
    X, y = rng.normal(size=(20, 60))[groups] + rng.normal(size=(100, 60)) / 100, rng.normal(size=20)[groups]
    assert fit_ridge(X, y, ALPHAS).alpha < 1
    assert fit_ridge(X, y, ALPHAS, groups).alpha > 100


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_default_penalties_find_a_signal_and_not_a_null(scale):
    X, Y = planted(500, 30)
    shuffled = np.random.default_rng(1).permutation(Y)
    for targets, low, high in ((Y, 0.7, 1), (shuffled, -0.06, 0.02)):
        probe = fit_ridge(scale * X[:300], targets[:300])
        assert low < r2_score(targets[300:], probe.predict(scale * X[300:])) < high
        assert probe.alpha == pytest.approx(scale**2 * fit_ridge(X[:300], targets[:300]).alpha)


@pytest.mark.parametrize("n", [30, 300])
@pytest.mark.parametrize("alphas", [None, np.logspace(-6, 4, 12)])
def test_one_hot_copies_get_one_penalty(n, alphas):
    rng = np.random.default_rng(0)
    X = np.eye(8, dtype=np.int64)[rng.integers(8, size=(n, 8))].reshape(n, 64)
    Y = X @ rng.normal(size=(64, 2)) + rng.normal(size=(n, 2))
    copies = [X.astype(kind) for kind in (int, bool, np.uint8, np.float16, np.float32, np.float64)]
    [alpha] = {fit_ridge(copy, Y, alphas).alpha for copy in [*copies, torch.tensor(X).bfloat16()]}
    assert alphas is None or alpha == RidgeCV(alphas).fit(X.astype(float), Y).alpha_


@pytest.mark.parametrize("shape", [(30, 60), (80, 20)])
@pytest.mark.parametrize("huge", [1, 1e6])
def test_offset_and_huge_dimensions(shape, huge):
    X, Y = planted(*shape)
    X = like_activations(X)
    X[:, 0] *= huge
    probe = fit_ridge(X, Y, ALPHAS)
    assert probe.alpha == min(ALPHAS, key=lambda alpha: refitted_error(X, Y, alpha, np.arange(len(X))))
    np.testing.assert_allclose(probe.predict(X), refit(X, Y, probe.alpha)(X), atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 3), (7, 30), (30, 7)])
def test_constant_inputs_predict_the_mean(shape):
    X, Y = np.full(shape, 0.1), planted(*shape)[1]
    fits = [fit_ridge(X, Y), fit_ridge(X, Y, ALPHAS, standardize=True), fit_least_squares(X, Y)]
    for probe in fits:
        assert not probe.weights.any()
        np.testing.assert_allclose(probe.bias, Y.mean(0))
    assert not path_of(X, Y, [0.1, 1]).any()


def test_standardize_takes_raw_inputs():
    X, Y = planted(60, 8)
    X *= np.logspace(-3, 3, 8)
    X[:, 2] = 0.1
    probe, scaled = fit_ridge(X, Y, ALPHAS, standardize=True), StandardScaler().fit_transform(X)
    reference = RidgeCV(ALPHAS).fit(scaled, Y)
    assert probe.alpha == reference.alpha_
    np.testing.assert_allclose(probe.predict(X), reference.predict(scaled), atol=1e-8)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("repeats", [False, True])
def test_least_squares_has_minimum_norm(shape, repeats):
    X, Y = planted(*shape)
    if repeats:
        X[1], X[:, 1] = X[0], X[:, 0]
    expected = np.linalg.lstsq(X - X.mean(0), Y - Y.mean(0), rcond=1e-10)[0]
    probe = fit_least_squares(X, Y)
    assert probe.alpha == 0
    np.testing.assert_allclose(probe.weights, expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(30, 80), (150, 10)])
def test_least_squares_ignores_float32_rounding(shape):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(shape[0], 3)) @ rng.normal(size=(3, shape[1])), rng.normal(size=shape[0])
    expected = np.linalg.lstsq(X - X.mean(0), y - y.mean(), rcond=1e-10)[0]
    np.testing.assert_allclose(fit_least_squares((X + 100).astype(np.float32), y).weights, expected, atol=1e-5)


def test_least_squares_keeps_a_small_column_beside_a_huge_one():
    X = np.random.default_rng(0).normal(size=(50, 3)) * [1e9, 1, 1]
    np.testing.assert_allclose(fit_least_squares(X, X[:, 1]).weights, [0, 1, 0], atol=1e-6)


@pytest.mark.parametrize("shape", [(30, 80), (150, 10)])
def test_zero_competes_with_other_penalties(shape):
    X, Y = planted(*shape)
    for targets in (Y, X[:, :2]):
        best = min([0, 20], key=lambda alpha: refitted_error(X, targets, alpha, np.arange(len(X))))
        assert fit_ridge(X, targets, [0, 20]).alpha == best


@pytest.mark.parametrize("shape", [(30, 80), (150, 10), (150, 32), (150, 33), (64, 90), (400, 300)])
@pytest.mark.parametrize("degenerate", [False, True])
def test_path_agrees_with_single_fits(shape, degenerate):
    (X, Y), shares = planted(*shape), np.logspace(-4, 3, 8).tolist()
    if degenerate:  # Repeated rows, a block of constant columns, and a huge one.
        X[5:25], X[:, : shape[1] // 2], X[:, -1] = X[4], 1.0, 1e3 * X[:, -1]
    alphas = [share * len(X) * X.var(0).mean() for share in shares]
    for alpha, weights in zip(alphas, path_of(X, Y, alphas), strict=True):
        np.testing.assert_allclose(weights, Ridge(alpha).fit(X, Y).coef_.T, atol=1e-8)


def test_float32_products_give_float64_results():
    X, Y = planted(2200, 512)
    X = like_activations(X)
    problem = centre(torch.tensor(X))[0], centre(torch.tensor(Y))[0], torch.tensor(ALPHAS)
    assert is_worthwhile(*problem)
    assert solve_mixed(*problem) is not None
    probe, reference = fit_ridge(X, Y, ALPHAS), RidgeCV(ALPHAS, gcv_mode="svd").fit(X.astype(float), Y)
    assert probe.alpha == reference.alpha_
    np.testing.assert_allclose(probe.weights, reference.coef_.T, atol=1e-9)
    np.testing.assert_allclose(fit_ridge(X, Y, probe.alpha).weights, probe.weights, atol=1e-11)


@pytest.mark.parametrize("fault", ["collinear", "overflow", "underflow"])
def test_float32_products_give_way_where_they_would_be_wrong(fault):
    X, Y = planted(2100, 512)
    scale = {"collinear": 1, "overflow": 1e25, "underflow": 1e-25}[fault]
    if fault == "collinear":
        X += 1e4 * np.random.default_rng(1).normal(size=(len(X), 1))
    assert solve_mixed(*(centre(torch.tensor(v))[0] for v in (scale * X, Y)), torch.tensor(scale**2 * ALPHAS)) is None
    probe, reference = fit_ridge(scale * X, Y, scale**2 * ALPHAS), RidgeCV(ALPHAS, gcv_mode="svd").fit(X, Y)
    assert probe.alpha / scale**2 == pytest.approx(reference.alpha_)
    np.testing.assert_allclose(probe.predict(scale * X), reference.predict(X), atol=1e-4)


def test_a_lead_within_the_error_is_not_trusted():
    leverages = torch.tensor([[0.2], [0.1]]).expand(2, 1000)
    squares = (0.999 - leverages) ** 2 * torch.tensor([[1.0001], [1]])
    assert _clear_winner(squares, leverages, 1e-5, 1000) == 1
    assert _clear_winner(squares, leverages, 1e-2, 1000) is None


def test_containers_and_dtypes():
    X, Y = planted(20, 4)
    expected, frozen, before = fit_ridge(X, Y, 1).predict(X), np.broadcast_to(X, X.shape), X.copy()
    tables = [pd.DataFrame(X), pd.DataFrame(X).astype("Float64")]
    for copy in [X.tolist(), *tables, frozen, X[::-1].copy()[::-1], X.astype(">f8"), list(torch.tensor(X))]:
        predictions = fit_ridge(copy, pd.DataFrame(Y), 1).predict(copy)
        assert isinstance(predictions, np.ndarray)
        np.testing.assert_allclose(predictions, expected)
    np.testing.assert_array_equal(X, before)

    half = torch.tensor(1e5 * X).bfloat16().requires_grad_()
    probe = fit_ridge(half, torch.tensor(Y).float(), 1)
    assert probe.weights.dtype == probe.predict(half).dtype == torch.float32
    assert torch.equal(probe.weights, fit_ridge(half.float(), torch.tensor(Y).float(), 1).weights)
    with pytest.raises(dataclasses.FrozenInstanceError):
        probe.alpha = 2


def test_large_integers_keep_their_digits():
    seconds = 1_700_000_000 + np.arange(20)
    np.testing.assert_allclose(fit_least_squares(seconds[:, None], seconds % 100).weights, [1])


X4, Y4 = planted(4, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_ridge(X4, Y4[:3]), "4 rows but Y has 3"),
        (lambda: fit_ridge(X4[:, 0], Y4), "Reshape"),
        (lambda: fit_ridge(X4, Y4[:, :, None]), "Y has shape"),
        (lambda: fit_ridge(X4[:0], Y4[:0]), "empty"),
        (lambda: fit_ridge([[1, 2], [3, np.nan]], [1, 2]), "nan at row 1, column 1"),
        (lambda: fit_ridge(X4, [1, 2, np.inf, 4]), "Y holds inf at row 2"),
        (lambda: fit_ridge(pd.DataFrame([[1, 2], [None, 4]], dtype="Int64"), [1, 2]), "row 1, column 0"),
        (lambda: fit_ridge([[1, 2], [3]], [1, 2]), "one length"),
        (lambda: fit_ridge(X4, list("abcd")), "text"),
        (lambda: fit_ridge(X4 * 1j, Y4), "complex"),
        (lambda: fit_ridge(X4 * 1e200, Y4), "too large"),
        (lambda: fit_ridge(X4, Y4, [1, -1]), "negative"),
        (lambda: fit_ridge(X4, Y4, []), "empty"),
        (lambda: fit_ridge(X4, Y4, groups=["a"] * 4), "two groups"),
        (lambda: fit_ridge(X4, Y4, groups=[1, 2]), "groups has 2"),
        (lambda: fit_ridge(X4, Y4, groups=np.array([1, 2, np.nan, 1])), "row 2"),
        (lambda: fit_ridge(X4, Y4, groups=[[1], [2], [1], [2]]), "unhashable"),
        (lambda: fit_ridge(X4, Y4).predict(Y4), "2 features"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
