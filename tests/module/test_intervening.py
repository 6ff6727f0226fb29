"""`intervene` on a plain module, against plain hooks and PyTorch's own cells."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldprobe as wp
from tests.module.networks import STEPS, WIDTH, Looped, Recurrent, Transformer, convolutional, hooked
from tests.module.test_reading import COUNT, MOVES, by_cells


def test_changes_to_recurrent_states_combine_and_carry_on():
    network, donors = Recurrent(nn.LSTM, num_layers=2), torch.randn(COUNT, WIDTH)

    def edit(layer, step, hidden):
        return donors if (layer, step) == (0, 2) else 2 * hidden if (layer, step) == (1, STEPS - 1) else hidden

    with wp.intervene(network, "rnn:h0", replace=donors, at=2), wp.intervene(network, "rnn", scale=2, at="last"):
        assert_close(network(MOVES), by_cells(network, edit)[0])
    assert_close(network(MOVES), by_cells(network)[0])


def test_the_calls_of_a_cell_are_its_steps_in_every_pass():
    network, vector, steps = Looped(), torch.randn(WIDTH), iter(range(STEPS))
    _, wanted = hooked(network, "cell", MOVES, change=lambda states: states + vector * (next(steps) == 1))
    with wp.intervene(network, "cell", add=vector, at=1):
        assert_close([network(MOVES), network(MOVES)], [wanted, wanted])


def test_a_block_and_the_channels_of_a_feature_map():
    network, direction = Transformer().eval(), torch.eye(WIDTH)[0]
    _, wanted = hooked(network, "encoder.layers.0", MOVES, change=lambda states: states * (1 - direction))
    with wp.intervene(network, "encoder.layers.0", erase=direction), torch.no_grad():
        assert_close(network(MOVES).logits, wanted.logits)

    network, images, vector = convolutional().eval(), torch.randn(2, 1, 4, 4), torch.randn(4, requires_grad=True)
    _, wanted = hooked(network, "2", images, change=lambda maps: maps + vector[:, None, None])
    with wp.intervene(network, "2", add=vector):
        changed = network(images)
    assert_close(changed, wanted)
    assert_close(*(torch.autograd.grad(outputs.sum(), vector) for outputs in (changed, wanted)))


@pytest.mark.parametrize(
    ("site", "change", "message"),
    [
        ("rn", {"scale": 0}, "Did you mean rnn"),
        ("rnn", {"add": torch.ones(3)}, r"This site needs \(8,\)"),
        ("rnn", {"add": torch.ones(3, WIDTH)}, "has 3 rows, and rnn has 11"),
        ("embedding", {"scale": 0, "at": 9}, "no position 9 among the 6"),
    ],
)
def test_a_change_that_does_not_fit_is_refused(site, change, message):
    network = Recurrent()
    with pytest.raises(wp.InputError, match=message), wp.intervene(network, site, **change):
        network(MOVES)
    assert not any(part._forward_hooks for part in network.modules())
