"""The prefix tree is used where it is right, and plain batches where it is not."""

import pytest
import torch

import worldprobe as wp
from tests.language.reference import (
    SENTENCES,
    assert_same,
    blocks,
    greedy,
    ids,
    last_states,
    stacked,
)
from tests.tiny import tiny_model

LONG = ["The cup is above the book. " * 5 + sentence for sentence in SENTENCES[:4]]
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "opt"])
def test_eager_attention_takes_the_tree_too(family):
    lm = tiny_model(family, attn_implementation="eager")
    assert lm.model.config._attn_implementation == "eager"
    assert_same(stacked(wp.capture(lm, SENTENCES, method="tree")), last_states(lm, SENTENCES))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gemma3", "gemma3_multimodal"])
def test_the_tree_is_used_only_inside_the_attention_window(family, dtype, caplog):
    lm = tiny_model(family, sliding_window=12)
    lm.model.to(getattr(torch, dtype))
    tolerance = 1e-4 if dtype == "float32" else 0.1
    inside = wp.capture(lm, SENTENCES)
    assert inside.method == "tree"
    assert_same(stacked(inside), last_states(lm, SENTENCES), tolerance)
    outside = wp.capture(lm, LONG)
    assert outside.method == "plain"
    assert "past 12 tokens" in caplog.text
    assert_same(stacked(outside), last_states(lm, LONG), tolerance)


def test_generation_that_outgrows_the_window_is_right():
    lm = tiny_model("mistral", sliding_window=8)
    assert wp.generate(lm, SENTENCES[:3], 8) == [greedy(lm, ids(lm, text), 8) for text in SENTENCES[:3]]


def test_positions_that_rescale_with_the_length_of_the_input_are_right():
    lm = tiny_model("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=9)
    assert_same(stacked(wp.capture(lm, SENTENCES)), last_states(lm, SENTENCES))


def test_alibi_behind_a_setting_runs_in_plain_batches():
    lm = tiny_model("falcon", alibi=True)
    activations = wp.capture(lm, SENTENCES)
    assert activations.method == "plain"
    assert_same(stacked(activations), last_states(lm, SENTENCES))


def test_prompts_that_fill_the_context_can_share_a_pack():
    lm = tiny_model("gpt2", max_position_embeddings=10)
    assert_same(stacked(wp.capture(lm, SENTENCES, method="tree")), last_states(lm, SENTENCES))


def ignore_positions(lm):
    lm.model.model.register_forward_pre_hook(lambda _, a, k: (a, k | {"position_ids": None}), with_kwargs=True)


def overwrite_the_mask(lm):
    lm.model.model.register_forward_pre_hook(lambda _, a, k: (a, k | {"attention_mask": None}), with_kwargs=True)


def hide_a_window(lm):
    """In the last block only, and by place in the input. It is wider than any prompt, and narrower than a pack."""

    def narrow(_, args, kwargs):
        if (mask := kwargs["attention_mask"]) is not None and mask.is_floating_point():
            queries, keys = mask.shape[-2:]
            far = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys) >= 512
            return args, kwargs | {"attention_mask": mask.masked_fill(far, -torch.inf)}

    blocks(lm)[-1].register_forward_pre_hook(narrow, with_kwargs=True)


def reject_the_mask(lm):
    def check(_, args, kwargs):
        if kwargs.get("attention_mask") is not None and kwargs["attention_mask"].ndim != 2:
            raise ValueError

    lm.model.register_forward_pre_hook(check, with_kwargs=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("quirk", [ignore_positions, overwrite_the_mask, hide_a_window, reject_the_mask])
def test_the_self_check_finds_what_no_setting_tells(lm, quirk, dtype, caplog):
    quirk(lm)
    lm.model.to(dtype)
    with pytest.raises(wp.InputError, match="prefix tree is wrong"):
        wp.capture(lm, SENTENCES, method="tree")
    activations = wp.capture(lm, SENTENCES)
    assert activations.method == "plain"
    assert caplog.text.count("plain batches") == 1
    assert_same(stacked(activations), last_states(lm, SENTENCES), 1e-4 if dtype == torch.float32 else 0.1)


def test_longer_prompts_get_a_self_check_of_their_own(lm):
    def wrap_positions(_, args, kwargs):
        if kwargs.get("position_ids") is not None:
            return args, kwargs | {"position_ids": kwargs["position_ids"] % 34}

    lm.model.model.register_forward_pre_hook(wrap_positions, with_kwargs=True)
    assert [wp.capture(lm, texts).method for texts in (SENTENCES, LONG, SENTENCES)] == ["tree", "plain", "tree"]


def test_the_text_blocks_are_found_and_the_vision_tower_is_not():
    lm = tiny_model("gemma3_multimodal")
    assert lm.model.config.vision_config.num_hidden_layers == 6
    assert (lm.depth, lm.width) == (4, 32)


def test_the_families_include_blocks_that_return_tensors_and_tuples():
    kinds = set()
    for lm in map(tiny_model, ["llama", "falcon"]):
        with blocks(lm)[0].register_forward_hook(lambda _, __, output: kinds.add(type(output))):
            lm.model(torch.tensor([[1, 2]]))
    assert kinds == {torch.Tensor, tuple}
