"""Generation in plain batches, with the model's own cache."""

import pytest
import torch

import worldprobe as wp
from tests.language.reference import SENTENCES, blocks, counting_work, forward, greedy, ids, vector
from tests.language.test_families import LONG_ROPE
from tests.tiny import tiny_model

PROMPTS = ["The cup", SENTENCES[0], SENTENCES[-1], "The pen is above"]


def test_each_token_runs_once_and_a_prompt_that_has_ended_runs_no_more():
    lm, prompts = tiny_model("mistral", sliding_window=4), SENTENCES[:3]
    wanted = wp.generate(lm, prompts, 6)
    assert wanted == [greedy(lm, ids(lm, text), 6) for text in prompts]
    with counting_work(lm) as work:
        wp.generate(lm, prompts, 6)
    assert work == dict.fromkeys(range(1, 5), 3 * (7 + 5)) | {"head": 3 * 6}
    lm.model.generation_config.eos_token_id = int(forward(lm, ids(lm, prompts[1]))[1][-1].argmax())
    with counting_work(lm) as work:
        assert wp.generate(lm, prompts, 6) == [wanted[0], "", wanted[2]]
    assert work["head"] == 2 * 6 + 1


def test_positions_that_rescale_during_generation_start_the_cache_again():
    lm = tiny_model("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=8)
    with wp.steer(lm, 2, vector(), at=-1):
        got = wp.generate(lm, PROMPTS, 6)
    pushes = [[(2, [len(ids(lm, text)) - 1], vector())] for text in PROMPTS]
    assert got == [greedy(lm, ids(lm, text), 6, own) for text, own in zip(PROMPTS, pushes, strict=True)]


def ignore_the_mask(_, args, kwargs):
    return args, kwargs | {"attention_mask": None}


def lose_the_cache(_, args, kwargs):
    return args, kwargs | {"use_cache": False}


@pytest.mark.parametrize(("quirk", "is_cached"), [(ignore_the_mask, True), (lose_the_cache, False)])
def test_the_self_check_finds_padding_or_a_cache_that_is_wrong(quirk, is_cached, caplog):
    lm = tiny_model("bloom")
    lm.model.register_forward_pre_hook(quirk, with_kwargs=True)
    assert wp.generate(lm, PROMPTS, 4) == [greedy(lm, ids(lm, text), 4) for text in PROMPTS]
    assert ("again for every new token" not in caplog.text) == is_cached


def test_batches_shrink_until_they_fit_and_a_layer_that_is_not_finite_is_named():
    lm = tiny_model("bloom")
    wanted = wp.generate(lm, SENTENCES, 3)

    def allocate(_, inputs):
        if inputs[0].shape[:2].numel() > 30:
            raise torch.OutOfMemoryError

    blocks(lm)[2].mlp.register_forward_pre_hook(allocate)
    assert wp.generate(lm, SENTENCES, 3) == wanted
    with wp.intervene(lm, 1, lambda states: states / 0), pytest.raises(wp.InputError, match="Layer 4 holds inf or NaN"):
        wp.generate(lm, PROMPTS, 2)
