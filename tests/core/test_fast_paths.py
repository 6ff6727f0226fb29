"""Each way of saving work gives what the plain way gives, and does save it."""

import ast
import io
import logging
import tokenize
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import worldprobe as wp
from tests.core.test_use import Branches, X, error, findings, with_x
from tests.marks import thorough, thorough_except
from tests.planted import Network, study
from tests.tiny import tiny_model
from worldprobe.analysis.changes import Add, ByRow, Swap
from worldprobe.core import dataset as datasets
from worldprobe.core.causal import site_reader
from worldprobe.core.causal.edits import Editor, TargetEdit
from worldprobe.core.causal.own_part import OwnPart, _PartialRegression, slopes
from worldprobe.core.causal.places import Places
from worldprobe.core.fingerprints import acting_code
from worldprobe.core.interchange import Interchange
from worldprobe.core.standard.erasing import _Erasing
from worldprobe.core.task_loss import task_loss
from worldprobe.store.folder import is_whole
from worldprobe.subjects import features, recurrent
from worldprobe.subjects.arithmetic import operations_of
from worldprobe.subjects.borrowing import borrowed
from worldprobe.subjects.language import grouping, stage, unedited
from worldprobe.subjects.language.subject import language_subject
from worldprobe.subjects.module.inputs import split_inputs
from worldprobe.subjects.module.subject import ModuleSubject
from worldprobe.subjects.network import NetworkSubject

THINGS = ["cup", "pen", "key", "book", "lamp", "box", "hat", "map"]
TEXTS = [f"Look. The {one} is above the {other}" for one in THINGS for other in THINGS]


@pytest.fixture(scope="module")
def lm():
    return tiny_model()


@pytest.fixture
def tokens_run(monkeypatch):
    """How many tokens each block of a language model has computed in the prefix tree."""
    counts, run = Counter(), stage.Stage._run

    def counted(self, pack, context):
        counts.update(dict.fromkeys(range(self.first, self.last), len(pack)))
        run(self, pack, context)

    monkeypatch.setattr(stage.Stage, "_run", counted)
    return counts


def trials_at(lm, sites, position, count):
    vectors = torch.randn(2, count, lm.width)
    return [[], *([wp.Intervention(wp.Site(site, position), ByRow(Add, one)) for site in sites] for one in vectors)]


@pytest.mark.parametrize(
    ("sites", "position", "steps", "held_bytes"),
    [
        ([1], -1, None, 2**30),
        ([0, 2], 3, None, 1),
        thorough(["2.mlp"], None, None, 2**30),
        thorough([1], -2, 30, 2**30),
    ],
)
def test_resumed_passes_of_a_language_model_equal_plain_ones(lm, sites, position, steps, held_bytes, monkeypatch):
    """The prompts fill several groups. With 1 byte, only the first of those is kept."""
    monkeypatch.setattr(unedited, "HELD_BYTES", held_bytes)
    monkeypatch.setattr(grouping, "pack_tokens", lambda _: 16)
    subject, data = language_subject(lm), wp.Dataset(TEXTS[::5])
    subject.network.steps = steps
    with borrowed(lm.model):
        for _ in range(2):
            trials = trials_at(lm, sites, position, len(data))
            for trial, found in zip(trials, subject._run_each(data, trials), strict=True):
                assert_close(found, NetworkSubject.run(subject, data, trial), atol=1e-4, rtol=1e-4)


def test_a_second_edit_of_a_language_model_starts_at_its_layer_and_token(lm, tokens_run):
    subject, data = language_subject(lm), wp.Dataset(TEXTS[::5])
    list(subject._run_each(data, [[]]))
    tokens_run.clear()
    list(subject._run_each(data, trials_at(lm, [2], -1, len(data))))
    assert tokens_run == dict.fromkeys(range(2, lm.depth), 2 * len(data))


