import pytest
import torch

from worldprobe.analysis import RidgeSearch, best_class


def classify(states, labels, train, validation):
    targets = {"class": torch.eye(6, dtype=torch.float64)[labels]}
    fitted = RidgeSearch(-4, refit=False).fit(lambda: [(torch.arange(len(states)), states)], train, validation, targets)
    return best_class(fitted["class"].probe.predict(states))


def test_states_that_say_nothing_favour_no_class_whatever_the_rounding():
    # Each object appears once with each class, and has one state: layer 0 at a sentence's last word.
    objects = torch.randn(200, 40, generator=torch.Generator().manual_seed(0))
    states, labels, rows = objects.repeat_interleave(6, dim=0), torch.arange(6).repeat(200), torch.arange(1200)
    train, validation = rows < 600, (rows >= 600) & (rows < 720)

    found = classify(states, labels, train, validation)

    assert (found.bincount(minlength=6) / 1200).tolist() == pytest.approx([1 / 6] * 6, abs=0.04)
    assert torch.equal(found, classify(states.flip(1) * 3, labels, train, validation))


def test_a_small_real_lead_is_no_tie():
    labels = torch.arange(3).repeat(50)
    assert torch.equal(best_class(1 / 3 + 1e-7 * torch.eye(3, dtype=torch.float64)[labels]), labels)
