"""What a traced run finds in a network, and what it does with the ways that people call one."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import worldprobe as wp
from tests.module.loops import LOOPS, WIDTH, ByRecursion, InASubmodule, InChunks, InNumPy, SampledInADict
from worldprobe.analysis import Add, generator_for
from worldprobe.api.networks import subject_and_examples
from worldprobe.core.layouts import tensors_in
from worldprobe.core.task_loss import TaskLoss

COUNT, STEPS = 40, 7
INPUTS = torch.randn(COUNT, STEPS, 3, generator=generator_for(0, "inputs"))
SUMS = INPUTS.cumsum(dim=1)
LENGTHS = torch.arange(COUNT) % (STEPS - 1) + 2
REAL = torch.arange(STEPS) < LENGTHS[:, None]
PER_STEP, WHOLE = {"sum": wp.Target(SUMS[..., 0], per_step=True)}, {"sum": SUMS[:, -1, 0]}


def measured(network, inputs=INPUTS, truth=PER_STEP, mask=None, sites=None, **options):
    unused = dict.fromkeys(["groups", "split", "time", "untrained"])
    return subject_and_examples(network, inputs, truth, mask=mask, sites=sites, seed=0, **unused, **options)


def first(outputs):
    return next(iter(tensors_in(outputs).values()))


def moved(before, after):
    """The examples and the steps whose outputs differ."""
    differs = (first(before) - first(after)).abs().amax(dim=2) > 1e-6
    return differs.any(dim=1).nonzero()[:, 0].tolist(), differs.any(dim=0).nonzero()[:, 0].tolist()


def module(forward, **parts):
    network = type("Network", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(network, name, part)
    return network


@pytest.mark.parametrize("loop", LOOPS)
def test_what_a_loop_carries_is_a_default_site_and_an_edit_there_carries_on(loop):
    network = loop()
    with measured(network) as (subject, examples):
        assert [site for site in subject.sites if subject.info(site).carried] == list(loop.carried)
        assert subject.blind_spot(examples.by_step()) is None
        widths = {site: subject.info(site).width for site in loop.carried}
        vectors = {site: torch.randn(width) * (torch.arange(COUNT) == 1)[:, None] for site, width in widths.items()}
        for site in loop.carried:
            edit = wp.Intervention(wp.Site(site, 3), list(map(Add, vectors[site])))
            assert moved(subject.run(examples), subject.run(examples, [edit])) == ([1], [3, 4, 5, 6])

    def call():
        torch.manual_seed(0)
        return network(INPUTS)

    for site in loop.carried:
        with torch.no_grad(), wp.intervene(network, site, add=vectors[site], at=3):
            edited = call()
        assert moved(call(), edited) == ([1], [3, 4, 5, 6])


def test_returned_states_are_read_and_are_no_part_of_the_outputs_control():
    network = InASubmodule()
    outputs, states = network(INPUTS)
    with measured(network) as (subject, examples):
        assert_close(subject.read(examples.by_step())["rnn"], states.flatten(0, 1))
        assert_close(subject.outputs().read(examples.by_step())["outputs"][:, :2], outputs.flatten(0, 1))
        assert subject.outputs().read(examples.by_step())["outputs"].shape[1] == 4
        TaskLoss(lambda given, _: given[1].square().mean(dim=2), subject, examples)
        assert subject.outputs().read(examples.by_step())["outputs"].shape[1] == 4 + 2 * WIDTH


def test_the_outputs_control_has_every_step_that_the_loss_reads():
    network = InASubmodule()
    with measured(network, truth=WHOLE) as (subject, examples):
        TaskLoss(lambda given, _: given[0][:, -1].sum(dim=1), subject, examples)
        assert subject.outputs().read(examples)["outputs"].shape[1] == 4
        TaskLoss(lambda given, _: given[0][:, 2].sum(dim=1), subject, examples)
        assert_close(subject.outputs().read(examples)["outputs"][:, 4:18], network(INPUTS)[0].flatten(1))


def test_a_loss_that_reads_past_the_outputs_is_refused():
    def forward(self, inputs):
        states = self.layer(inputs)
        return states.sum(dim=2), lambda: states

    network = module(forward, layer=nn.Linear(3, 4))
    with pytest.raises(wp.InputError, match="not among its outputs' tensors"):
        wp.examine(network, INPUTS, PER_STEP, loss=lambda given, _: given[1]().square().mean(dim=2), dry_run=True)


def test_the_residual_stream_of_a_loop_over_layers_is_read_at_each():
    def forward(self, inputs):
        z = self.embed(inputs)
        for layer in self.layers:
            z = z + layer(z).tanh()
        return self.head(z)

    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(10))
    network = module(forward, embed=nn.Linear(3, 4), layers=layers, head=nn.Linear(4, 2))
    with measured(network) as (subject, examples):
        assert [site for site in subject.sites if "z" in site] == [f"z#{number}" for number in range(1, 11)]
        assert_close(network.head(subject.read(examples.by_step())["z#10"]), network(INPUTS).flatten(0, 1))


@pytest.mark.parametrize(("sites", "verdict"), [(None, "inconclusive"), ("drive", "not supported")])
def test_a_target_is_not_said_to_be_absent_while_the_default_sites_miss_something(sites, verdict, tmp_path):
    inputs = torch.randn(400, STEPS, 3)
    truth = {"sum": wp.Target(inputs.cumsum(dim=1)[..., 0], per_step=True)}
    found = wp.examine(InNumPy(), inputs, truth, sites=sites, experiments="decode", twins=1, out=tmp_path)
    assert found.verdicts["sum_decodable"]["verdict"] == verdict
    assert ("outside PyTorch" in found.verdicts["sum_decodable"]["sentence"]) == (sites is None)


def test_a_way_round_the_sites_is_found_by_holding_them_fixed():
    def forward(self, inputs):
        outputs = self.head(self.layer(inputs).tanh())
        return torch.stack([one if given.sum() > 0 else -one for one, given in zip(outputs, inputs, strict=True)])

    with measured(module(forward, layer=nn.Linear(3, 3), head=nn.Linear(3, 2))) as (subject, examples):
        assert "passes none of the sites" in subject.blind_spot(examples)


def test_an_edit_to_a_two_way_rnn_reaches_its_final_states():
    def forward(self, inputs):
        return self.rnn(inputs)[1][0].transpose(0, 1)

    network = module(forward, rnn=nn.LSTM(3, 4, batch_first=True, bidirectional=True))
    with measured(network, truth=WHOLE) as (subject, examples):
        assert not subject.run(examples, [wp.Intervention(wp.Site("rnn"), torch.zeros_like)]).any()


def test_noise_is_drawn_alike_with_and_without_an_edit_and_afresh_for_other_examples():
    with measured(SampledInADict(), INPUTS[:1].expand(COUNT, -1, -1) + 1e-6 * INPUTS) as (subject, examples):
        some, others = examples.take([0, 1]), examples.take([2, 3])
        assert_close(subject.run(some, [wp.Intervention(wp.Site("state.memory"), torch.clone)]), subject.run(some))
        assert (subject.run(some) - subject.run(others)).abs().max() > 1e-2


def test_the_outputs_control_sees_inside_a_distribution_and_leaves_out_its_sample():
    def forward(self, inputs):
        policy = Categorical(probs=self.layer(inputs).softmax(dim=2))
        return policy.sample().float(), policy

    network = module(forward, layer=nn.Linear(3, 5))
    logits = network.layer(INPUTS).log_softmax(dim=2).flatten(0, 1)
    with measured(network) as (subject, examples):
        assert_close(subject.outputs().read(examples.by_step())["outputs"], torch.cat([logits, logits.exp()], dim=1))
        loss = TaskLoss(lambda given, _: -given[1].log_prob(torch.zeros(1, dtype=torch.long)), subject, examples)
        outputs = subject.run(examples)
        constant = loss.best_constant(outputs, examples.numbers)(outputs, COUNT)[1].logits
        assert_close(constant, constant[:1, :1].expand_as(constant))


def test_a_constant_output_suits_each_output_that_the_loss_reads():
    def forward(self, inputs):
        return self.amount(inputs[:, 0]) + 9, 9 * self.choice(inputs[:, 0])

    network = module(forward, amount=nn.Linear(3, 2), choice=nn.Linear(3, 3))
    amounts, logits = network(INPUTS)

    def loss(outputs, truth):
        return (outputs[0] - truth["amount"]).square().sum(dim=1) + cross_entropy(
            outputs[1], truth["choice"], reduction="none"
        )

    truth = {"amount": amounts.detach(), "choice": wp.Target(logits.argmax(dim=1), kind="class")}
    with measured(network, truth=truth) as (subject, examples):
        outputs = subject.run(examples)
        constant = TaskLoss(loss, subject, examples).best_constant(outputs, examples.numbers)(outputs, COUNT)
    assert_close(constant[0][0], amounts.mean(dim=0))
    assert_close(constant[1][0].exp(), logits.softmax(dim=1).mean(dim=0))


def recovered(subject, dataset, planted, control="inputs"):
    """The share of the `planted` numbers that one column of the control has."""
    rows = (subject.history() if control == "inputs" else subject.outputs()).read(dataset)[control]
    return (rows - planted[:, None]).abs().lt(1e-6).float().mean(dim=0).max().item()


def test_the_inputs_control_reads_channels_before_steps():
    network = nn.Sequential(nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(3, 4, 3), nn.ReLU(), nn.Conv1d(4, 1, 1))
    with measured(network, INPUTS.mT) as (subject, examples):
        assert recovered(subject, examples.by_step(), INPUTS[..., 1].flatten()) == 1


def test_the_inputs_control_has_the_steps_that_are_not_scored():
    late = (torch.arange(STEPS) == 5).expand(COUNT, -1)
    with measured(InASubmodule(), mask=late) as (subject, examples):
        assert recovered(subject, examples.by_step(), INPUTS[:, 0, 0]) == 1


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(3, 4), nn.Linear(3, 4)
        self.attention = nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, source, source_mask, target):
        memory = self.encoder(source)
        return self.attention(self.decoder(target), memory, memory, key_padding_mask=~source_mask)[0]


def test_each_stream_of_steps_has_its_own_mask_although_their_lengths_agree():
    network, inputs = Translator(), {"source": INPUTS, "source_mask": REAL, "target": SUMS}
    with measured(network, inputs, WHOLE, sites=["encoder", "decoder"]) as (subject, examples):
        states = subject.read(examples)
    assert_close(states["encoder"], network.encoder(INPUTS[range(COUNT), LENGTHS - 1]))
    assert_close(states["decoder"], network.decoder(SUMS[:, -1]))


class Packing(nn.Module):
    def __init__(self, needs_order):
        super().__init__()
        self.rnn, self.needs_order = nn.GRU(3, 4, batch_first=True), needs_order

    def forward(self, inputs, lengths):
        packed = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=self.needs_order)
        return 2 * pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]


@pytest.mark.parametrize("needs_order", [False, True])
def test_a_packed_batch_comes_back_in_its_order_and_with_all_its_steps(needs_order):
    network, rows = Packing(needs_order), [0, 2, 1]
    states = network.rnn(INPUTS)[0] * REAL[..., None]
    with measured(network, (INPUTS, LENGTHS)) as (subject, examples):
        assert examples.mask.equal(REAL)
        assert_close(subject.read(examples.by_step())["rnn"], states[REAL])
        assert_close(subject.run(examples.take(rows)), 2 * states[rows])


def assert_same_step_in_every_call(network, arguments, site, wanted, real=None):
    """`wanted` (examples, steps, d) are the site's states."""
    with measured(network, arguments) as (subject, examples):
        assert site in subject.sites
        assert_close(subject.read(examples.by_step())[site], wanted.flatten(0, 1) if real is None else wanted[real])
        vectors = torch.randn(COUNT, wanted.shape[2])
        edited = subject.run(examples, [wp.Intervention(wp.Site(site, 1), list(map(Add, vectors)))])
    with wp.Recorder(network, site, at=1) as recorder:
        network(*arguments)
    assert_close(recorder[site], wanted[:, 1])
    with wp.intervene(network, site, add=vectors, at=1):
        assert_close(network(*arguments), edited)


