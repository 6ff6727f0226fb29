"""`intervene` on a plain module, against plain hooks and PyTorch's own cells."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldprobe as wp
from tests.module.networks import STEPS, WIDTH, Looped, Packed, Recurrent, Transformer, convolutional, hooked
from tests.module.test_reading import COUNT, LENGTHS, MOVES, by_cells
from tests.tiny import tiny_model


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


class Tower(nn.Module):
    """Its layer takes the steps first, and nothing in its own class says so."""

    def __init__(self):
        super().__init__()
        self.layer, self.after = nn.TransformerEncoderLayer(4, 2, 8, dropout=0), nn.Identity()

    def forward(self, tokens):
        return self.after(self.layer(tokens.transpose(0, 1))).transpose(0, 1)


@pytest.mark.parametrize("shape", [(3, 6, 4), (4, 4, 4), (1, 6, 4)])
def test_a_step_of_a_block_that_has_its_steps_first(shape):
    network, tokens = Tower(), torch.randn(shape)
    with wp.intervene(network, "after", scale=0, at=1):
        changed = network(tokens)
    assert_close(changed, network(tokens) * (torch.arange(shape[1]) != 1)[:, None])
    with wp.Recorder(network, "after") as recorder:
        outputs = network(tokens)
    assert_close(recorder["after"], outputs.flatten(1))


@pytest.mark.parametrize("shape", [(4, 3, 10), (3, 3, 3)])
def test_a_step_after_a_convolution(shape):
    network, inputs = nn.Sequential(nn.Conv1d(3, 3, 1), nn.Tanh()), torch.randn(shape)
    with wp.intervene(network, "1", scale=0, at=2):
        changed = network(inputs)
    assert_close(changed, network(inputs) * (torch.arange(shape[2]) != 2))


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.cut, self.norm = nn.Conv2d(3, 4, 2, stride=2), nn.LayerNorm(4)

    def forward(self, images):
        return self.norm(self.cut(images).permute(0, 2, 3, 1))


def test_a_map_takes_a_vector_for_its_channels_or_for_the_row_that_examine_reads():
    network, images, vector = Patches(), torch.randn(4, 3, 8, 8), torch.randn(4, 4, 4)
    with wp.intervene(network, "norm", add=vector[0, 0]):
        by_channel = network(images)
    with wp.intervene(network, "norm", add=vector.flatten()):
        by_row = network(images)
    assert_close([by_channel, by_row], [network(images) + vector[0, 0], network(images) + vector])


def test_one_sequence_with_no_axis_of_examples():
    network, vector = Recurrent(nn.LSTM), torch.randn(WIDTH)
    with wp.intervene(network, "rnn", add=vector, at=2):
        assert_close(network(MOVES[0]), network(MOVES)[0])
    with wp.intervene(network, "embedding", scale=0, at=2):
        assert_close(network(MOVES[0]), network(MOVES)[0])


def test_one_call_of_a_module_that_runs_twice():
    layer, rows = nn.Linear(3, 3), torch.randn(5, 3)
    network = nn.Sequential(layer, nn.Tanh(), layer)
    with wp.intervene(network, "0#2", scale=2), wp.Recorder(network, "0#1") as recorder:
        changed = network(rows)
    assert_close([changed, recorder["0#1"]], [2 * network(rows), layer(rows)])


def test_a_projection_that_attention_applies_without_calling_it():
    attention, tokens = nn.MultiheadAttention(4, 2, batch_first=True), torch.randn(3, 5, 4)
    with wp.intervene(attention, "out_proj", scale=0, at=1):
        changed = attention(tokens, tokens, tokens)[0]
    assert_close(changed, attention(tokens, tokens, tokens)[0] * (torch.arange(5) != 1)[:, None])


def test_the_last_step_is_each_examples_last_real_one():
    network = Packed()
    with wp.intervene(network, "rnn", add=torch.ones(WIDTH), at=-1):
        changed = network(MOVES, LENGTHS)
    assert_close(changed["last"], network(MOVES, LENGTHS)["last"] + 1)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.eyes, self.cell, self.memory = nn.Embedding(4, 5), nn.GRUCell(5, WIDTH), None

    def forward(self, move, state):
        return self.cell(self.eyes(move), state)

    def act(self, move, state):
        return self.cell(self.eyes(move), None if state is None else 1.0 * state)

    def whole(self, moves):
        state = None
        for move in moves.T:
            state = self.cell(self.eyes(move), state)
        return state


class Remembering(Agent):
    def forward(self, move):
        self.memory = self.cell(self.eyes(move), self.memory)
        return 2 * self.memory


def stepped(step):
    state = None
    for move in MOVES.T:
        state = step(move, state)
    return state


def remembered(agent):
    agent.memory = None
    return [agent(move) for move in MOVES.T][-1] / 2


@pytest.mark.parametrize("site", ["cell", "eyes"])
@pytest.mark.parametrize(
    ("build", "episode"),
    [
        (Agent, stepped),
        (Agent, lambda agent: stepped(agent.act)),
        (Agent, lambda agent: agent.whole(MOVES)),
        (Remembering, remembered),
    ],
)
def test_each_episode_of_a_rollout_is_changed_at_its_own_step(build, episode, site):
    agent, steps = build(), iter(range(STEPS))
    with agent.get_submodule(site).register_forward_hook(lambda _, __, states: states * (next(steps) != 3)):
        wanted = episode(agent)
    with wp.intervene(agent, site, scale=0, at=3):
        assert_close([episode(agent), episode(agent)], [wanted, wanted])


def test_calls_that_hand_on_no_state_are_each_a_sequence():
    network, rows = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(5, 3)
    with wp.intervene(network, "1", scale=0, at=0):
        assert not torch.cat([network(rows), network(rows)]).any()
    with pytest.raises(wp.InputError, match="Step 1 was never reached"), wp.intervene(network, "1", scale=0, at=1):
        network(rows), network(rows)


def test_a_change_that_never_ran_is_an_error():
    agent = Agent()
    with pytest.raises(wp.InputError, match="cell never ran"), wp.intervene(agent, "cell", scale=0):
        agent.eyes(MOVES)
    with pytest.raises(wp.InputError, match="Count `at` from 0"), wp.intervene(agent, "cell", scale=0, at="last"):
        stepped(agent)


def test_the_user_is_asked_for_axes_that_one_call_cannot_show():
    network, inputs = Recurrent(batch_first=False), torch.randn(STEPS, COUNT, WIDTH)
    with pytest.raises(wp.InputError, match="Name its axes, as in axes="), wp.intervene(network, "head", scale=0, at=1):
        network.head(inputs)
    with wp.intervene(network, "head", scale=0, at=1, axes="steps examples units"):
        changed = network.head(inputs)
    assert_close(changed, network.head(inputs) * (torch.arange(STEPS) != 1)[:, None, None])


def test_measuring_leaves_no_mark_on_the_users_own_call():
    network, seen = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Tanh()), []
    rows, plain = torch.randn(5, 3), copy.deepcopy(network)
    network[0].register_forward_hook(lambda *_: seen.append(None))
    torch.manual_seed(0)
    with wp.intervene(network, "3", scale=1):
        changed = network(rows)
    torch.manual_seed(0)
    assert_close([changed, network.state_dict()], [plain(rows), plain.state_dict()])
    assert len(seen) == 1


def test_a_cache_is_not_filled_by_measuring():
    model, tokens = tiny_model().model, torch.arange(1, 5)[None]
    wanted = model.generate(tokens, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    with wp.intervene(model, "model.layers.1.mlp", scale=1, at=-1):
        cache = model(tokens[:, :3]).past_key_values
    with wp.intervene(model, "model.layers.1.mlp", scale=1):
        assert_close(model(tokens[:, 3:], past_key_values=cache).logits[:, -1], wanted.logits[0], atol=1e-4, rtol=1e-4)


def test_a_fused_state_where_the_arguments_merge_the_examples_and_the_steps():
    class Merged(Recurrent):
        def forward(self, moves):
            return self.head(self.rnn(self.embedding(moves).view(-1, STEPS, 5))[0])

    network, vector = Merged(), torch.randn(WIDTH)
    wanted, _ = by_cells(network, lambda _, step, hidden: hidden + vector * (step == 2))
    with wp.intervene(network, "rnn", add=vector, at=2):
        assert_close(network(MOVES.flatten()), wanted)


def test_a_submodule_of_a_language_model_is_changed_in_a_capture_too():
    lm, texts = tiny_model(), ["The cup is above the book", "The cup"]
    with wp.intervene(lm, "2.mlp", scale=0):
        wanted = wp.capture(lm, texts, 3)[3]
    with wp.intervene(lm.model, "model.layers.1.mlp", scale=0):
        assert_close(wp.capture(lm, texts, 3)[3], wanted, atol=1e-4, rtol=1e-4)
    with (
        pytest.raises(wp.InputError, match="packs the texts"),
        wp.intervene(lm.model, "model.layers.1.mlp", scale=0, at=1),
    ):
        wp.capture(lm, texts, 3)


def test_generated_tokens_are_counted_on_from_the_prompt():
    model, tokens = tiny_model().model, torch.arange(1, 4)[None]

    def logits():
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 3}
        return torch.cat(model.generate(tokens, max_new_tokens=3, **options).logits)

    with wp.intervene(model, "model.norm", scale=0, at=3):
        assert logits().any(dim=1).tolist() == [True, False, True]
