"""Conversations, and the text that a model's chat template makes of them."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateError

from worldprobe.errors import InputError, quoted
from worldprobe.subjects.language.model import LanguageModel, warn_once

Messages = Sequence[Mapping[str, Any]]

# Some chat templates insert today's date, which would change the tokens overnight.
_TEMPLATE_DATE = datetime(2024, 7, 26)
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Such as <think>, [THINK] or <|START_THINKING|>, with nothing after it.
_OPENS_REASONING = re.compile(r"[<\[](?![|\w:]*end)[|\w:]*(think|thought|reason)[|\w]*[>\]]\s*$", re.IGNORECASE)
_MARK = "\ue000"


class Rendered(NamedTuple):
    """All that the model reads, and within it the `text` that spans count in, from the character `start`."""

    whole: str
    text: str
    start: int
    is_templated: bool


def is_conversation(given: Any) -> bool:
    return (
        isinstance(given, list | tuple)
        and bool(given)
        and all(isinstance(message, Mapping) and isinstance(message.get("role"), str) for message in given)
        and all(isinstance(message.get("content"), str) for message in given)
        and bool(given[-1]["content"])
    )


def render_chat(lm: LanguageModel, messages: Messages) -> Rendered:
    """Renders a conversation up to the model's answer, or into it if the last message is the assistant's own."""
    if _has_images(messages) and not lm.processor.chat_template:
        raise InputError(
            f"The processor of {lm.name} has no chat template to place the images. Set its chat_template, or choose "
            "an instruction-tuned model."
        )
    if not _has_images(messages) and not lm.tokenizer.chat_template:
        raise InputError(
            f"{lm.name} has no chat template. Give plain texts with chat off, or choose an instruction-tuned model."
        )
    *earlier, last = messages
    text = last["content"]
    marked = [*earlier, {**last, "content": _MARK}]
    try:
        # Searching for the text itself could find it in the system prompt.
        in_parts = _has_images(messages) or _wants_parts(lm)
        whole = _apply(lm, messages, in_parts)
        start = _apply(lm, marked, in_parts).rfind(_MARK)
    except (TemplateError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"The chat template of {lm.name} refuses these messages: {reason}. Change them.") from error
    for message in earlier:
        if message["role"] == "system" and message["content"].strip() not in whole:
            raise InputError(f"The chat template of {lm.name} drops a system message. Put it in the user's message.")
    if start >= 0 and not whole.startswith(text, start) and whole.startswith(text.strip(), start):
        start -= len(text) - len(text.lstrip())
    elif start < 0 or not whole.startswith(text, start):
        raise InputError(f"The chat template of {lm.name} rewrites {quoted(text)}. Apply it yourself, with chat off.")
    if opened := _OPENS_REASONING.search(whole, start + len(text)):
        warn_once(
            lm,
            f"The chat template of {lm.name} opens a reasoning block with {opened[0].strip()}, so what follows is its "
            "reasoning and not its answer. To get the answer, apply the template yourself and close the block.",
        )
    return Rendered(whole, text, start, True)


def _has_images(messages: Messages) -> bool:
    return any("images" in message for message in messages)


def _in_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    images = [{"type": "image"} for _ in message.get("images", ())]
    others = {name: value for name, value in message.items() if name != "images"}
    return others | {"content": [*images, {"type": "text", "text": message["content"]}]}


def _wants_parts(lm: LanguageModel) -> bool:
    """A vision model's template may skip any content that is not a list of texts and images."""
    try:
        return _MARK not in _apply(lm, [{"role": "user", "content": _MARK}], in_parts=False)
    except TemplateError:  # It may insist on a system message.
        return False


def _apply(lm: LanguageModel, messages: Messages, in_parts: bool) -> str:
    template = lm.processor.chat_template if _has_images(messages) else lm.tokenizer.get_chat_template()
    template = template["default"] if isinstance(template, Mapping) else template
    # transformers passes no functions to a template, so the call itself is replaced.
    template = _ASKS_THE_DATE.sub(lambda call: json.dumps(_TEMPLATE_DATE.strftime(call[2])), template)
    if in_parts:
        messages = [_in_parts(message) for message in messages]
    goes_on = messages[-1]["role"] == "assistant"
    return lm.tokenizer.apply_chat_template(
        list(messages),
        tokenize=False,
        add_generation_prompt=not goes_on,
        continue_final_message=goes_on,
        enable_thinking=False,
        chat_template=template,
    )
