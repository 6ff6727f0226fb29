import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import worldprobe as wp
from tests.planted import INPUTS, ROWS, Network, dataset
from worldprobe.analysis import ridge_path

DATA = dataset()
STATES = Network().read(DATA)


def test_a_scan_finds_the_planted_site_and_nothing_elsewhere():
    scan = wp.scan(STATES, DATA)["height"]
    assert scan.site == "late"
    assert scan.score("early").value < 0.05 < 0.8 < scan.score().value
    assert scan.table["chosen"].tolist() == [False, True]


def test_its_probe_and_score_are_scikit_learns():
    scan, fitted, truth = wp.scan(STATES, DATA)["height"], ~DATA.test.numpy(), INPUTS[:, 0]
    guess = Ridge(scan.probe().alpha).fit(STATES["late"][fitted].astype(float), truth[fitted]).predict(STATES["late"])
    np.testing.assert_allclose(scan.predict()[:, 0], guess, atol=1e-5)
    assert scan.score().value == pytest.approx(r2_score(truth[~fitted], guess[~fitted]), abs=1e-5)


@pytest.mark.parametrize("probe", ["ridge", "mlp"])
def test_neither_the_probe_nor_the_site_depends_on_a_test_row(probe):
    test = DATA.test.numpy()
    # On the test rows alone, the early site now gives the answer away, and the truth is another.
    truth = np.where(test, INPUTS[:, 20], INPUTS[:, 0])
    spoilt = STATES | {"early": np.where(test[:, None], 50 * truth[:, None], STATES["early"])}
    ours = wp.scan(STATES, DATA, probe=probe)["height"]
    theirs = wp.scan(spoilt, wp.Dataset(INPUTS, {"height": truth}), probe=probe)["height"]
    assert theirs.site == "late"
    for site in STATES:
        assert ours.merit(site) == theirs.merit(site)
        assert torch.equal(ours.predict(site)[~test], theirs.predict(site)[~test])


def test_wide_states_give_the_same_in_memory_and_streamed(monkeypatch):
    wide = np.random.default_rng(1).normal(size=(ROWS, 500)) + INPUTS[:, :1]
    held = wp.scan({0: wide}, DATA)["height"].predict()
    monkeypatch.setattr(ridge_path, "_HELD_NUMBERS", 0)
    torch.testing.assert_close(wp.scan({0: wide}, DATA)["height"].predict(), held)


def test_rows_that_lack_a_target_are_left_out_for_it_alone():
    gaps = np.where(np.arange(ROWS) % 2, np.nan, INPUTS[:, 0])
    scans = wp.scan(STATES, wp.Dataset(INPUTS, {"gaps": gaps, "sign": np.where(INPUTS[:, 0] > 0, "up", "down")}))
    assert scans["gaps"].score().rows == int(DATA.test[::2].sum()) < scans["sign"].score().rows == int(DATA.test.sum())
    assert min(scan.score().value for scan in scans.values()) > 0.8


def test_an_erased_concept_cannot_be_scanned_for():
    eraser = wp.fit_eraser(STATES["late"][DATA.train], INPUTS[DATA.train, 0])
    assert wp.scan({"erased": eraser(STATES["late"])}, DATA)["height"].score().value < 0.05


def test_a_scan_refuses_what_it_cannot_use():
    for call, message in [
        (lambda: wp.scan(STATES, INPUTS[:, 0]), "as a dataset"),
        (lambda: wp.scan(STATES, wp.Dataset(INPUTS)), "no truth"),
        (lambda: wp.scan(list(STATES.values()), DATA)["height"].score(5), "no site 5.* 0, 1"),
        (lambda: wp.scan({"a": INPUTS[:9]}, DATA), "9 rows"),
        (lambda: wp.scan(STATES, DATA, probe="rigde"), "Did you mean ridge"),
        (lambda: wp.scan(STATES, DATA)["height"].score("lat"), "Did you mean late"),
    ]:
        with pytest.raises(wp.InputError, match=message):
            call()


def test_a_split_that_cuts_through_groups_is_warned_of(caplog):
    split = ["train", "test", "train", "validation"] * (ROWS // 4)
    wp.scan(STATES, dataset(split=split))
    assert not caplog.messages
    assert wp.scan(STATES, dataset(split=split, groups=np.arange(ROWS) // 4, sites=["early"]))["height"].site == "early"
    assert "100 groups or repeated inputs lie both" in caplog.text


def test_states_that_vary_only_in_validation_rows_get_a_probe():
    """A rare pulse among the inputs is such a state."""
    data = wp.Dataset(None, {"y": torch.randn(200)})
    states = torch.zeros(200, 3)
    states[data.validation, 0] = torch.arange(int(data.validation.sum())) % 2 * 10.0
    assert wp.scan(states, data)["y"].score().value < 0.1


def test_always_naming_one_of_two_equal_classes_is_right_for_exactly_half():
    split = ["train"] * 40 + ["validation"] * 20 + ["test"] * 40
    data = wp.Dataset(None, {"side": ["left", "right"] * 50}, split=split)
    assert wp.scan(torch.randn(100, 4), data)["side"].constant_score().value == 0.5
