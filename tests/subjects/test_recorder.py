from collections import OrderedDict

import pytest
import torch
from torch import nn

import worldprobe as wp
from tests.module.loops import GatedByHand
from tests.tiny import tiny_model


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
    named = nn.Sequential(OrderedDict(encoder=nn.Tanh()))
    with pytest.raises(wp.InputError, match="Did you mean encoder"), wp.Recorder(named, "encodr"):
        named(torch.ones(2, 3))


def test_a_compiled_module_gives_every_row():
    network, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)), torch.randn(21, 4)
    compiled = torch.compile(network, backend="eager")
    compiled(x[:8])
    with wp.Recorder(network, "0", pool=None) as recorded:
        for batch in x.split(8):
            compiled(batch)
    torch.testing.assert_close(recorded["0"], network[0](x))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pool", ["last", "mean"])
def test_padding_is_left_out(pool, side):
    lm, texts = tiny_model(), ["The cup", "The cup is above the book"]
    with wp.Recorder(lm.model, "model.layers.1", pool) as recorded:
        lm.model(**lm.tokenizer(texts, padding=True, padding_side=side, return_tensors="pt"))
    torch.testing.assert_close(recorded["model.layers.1"], wp.capture(lm, texts, 2, at=pool)[2], atol=1e-4, rtol=1e-4)


def test_a_capture_is_not_taken_for_the_users_own_calls():
    lm = tiny_model()
    with wp.Recorder(lm.model, "model.layers.0", "last") as recorded:
        wp.capture(lm, ["The cup is above the book", "The cup"])
    with pytest.raises(wp.InputError, match="packs and reorders"):
        recorded["model.layers.0"]


def test_a_part_that_misses_a_pass_is_refused():
    class Gated(nn.Sequential):
        def forward(self, x):
            return self[0](x) if x.sum() > 0 else x

    network = Gated(nn.Tanh())
    with wp.Recorder(network, "0") as recorded:
        network(torch.ones(2, 3))
        network(-torch.ones(2, 3))
    with pytest.raises(wp.InputError, match="did not run in every pass"):
        recorded["0"]


def test_a_padded_batch_of_pytorchs_own_encoder():
    network = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    tokens, padding = torch.randn(3, 5, 4), torch.arange(5) >= torch.tensor([[5], [3], [2]])
    with torch.no_grad(), wp.Recorder(network, "layers.0") as recorded:
        network(tokens, src_key_padding_mask=padding)
    wanted = network.layers[0](tokens, src_key_padding_mask=padding)
    torch.testing.assert_close(recorded["layers.0"].view(3, 5, 4)[~padding], wanted[~padding])


def test_the_state_of_a_loop_is_recorded_with_its_steps():
    network, inputs = GatedByHand(), torch.randn(3, 5, 3)
    with wp.Recorder(network, ["c", "h"], pool="last") as recorded:
        outputs = network(inputs)
    torch.testing.assert_close([recorded["c"].tanh(), network.head(recorded["h"])], [recorded["h"], outputs[:, -1]])


@pytest.mark.parametrize("at", [2, -1])
def test_one_step_is_recorded_wherever_the_site_has_its_steps(at):
    network, inputs = nn.Sequential(nn.Conv1d(3, 4, 1), nn.Tanh()), torch.randn(5, 3, 4)
    with wp.Recorder(network, "1", at=at) as recorded:
        outputs = network(inputs)
    torch.testing.assert_close(recorded["1"], outputs[:, :, at])
    with wp.Recorder(network, "1", at=7) as recorded:
        network(inputs)
    with pytest.raises(wp.InputError, match="no position 7"):
        recorded["1"]


@pytest.mark.parametrize("pool", ["flatten", lambda output: output])
def test_a_member_of_a_sequential_may_be_named_by_its_number(pool):
    net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    inputs = torch.randn(4, 3)
    with wp.Recorder(net, [1], pool) as recorder:
        net(inputs)
    torch.testing.assert_close(recorder[1], net[:2](inputs))
    assert list(recorder) == ["1"]