@pytest.fixture
def erasing_all_tokens(lm, tmp_path):
    """The subject, the kind of edit, and the edit of layer 1."""
    data = language_subject(lm).with_steps(wp.Dataset(TEXTS, {"first": torch.arange(64.0) // 8}))
    context = wp.Context(wp.Study("tokens", data.replace(sites=[1, 2]), controls={}), language_subject(lm), tmp_path, 0)
    with borrowed(lm.model):
        places = Places.of(context, "first")
        loss = task_loss(context, lambda logits, truth: (logits[:, 5] - truth["first"]).square())
        holder = next(one for one in places.holders if one.part.by_step and one.site == 1)
        yield context.model.subject, _Erasing(context.model.subject, places.part, loss), TargetEdit((holder,))


def test_one_pass_gives_what_holding_gives_where_a_site_does_not_feed_itself(erasing_all_tokens, monkeypatch):
    subject, kind, edit = erasing_all_tokens
    at_once = Editor(subject, kind).losses(edit, "test", [0, 1])
    monkeypatch.setattr(subject, "_feeds_itself", lambda _: True)
    assert_close(at_once, Editor(subject, kind).losses(edit, "test", [0, 1]), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(at_once[0], at_once[1])


def test_tokens_that_all_texts_share_are_not_pushed(lm, erasing_all_tokens):
    shared = len(lm.tokenizer("Look. The")["input_ids"])
    is_pushed = erasing_all_tokens[2].holders[0].gains.flatten(1).any(dim=1)
    assert not is_pushed[:shared].any() and is_pushed[shared + 1 : shared + 4].all()


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn, self.head = kind(3, 5, **options), nn.Linear(5, 2)

    def forward(self, inputs):
        states, last = self.rnn(inputs if self.rnn.batch_first else inputs.transpose(0, 1))
        states = states if self.rnn.batch_first else states.transpose(0, 1)
        return self.head(states) + self.head((last[-1] if isinstance(last, tuple) else last).sum(dim=0))[:, None]


KINDS = {
    "gru": lambda: Recurrent(nn.GRU, batch_first=True),
    "lstm, steps first": lambda: Recurrent(nn.LSTM, num_layers=2),
    "rnn": lambda: Recurrent(nn.RNN, batch_first=True, bias=False),
}


def recurrent_subject(network, inputs, truth=None):
    examples = wp.Dataset(inputs, truth, mask=torch.ones(inputs.shape[:2], dtype=torch.bool))
    return ModuleSubject(network, split_inputs(inputs)[1], examples), examples


@pytest.mark.parametrize("kind", thorough_except(KINDS, "lstm, steps first"))
def test_only_the_edited_steps_of_a_recurrent_layer_are_unrolled(kind, monkeypatch):
    network, unrolled, run = KINDS[kind](), [], recurrent.FusedCall._run
    basis, donors = torch.randn(5, 2).requires_grad_(), torch.randn(6, 5)

    def counted(self, layer, direction, inputs, amend):
        unrolled.append(inputs.shape[1])
        return run(self, layer, direction, inputs, amend)

    def outputs_and_gradient(steps):
        unrolled.clear()
        rows = examples.by_step(torch.arange(9) == torch.tensor(steps)[:, None])
        with torch.enable_grad():
            outputs = subject.run(rows, [wp.Intervention(wp.Site("rnn", "read"), Swap(basis, donors))])
            return outputs, *torch.autograd.grad(outputs.sin().sum(), basis)

    with borrowed(network):
        subject, examples = recurrent_subject(network, torch.randn(6, 9, 3))
        monkeypatch.setattr(recurrent.FusedCall, "_run", counted)
        for steps in ([3, 4, 5] * 2, [0] * 6, [8] * 6):
            resumed = outputs_and_gradient(steps)
            assert set(unrolled) == {len(set(steps))}
            with monkeypatch.context() as plain:
                plain.setattr(recurrent.FusedCall, "can_resume", lambda _: False)
                assert_close(resumed, outputs_and_gradient(steps), atol=1e-5, rtol=1e-4)
                assert set(unrolled) == {9}


@pytest.fixture
def memory(tmp_path):
    """A context on an LSTM of two layers, whose truth is about whole examples."""
    network, inputs = KINDS["lstm, steps first"](), torch.randn(120, 4, 3)
    with borrowed(network):
        subject, examples = recurrent_subject(network, inputs, {"x": inputs[:, 1, 0]})
        yield wp.Context(wp.Study("memory", examples, controls={}), subject, tmp_path, 0)


def test_holders_that_share_a_pass_equal_those_that_are_read_alone(memory, monkeypatch):
    part = OwnPart.of(memory, "x")
    together = Places(memory, part).holders
    monkeypatch.setattr(site_reader, "_NUMBERS_READ_AHEAD", 0)
    assert len(together) > 4
    for one, alone in zip(together, Places(memory, part).holders, strict=True):
        assert_close(one.gains @ one.bases, alone.gains @ alone.bases, atol=1e-5, rtol=1e-3)


def test_remembered_passes_equal_fresh_ones_and_are_not_run_again(memory, monkeypatch):
    subject, places, passes = memory.model.subject, Places.of(memory, "x"), []
    loss = task_loss(memory, lambda outputs, truth: (outputs[:, -1, 0] - truth["x"]).square())
    kind = _Erasing(subject, places.part, loss)
    first, second = [TargetEdit((one,)) for one in places.holders if one.part.by_step][:2]
    editor, fresh, run = Editor(subject, kind), Editor(subject, kind).losses(second, "test", [0, 1]), subject.run
    editor.losses(first, "test", [0, 1])
    editor.losses(second, "validation", [1])
    editor.losses(second, "test", [0])
    monkeypatch.setattr(subject, "run", lambda *given: passes.append(given) or run(*given))
    assert_close(editor.losses(second, "test", [0, 1]), fresh, atol=1e-5, rtol=1e-4)
    assert len(passes) == 1 and Places.of(memory, "x") is places


def test_the_causal_test_runs_each_random_edit_once(tmp_path):
    class Counting(Branches):
        passes = 0

        def run(self, dataset, interventions=()):
            self.passes += bool(interventions)
            return super().run(dataset, interventions)

    subject = Counting(lambda states: states[:, 0], code=lambda inputs: inputs)
    findings(subject, with_x(), error, "needed", tmp_path)
    # The edit and 20 controls on validation examples, it and up to 3 on test examples, and 3 passes for distances.
    assert 21 + 3 + 3 <= subject.passes <= 21 + 4 + 3


@pytest.mark.parametrize(("noise", "stops_early"), [(0, True), thorough(1, False)])
def test_a_search_stops_once_it_does_as_well_as_a_perfect_swap(noise, stops_early, monkeypatch):
    """With `noise`, the outputs also take the target by a way that no swap at the site reaches."""

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.code = nn.Linear(32, 32)

        def forward(self, inputs):
            back = torch.linalg.solve(self.code.weight, (self.code(inputs) - self.code.bias).T).T
            return (back[:, 0] + noise * inputs[:, 0]) / (1 + noise)

    steps, loss_against = Counter(), Interchange._losses_against
    monkeypatch.setattr(
        Interchange, "_losses_against", lambda *given: steps.update([torch.is_grad_enabled()]) or loss_against(*given)
    )
    network = Reader()
    nn.init.orthogonal_(network.code.weight)
    found = wp.fit_subspace(network, X, {"x": X[:, 0]}, error, sites="code", ranks=1, steps=120, controls=False)
    assert (steps[True] < 120) == stops_early
    assert not stops_early or found.scores["model"]["share_followed"].value > 0.95


def test_further_columns_give_the_regression_on_all():
    columns, fitted, checked = X[:, :9] + X[:, 9:10], torch.arange(700), torch.arange(700, 1_000)
    values = (X[:, [0, 7]] + X[:, 9:11]).double()
    predicted = (columns[checked] - columns[fitted].mean(dim=0)).double() @ slopes(columns[fitted], values[fitted])
    partial = _PartialRegression(columns[:, :6], values, fitted, checked)
    assert partial.error_with(columns[:, 6:]) == pytest.approx(float((values[checked] - predicted).square().mean()))
    assert partial.error > 1.2 * partial.error_with(columns[:, 6:])


def test_a_part_of_a_part_has_its_own_truth_which_is_cut_when_it_is_read():
    data = wp.Dataset(X[:10], {"x": X[:10, 0], "side": list("ab" * 5)})
    part = data.take([9, 4, 7, 2]).take([3, 0])
    assert "truth" not in vars(part)
    assert part.truth["x"].values.equal(X[[2, 9], 0]) and part.truth["side"].codes.tolist() == [0, 1]
    assert list(data.take([1, 2]).replace(truth={"y": [5, 6]}).take([1]).truth) == ["y"]


def test_equal_inputs_are_found_once_and_as_row_by_row(monkeypatch):
    tensors = {"moves": torch.randint(2, (60, 3)), "flag": torch.rand(60) < 0.5, "size": torch.ones(60, 2).bfloat16()}
    rows = [{name: part[row] for name, part in tensors.items()} for row in range(60)]
    data = wp.Dataset(tensors)
    assert data.clusters.tolist() == wp.Dataset(rows).clusters.tolist() and 8 < data.clusters.max() < 16
    assert data.replace(inputs=torch.arange(60)).clusters.max() == 59
    monkeypatch.setattr(datasets, "_row_labels", lambda *_: pytest.fail("The rows were hashed again."))
    assert data.replace(seed=3).split.tolist() != data.split.tolist()


def test_our_own_code_is_keyed_without_its_comments_and_docstrings():
    plain = 'def words():\n    return "a  # b", """c\n\n# d""", (\n        """# e"""\n    )\n'
    noted = plain.replace(":\n", ':  # It\'s short.\n    """Some "words".\n\n    More."""\n\n    # Why.\n')
    assert acting_code(f'"""A module."""\n\n{noted}') == acting_code(plain)
    for text, other in [("# e", "# E"), ("# b", "# B"), ("# d", "# D"), ("c\n\n", "c\n")]:
        assert acting_code(plain.replace(text, other)) != acting_code(plain)


@pytest.mark.thorough
def test_the_key_of_each_of_our_files_drops_just_what_python_ignores():
    def tokens(source, docstrings=()):
        every = tokenize.generate_tokens(io.StringIO(source).readline)
        kinds = (tokenize.NAME, tokenize.NUMBER, tokenize.OP, tokenize.STRING, tokenize.COMMENT)
        return [one for one in every if one.type in kinds and one.start not in docstrings]

    for path in Path(wp.__file__).parent.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        alone = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Expr))
        starts = {(one.lineno, one.col_offset) for one in alone if isinstance(getattr(one.value, "value", None), str)}
        wanted = [one.string for one in tokens(source, starts) if one.type != tokenize.COMMENT]
        assert [one.string for one in tokens(acting_code(source))] == wanted, path


def test_the_inputs_of_long_sequences_are_stored_in_small_batches(tmp_path, monkeypatch):
    """The second capture finds the first one's larger batches in its folder, with the last of them unfinished."""
    network = KINDS["gru"]()
    with borrowed(network):
        subject, examples = recurrent_subject(network, torch.randn(20, 9, 3))
        steps, history = examples.by_step(), subject.history()
        whole = history.read(steps)["inputs"]
        for most in (100, 20):
            monkeypatch.setattr(features, "_MOST_STEPS_A_BATCH", most)
            stored = history.capture(steps, tmp_path / "inputs")
            assert stored["inputs"].equal(whole) and max(len(rows) for rows, _ in stored.blocks("inputs")) <= most
            max(tmp_path.glob("*/shard-*")).unlink()


def test_no_twin_is_drawn_without_controls():
    network = nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 1), nn.Flatten(0))

    def untrained():
        pytest.fail("A twin was drawn.")

    wp.fit_subspace(network, X[:200], {"x": X[:200, 0]}, error, untrained=untrained, controls=False, steps=1)


