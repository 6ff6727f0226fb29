"""Turning texts into tokens, and character spans into token positions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from worldprobe.core.dataset import Dataset
from worldprobe.errors import InputError, quoted
from worldprobe.subjects.language.chat import Messages, Rendered, is_conversation, render_chat
from worldprobe.subjects.language.model import LanguageModel, context_length, placeholder_tokens, vocabulary_size
from worldprobe.subjects.positions import Span

_CHUNK = 1024
_CONTEXT_TOKENS = 4

Tokens = tuple[int, ...]
Text = str | Messages
Prompts = Sequence[Text] | Mapping[str, Any]
"""Texts, or their parts by name, such as {"images": images, "text": questions}."""


@dataclass(frozen=True)
class Encoded:
    """A text's `tokens`, and the characters that each covers: (0, 0) or less for one that is not of the text."""

    text: str
    tokens: Tokens
    offsets: Sequence[Span]

    def positions(self, span: Span) -> range:
        """The tokens that overlap the characters `span`."""
        start, end = span
        if not 0 <= start < end <= len(self.text):
            raise InputError(
                f"The span {span} is empty or outside {quoted(self.text)}, which has {len(self.text)} characters. "
                "Give (start, end) as for a slice."
            )
        inside = [i for i, (first, stop) in enumerate(self.offsets) if first < end and stop > start]
        if not inside:
            raise InputError(f"The span {span} covers no token of {quoted(self.text)}. Point it at a word.")
        return range(inside[0], inside[-1] + 1)


def check_texts(texts: Any) -> list[Text]:
    if isinstance(texts, str):
        raise InputError("Give a list of texts, not one string: [text].")
    if isinstance(texts, Mapping):
        raise InputError(
            'Give a list of texts. A vision-language model also takes {"images": images, "text": questions}.'
        )
    texts = list(texts)
    if not texts:
        raise InputError("There are no texts. Give at least one.")
    if isinstance(texts[0], Mapping):
        raise InputError("Give a list of conversations, not the messages of one: [messages].")
    for number, text in enumerate(texts):
        if not (text if isinstance(text, str) else is_conversation(text)):
            raise InputError(
                f"Text {number} is {text!r}. Every text must be a string that is not empty, or a list of messages "
                'such as {"role": "user", "content": "Where is the cup?"}. Images go beside the texts, as '
                '{"images": images, "text": texts}.'
            )
    return texts


def check_continuations(continuations: Sequence[str], prompts: int) -> list[str]:
    endings = check_texts(continuations)
    if len(endings) != prompts:
        raise InputError(f"There are {prompts} prompts and {len(endings)} continuations. Give one each.")
    if not all(isinstance(ending, str) for ending in endings):
        raise InputError("A continuation is a list of messages. Give the text of the answer alone.")
    return list(map(str, endings))


def checked_spans(spans: Any) -> list[Span]:
    pairs = np.asarray(list(spans) if isinstance(spans, Iterable) else spans, dtype=object)
    if pairs.shape[1:] != (2,) or not all(hasattr(end, "__index__") for end in pairs.flat):
        raise InputError("Give one (start, end) pair of integers for each of the texts, in a list.")
    return [(int(start), int(end)) for start, end in pairs]


def one_span_each(spans: Any, texts: int) -> list[Span]:
    if len(checked := checked_spans(spans)) != texts:
        raise InputError(f"Give one (start, end) pair of integers for each of the {texts} texts.")
    return checked


def with_token_steps(examples: Dataset, token_counts: Iterable[int]) -> Dataset:
    """The examples, with a mask that leaves out the steps past each text's last token."""
    counts = torch.tensor(list(token_counts))
    for name, target in examples.truth.items():
        if target.per_step and target._lengths is not None and len(odd := (target._lengths != counts).nonzero()):
            text = int(odd[0])
            raise InputError(
                f"Text {text} has {counts[text]} tokens, and {name} has {target._lengths[text]} steps for it. Give one "
                "for each token of tokenizer(text)['input_ids']."
            )
    given = torch.ones(len(counts), int(counts.max()), dtype=torch.bool) if examples.mask is None else examples.mask
    if given.shape[1] < counts.max():
        raise InputError(
            f"The longest text has {counts.max()} tokens, and the truth or mask has shape "
            f"{tuple(given.shape)}. Give ({len(counts)}, {counts.max()}), with a step for each token."
        )
    return examples.replace(mask=given & (torch.arange(given.shape[1]) < counts[:, None]))


def own_text(text: Text) -> str:
    """What character spans count in: a text, or the last message of a conversation."""
    return text if isinstance(text, str) else text[-1]["content"]


def pictures_of(text: Text) -> tuple[Any, ...]:
    """Returns the pictures that the messages of a conversation hold."""
    return () if isinstance(text, str) else tuple(picture for one in text for picture in one.get("images", ()))


def encode(lm: LanguageModel, texts: Sequence[Text], chat: bool = False, room: int = 0) -> Iterator[Encoded]:
    """Tokenize `texts`, each as a user's turn if `chat`. Each must leave `room` for more tokens in the context."""
    return encode_rendered(lm, [render(lm, text, chat) for text in texts], room)


def render(lm: LanguageModel, text: Text, chat: bool) -> Rendered:
    if not isinstance(text, str):
        return render_chat(lm, text)
    return render_chat(lm, [{"role": "user", "content": text}]) if chat else Rendered(text, text, 0, False)


