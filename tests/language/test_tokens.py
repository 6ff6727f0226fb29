from datetime import datetime

import pytest
from tokenizers import processors
from transformers.utils import chat_template_utils

import worldprobe as wp
from tests.language.reference import assert_same, forward, greedy, ids, last_states, stacked
from worldprobe.subjects.language.tokens import encode


def covered(lm, text, span, chat=False):
    (encoded,) = encode(lm, [text], chat)
    return lm.tokenizer.decode([encoded.tokens[at] for at in encoded.positions(span)])


def report_zero_widths(lm, monkeypatch, every):
    """Llama 3.2 has done so for the words that are one token, and not for the others."""
    call = type(lm.tokenizer).__call__

    def narrowed(self, texts, **options):
        batch = call(self, texts, **options)
        for row, offsets in enumerate(batch.get("offset_mapping", ())):
            words = batch.word_ids(row)
            offsets[:] = [
                (start, start if every or words.count(word) == 1 else end)
                for (start, end), word in zip(offsets, words, strict=True)
            ]
        return batch

    monkeypatch.setattr(type(lm.tokenizer), "__call__", narrowed)


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("offsets", ["whole", "trimmed", "some of zero width", "all of zero width"])
@pytest.mark.parametrize(
    ("text", "span", "wanted"),
    [
        ("The pen is above the pencil", (4, 7), " pen"),
        ("The pen is above the pencil", (21, 27), " pencil"),
        ("The pen is above the pencil", (0, 3), "The"),
        ("The  pen is  above", (5, 8), " pen"),
        ("The  pen is  above", (13, 18), " above"),
        ("The café is above the cup", (4, 8), " café"),
        ("The café is above the cup", (7, 8), "é"),
        ("The café is above the cup", (9, 11), " is"),
        ("The café is above the cup", (22, 25), " cup"),
        ("The \ncup", (4, 5), "\n"),
    ],
)
def test_spans_land_on_their_own_tokens(lm, text, span, wanted, offsets, chat, monkeypatch):
    if offsets == "trimmed":
        lm.tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True, add_prefix_space=False)
    elif offsets != "whole":
        report_zero_widths(lm, monkeypatch, every=offsets.startswith("all"))
    assert covered(lm, text, span, chat) == wanted


def test_added_start_and_end_tokens_are_not_read(lm):
    text = "The cup is above"
    states = forward(lm, [1, *ids(lm, text)])[0]
    lm.tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|user|> $A <|end|>", special_tokens=[("<|user|>", 1), ("<|end|>", 0)]
    )
    assert len(ids(lm, text)) == 6
    assert_same(stacked(wp.capture(lm, [text]))[:, 0], states[:, -1])
    assert_same(stacked(wp.capture(lm, [text], at="mean"))[:, 0], states[:, 1:].mean(dim=1))


def test_chat_reads_and_continues_the_template(lm):
    text, whole = "The cup is", "<|user|>\nThe cup is<|end|>\n<|assistant|>\n"
    assert_same(stacked(wp.capture(lm, [text], chat=True)), last_states(lm, [whole]))
    own_tokens = forward(lm, ids(lm, whole))[0][:, 2:5]
    assert_same(stacked(wp.capture(lm, [text], at="mean", chat=True))[:, 0], own_tokens.mean(dim=1))
    assert wp.generate(lm, [text], 3, chat=True) == [greedy(lm, ids(lm, whole), 3)]


def test_a_span_is_not_found_in_the_system_prompt_and_survives_trimming(lm):
    lm.tokenizer.chat_template = "The cup is above<|user|>{{ messages[0].content | trim }}<|assistant|>"
    (encoded,) = encode(lm, ["  The cup "], chat=True)
    assert encoded.positions((6, 9)) == range(6, 7)


def test_the_date_in_a_template_does_not_move(lm, monkeypatch):
    lm.tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}\n{{ messages[0].content }}"
    ours, theirs = set(), set()
    for day in (1, 2):
        today = type("Clock", (), {"now": staticmethod(lambda day=day: datetime(2030, 1, day))})
        monkeypatch.setattr(chat_template_utils, "datetime", today)
        ours.add(next(encode(lm, ["The cup"], chat=True)).tokens)
        theirs.add(lm.tokenizer.apply_chat_template([{"role": "user", "content": "The cup"}], tokenize=False))
    assert (len(ours), len(theirs)) == (1, 2)


def test_a_thinking_model_is_told_to_answer_at_once(lm):
    lm.tokenizer.chat_template += (
        "<think>{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}"
    )
    assert lm.tokenizer.decode(next(encode(lm, ["The cup"], chat=True)).tokens).endswith("<think></think>")


@pytest.mark.parametrize(
    ("template", "message"), [(None, "no chat template"), ("{{ messages[0].content | upper }}", "rewrites")]
)
def test_a_template_that_cannot_serve_is_refused(lm, template, message):
    lm.tokenizer.chat_template = template
    with pytest.raises(wp.InputError, match=message):
        wp.capture(lm, ["The cup"], chat=True)
