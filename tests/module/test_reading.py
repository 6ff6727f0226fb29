"""What is read from a module, and what an edit does to it, against plain hooks and PyTorch's own cells."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_packed_sequence
from torch.testing import assert_close

import worldprobe as wp
from tests.module.networks import (
    STEPS,
    WIDTH,
    Looped,
    Packed,
    Recurrent,
    StepByStep,
    StepsAsRows,
    Transformer,
    TurnsInside,
    convolutional,
    hooked,
)
from worldprobe.analysis import Add
from worldprobe.subjects.borrowing import borrowed
from worldprobe.subjects.module.inputs import split_inputs
from worldprobe.subjects.module.padding import Padding, is_ignored
from worldprobe.subjects.module.subject import ModuleSubject

COUNT = 11
MOVES = torch.randint(4, (COUNT, STEPS), generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([3, 6, 2, 5, 4, 6, 1, 3, 5, 2, 4])
ALL, RAGGED = torch.ones(COUNT, STEPS, dtype=torch.bool), torch.arange(STEPS) < LENGTHS[:, None]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def subject_of(network, inputs=MOVES, mask=ALL, sites=None):
    tensors, form = split_inputs(inputs)
    examples = wp.Dataset(tensors.get(0, tensors), mask=mask)
    with borrowed(network.eval()):
        return ModuleSubject(network, form, examples, sites), examples


def read(subject, dataset):
    with borrowed(subject.network.call.network):
        return subject.read(dataset)


def run(subject, dataset, site, change, position="read"):
    with borrowed(subject.network.call.network):
        return subject.run(dataset, [wp.Intervention(wp.Site(site, position), change)])


@pytest.mark.parametrize(
    ("build", "sites"),
    [
        (Recurrent, ["embedding", "rnn"]),
        (lambda: Recurrent(nn.LSTM, num_layers=2), ["embedding", "rnn:c0", "rnn:h0", "rnn:c", "rnn"]),
        (Looped, ["embedding", "cell"]),
        (lambda: Looped(nn.LSTMCell), ["embedding", "cell", "cell:c"]),
        (Transformer, ["embedding", "encoder:src", "encoder.layers.0", "encoder.layers.1"]),
        (StepsAsRows, ["encoder.1", "head:input"]),
    ],
)
def test_the_default_sites_are_blocks_and_recurrent_states(build, sites):
    assert subject_of(build())[0].sites == sites


def test_names_and_patterns_choose_sites_in_the_order_that_they_run():
    subject, _ = subject_of(Transformer(), sites=["head", "encoder.layers.*.linear1", "embedding"])
    assert subject.sites == ["embedding", "encoder.layers.0.linear1", "encoder.layers.1.linear1", "head"]
    assert subject_of(Transformer(), sites="encoder.layers.*")[0].sites == ["encoder.layers.0", "encoder.layers.1"]
    assert len(subject_of(Transformer(), sites="**norm?")[0].sites) == 4


@pytest.mark.parametrize(
    ("build", "site", "arranged"),
    [
        (Recurrent, "rnn", lambda calls: calls[0]),
        (lambda: Recurrent(nn.LSTM, bidirectional=True), "rnn", lambda calls: calls[0]),
        (TurnsInside, "rnn", lambda calls: calls[0].transpose(0, 1)),
        (lambda: Looped(nn.LSTMCell), "cell", lambda calls: torch.stack(calls, dim=1)),
        (StepByStep, "rnn", lambda calls: torch.cat(calls, dim=1)),
        (lambda: Transformer(width=STEPS), "encoder.layers.0", lambda calls: calls[0]),
        (StepsAsRows, "encoder.0", lambda calls: calls[0].view(STEPS, COUNT, -1).transpose(0, 1)),
        (StepsAsRows, "convolution", lambda calls: calls[0].mT),
    ],
)
def test_each_real_step_is_read_as_a_plain_hook_reads_it(build, site, arranged):
    network = build()
    subject, examples = subject_of(network, mask=RAGGED, sites=site)
    assert_close(read(subject, examples.by_step())[site], arranged(hooked(network, site, MOVES)[0])[RAGGED])


def test_a_network_that_takes_its_steps_first_gets_them_so():
    network = Recurrent(batch_first=False)
    subject, examples = subject_of(network)
    wanted = hooked(network, "rnn", MOVES.T)[0][0].transpose(0, 1)
    assert_close(read(subject, examples.by_step())["rnn"], wanted.flatten(0, 1))
    with pytest.raises(wp.InputError, match=r"6 examples of 11 steps.*\(examples, steps"):
        subject_of(network, MOVES.T, ALL.T)


def test_an_example_is_read_at_its_last_real_step_unless_the_site_looks_ahead():
    inputs = {"moves": MOVES, "attention_mask": RAGGED}
    for causal in (True, False):
        network = Transformer(causal)
        subject, examples = subject_of(network, inputs, RAGGED)
        states = hooked(network, "encoder.layers.1", **inputs)[0][0]
        mean = (states * RAGGED[..., None]).sum(dim=1) / LENGTHS[:, None]
        assert_close(read(subject, examples)["encoder.layers.1"], states[range(COUNT), LENGTHS - 1] if causal else mean)


def cell_of(rnn, layer):
    cell = {"GRU": nn.GRUCell, "LSTM": nn.LSTMCell, "RNN_TANH": nn.RNNCell}[rnn.mode](WIDTH if layer else 5, WIDTH)
    cell.load_state_dict({name: getattr(rnn, f"{name}_l{layer}") for name in cell.state_dict()})
    return cell


def by_cells(network, edit=lambda layer, step, hidden: hidden):
    """The outputs, and the top layer's cell states if it has any."""
    states, cells = network.embedding(MOVES).unbind(1), []
    for layer in range(network.rnn.num_layers):
        cell, state, outputs, cells = cell_of(network.rnn, layer), None, [], []
        for step, given in enumerate(states):
            state = cell(given, state)
            hidden = edit(layer, step, state[0] if isinstance(state, tuple) else state)
            state = (hidden, state[1]) if isinstance(state, tuple) else hidden
            outputs.append(hidden)
            cells.append(state[-1] if isinstance(state, tuple) else hidden)
        states = outputs
    return network.head(torch.stack(states, dim=1)), torch.stack(cells, dim=1)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize(("site", "edited"), [("rnn:h0", 0), ("rnn", 1)])
