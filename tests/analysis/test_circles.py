import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles

from worldprobe.analysis.circles import decode_angles, encode_angles, lattice_size, repeats_a_turn
from worldprobe.analysis.geometry import principal_cosines
from worldprobe.analysis.unseen_values import r2_of_labellings, value_readers


@pytest.mark.parametrize("harmonics", [(1,), (4, 5), (13, 16, 21)])
def test_an_angle_is_decoded_from_circles_that_identify_it(harmonics):
    turns = torch.rand(200, 2, dtype=torch.float64)
    encoded = encode_angles(turns, harmonics)
    errors = decode_angles(0.7 * encoded + 0.02 * torch.randn_like(encoded), harmonics) - turns
    assert (errors - errors.round()).abs().max() < 0.03


def test_a_lattice_decides_which_harmonics_identify_an_angle():
    assert lattice_size(torch.tensor([[10.0], [55.0], [145.0], [370.0]]) / 360) == 8
    assert lattice_size(torch.rand(50, 1)) is None
    assert [repeats_a_turn(*case) for case in (([6], 12), ([3, 4], 12), ([13], 59), ([13], None))] == [6, 1, 1, 13]


def test_the_sine_of_half_a_turn_is_exactly_zero():
    assert not encode_angles(torch.arange(12.0, dtype=torch.float64)[:, None] / 12, [6])[:, 1].any()


@pytest.mark.parametrize("width", [5, 90])
def test_each_value_is_read_as_by_a_ridge_that_was_fitted_without_its_label(width):
    value = torch.cat([torch.arange(6).repeat(8), torch.zeros(5, dtype=torch.long)])
    states = torch.randn(7, width)[value] + 0.5 * torch.randn(len(value), width) + 3
    labels, queries = torch.randn(7, 2, dtype=torch.float64), torch.randn(7, width) + 3
    readers = value_readers(states, value, 7, [queries])[0].without_own(torch.arange(7))

    X = states.double().numpy()
    alpha = 0.1 * len(X) * X.var(axis=0).mean()  # The sixth penalty.
    for unseen in range(7):  # The last value has no training row.
        own = (value == unseen).numpy()
        scatter = X[own] - X[own].mean(axis=0) if own.any() else X[own]
        design = np.block(
            [
                [X[~own], np.ones((len(X) - own.sum(), 1))],
                [scatter, np.zeros((own.sum(), 1))],
                [np.sqrt(alpha) * np.eye(width), np.zeros((width, 1))],
            ]
        )
        wanted = np.pad(labels[value[~own]], ((0, own.sum() + width), (0, 0)))
        expected = np.append(queries[unseen], 1) @ np.linalg.lstsq(design, wanted)[0]
        np.testing.assert_allclose(readers[5, unseen] @ labels, expected, atol=1e-6)

    plain = 1 - (readers[5] @ labels - labels).square().sum() / (labels - labels.mean(dim=0)).square().sum()
    assert r2_of_labellings(readers, torch.arange(7), labels[None])[5, 0] == pytest.approx(float(plain))


def test_principal_angles_are_scipys():
    one, other = torch.randn(3, 9, dtype=torch.float64), torch.randn(2, 9, dtype=torch.float64)
    np.testing.assert_allclose(principal_cosines(one, other), np.cos(subspace_angles(one.T, other.T))[::-1], atol=1e-9)


def test_two_estimates_take_the_bias_of_noise_out_of_an_angle():
    one = torch.nn.functional.normalize(torch.randn(1, 4_000), dim=1)
    other = -0.8 * one + 0.6 * torch.nn.functional.normalize(torch.randn(1, 4_000), dim=1)
    first, second = ((one + torch.randn(4_000) / 63, other + torch.randn(4_000) / 63) for _ in range(2))
    assert float(principal_cosines(*first)) > -0.5
    assert float(principal_cosines(*first, again=second)) == pytest.approx(-0.8, abs=0.07)
