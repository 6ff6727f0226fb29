"""A twin has the network's architecture and structure, and none of its training, wherever that is kept."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import worldprobe as wp
from tests.module.networks import Recurrent, Transformer, convolutional
from worldprobe.core.controls import NoTwin
from worldprobe.subjects.twins import built_twin, drawn_twin

X = torch.randn(60, 8, generator=torch.Generator().manual_seed(9))
SEED = 5  # Not the one that every test starts from, which would draw the network itself again.


def run(network):
    return network(X[:3])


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


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.first(x).tanh())


def checkpointed(network):
    plain = network.first.forward
    network.first.forward = lambda x: checkpoint(plain, x, use_reentrant=False)


def with_a_partial(network):
    network.first.forward = partial(nn.Linear.forward, network.first)


def with_a_hook(network):
    network.first.register_forward_hook(lambda _, inputs, __: inputs[0] @ network.first.weight.T)


def in_a_list(network):
    layers = [nn.Linear(8, 8)]
    network.first.forward = lambda x: layers[0](x)
    return layers[0]


def pruned(network):
    prune.random_unstructured(network.first, "weight", 0.5)


def with_the_older_weight_norm(network):
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(network.first)


@pytest.mark.parametrize(
    "change",
    [
        checkpointed,
        with_a_partial,
        with_a_hook,
        in_a_list,
        pruned,
        with_the_older_weight_norm,
        lambda network: parametrizations.weight_norm(network.first),
        lambda network: parametrizations.spectral_norm(network.first),
        lambda network: parametrizations.orthogonal(network.first),
        lambda network: nn.utils.spectral_norm(network.first),
    ],
)
def test_a_twin_does_not_depend_on_the_trained_weights(change):
    network = Layers().eval()
    unregistered = change(network) or network
    before = run(network)
    twin, undrawn = drawn_twin(network, SEED, run)
    assert undrawn == []
    assert torch.equal(run(network), before)
    outputs = run(twin)
    assert not torch.allclose(twin.first(X), network.first(X), atol=0.1)
    with torch.no_grad():
        for weight in {*network.parameters(), *unregistered.parameters()}:
            weight += torch.randn_like(weight)
    assert torch.equal(run(twin), outputs)
    assert torch.equal(run(drawn_twin(network, SEED, run)[0]), outputs)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_an_initialiser_that_loads_a_file_gives_the_twin_nothing(is_deleted, tmp_path):
    class Loading(Layers):
        def init_weights(self):
            self.load_state_dict(torch.load(tmp_path / "weights.pt"))

    network = trained(Loading())
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    trained(network)  # It was tuned further, so the file's weights are not its own.
    if is_deleted:
        (tmp_path / "weights.pt").unlink()
    twin, undrawn = drawn_twin(network, SEED, run)
    assert undrawn == []
    assert all(weight.abs().max() < 1 for weight in twin.parameters())


class Table(nn.Module):
    """Its outputs depend on a table, which it keeps as a parameter, a buffer, a plain tensor or an array."""

    def __init__(self, table, kept_as):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        if kept_as == "buffer":
            self.register_buffer("table", table)
        else:
            self.table = {"parameter": nn.Parameter, "tensor": torch.clone, "array": read_only}[kept_as](table)

    def forward(self, x):
        return self.layer(x) @ dense(self.table)


def read_only(table):
    return np.broadcast_to(table.numpy(), table.shape)


def dense(table):
    return torch.tensor(table) if isinstance(table, np.ndarray) else table.to_dense().float()


ANGLES = torch.arange(8.0)[:, None] / 10 ** torch.linspace(0, 2, 4)
SINUSOIDS = torch.cat([ANGLES.sin(), ANGLES.cos()], dim=1)
LINKS = (X[:8] + X[:8].T > 0) | torch.eye(8, dtype=torch.bool)


@pytest.mark.parametrize(
    ("table", "kept_as"),
    [
        (SINUSOIDS, "buffer"),
        (SINUSOIDS, "parameter"),
        (SINUSOIDS, "array"),
        (torch.ones(8, 8).tril(), "tensor"),
        (X[:8] > 0, "buffer"),
        ((LINKS / LINKS.sum(dim=1, keepdim=True)).to_sparse(), "buffer"),
        (torch.eye(8).to_sparse(), "tensor"),
    ],
)
def test_a_twin_keeps_positional_tables_masks_and_graphs(table, kept_as):
    network = Table(table, kept_as)
    twin, undrawn = drawn_twin(network, SEED, run)
    assert undrawn == []
    assert torch.equal(dense(twin.table), dense(table))
    assert not torch.allclose(run(twin), run(network))


@pytest.mark.parametrize("kept_as", ["buffer", "tensor", "array"])
def test_a_table_that_may_be_learned_and_cannot_be_drawn_needs_a_function(kept_as):
    network = Table(X[:8], kept_as)
    with pytest.raises(NoTwin, match=r"may have learned table.*Give untrained="):
        drawn_twin(network, SEED, run)
    twin = built_twin(network, lambda: Table(torch.randn(8, 8), kept_as), SEED, run)
    assert not torch.allclose(dense(twin.table), X[:8])
    with pytest.raises(NoTwin, match="keeps the network's table"):
        built_twin(network, partial(with_new_layers, network), SEED, run)


def with_new_layers(network):
    copied = copy.deepcopy(network)
    for layer in copied.children():
        layer.reset_parameters()
    return copied


class Reservoir(nn.Module):
    def __init__(self, units, gain=0.9):
        super().__init__()
        self.units = units
        self.drive = nn.Parameter(torch.randn(8, units) / 100)
        self.start = nn.Parameter(torch.zeros(units))
        self.recurrence = gain * torch.randn(units, units) / units**0.5

    def forward(self, x):
        return (x @ self.drive + self.start).tanh() @ self.recurrence


def test_what_only_the_constructor_draws_is_drawn_by_it():
    network = trained(Reservoir(40))
    twin, undrawn = drawn_twin(network, SEED, run)
    assert undrawn == []
    assert twin.drive.std().item() == pytest.approx(0.01, rel=0.2) and not twin.start.any()
    assert twin.recurrence.std().item() == pytest.approx(network.recurrence.std().item(), rel=0.2)
    assert not torch.allclose(twin.recurrence, network.recurrence, atol=0.1)


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_state_that_was_left_on_the_network_does_not_stop_a_twin(has_gradient):
    class Remembering(Layers):
        def forward(self, x):
            self.state = self.first(x).tanh()
            return self.last(self.state)

    network = Remembering()
    with torch.set_grad_enabled(has_gradient):
        network(X)
    state = network.state
    twin, undrawn = drawn_twin(network, SEED, run)
    assert undrawn == [] and network.state is state
    assert not torch.allclose(run(twin), run(network))


def test_a_twin_that_reaches_the_network_through_its_class_is_refused():
    class Tied(Layers):
        def forward(self, x):
            return self.last(network.first(x))

    network = Tied()
    with pytest.raises(NoTwin, match="still computes with the network's own first"):
        drawn_twin(network, SEED, run)


def test_a_trained_part_in_the_users_new_network_is_drawn_afresh():
    network = trained(Layers())
    twin = built_twin(network, partial(with_its_first_layer, network), SEED, run)
    assert twin.first.weight.abs().max() < 1 < network.first.weight.min()


def with_its_first_layer(network):
    other = Layers()
    other.first = network.first
    return other


def test_examine_says_what_it_needs_where_no_twin_can_be_drawn(tmp_path):
    options = {"sites": "layer", "experiments": "decode", "twins": 1}
    refused = wp.examine(Table(X[:8], "buffer"), X, {"x": X[:, 0]}, out=tmp_path / "learned", **options).verdicts
    assert refused["x_learned"]["verdict"] == "not run" and "untrained=" in refused["x_learned"]["sentence"]
    sparse = Table(torch.eye(8).to_sparse(), "buffer")
    judged = wp.examine(sparse, X, {"x": X[:, 0]}, out=tmp_path / "graph", **options).verdicts
    assert judged["x_learned"]["verdict"] != "not run"
