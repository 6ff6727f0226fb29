"""Turning texts into tokens, and character spans into token positions."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from worldprobe.errors import InputError
from worldprobe.language.model import LanguageModel, context_length

# Some chat templates insert today's date, which would change the tokens overnight.
_TEMPLATE_DATE = datetime(2024, 7, 26)
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_CHUNK = 1024

Span = tuple[int, int]


@dataclass(frozen=True)
class Encoded:
    """A text's `tokens`, and the characters that each covers: (0, 0) or less for one that is not of the text."""

    text: str
    tokens: tuple[int, ...]
    offsets: Sequence[Span]

    def positions(self, span: Span) -> range:
        """The tokens that overlap the characters `span`."""
        start, end = span
        if not 0 <= start < end <= len(self.text):
            raise InputError(
                f"The span {span} is empty or outside {_quoted(self.text)}, which has {len(self.text)} characters. "
                "Give (start, end) as for a slice."
            )
        inside = [i for i, (first, stop) in enumerate(self.offsets) if first < end and stop > start]
        if not inside:
            raise InputError(f"The span {span} covers no token of {_quoted(self.text)}. Point it at a word.")
        return range(inside[0], inside[-1] + 1)


def check_texts(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise InputError("Give a list of texts, not one string: [text].")
    texts = list(texts)
    if not texts:
        raise InputError("There are no texts. Give at least one.")
    for number, text in enumerate(texts):
        if not isinstance(text, str) or not text:
            raise InputError(f"Text {number} is {text!r}. Every text must be a string that is not empty.")
    return texts


def encode(lm: LanguageModel, texts: Sequence[str], chat: bool = False, room: int = 0) -> Iterator[Encoded]:
    """Tokenize `texts`, each as a user's turn if `chat`. Each must leave `room` for more tokens in the context."""
    limit, vocabulary = context_length(lm), len(lm.model.get_input_embeddings().weight)
    for first in range(0, len(texts), _CHUNK):
        chunk = list(texts[first : first + _CHUNK])
        wrapped = [_as_chat(lm, text) for text in chunk] if chat else [(text, 0) for text in chunk]
        batch = lm.tokenizer(
            [whole for whole, _ in wrapped],
            add_special_tokens=not chat,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
            verbose=False,
        )
        if "offset_mapping" not in batch:
            raise InputError("This tokenizer reports no character offsets. Load its fast version.")
        for i, (text, (whole, shift)) in enumerate(zip(chunk, wrapped, strict=True)):
            added = batch["special_tokens_mask"][i]
            if all(added):
                raise InputError(f"Text {first + i}, {_quoted(text)}, has no tokens. Remove it.")
            # An end token that the tokenizer appends would be read, or continued, in place of the text.
            length = len(added) - added[::-1].index(0)
            if limit is not None and length + room > limit:
                raise InputError(
                    f"Text {first + i}, {_quoted(text)}, needs {length + room} tokens, "
                    f"and the context of {lm.name} holds {limit}. Shorten it, or choose a model with a longer context."
                )
            tokens = tuple(batch["input_ids"][i][:length])
            if max(tokens) >= vocabulary:
                raise InputError(
                    f"Text {first + i}, {_quoted(text)}, has a token for which {lm.name} has no embedding. "
                    "Use the model's own tokenizer."
                )
            offsets = _character_offsets(batch["offset_mapping"][i][:length], added[:length], len(whole))
            shifted = [(start - shift, end - shift) for start, end in offsets] if shift else offsets
            yield Encoded(text, tokens, shifted)


def _character_offsets(offsets: Sequence[Span], added: Sequence[int], length: int) -> Sequence[Span]:
    """Llama 3.2 has reported only where a token starts, for some words and not others. It then reaches to the next."""
    spans = []
    following, widened = (length, length), False
    for span, special in zip(reversed(offsets), reversed(added), strict=True):
        if not special:
            if span[1] > span[0]:
                following, widened = span, False
            elif not (widened and span[0] == following[0]):  # The bytes of one character share their span.
                following, widened = (span[0], following[0]), True
        spans.append((0, 0) if special else following)
    return spans[::-1]


def _as_chat(lm: LanguageModel, text: str) -> tuple[str, int]:
    """The text in the chat template, and the place where it starts."""
    if not lm.tokenizer.chat_template:
        raise InputError(f"{lm.name} has no chat template. Leave chat off, or choose an instruction-tuned model.")
    # transformers passes no functions to a template, so the call itself is replaced.
    template = _ASKS_THE_DATE.sub(
        lambda call: json.dumps(_TEMPLATE_DATE.strftime(call[2])), lm.tokenizer.get_chat_template()
    )

    def render(content: str) -> str:
        return lm.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            chat_template=template,
        )

    # Searching for the text itself could find it in the system prompt.
    whole, start = render(text), render("\ue000").find("\ue000")
    if start >= 0 and whole.startswith(text, start):
        return whole, start
    if start >= 0 and whole.startswith(text.strip(), start):
        return whole, start - (len(text) - len(text.lstrip()))
    raise InputError(f"The chat template of {lm.name} rewrites {_quoted(text)}. Apply it yourself, with chat off.")


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")
