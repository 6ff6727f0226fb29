import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn.functional import cross_entropy

from worldprobe import InputError, fit_mlp, fit_softmax
from worldprobe.analysis.training import DenseLayers

both = pytest.mark.parametrize("fit", [fit_softmax, fit_mlp])


def clusters(n, spread=1.0, d=8):
    labels = torch.arange(n) % 3
    return 3 * torch.eye(d)[labels] + spread * torch.randn(n, d, generator=torch.Generator().manual_seed(0)), labels


def accuracy(probe, X, labels):
    return float((probe.predict(X) == labels).float().mean())


@both
def test_learns_planted_classes_and_not_shuffled_ones(fit):
    X, labels = clusters(900)
    shuffled = labels[torch.randperm(900, generator=torch.Generator().manual_seed(1))]
    assert accuracy(fit(X[:300], labels[:300], max_epochs=30), X[300:], labels[300:]) > 0.93
    assert accuracy(fit(X[:300], shuffled[:300], max_epochs=30), X[300:], shuffled[300:]) < 0.42


def test_only_the_mlp_learns_xor():
    X = torch.randn(900, 2, generator=torch.Generator().manual_seed(0))
    labels = (X.prod(1) > 0).long()
    assert accuracy(fit_mlp(X[:400], labels[:400], max_epochs=30), X[400:], labels[400:]) > 0.93
    assert accuracy(fit_softmax(X[:400], labels[:400], max_epochs=30), X[400:], labels[400:]) < 0.65


def test_softmax_converges_to_logistic_regression():
    X, labels = clusters(300, spread=3)
    options = {"batch_size": 300, "learning_rate": 0.03, "max_epochs": 300, "patience": 300}
    probe = fit_softmax(X, labels, validation=(X, labels), **options)
    reference = LogisticRegression(C=1e9, tol=1e-8).fit(X.numpy(), labels.numpy())
    np.testing.assert_allclose(probe.probabilities(X), reference.predict_proba(X.numpy()), atol=2e-3)


@pytest.mark.parametrize("kind", ["softmax", "no bias", "mlp"])
def test_matches_autograd_and_adamw(kind):
    X, labels = clusters(100)
    options = {"validation": (X, labels), "batch_size": 32, "max_epochs": 3}
    generator = torch.Generator().manual_seed(0)
    if kind == "mlp":
        probe, start = fit_mlp(X, labels, hidden=16, weight_decay=0.3, **options), DenseLayers([8, 16, 3], X.device)
        start.randomize(generator)
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    else:
        probe, start = fit_softmax(X, labels, bias=kind == "softmax", **options), DenseLayers([8, 3], X.device)
        model = nn.Linear(8, 3, bias=kind == "softmax")
    nn.utils.vector_to_parameters(start.parameters, model.parameters())
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.3 * (kind == "mlp"))
    for _ in range(3):
        for rows in torch.randperm(100, generator=generator).split(32):
            optimizer.zero_grad()
            cross_entropy(model(X[rows]), labels[rows]).backward()
            optimizer.step()
    torch.testing.assert_close(probe.probabilities(X), model(X).softmax(1), atol=1e-6, rtol=0)


@both
def test_keeps_the_best_epoch(fit):
    X, labels = clusters(90)
    contrary = (X, (labels + 1) % 3)
    stopped, first = fit(X, labels, validation=contrary), fit(X, labels, validation=contrary, max_epochs=1)
    assert stopped.epochs == 1
    assert torch.equal(stopped.probabilities(X), first.probabilities(X))
    assert fit(X, labels, validation=(X, labels), max_epochs=12).epochs == 12


@both
def test_depends_on_the_seed_alone(fit):
    X, labels = clusters(200)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    expected = fit(X, labels, max_epochs=3).probabilities(X)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            probe = fit(X.clone(), labels, max_epochs=3)
        assert torch.equal(probe.probabilities(X), expected)
    assert not torch.equal(fit(X, labels, max_epochs=3, seed=1).probabilities(X), expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


@both
def test_labels_come_back_as_given(fit):
    X, codes = clusters(300, spread=0.1)
    names = np.array(["left", "above", "right"])[codes]
    probe = fit(pd.DataFrame(X.numpy()), pd.Series(names), max_epochs=10)
    assert probe.classes == ("above", "left", "right")
    assert probe.predict(X).tolist() == probe.predict(X.tolist()).tolist() == names.tolist()
    assert isinstance(probe.probabilities(X.numpy()), np.ndarray)
    predictions = fit(X.bfloat16(), 10 * codes - 5, max_epochs=10).predict(X.bfloat16())
    assert predictions.dtype == torch.long
    assert torch.equal(predictions, 10 * codes - 5)


def test_a_class_with_one_row_is_trained_on():
    for seed in range(10):
        probe = fit_softmax(torch.eye(3)[[0, 0, 1, 2]], [0, 0, 1, 2], max_epochs=2, seed=seed)
        assert (probe.weights.diagonal() > 0).all()


X6, LABELS6 = clusters(6)


@both
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": [1] * 6}, "two classes"),
        ({"labels": [0, 1]}, "6 rows but labels has 2"),
        ({"labels": [0, "a"] * 3}, "int and str"),
        ({"labels": X6[:, 0]}, "fit_ridge"),
        ({"labels": X6}, "one label for each row"),
        ({"labels": ["a", None] * 3}, "row 1"),
        ({"labels": range(6)}, "Every class has one row"),
        ({"X": X6 / 0}, "row 0, column 0"),
        ({"X": X6 * 1e30}, "overflowed"),
        ({"validation": X6}, "pair"),
        ({"validation": (X6[:, :2], LABELS6)}, "2 features"),
        ({"validation": (X6, LABELS6[:2])}, "has 2"),
        ({"validation": (X6, LABELS6 + 1)}, "label 3"),
        ({"batch_size": 0}, "batch_size"),
        ({"max_epochs": 1.5}, "max_epochs"),
        ({"learning_rate": -1}, "learning_rate"),
    ],
)
def test_bad_input(fit, changes, message):
    with pytest.raises(InputError, match=message):
        fit(**{"X": X6, "labels": LABELS6} | changes)


@both
def test_wrong_width_at_predict(fit):
    with pytest.raises(InputError, match="8 features"):
        fit(X6, LABELS6, max_epochs=1).predict(X6[:, :3])