def test_an_edit_to_a_recurrent_state_carries_on_to_later_steps(kind, site, edited):
    network, vector = Recurrent(kind, num_layers=2), torch.randn(WIDTH)
    subject, examples = subject_of(network)
    wanted, _ = by_cells(network, lambda layer, step, hidden: hidden + vector * ((layer, step) == (edited, 2)))
    assert_close(run(subject, examples, site, Add(vector), position=2), wanted)
    assert (wanted - network(MOVES))[:, 3].abs().max() > 1e-3
    assert subject.notes == []


def test_packed_sequences_are_read_and_changed_in_the_examples_order():
    network, inputs = Packed(), {"moves": MOVES, "lengths": LENGTHS}
    subject, examples = subject_of(network, inputs, RAGGED)
    (packed,), outputs = hooked(network, "rnn", **inputs)
    states = read(subject, examples.by_step())
    assert_close(states["rnn"], pad_packed_sequence(packed, batch_first=True)[0][RAGGED])
    assert_close(states["rnn:c"], by_cells(network)[1][RAGGED])
    changed = run(subject, examples, "rnn", Add(torch.ones(WIDTH)))
    assert_close(changed["last"], outputs["last"] + 1)


@pytest.mark.parametrize("build", [lambda: Recurrent(nn.LSTM, proj_size=3, bias=False), TurnsInside, StepByStep])
def test_running_step_by_step_changes_nothing(build):
    network = build()
    subject, examples = subject_of(network)
    assert_close(run(subject, examples, "rnn", torch.clone, position=None), network(MOVES))


def test_each_row_of_a_dataset_of_steps_gets_its_own_change():
    network, vectors = Looped(), torch.randn(COUNT, WIDTH)
    subject, examples = subject_of(network)
    chosen = torch.arange(STEPS) == LENGTHS[:, None] - 1
    due = iter(chosen.T)
    _, wanted = hooked(network, "cell", MOVES, change=lambda states: states + vectors * next(due)[:, None])
    assert_close(run(subject, examples.by_step(chosen), "cell", [Add(vector) for vector in vectors]), wanted)


def test_feature_maps_are_flattened_or_pooled_and_an_edit_moves_what_is_read():
    small, large, network = torch.randn(COUNT, 1, 8, 8), torch.randn(COUNT, 1, 64, 64), convolutional()
    subject, examples = subject_of(network, small, None)
    assert subject.sites == ["2", "5", "6"]
    assert_close(read(subject, examples)["5"], hooked(network, "5", small)[0][0].flatten(1))

    subject, examples = subject_of(network, large, None, sites=["0", "2"])
    states = read(subject, examples)
    # The first convolution's output is read before the later layers overwrite it.
    assert_close(states["0"], nn.functional.avg_pool2d(network[0](large), 2).flatten(1))
    vector = torch.randn(4, 32, 32)
    moved = vector.repeat_interleave(2, dim=1).repeat_interleave(2, dim=2)
    _, wanted = hooked(network, "2", large, change=lambda maps: maps + moved)
    assert_close(run(subject, examples, "2", Add(vector.flatten())), wanted)


def test_a_module_that_runs_twice_is_two_sites():
    layer, rows = nn.Linear(3, 3), torch.randn(COUNT, 3)
    subject, examples = subject_of(nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(3, 1)), rows, None, sites="0")
    assert_close(read(subject, examples), {"0#1": layer(rows), "0#2": layer(layer(rows).tanh())})


def test_the_inputs_control_holds_the_history_and_nothing_later():
    subject, examples = subject_of(Recurrent())
    steps, other = examples.by_step(), MOVES.clone()
    other[:, 3:] = (other[:, 3:] + 1) % 4
    ours, theirs = (subject.history().read(one)["inputs"] for one in (steps, examples.replace(inputs=other).by_step()))
    assert ((ours == theirs).all(dim=1) == (steps.inputs.step < 3)).all()


def test_the_outputs_control_is_the_first_output_and_its_softmax():
    network = TurnsInside()
    subject, examples = subject_of(network)
    logits = network(MOVES)[0].flatten(0, 1)
    assert_close(subject.outputs().read(examples.by_step())["outputs"], torch.cat([logits, logits.softmax(1)], dim=1))


@pytest.mark.parametrize("shortest", [1, 2, 3])
@pytest.mark.parametrize("example", range(4))
def test_padding_is_found_whichever_example_is_the_shortest(shortest, example):
    inputs = {"moves": MOVES[:4], "lengths": torch.full((4,), STEPS).index_fill(0, torch.tensor(example), shortest)}
    network = Packed()
    assert is_ignored(Padding("lengths", "lengths"), {"moves": 1}, inputs, lambda given: network(**given))
