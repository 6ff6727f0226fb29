import pytest
import torch

from worldprobe.analysis.readout import best_class, classify


def test_states_that_say_nothing_favour_no_class_whatever_the_rounding():
    # Each object appears once with each class, and has one state: layer 0 at a sentence's last word.
    objects = torch.randn(200, 40, generator=torch.Generator().manual_seed(0))
    states, labels, rows = objects.repeat_interleave(6, dim=0), torch.arange(6).repeat(200), torch.arange(1200)
    train, validation = rows < 600, (rows >= 600) & (rows < 720)

    found = classify(states, labels, train, validation).labels

    assert (found.bincount(minlength=6) / 1200).tolist() == pytest.approx([1 / 6] * 6, abs=0.04)
    assert torch.equal(found, classify(states.flip(1) * 3, labels, train, validation).labels)


def test_a_small_real_lead_is_no_tie():
    labels = torch.arange(3).repeat(50)
    assert torch.equal(best_class(1 / 3 + 1e-7 * torch.eye(3, dtype=torch.float64)[labels]), labels)
