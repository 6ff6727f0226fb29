import pytest
import torch
from torch import nn

import worldprobe as wp


def test_rows_add_up_over_batches_and_survive_a_step_that_works_in_place():
    network, x = nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Linear(5, 2)), torch.randn(7, 3)
    with wp.Recorder(network, ["0", "2"]) as recorded:
        for batch in x.split(3):
            network(batch)
    wanted = network[0](x), network(x)
    torch.testing.assert_close((recorded["0"], recorded["2"]), wanted)
    assert not recorded["0"].requires_grad
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())


@pytest.mark.parametrize(
    ("pool", "wanted"),
    [
        ("flatten", lambda y: y.flatten(1)),
        ("mean", lambda y: y.mean(1)),
        ("last", lambda y: y[:, -1]),
        ("channels", lambda y: y.mean(2)),
        (lambda output: output[1][0], lambda y: y[:, -1]),
    ],
)
def test_an_output_of_several_parts_is_pooled(pool, wanted):
    network, x = nn.GRU(3, 4, batch_first=True), torch.randn(2, 6, 3)
    with wp.Recorder(network, "", pool) as recorded:
        output = network(x)[0]
    torch.testing.assert_close(recorded[""], wanted(output))


def test_rows_that_would_not_match_the_inputs_are_refused():
    shared = nn.ReLU()
    network = nn.Sequential(shared, nn.Identity(), shared)
    with pytest.raises(wp.InputError, match="runs twice"), wp.Recorder(network, "0"):
        network(torch.ones(2, 3))
    assert not shared._forward_hooks
    with pytest.raises(wp.InputError, match="gave 3 features and now gives 4"), wp.Recorder(network, "1"):
        network(torch.ones(2, 3))
        network(torch.ones(2, 4))
    with pytest.raises(wp.InputError, match="has not run"):
        wp.Recorder(network, "1")["1"]
    with pytest.raises(wp.InputError, match="Did you mean encoder"):
        wp.Recorder(nn.ModuleDict({"encoder": network}), "encodr")
