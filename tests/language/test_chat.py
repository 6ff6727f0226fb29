"""Conversations are read as transformers templates them."""

import pytest
from tokenizers import processors

import worldprobe as wp
from tests.language.reference import assert_same, forward, greedy, ids, stacked

TALK = [{"role": "system", "content": "The cup is above"}, {"role": "user", "content": "The cup is"}]


@pytest.fixture
def lm(lm):
    """As in Llama 3 and Gemma, the tokenizer and the template each add the start token."""
    lm.tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|end|> $A", special_tokens=[("<|end|>", 0)]
    )
    lm.tokenizer.chat_template = "<|end|>" + lm.tokenizer.chat_template
    return lm


def templated(lm, messages=TALK, **options):
    return lm.tokenizer.apply_chat_template(messages, **{"add_generation_prompt": True} | options)


@pytest.mark.parametrize("given", ["messages", "text"])
def test_a_conversation_has_one_start_token(lm, given):
    tokens, prompt = templated(lm)["input_ids"], TALK if given == "messages" else templated(lm, tokenize=False)
    assert tokens[:2] != [0, 0]
    (states, logits), plain = forward(lm, tokens), forward(lm, ids(lm, "The cup"))[0]
    read = stacked(wp.capture(lm, [prompt, "The cup"]))
    assert_same(read[:, 0], states[:, -1])
    assert_same(read[:, 1], plain[:, -1])
    assert wp.generate(lm, [prompt], 3) == [greedy(lm, tokens, 3)]
    wanted = logits[-1].log_softmax(0)[ids(lm, "The")[1]].item()
    assert wp.score(lm, [prompt], ["The"]).item() == pytest.approx(wanted, 1e-4)


def test_spans_count_in_the_last_message_and_the_store_keeps_the_rest(lm, tmp_path):
    tokens = templated(lm)["input_ids"]
    last_cup = len(tokens) - 1 - tokens[::-1].index(ids(lm, " cup")[1])
    stored = wp.capture(lm, [TALK], at=[(4, 7)], out=tmp_path)
    assert_same(stacked(stored)[:, 0], forward(lm, tokens)[0][:, last_cup])
    assert "The cup is above" in stored.rows["messages"][0]
    with pytest.raises(wp.InputError, match="another capture"):
        wp.capture(lm, [TALK[1:]], at=[(4, 7)], out=tmp_path)


def test_an_answer_that_is_begun_goes_on(lm):
    begun = [*TALK, {"role": "assistant", "content": "The cup"}]
    tokens = templated(lm, begun, add_generation_prompt=False, continue_final_message=True)["input_ids"]
    assert wp.generate(lm, [begun], 3) == [greedy(lm, tokens, 3)]


def test_score_takes_a_users_turn(lm):
    assert wp.score(lm, ["The cup is"], [" left"], chat=True) == wp.score(lm, [TALK[1:]], [" left"])


def test_a_template_that_wants_parts_gets_them(lm):
    wanted = wp.capture(lm, [TALK])
    lm.tokenizer.chat_template = lm.tokenizer.chat_template.replace(
        "{{ message.content }}", "{% for part in message.content %}{{ part.text }}{% endfor %}"
    )
    assert_same(stacked(wp.capture(lm, [TALK])), stacked(wanted))


@pytest.mark.parametrize(
    ("ending", "opens"),
    [("<think>\n", True), ("[THINK]", True), ("<|START_THINKING|>", True), ("<think></think>", False), ("", False)],
)
def test_a_template_that_opens_a_reasoning_block_is_reported_once(lm, ending, opens, caplog):
    lm.tokenizer.chat_template += ending
    wp.generate(lm, [TALK, TALK[1:]], 1)
    assert caplog.text.count("opens a reasoning block") == opens


@pytest.mark.parametrize(
    ("template", "texts", "message"),
    [
        ("{{ messages[-1].content }}", [TALK], "drops a system message"),
        ("{{ raise_exception('System role not supported') }}", [TALK], "refuses these messages: System role"),
        (None, TALK, r"not the messages of one: \[messages\]"),
        (None, [[{"role": "user"}]], "or a list of messages"),
    ],
)
def test_what_cannot_be_templated_is_refused(lm, template, texts, message):
    lm.tokenizer.chat_template = template or lm.tokenizer.chat_template
    with pytest.raises(wp.InputError, match=message):
        wp.capture(lm, texts)