def test_steps_that_the_network_reverses_are_put_back():
    def forward(self, inputs):
        return self.head(self.rnn(inputs.flip(1))[0].flip(1))

    network = module(forward, rnn=nn.GRU(3, 4, batch_first=True), head=nn.Linear(4, 2))
    assert_same_step_in_every_call(network, (INPUTS,), "rnn", network.rnn(INPUTS.flip(1))[0].flip(1))
    with wp.intervene(network, "rnn", scale=0, at=1):
        edited = network(INPUTS)
    assert moved(network(INPUTS), edited)[1] == [0, 1]


def test_a_batch_that_the_network_sorts_is_put_back():
    def forward(self, inputs, lengths):
        lengths, order = lengths.sort(descending=True)
        packed = self.rnn(pack_padded_sequence(inputs[order], lengths, batch_first=True))[0]
        return self.head(pad_packed_sequence(packed, batch_first=True)[0])[order.argsort()]

    network = module(forward, rnn=nn.GRU(3, 4, batch_first=True), head=nn.Linear(4, 2))
    assert_same_step_in_every_call(network, (INPUTS, LENGTHS), "rnn", network.rnn(INPUTS)[0], REAL)


def test_a_loop_over_chunks_of_steps():
    network = InChunks()
    assert_same_step_in_every_call(network, (INPUTS,), "z", network.drive(INPUTS).cumsum(dim=1))


