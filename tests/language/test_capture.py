import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import worldprobe as wp
from tests.language.reference import (
    SENTENCES,
    assert_same,
    blocks,
    counting_work,
    distinct_prefixes,
    forward,
    ids,
    last_states,
    stacked,
)
from tests.space import OBJECTS, SPACE, UNRELATED_TEXTS
from tests.tiny import tiny_model
from worldprobe.papers.spatial.inputs.questions import questions
from worldprobe.subjects.language import capture, plain

METHODS = ["tree", "plain"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batch_tokens", [1, 1024])
def test_batching_changes_nothing(method, side, batch_tokens, monkeypatch):
    monkeypatch.setattr(plain, "batch_tokens", lambda _: batch_tokens)
    lm = tiny_model("gpt2")
    lm.tokenizer.padding_side = side
    texts = ["The cup is", "The cup is to the left of the book.<|end|> The"]
    assert [len(ids(lm, text)) for text in texts] == [3, 12]
    assert lm.tokenizer.pad_token == lm.tokenizer.eos_token
    for order in (texts, texts[::-1], texts * 2):
        assert_same(stacked(wp.capture(lm, order, method=method)), last_states(lm, order))


@pytest.mark.parametrize("method", METHODS)
def test_layers_are_hidden_states_and_the_last_is_not_normed(lm, method):
    ours = stacked(wp.capture(lm, SENTENCES[:1], method=method))[:, 0]
    with torch.no_grad():
        output = lm.model(torch.tensor([ids(lm, SENTENCES[0])]), output_hidden_states=True)
        theirs = torch.cat(output.hidden_states)[:, -1]
        assert_same(ours[:-1], theirs[:-1])
        assert_same(lm.model.model.norm(ours[-1]), theirs[-1])
    assert not torch.allclose(ours[-1], theirs[-1], atol=0.1)


@pytest.mark.parametrize("method", METHODS)
def test_means_and_spans_average_their_tokens(lm, method, small_packs):
    states = [forward(lm, ids(lm, text))[0] for text in SENTENCES]
    means = wp.capture(lm, SENTENCES, at="mean", method=method)
    assert_same(stacked(means), torch.stack([each.mean(dim=1) for each in states], dim=1))
    spans = np.array([(4, text.index(" is") + 3) for text in SENTENCES])
    named = wp.capture(lm, SENTENCES, at=spans, method=method)
    assert_same(stacked(named), torch.stack([each[:, 1:3].mean(dim=1) for each in states], dim=1))
    assert named.rows[["start", "end"]].to_numpy().tolist() == spans.tolist()


@pytest.mark.parametrize("method", METHODS)
def test_the_embeddings_alone_run_no_block(lm, method):
    wanted = last_states(lm, SENTENCES)[0]
    wp.capture(lm, SENTENCES, method=method)
    with counting_work(lm) as work:
        assert_same(wp.capture(lm, SENTENCES, 0, method=method)[0], wanted)
    assert not work


def test_each_prefix_runs_once_and_nothing_runs_past_what_is_read(lm, small_packs):
    texts = SENTENCES[:9] * 2
    wp.capture(lm, texts)
    with counting_work(lm) as work:
        wp.capture(lm, texts, [1, 3], at=[(len(text) - 2, len(text) - 1) for text in texts])
    needed = distinct_prefixes([ids(lm, text)[:-1] for text in texts])
    assert work == {1: needed, 2: needed, 3: needed}


def test_a_long_prefix_runs_once_for_all_packs_and_shards(lm, small_packs, tmp_path):
    texts = questions(SPACE, {"test": [("cup", "book"), ("pen", "lamp")]})["text"].tolist()
    wp.capture(lm, texts)
    with counting_work(lm) as work:
        activations = wp.capture(lm, texts, out=tmp_path)
    shards = len(list(tmp_path.glob("shard-*")))
    assert shards > 1
    # A shard starts again from the worked examples, and may repeat the part of one question.
    assert work[4] <= distinct_prefixes([ids(lm, text) for text in texts]) + 12 * (shards - 1)
    assert_same(stacked(activations), last_states(lm, texts))


def test_full_packs_equal_transformers(lm):
    texts = [f"The {a} is {r.phrase} the {b}" for a in OBJECTS[:6] for b in OBJECTS[:60] for r in SPACE.relations]
    activations = wp.capture(lm, texts)
    assert activations.method == "tree"
    assert_same(stacked(activations)[:, ::37], last_states(lm, texts[::37]))
    assert_same(stacked(activations), stacked(wp.capture(lm, texts, method="plain")))


def test_texts_that_share_nothing_skip_the_tree(lm):
    assert wp.capture(lm, UNRELATED_TEXTS).method == "plain"


def test_dropout_is_off_and_the_model_is_left_as_it_was():
    lm = tiny_model("gpt2", resid_pdrop=0.5)
    wanted = last_states(lm, SENTENCES)
    lm.model.train()
    assert_same(stacked(wp.capture(lm, SENTENCES)), wanted)
    assert all(module.training for module in lm.model.modules())
    assert not any(block._forward_hooks or block._forward_pre_hooks or "forward" in vars(block) for block in blocks(lm))


@pytest.mark.parametrize("method", METHODS)
def test_bfloat16_is_stored_without_loss(lm, method, tmp_path):
    half = wp.load_model(lm.model, lm.tokenizer, dtype="bfloat16")
    half.model.get_input_embeddings().weight.data[ids(half, " pencil")[0], 0] = 1e5
    texts = [text[:-1] for text in SENTENCES]
    stored, wanted = stacked(wp.capture(half, texts, out=tmp_path, method=method)), last_states(half, texts)
    assert stored.dtype == torch.float32
    assert torch.equal(stored, stacked(wp.capture(half, texts, method=method)))
    assert torch.equal(stored[0], wanted[0])
    assert stored[4].max() == pytest.approx(1e5, rel=0.01)
    assert_same(stored, wanted, 0.1)


@pytest.mark.parametrize("method", ["auto", "plain"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_inf_and_nan_name_the_layer_and_dtype(lm, method, value):
    lm.model.to(torch.bfloat16)
    blocks(lm)[2].mlp.down_proj.weight.data[0, 0] = value
    with pytest.raises(wp.InputError, match="Layer 3 holds inf or NaN in bfloat16"):
        wp.capture(lm, SENTENCES, method=method)
    assert wp.capture(lm, SENTENCES, [2], method=method)[2].isfinite().all()


class PeakBytes(TorchDispatchMode):
    """The most bytes that new tensors hold at once. A slice counts for all of the storage that it keeps alive."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and id(storage := result.untyped_storage()) not in self.live:
            self.live[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.live.pop, id(storage))
            self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.thorough
def test_memory_is_flat_as_prompts_grow_tenfold(lm, method, tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "_SHARD_BYTES", 200 * 4 * 32 * 5)
    texts = [f"The {a} is above the {b}." for a in OBJECTS[:40] for b in OBJECTS[:100]]
    wp.capture(lm, texts[:1], method=method)

    def peak(count, out):
        with PeakBytes() as memory:
            wp.capture(lm, texts[:count], out=out, method=method)
        return memory.peak

    few = peak(400, tmp_path / "few")
    assert peak(4000, tmp_path / "many") < 1.15 * few
    assert peak(4000, None) > 1.5 * few


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": [5]}, "no layer 5. Choose from 0 .* to 4"),
        ({"layers": -1}, "no layer -1"),
        ({"layers": [1.5]}, "no layer 1.5"),
        ({"layers": "all"}, "no layer 'all'"),
        ({"layers": []}, "no layers"),
        ({"texts": "The cup"}, "not one string"),
        ({"texts": []}, "no texts"),
        ({"texts": ["The cup", ""]}, "Text 1"),
        ({"texts": [None]}, "Text 0"),
        ({"texts": ["The cup", " cup" * 513]}, "Text 1, .* needs 513 tokens, .* holds 512"),
        ({"at": "first"}, "Cannot read at"),
        ({"at": 3}, "one .start, end. pair"),
        ({"at": [(0, 1), (0, 1)]}, "one .start, end. pair"),
        ({"at": [(0.0, 1.0)]}, "one .start, end. pair"),
        ({"at": [(2, 2)]}, "empty or outside"),
        ({"at": [(4, 99)]}, "empty or outside"),
        ({"method": "fast"}, "no method"),
    ],
)
def test_bad_input_is_refused_before_any_work(lm, arguments, message, tmp_path):
    with counting_work(lm) as work, pytest.raises(wp.InputError, match=message):
        wp.capture(lm, **{"texts": ["The cup"], "out": tmp_path / "out"} | arguments)
    assert not work
    assert not (tmp_path / "out").exists()
