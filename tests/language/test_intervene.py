"""What `intervene` adds to steering. `tests/conformance` holds each kind to hooks, on every family."""

import json

import pytest
import torch

import worldprobe as wp
from tests.language.reference import (
    SENTENCES,
    assert_same,
    blocks,
    counting_work,
    distinct_prefixes,
    forward,
    greedy,
    ids,
    last_states,
    run,
    stacked,
    vector,
)
from tests.tiny import tiny_model
from worldprobe.keys import digest
from worldprobe.subjects.language.interventions import interventions_key

TEXTS = ["The cup is above the book", "The book is in front of the cup"]
VECTORS = torch.stack([vector(1, 3), vector(2, 3)])


def test_heads_make_the_attention_and_the_parts_make_the_layer(lm):
    heads = [f"2.head.{head}" for head in range(4)]
    read = wp.capture(lm, SENTENCES, [2, "2.mlp", *heads, 1, "2.attention"])
    assert read.sites == (1, *heads, "2.attention", "2.mlp", 2)
    projected = blocks(lm)[1].self_attn.o_proj(torch.cat([read[head] for head in heads], dim=1))
    assert_same(projected, read["2.attention"])
    assert_same(read[1] + read["2.attention"] + read["2.mlp"], read[2])


def test_donors_that_are_read_can_be_put_back(lm):
    spans = [(4, 7), (4, 8)]
    donors = wp.capture(lm, TEXTS, "3.head.2", at=spans)["3.head.2"].flip(0)
    with wp.intervene(lm, "3.head.2", replace=donors.numpy(), spans=spans):
        got = wp.capture(lm, TEXTS, 4)[4]
    for row, text in enumerate(TEXTS):
        donor = run(lm, ids(lm, TEXTS[1 - row]), [], ["3.head.2"])[0]["3.head.2"][1]
        assert_same(got[row], last_states(lm, [text], [("3.head.2", slice(1, 2), lambda _, d=donor: d)])[4, 0])


def test_an_eraser_a_function_and_an_intervention_are_changes_and_the_outer_comes_first(lm):
    states = wp.capture(lm, SENTENCES, 2)[2]
    eraser = wp.fit_eraser(states, torch.arange(len(states)) % 2)
    own = wp.Intervention(wp.Site(2, -1), [torch.tanh, torch.neg])
    with wp.intervene(lm, 2, erase=eraser), wp.intervene(lm, *own), wp.intervene(lm, 2, add=list(VECTORS), at="last"):
        got = wp.capture(lm, TEXTS, 2)[2]
    erased = eraser(last_states(lm, TEXTS)[2])
    assert_same(got, torch.stack([erased[0].tanh(), -erased[1]]) + VECTORS)


def test_directions_count_by_their_span_and_one_row_serves_all(lm):
    before, direction = wp.capture(lm, TEXTS, 1)[1], vector() / vector().norm()
    repeated = torch.stack([1e-6 * direction, 3 * direction, 0 * direction], dim=1)
    with wp.intervene(lm, 1, replace=VECTORS[:1], within=repeated):
        swapped = wp.capture(lm, TEXTS, 1)[1]
    assert_same(swapped, before + ((VECTORS[0] - before) @ direction)[:, None] * direction)
    with wp.intervene(lm, 1, erase=vector()):
        assert_same(wp.capture(lm, TEXTS, 1)[1], before - (before @ direction)[:, None] * direction)


def test_rows_with_equal_vectors_share_their_work_and_nothing_below_a_part_runs_twice(lm):
    texts, vectors = SENTENCES[:6] * 2, VECTORS.repeat_interleave(6, dim=0)
    wp.capture(lm, SENTENCES, "3.mlp")
    with wp.intervene(lm, "3.mlp", add=vectors), counting_work(lm) as work:
        wp.capture(lm, texts, 4, method="tree")
    once = distinct_prefixes([ids(lm, text) for text in texts])
    assert work == {1: once, 2: once, 3: 2 * once, 4: 2 * once}


@pytest.mark.parametrize("family", ["llama", "mamba"])
@pytest.mark.parametrize(("at", "positions"), [("last", lambda n: slice(n - 1, None)), ([1, -2], lambda n: [1, n - 2])])
def test_the_models_own_generate_is_changed_row_by_row_past_its_padding(family, at, positions):
    lm = tiny_model(family)
    batch = lm.tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    with wp.intervene(lm, 2, add=VECTORS, at=at):
        whole = [lm.model.generate(**batch, max_new_tokens=4, do_sample=False) for _ in range(2)][-1]
    pushes = [[(2, positions(len(ids(lm, text))), added)] for text, added in zip(TEXTS, VECTORS, strict=True)]
    wanted = [greedy(lm, ids(lm, text), 4, own) for text, own in zip(TEXTS, pushes, strict=True)]
    assert lm.tokenizer.batch_decode(whole[:, -4:], skip_special_tokens=True) == wanted
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in lm.model.modules())


