"""How a user's loss is called, and what it is never given."""

import pytest
import torch
from torch.nn.functional import binary_cross_entropy

import worldprobe as wp
from worldprobe.core import task_loss
from worldprobe.core.task_loss import TaskLoss
from worldprobe.machine.memory import FreeMemory

COUNT = 40
CHANCES = torch.rand(COUNT, 3, generator=torch.Generator().manual_seed(0))
EXAMPLES = wp.Dataset(CHANCES, {"events": CHANCES.round()})


class Echo(wp.Subject):
    def run(self, dataset, interventions=()):
        return dataset.inputs


def test_a_loss_on_probabilities_is_given_only_probabilities():
    """On CUDA, anything else fails an assertion that no `except` can undo."""
    given = []

    def loss(outputs, truth):
        given.append(outputs.flatten())
        return binary_cross_entropy(outputs, truth["events"], reduction="none").mean(dim=1)

    constant = TaskLoss(loss, Echo(), EXAMPLES).best_constant(CHANCES, EXAMPLES.numbers)(CHANCES, COUNT)
    assert 0 <= torch.cat(given).min() <= torch.cat(given).max() <= 1
    assert (constant == constant[0]).all()


def test_a_loss_with_labels_of_its_own_gets_all_examples_unless_they_would_not_fit(monkeypatch):
    sizes = []

    def loss(outputs, _):
        sizes.append(len(outputs))
        return (outputs - CHANCES.round()).abs().sum(dim=1)

    rows = torch.tensor([7, 3])
    found = TaskLoss(loss, Echo(), EXAMPLES).true_loss(CHANCES[rows], rows)
    assert found.equal((CHANCES - CHANCES.round()).abs().sum(dim=1)[rows])

    sizes.clear()
    monkeypatch.setattr(task_loss, "free_memory", lambda _: FreeMemory(CHANCES.nbytes - 1))
    with pytest.raises(wp.InputError, match="fails on 8 examples"):
        TaskLoss(loss, Echo(), EXAMPLES)
    assert sizes == [8]