def test_a_site_with_further_steps_is_read_where_they_are_cut_off_and_is_a_blind_spot():
    def forward(self, inputs):
        cropped = self.conv(inputs.mT)[..., : inputs.shape[1]]
        return self.head(cropped.mT)

    network = module(forward, conv=nn.Conv1d(3, 4, 3, padding=2), head=nn.Linear(4, 2))
    assert_same_step_in_every_call(network, (INPUTS,), "cropped", network.conv(INPUTS.mT)[..., :STEPS].mT)
    with measured(network) as (subject, examples):
        assert "conv was not read, since its steps are not the target's" in subject.blind_spot(examples.by_step())


def test_states_that_cannot_be_joined_into_steps_are_a_blind_spot():
    with measured(ByRecursion()) as (subject, examples):
        assert "was not read, since its steps are not the target's" in subject.blind_spot(examples.by_step())


def test_the_controls_hold_a_step_of_inputs_and_outputs_that_have_fewer_steps():
    def forward(self, inputs):
        states = self.rnn(torch.cat([torch.zeros_like(inputs[:, :1]), inputs], dim=1))[0]
        return self.head(states[:, 3:])

    network = module(forward, rnn=nn.GRU(3, 4, batch_first=True), head=nn.Linear(4, 2))
    truth = {"noise": wp.Target(torch.randn(COUNT, STEPS + 1), per_step=True)}
    with measured(network, truth=truth, mask=(torch.arange(STEPS + 1) >= 3).expand(COUNT, -1)) as (subject, examples):
        assert recovered(subject, examples.by_step(), INPUTS[:, 2:, 0].flatten()) == 1
        assert recovered(subject, examples.by_step(), network(INPUTS)[..., 1].flatten(), "outputs") == 1