def test_a_vector_gets_its_gradient_through_the_models_own_forward_pass(lm):
    tokens, ours, theirs = torch.tensor([ids(lm, TEXTS[0])]), vector().requires_grad_(), vector().requires_grad_()
    with wp.intervene(lm, "2.mlp", add=ours):
        lm.model(tokens, labels=tokens).loss.backward()
    with blocks(lm)[1].mlp.register_forward_hook(lambda _, __, output: output + theirs):
        lm.model(tokens, labels=tokens).loss.backward()
    assert_same(ours.grad, theirs.grad)


def test_parts_are_stored_and_a_folder_tells_one_change_from_another(lm, tmp_path):
    for _ in range(2):
        with wp.intervene(lm, "1.attention", scale=[0.5, 2]):
            held = wp.capture(lm, TEXTS, ["2.head.3", 3])
            wp.capture(lm, TEXTS, ["2.head.3", 3], out=tmp_path)
    assert json.loads((tmp_path / "activations.json").read_text())["sites"] == ["2.head.3", 3]
    assert torch.equal(wp.load_activations(tmp_path)["2.head.3"], held["2.head.3"])
    with wp.intervene(lm, "1.attention", scale=[0.5, 3]), pytest.raises(wp.InputError, match="steering differ"):
        wp.capture(lm, TEXTS, ["2.head.3", 3], out=tmp_path)
    # Captures that were stored under `steer` have this key.
    with wp.steer(lm, 2, vector(), at="last"):
        assert digest(interventions_key(lm._steering)) == digest([(2, "last", vector().tolist())])


def test_parts_are_found_again_after_a_module_is_replaced(lm):
    before, attention = wp.capture(lm, TEXTS, "1.attention")["1.attention"], blocks(lm)[0].self_attn
    doubled = torch.nn.Linear(32, 32, bias=False)
    doubled.weight.data = 2 * attention.o_proj.weight.data
    attention.o_proj = doubled
    assert_same(wp.capture(lm, TEXTS, "1.attention")["1.attention"], 2 * before)


@pytest.mark.parametrize(
    ("site", "at", "read"), [("2.mlp", "all", "2.attention"), ("2.head.0", 1, 2), ("2.mlp", 1, "3.head.0"), (2, -1, 2)]
)
def test_a_part_is_reported_exactly_where_it_has_no_effect(lm, site, at, read, caplog):
    before = stacked(wp.capture(lm, TEXTS, read))
    with wp.intervene(lm, site, scale=-5, at=at):
        unchanged = torch.allclose(stacked(wp.capture(lm, TEXTS, read)), before, atol=1e-4)
    assert caplog.text.count("has no effect") == unchanged


@pytest.mark.parametrize(
    ("family", "site", "message"),
    [
        ("mamba", "1.attention", r"has no attention among its parts \(MambaRMSNorm, MambaMixer\)"),
        ("mamba", "1.mlp", "has no MLP"),
        ("lfm2", "1.head.0", "Block 1 .* has no attention heads .*Lfm2ShortConv"),
    ],
)
def test_a_part_that_a_block_lacks_is_refused(family, site, message):
    with pytest.raises(wp.InputError, match=message):
        wp.intervene(tiny_model(family), site, scale=0)


def test_bad_interventions_are_refused(lm):
    for arguments, message in [
        ({}, "exactly one"),
        ({"add": vector(), "scale": 2}, "exactly one"),
        ({"add": vector(), "within": vector()}, "Give replace too"),
        ({"site": "2.ffn", "scale": 0}, 'such as "3.attention"'),
        ({"site": "0.mlp", "scale": 0}, "count from 1 to 4"),
        ({"site": "2.head.4", "scale": 0}, "count from 0 to 3"),
        ({"site": [1, "2.mlp"], "scale": 0}, "not one site"),
        ({"site": wp.Site(1, "noun"), "scale": 0}, "Only a dataset"),
        ({"site": wp.Site(1, 0), "scale": 0, "at": 1}, "position already"),
        ({"site": "2.head.0", "add": vector()}, r"needs \(8,\) or \(n, 8\)"),
        ({"add": torch.ones(3, 32)}, "3 rows, for 2 prompts"),
        ({"add": [vector(), vector()[:5]]}, "differ in shape"),
        ({"replace": torch.ones(2, 3, 32)}, r"shape \(2, 3, 32\)"),
        ({"replace": vector(), "within": torch.ones(2, 32)}, "a direction in each column"),
        ({"erase": torch.zeros(32)}, "all zeros"),
        ({"erase": wp.fit_eraser(torch.eye(5), torch.arange(5))}, "an eraser of width 32"),
        ({"scale": torch.nan}, "not finite"),
        ({"scale": [[1, 2]]}, "Give a number"),
        ({"change": vector()}, "as add= or replace="),
        ({"change": lambda states: states[0]}, r"returned shape \(32,\)"),
        ({"scale": 0, "at": [[1], [2]]}, "one flat list"),
        ({"model": "gpt2", "scale": 0}, "what load_model returns"),
    ]:
        with pytest.raises(wp.InputError, match=message), wp.intervene(**{"model": lm, "site": 1} | arguments):
            wp.capture(lm, TEXTS)
    assert_same(lm.model(torch.tensor([[5, 6]])).logits[0], forward(lm, [5, 6])[1])
