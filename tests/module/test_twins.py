import pytest
import torch
from torch import nn

import worldprobe as wp
from tests.module.networks import Recurrent, Transformer, convolutional
from worldprobe.subjects.twins import built_twin, drawn_twin


def trained(network):
    """Far from any initialisation."""
    for held in network.state_dict().values():
        held += 5
    return network


def test_a_twin_is_drawn_as_the_network_is_and_follows_its_seed():
    network = trained(convolutional())
    (twin, undrawn), (again, _), (other, _) = (drawn_twin(network, seed) for seed in (1, 1, 2))
    torch.manual_seed(1)
    torch.testing.assert_close(twin.state_dict(), convolutional().state_dict())
    assert undrawn == []
    assert torch.equal(twin[0].weight, again[0].weight) and not torch.equal(twin[0].weight, other[0].weight)


def test_a_parameter_that_nothing_draws_is_named_and_shuffled():
    network = trained(Transformer())
    twin, undrawn = drawn_twin(network, 0)
    assert undrawn == ["places"]
    assert not torch.equal(twin.places, network.places)
    assert torch.equal(twin.places.flatten().sort().values, network.places.flatten().sort().values)
    assert all(weight.abs().mean() < 2 for name, weight in twin.named_parameters() if name != "places")


def test_a_networks_own_scheme_comes_after_pytorchs():
    class Scaled(Recurrent):
        def _init_weights(self, module):
            if isinstance(module, nn.Linear):
                nn.init.constant_(module.weight, 0.25)

    assert (drawn_twin(Scaled(), 0)[0].head.weight == 0.25).all()


def test_a_transformers_model_is_drawn_afresh(tiny_folder):
    network = wp.load_model(tiny_folder).model
    twin, undrawn = drawn_twin(network, 0)
    assert undrawn == []
    assert not torch.equal(twin.get_input_embeddings().weight, network.get_input_embeddings().weight)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda network: network, "Give a function"),
        (lambda network: lambda: network, "the very weights"),
        (lambda _: lambda: Recurrent(nn.LSTM), r"rnn.weight_ih_l0 of shape \(24, 5\).*\(32, 5\)"),
    ],
)
def test_a_function_that_builds_no_twin_is_refused(build, message):
    network = Recurrent()
    with pytest.raises(wp.InputError, match=message):
        built_twin(network, build(network), 0)