def test_a_convolution_is_counted_at_each_pixel():
    network = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.Flatten(), nn.Linear(4 * 36, 2, bias=False))
    assert operations_of(network, lambda: network(torch.ones(5, 3, 8, 8)), 5) == 2 * 5 * (108 * 36 + 288)


def test_the_estimate_counts_the_edits(lm):
    texts = [f"{text} and the {thing}" for text in TEXTS for thing in THINGS[:2]]
    call = {"inputs": texts, "truth": {"first": torch.arange(128.0) // 16}, "sites": [1, 3], "controls": False}
    with_loss = wp.examine(
        lm, **call, dry_run=True, loss=lambda logits, truth: (logits[:, 5] - truth["first"]).square()
    )
    assert with_loss.costs.model_operations > 3 * wp.examine(lm, **call, dry_run=True).costs.model_operations


def test_the_finished_experiments_of_an_interrupted_run_open(tmp_path, caplog):
    def second(_, log):
        if not is_resumed:
            raise KeyboardInterrupt
        log.add_value("constant", 1.0, 1)

    both, is_resumed = study(experiments={"decode": wp.decode, "second": second}), False
    with pytest.raises(KeyboardInterrupt):
        wp.run(both, Network(), out=tmp_path)
    with caplog.at_level(logging.WARNING, "worldprobe"):
        so_far = wp.write_report(tmp_path)
    assert "has not finished second" in caplog.text and not is_whole(tmp_path)
    assert set(so_far.measurements["experiment"]) == {"decode", "claims"}
    is_resumed = True
    assert wp.run(both, Network(), out=tmp_path).verdicts == so_far.verdicts and is_whole(tmp_path)