@pytest.mark.parametrize("is_masked", [True, False])
def test_a_token_is_padding_only_if_the_network_masks_it(is_masked):
    def forward(self, tokens):
        embedded = self.embedding(tokens)
        return self.attention(embedded, embedded, embedded, key_padding_mask=(tokens == 0) & is_masked)[0]

    network = module(forward, embedding=nn.Embedding(9, 4), attention=nn.MultiheadAttention(4, 1, batch_first=True))
    with measured(network, torch.randint(1, 9, (COUNT, STEPS)) * REAL) as (_, examples):
        assert examples.mask.equal(REAL | (not is_masked))


def test_a_site_is_seen_to_look_ahead_in_half_precision():
    def forward(self, inputs):
        return self.after(self.layer(inputs + 0.01 * inputs.mean(dim=1, keepdim=True)))

    network = module(forward, layer=nn.Linear(3, 4), after=nn.Linear(4, 2)).bfloat16()
    with measured(network) as (subject, _):
        assert subject.info("layer").looks_ahead


def _by_features(self, features):
    return self.layer(features["given"])


def _by_tuple(self, both):
    return self.layer(both[0] + both[1])


def _with_constants(self, given, scale, edges):
    return self.layer(
        torch.sparse.mm(edges, scale * given.transpose(0, 1).flatten(1)).unflatten(1, (-1, 3)).transpose(0, 1)
    )


