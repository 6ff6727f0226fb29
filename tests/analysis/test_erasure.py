import numpy as np
import pytest
import torch
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import LogisticRegression

from worldprobe import InputError
from worldprobe.analysis.erasure import Whitening, fit_eraser


def random_eraser(X, rank, seed):
    return Whitening.of(X).random_eraser(rank, seed)


def planted(n, d):
    """Correlated states with an offset and one huge dimension, and a one-hot concept of three classes."""
    rng = np.random.default_rng(0)
    Z = np.eye(3)[np.arange(n) % 3]
    X = 2 * Z @ rng.normal(size=(3, d)) + rng.normal(size=(n, 2)) @ rng.normal(size=(2, d)) + rng.normal(size=(n, d))
    X[:, 0] *= 1e3
    return torch.tensor(X + 50), torch.tensor(Z)


@pytest.mark.parametrize("shape", [(30, 80), (300, 10)])
def test_is_leace_with_a_ledoit_wolf_covariance(shape):
    X, Z = (part.numpy() for part in planted(*shape))
    centred = X - X.mean(0)
    values, vectors = np.linalg.eigh(ledoit_wolf(centred / X.std(0))[0] * np.outer(X.std(0), X.std(0)))
    whiten = vectors * values**-0.5 @ vectors.T
    concept = whiten @ centred.T @ (Z - Z.mean(0))
    removal = np.linalg.inv(whiten) @ concept @ np.linalg.pinv(concept, rcond=1e-8) @ whiten
    eraser = fit_eraser(X, Z)
    assert eraser.rank == 2
    np.testing.assert_allclose(eraser(torch.tensor(X)), X - centred @ removal.T, atol=1e-4)


@pytest.mark.parametrize("shape", [(30, 80), (300, 10)])
def test_leaves_no_covariance_and_is_a_projection(shape):
    X, Z = planted(*shape)
    eraser = fit_eraser(X, Z)
    assert (eraser(X).T @ (Z - Z.mean(0))).abs().max() < 1e-6
    for projection in (eraser, random_eraser(X, 2, seed=0)):
        torch.testing.assert_close(projection.write @ projection.read, torch.eye(2).double())
        torch.testing.assert_close(projection(X).mean(0), X.mean(0))


def test_hides_the_concept_in_new_rows_and_the_control_does_not():
    X, Z = planted(1800, 20)

    def accuracy(eraser):
        rows, labels = ((eraser(X) - X.mean(0)) / X.std(0)).numpy(), Z.argmax(1).numpy()
        return LogisticRegression().fit(rows[1200:1500], labels[1200:1500]).score(rows[1500:], labels[1500:])

    assert accuracy(fit_eraser(X[:1200], Z[:1200])) < 0.45
    assert accuracy(random_eraser(X[:1200], 2, seed=0)) > 0.95


def test_units_do_not_matter():
    X, Z = planted(60, 10)
    units = torch.logspace(-6, 6, 10).double()
    torch.testing.assert_close(fit_eraser(X * units, Z * units[::4])(X * units) / units, fit_eraser(X, Z)(X))
    torch.testing.assert_close(random_eraser(X * units, 2, 0)(X * units) / units, random_eraser(X, 2, 0)(X))


def test_constants_are_left_alone():
    X, Z = planted(30, 5)
    constant = torch.full_like(X, 0.1)
    for eraser in (fit_eraser(constant, Z), random_eraser(constant, 2, 0), fit_eraser(X, constant[:, 0])):
        assert eraser.rank == 0
        assert torch.equal(eraser(X), X)
    X[:, 3] = 0.1
    assert torch.equal(random_eraser(X, 2, 0)(X)[:, 3], X[:, 3])


def test_the_control_depends_on_its_seed_alone():
    X, _ = planted(30, 5)
    state = torch.get_rng_state()
    first, again, other = (random_eraser(X, 2, seed) for seed in (0, 0, 1))
    assert torch.equal(first(X), again(X))
    assert not torch.allclose(first(X), other(X))
    assert len({first, again, other}) == 3
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_states_keep_their_dtype(dtype):
    X, Z = planted(30, 5)
    eraser, states = fit_eraser(X.float(), Z), X.to(dtype)
    torch.testing.assert_close(eraser(states), eraser(states.double()).to(dtype), rtol=1e-2, atol=1e-2)


def test_bad_input():
    X, Z = planted(30, 5)
    for call, message in (
        (lambda: fit_eraser(X, Z[:9]), "Z has 9"),
        (lambda: fit_eraser(X, Z / 0), "row 0, column 0"),
        (lambda: fit_eraser(X, Z)(Z), r"needs \(rows, 5\)"),
        (lambda: random_eraser(X, 6, 0), "lower rank"),
        (lambda: random_eraser(X, -1, 0), "rank is -1"),
    ):
        with pytest.raises(InputError, match=message):
            call()
