"""Steering, generating and scoring."""

import pytest
import torch
from transformers import LlamaTokenizer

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
    log_probability,
    stacked,
    vector,
)
from tests.space import SPACE
from tests.tiny import tiny_model, tiny_network
from worldprobe.analysis.changes import Add
from worldprobe.papers.spatial.inputs.questions import questions
from worldprobe.subjects.language import grouping, unedited
from worldprobe.subjects.language.generation import Prompt, continue_prompts, log_probabilities
from worldprobe.subjects.language.requests import Edit
from worldprobe.subjects.language.tokens import decode_continuation
from worldprobe.subjects.positions import ONWARD

QUESTIONS = questions(SPACE, {"test": [("cup", "book")]})["text"].tolist()


def transformers_generate(lm, text, count, **options):
    tokens = torch.tensor([ids(lm, text)])
    whole = lm.model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, **options)
    return lm.tokenizer.decode(whole[0, tokens.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("family", ["llama", "falcon", "bloom"])
@pytest.mark.parametrize("layer", [0, 2, 4])
def test_steering_moves_its_layer_by_the_vector_and_none_below(family, layer):
    lm = tiny_model(family)
    before = stacked(wp.capture(lm, SENTENCES))
    with wp.steer(lm, layer, vector().numpy(), strength=-2):
        moved = stacked(wp.capture(lm, SENTENCES)) - before
    assert_same(moved[layer], -2 * vector().expand(len(SENTENCES), -1))
    assert torch.allclose(moved[:layer], torch.zeros(()), atol=1e-5)
    assert torch.equal(stacked(wp.capture(lm, SENTENCES)), before)


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize(
    ("at", "positions"), [("all", slice(None)), ("last", slice(6, None)), (2, slice(2, 3)), ([-2, 5, 4], slice(4, 6))]
)
def test_steered_generation_equals_one_without_a_cache(family, at, positions, small_packs):
    lm, prompts = tiny_model(family), SENTENCES[:6]
    assert {len(ids(lm, prompt)) for prompt in prompts} == {7}
    with wp.steer(lm, 1, vector(), strength=5, at=at):
        steered = wp.generate(lm, prompts, 5)
    assert steered == [greedy(lm, ids(lm, prompt), 5, [(1, positions, 5 * vector())]) for prompt in prompts]
    assert steered != wp.generate(lm, prompts, 5)


def test_generation_equals_transformers_and_strength_0_changes_nothing(lm):
    wanted = [transformers_generate(lm, text, 5) for text in SENTENCES]
    assert wp.generate(lm, SENTENCES, 5) == wanted
    with wp.steer(lm, 2, vector(), strength=0):
        assert wp.generate(lm, SENTENCES, 5) == wanted


def test_the_first_new_token_is_steered(lm):
    with wp.steer(lm, 4, lm.model.lm_head.weight[ids(lm, " left")[0]], strength=1000, at="last"):
        assert wp.generate(lm, SENTENCES[:2], 2) == [" left left"] * 2


def test_steerings_nest_and_come_off_after_an_error(lm):
    pushes = [(1, slice(None), vector(1)), (3, slice(0, 1), vector(2)), (1, slice(None), vector(1))]
    with wp.steer(lm, 1, vector(1)):
        with pytest.raises(ZeroDivisionError), wp.steer(lm, 3, vector(2), at=0), wp.steer(lm, 1, vector(1)):
            inner = wp.capture(lm, SENTENCES)
            raise ZeroDivisionError
        outer = wp.capture(lm, SENTENCES)
    assert_same(stacked(inner), last_states(lm, SENTENCES, pushes))
    assert_same(stacked(outer), last_states(lm, SENTENCES, pushes[:1]))
    assert not any(block._forward_hooks for block in blocks(lm))


def test_direct_calls_are_steered_or_refused(lm):
    with wp.steer(lm, 2, vector(), strength=5):
        direct = [transformers_generate(lm, SENTENCES[0], 5, use_cache=cache) for cache in (True, False)]
    assert direct == [greedy(lm, ids(lm, SENTENCES[0]), 5, [(2, slice(None), 5 * vector())])] * 2
    with wp.steer(lm, 2, vector(), spans=[(0, 1)]), pytest.raises(wp.InputError, match="direct call"):
        lm.model(torch.tensor([[1, 2]]))


def test_a_vector_follows_the_device_and_dtype_of_the_states():
    added = Add(vector())(torch.empty(3, 32, dtype=torch.bfloat16, device="meta"))
    assert (added.dtype, added.device.type) == (torch.bfloat16, "meta")


def test_a_block_keeps_the_forward_that_sharding_gave_it(lm):
    own = blocks(lm)[0].forward
    blocks(lm)[0].forward = own
    with wp.steer(lm, 3, vector()):
        wp.generate(lm, SENTENCES[:2], 2)
    assert vars(blocks(lm)[0])["forward"] is own


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_scores_equal_a_sum_token_by_token(family, small_packs):
    lm = tiny_model(family)
    cases = [(text[:-1], rest) for text in SENTENCES[:5] for rest in (" left", " in front of", " café")]
    prompts, rests = zip(*cases, strict=True)
    assert wp.score(lm, prompts, rests).tolist() == pytest.approx([log_probability(lm, *c) for c in cases], abs=1e-4)
    pushes = [(3, slice(5, None), vector())]
    with wp.steer(lm, 3, vector(), at="last"):
        steered = wp.score(lm, prompts, rests)
    assert steered.tolist() == pytest.approx([log_probability(lm, *case, pushes) for case in cases], abs=1e-4)


def test_a_stray_space_does_not_change_a_score(lm):
    assert torch.equal(wp.score(lm, ["The cup is "], ["left"]), wp.score(lm, ["The cup is"], [" left"]))


def test_generation_stops_at_an_end_token_or_when_complete(lm):
    tokens = ids(lm, SENTENCES[0])
    first = int(forward(lm, tokens)[1][-1].argmax())
    assert continue_prompts(lm, [Prompt(tuple(tokens))], 5, is_complete=bool) == [lm.tokenizer.decode([first])]
    lm.model.generation_config.eos_token_id = [0, first]
    going_on = next(
        text for text in SENTENCES if lm.tokenizer.decode([first]) not in transformers_generate(lm, text, 3)
    )
    stopped, other = wp.generate(lm, [SENTENCES[0], going_on], 3)
    assert (stopped, other) == ("", transformers_generate(lm, going_on, 3))
    assert other


def sweep(lm, changes):
    tokens = [tuple(ids(lm, text)) for text in QUESTIONS]
    return [Prompt(t, (Edit(3, range(len(t) - 1, ONWARD), change),)) for change in changes for t in tokens]


def test_a_sweep_runs_prompts_once_and_the_layers_below_the_edit_once(lm):
    prompts = sweep(lm, [Add(vector(seed, scale=3)) for seed in range(10)])
    continue_prompts(lm, prompts[:1], 9)
    with counting_work(lm) as work:
        continue_prompts(lm, prompts, 1)
    once = distinct_prefixes([prompt.tokens for prompt in prompts])
    assert work == {1: once, 2: once, 3: once, 4: once - len(QUESTIONS) + len(prompts), "head": len(prompts)}
    with counting_work(lm) as longer:
        continue_prompts(lm, prompts, 3)
    assert longer[4] - work[4] <= 2 * len(prompts)


def test_a_sweep_in_many_groups_keeps_the_worked_examples_and_the_texts(lm, small_packs):
    prompts = sweep(lm, [Add(vector(seed, scale=3)) for seed in range(3)])
    continue_prompts(lm, prompts[:1], 9)
    with counting_work(lm) as work:
        texts = continue_prompts(lm, prompts, 3)
    assert work[4] <= distinct_prefixes([prompt.tokens for prompt in prompts]) + 3 * len(prompts)
    assert texts == [greedy(lm, t, 3, [(3, slice(len(t) - 1, None), edit.change.vector)]) for t, (edit,) in prompts]


def test_steering_every_token_runs_the_worked_examples_once_for_each_vector(lm, monkeypatch):
    edits = [(Edit(1, range(ONWARD), Add(vector(seed, scale=3))),) for seed in range(8)]
    prompts = [Prompt(tuple(ids(lm, text)), own) for own in edits for text in QUESTIONS]
    once = distinct_prefixes([prompt.tokens for prompt in prompts])
    monkeypatch.setattr(grouping, "pack_tokens", lambda _: once // 2)
    groups = grouping.prompt_groups(lm, prompts, 1)
    assert len(groups) > 2
    continue_prompts(lm, prompts[:1], 9)
    with counting_work(lm) as work:
        texts = continue_prompts(lm, prompts, 1)
    assert work[4] <= (len(edits) + len(groups)) * once < sum(len(prompt.tokens) for prompt in prompts) / 2
    assert texts == [greedy(lm, t, 1, [(1, slice(None), edit.change.vector)]) for t, (edit,) in prompts]


@pytest.mark.parametrize("held_bytes", [2**30, 1])
def test_a_second_sweep_does_not_run_the_same_start_again(lm, held_bytes, monkeypatch):
    """With 1 byte only the first sweep's prompts are kept, and the second still starts after the worked examples."""
    monkeypatch.setattr(unedited, "HELD_BYTES", held_bytes)
    first, second = (sweep(lm, [Add(vector(seed, scale=3))]) for seed in range(2))
    kept = unedited.UneditedPasses(lm)
    continue_prompts(lm, first[:-2], 9, unedited=kept)
    with counting_work(lm) as work:
        texts = continue_prompts(lm, second, 1, unedited=kept)
    starts = [prompt.tokens[:-1] for prompt in second]
    assert work[1] <= distinct_prefixes(starts) - distinct_prefixes(starts[:-2]) + len(second)
    assert texts == [greedy(lm, t, 1, [(3, slice(len(t) - 1, None), edit.change.vector)]) for t, (edit,) in second]


def test_edits_inside_the_prompt_at_several_layers_share_one_call(lm, small_packs):
    tokens = tuple(ids(lm, SENTENCES[0] + " So the book is below"))
    places = [(layer, at) for layer in (0, 2, 4) for at in (0, 3, len(tokens) - 2)]
    prompts = [Prompt(tokens), *(Prompt(tokens, (Edit(k, range(at, at + 1), Add(vector())),)) for k, at in places)]
    pushes = [[], *([(layer, slice(at, at + 1), vector())] for layer, at in places)]
    wanted = [log_probability(lm, SENTENCES[0] + " So the book is", " below", push) for push in pushes]
    assert log_probabilities(lm, prompts, [len(tokens) - 1] * 10).tolist() == pytest.approx(wanted, abs=1e-4)


def test_no_prompts_give_no_results(lm):
    assert continue_prompts(lm, [], 3) == []
    assert log_probabilities(lm, [], []).shape == (0,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layer": 5}, "no layer 5"),
        ({"vector": torch.ones(31)}, r"shape \(31,\)"),
        ({"vector": torch.full((32,), torch.nan)}, "inf or NaN"),
        ({"strength": torch.inf}, "inf or NaN"),
        ({"at": "first"}, "Cannot intervene at"),
        ({"at": None}, "Cannot intervene at"),
        ({"at": []}, "Cannot intervene at"),
        ({"at": [1.5]}, "Cannot intervene at"),
        ({"at": [(0, 5)]}, r"holds pairs.*spans=\[\(start, end\)\]"),
        ({"at": torch.tensor([[0, 1], [0, 1]])}, "holds pairs"),
        ({"spans": (0, 3)}, "pair of integers"),
        ({"spans": [(0, 3), (4, 7)]}, "2 spans and 1 prompts"),
        ({"spans": [(0, 3)], "at": "last"}, "not both"),
        ({"at": [2]}, "position 2 among the 2 steps of a prompt"),
    ],
)
def test_bad_steering_is_refused(lm, arguments, message):
    with pytest.raises(wp.InputError, match=message), wp.steer(lm, **{"layer": 1, "vector": vector()} | arguments):
        wp.generate(lm, ["The cup"], 1)


def test_characters_are_steered_by_spans_and_tokens_by_flat_integers(lm):
    texts = ["The cup is above the book", "The book is above the cup"]
    with wp.steer(lm, 1, vector(), spans=[(4, 7), (18, 25)]):
        own = stacked(wp.capture(lm, texts))
    for number, tokens in enumerate([slice(1, 2), slice(4, 6)]):
        assert_same(own[:, number], last_states(lm, [texts[number]], [(1, tokens, vector())])[:, 0])
    with wp.steer(lm, 1, vector(), spans=[(0, 3)]):
        continued = wp.generate(lm, texts, 3)
    assert continued == [greedy(lm, ids(lm, text), 3, [(1, slice(1), vector())]) for text in texts]
    with wp.steer(lm, 1, vector(), at=(0, 5)):
        flat = stacked(wp.capture(lm, texts))
    assert_same(flat, last_states(lm, texts, [(1, slice(0, 6, 5), vector())]))


@pytest.mark.parametrize("layer", [2, 3, 4])
@pytest.mark.parametrize("at", [0, 2, 3, "last"])
def test_steering_is_reported_exactly_where_it_has_no_effect(lm, layer, at, caplog):
    text = ["The cup is above"]
    for call in (
        lambda: wp.capture(lm, text, 3, at=[(8, 10)])[3],
        lambda: wp.capture(lm, text, 4)[4],
        lambda: wp.score(lm, text, [" the book"]),
        lambda: torch.tensor(list(wp.generate(lm, text, 3)[0].ljust(60).encode()[:60])).float(),
    ):
        before = call()
        caplog.clear()
        with wp.steer(lm, layer, vector(), strength=30, at=at):
            unchanged = torch.allclose(call(), before, atol=1e-4)
        assert caplog.text.count("has no effect") == unchanged


def test_a_character_made_of_byte_tokens_is_generated_whole():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁fish:"]
    tokenizer = LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[], add_bos_token=True)
    lm = wp.load_model(tiny_network(vocab_size=len(pieces)), tokenizer)
    for prompt, rest in [("fish: 鯨鮭", "鯛鰻"), ("fish: 🐟🐟", " fish"), ("鯨", "é")]:
        known = ids(lm, prompt)
        new = ids(lm, prompt + rest)[len(known) :]
        assert decode_continuation(lm, known, new) == rest
    assert decode_continuation(lm, ids(lm, "鯨鮭"), [pieces.index("<0xE9>")]) == "\ufffd"


def test_bad_prompts_are_refused(lm):
    with pytest.raises(wp.InputError, match="max_new_tokens"):
        wp.generate(lm, ["The cup"], 0)
    with pytest.raises(wp.InputError, match="needs 514 tokens"):
        wp.generate(lm, ["The cup"], 512)
    with pytest.raises(wp.InputError, match="1 prompts and 2 continuations"):
        wp.score(lm, ["The cup"], [" is", " is"])
    with pytest.raises(wp.InputError, match="merge into one token"):
        wp.score(lm, ["Th"], ["e"])