def _packed(self, packed):
    return self.layer(pad_packed_sequence(packed, batch_first=True, total_length=STEPS)[0])


def _nested(self, nested):
    return self.layer(nested.to_padded_tensor(0.0, (nested.size(0), STEPS, 3)))


PACKED = pack_padded_sequence(INPUTS, LENGTHS, batch_first=True, enforce_sorted=False)
CALLS = {
    "one dict": (_by_features, lambda: {"given": INPUTS}),
    "one tuple": (_by_tuple, lambda: (INPUTS / 2, INPUTS / 2)),
    "constants": (_with_constants, lambda: {"given": INPUTS / 2, "scale": 2, "edges": torch.eye(STEPS).to_sparse()}),
    "a loader": (
        lambda self, given: self.layer(given),
        lambda: DataLoader(TensorDataset(INPUTS, SUMS), batch_size=16, shuffle=True),
    ),
    "packed": (_packed, lambda: PACKED),
    "nested": (
        _nested,
        lambda: torch.nested.as_nested_tensor(
            [one[:end] for one, end in zip(INPUTS, LENGTHS, strict=True)], layout=torch.jagged
        ),
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_ordinary_ways_to_call_a_network_run(call):
    forward, inputs = CALLS[call]
    network = module(forward, layer=nn.Linear(3, 4))
    network.register_buffer("unused", torch.eye(3).to_sparse())
    with measured(network, inputs(), sites="layer") as (subject, examples):
        assert subject.key != subject.untrained(0).key
        assert examples.mask.equal(REAL if call in ("packed", "nested") else torch.ones_like(REAL))
        assert_close(subject.read(examples.by_step())["layer"], network.layer(INPUTS)[examples.mask])


def test_a_dry_run_tells_what_was_found_and_writes_nothing(tmp_path, capsys):
    plan = wp.examine(Packing(False), (INPUTS, LENGTHS), PER_STEP, dry_run=True, out=tmp_path / "run")
    assert plan.sites.to_dict("records") == [
        {
            "site": "rnn",
            "width": 4,
            "axes": "(examples, steps, units)",
            "steps": "steps",
            "carried": True,
            "looks_ahead": False,
        }
    ]
    assert plan.costs.disk > 4 * 4 * REAL.sum()
    printed = capsys.readouterr().out
    assert "padding past the lengths in inputs[1]" in printed
    assert "Estimate: " in printed
    assert not (tmp_path / "run").exists()


def test_run_takes_a_module_and_measures_what_examine_does(tmp_path):
    network, inputs = Packing(False), {"inputs": INPUTS.numpy(), "lengths": LENGTHS}
    examined = wp.examine(network, inputs, PER_STEP, twins=1, experiments="decode", out=tmp_path / "examined")
    study = wp.Study("sums", wp.Dataset(inputs, PER_STEP))
    found = wp.run(study, network, out=tmp_path / "run")
    for claim in ("sum_decodable", "sum_learned", "sum_beyond_inputs", "sum_beyond_output"):
        assert found.verdicts[claim]["effect"] == pytest.approx(examined.verdicts[claim]["effect"])
    assert wp.run(study, network, dry_run=True).sites["site"].tolist() == ["rnn"]
    assert network.training


def test_the_user_is_asked_for_axes_that_cannot_be_told_apart():
    def forward(self, inputs):
        if inputs.shape[1] != STEPS:
            raise ValueError("It takes sequences of one length.")
        return self.pairs(inputs @ inputs.mT + inputs.sum(dim=(1, 2), keepdim=True)).sum(dim=2)

    network = module(forward, pairs=nn.Tanh())
    with (
        pytest.raises(wp.InputError, match="two of those axes could be its steps"),
        measured(network, sites="pairs"),
    ):
        pass
    with measured(network, sites="pairs", axes={"pairs": "examples units steps"}) as (subject, _):
        assert subject.network.survey.taps["pairs"].axes == "(examples, units, steps)"