def encode_continued(
    lm: LanguageModel, prompts: Prompts, continuations: Sequence[str], chat: bool
) -> list[tuple[Encoded, int]]:
    """Returns each prompt joined to its continuation, and the position at which the continuation starts."""
    texts = check_texts(prompts)
    endings = check_continuations(continuations, len(texts))
    return continue_rendered(lm, [render(lm, text, chat) for text in texts], endings)


def continue_rendered(
    lm: LanguageModel, prompts: Sequence[Rendered], endings: Sequence[str], with_pictures: bool = False
) -> list[tuple[Encoded, int]]:
    # Tokenized as one text: alone, a continuation can gain a space token or a start token.
    joined = [one._replace(whole=f"{one.whole}{ending}") for one, ending in zip(prompts, endings, strict=True)]
    texts = []
    for number, (text, prompt) in enumerate(zip(encode_rendered(lm, joined, 0, with_pictures), prompts, strict=True)):
        prompt_end = len(prompt.whole) - prompt.start
        start = next((at for at, (_, stop) in enumerate(text.offsets) if stop > prompt_end), None)
        if start is None:
            raise InputError(f"Continuation {number} has no tokens. Remove it.")
        if start == 0:
            raise InputError(f"Prompt {number} and its continuation merge into one token. Put a space between.")
        texts.append((text, start))
    return texts


def split_answer(text: Encoded, start: int) -> tuple[Encoded, Tokens]:
    """The prompt, and the tokens from `start` on."""
    return replace(text, tokens=text.tokens[:start], offsets=text.offsets[:start]), text.tokens[start:]


def encode_rendered(
    lm: LanguageModel, texts: Sequence[Rendered], room: int = 0, with_pictures: bool = False
) -> Iterator[Encoded]:
    limit = context_length(lm)
    vocabulary = vocabulary_size(lm)
    placeholders = placeholder_tokens(lm)
    for first in range(0, len(texts), _CHUNK):
        chunk = texts[first : first + _CHUNK]
        batch = lm.tokenizer(
            [one.whole for one in chunk], return_offsets_mapping=True, return_special_tokens_mask=True, verbose=False
        )
        if "offset_mapping" not in batch:
            raise InputError("This tokenizer reports no character offsets. Load its fast version.")
        for i, (whole, text, shift, is_templated) in enumerate(chunk):
            ids = batch["input_ids"][i]
            added = batch["special_tokens_mask"][i]
            if all(added):
                raise InputError(f"Text {first + i}, {quoted(text)}, has no tokens. Remove it.")
            # A chat template writes its own start token, also where the user has applied it.
            opening = added.index(0)
            has_own_start = is_templated or ids[:opening] == ids[opening : 2 * opening]
            # An end token that the tokenizer appends would be read, or continued, in place of the text.
            kept = slice(opening if has_own_start else 0, len(added) - added[::-1].index(0))
            tokens = tuple(ids[kept])
            if limit is not None and len(tokens) + room > limit:
                raise InputError(
                    f"Text {first + i}, {quoted(text)}, needs {len(tokens) + room} tokens, "
                    f"and the context of {lm.name} holds {limit}. Shorten it, or choose a model with a longer context."
                )
            if not with_pictures and (stray := placeholders.intersection(tokens)):
                raise InputError(
                    f"Text {first + i}, {quoted(text)}, has {lm.tokenizer.decode([min(stray)])} and no image. Leave "
                    'that out of the text, and give {"images": images, "text": texts}.'
                )
            if max(tokens) >= vocabulary and max(set(tokens) - placeholders) >= vocabulary:
                raise InputError(
                    f"Text {first + i}, {quoted(text)}, has a token for which {lm.name} has no embedding. "
                    "Use the model's own tokenizer."
                )
            offsets = _character_offsets(batch["offset_mapping"][i][kept], added[kept], len(whole))
            shifted = [(start - shift, end - shift) for start, end in offsets] if shift else offsets
            yield Encoded(text, tokens, shifted)


def _character_offsets(offsets: Sequence[Span], added: Sequence[int], length: int) -> Sequence[Span]:
    """Llama 3.2 has reported only where a token starts, for some words and not others. It then reaches to the next."""
    spans = []
    following = (length, length)
    widened = False
    for span, special in zip(reversed(offsets), reversed(added), strict=True):
        if not special:
            if span[1] > span[0]:
                following = span
                widened = False
            elif not (widened and span[0] == following[0]):  # The bytes of one character share their span.
                following = (span[0], following[0])
                widened = True
        spans.append((0, 0) if special else following)
    return spans[::-1]


def decode_continuation(lm: LanguageModel, prompt: Sequence[int], new: Sequence[int]) -> str:
    return decode_after(lm.tokenizer, prompt, new)


def decode_after(tokenizer: Any, prompt: Sequence[int], new: Sequence[int]) -> str:
    """The `new` tokens are decoded after the prompt's last ones, since alone SentencePiece drops a leading space."""

    def decode(tokens: Sequence[int]) -> str:
        return tokenizer.decode(list(tokens), skip_special_tokens=True)

    # Those last tokens must hold some text, and must not start inside a character.
    start = max(0, len(prompt) - _CONTEXT_TOKENS)
    while start and decode(prompt[start:])[:1] in ("", "\ufffd"):
        start -= 1
    before = decode(prompt[start:])
    after = decode([*prompt[start:], *new])
    # A character that is cut short can spoil the bytes before it too.
    return after.removeprefix(before) if after.startswith(before) else decode(new)
