"""From a user's images and texts to the tokens and pixels that the model's processor makes of them.

A prompt is held as a conversation whose first user's message has the key "images".
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from worldprobe.errors import InputError, listed, quoted
from worldprobe.subjects.conditioned.contract import Query
from worldprobe.subjects.encoders.images import Picture, as_picture, as_shown
from worldprobe.subjects.language.chat import Messages, Rendered, is_conversation, render_chat
from worldprobe.subjects.language.model import LanguageModel, placeholder_tokens
from worldprobe.subjects.language.tokens import (
    Encoded,
    Tokens,
    check_texts,
    continue_rendered,
    encode_rendered,
    pictures_of,
    split_answer,
)
from worldprobe.subjects.pictures.memory import Recent

_FORM = 'Give {"images": images, "text": questions}, with an image or a list of them for each question.'


def has_pictures(inputs: Any) -> bool:
    """Whether these are inputs with images, as a user gives them or as `as_conversations` returns them."""
    if isinstance(inputs, Mapping):
        return "images" in inputs
    first = inputs[0] if isinstance(inputs, list | tuple) and inputs else None
    return is_conversation(first) and any("images" in message for message in first or ())


def as_conversations(given: Any, folder: Path = Path()) -> list[Messages]:
    """Returns a conversation for each prompt. One text may stand for all. Image files count from `folder`."""
    if not has_pictures(given):
        raise InputError(f"These prompts have no images. {_FORM}")
    if not isinstance(given, Mapping):
        images = [pictures_of(text) for text in check_texts(given)]
        given = {"images": images, "text": given}
    if set(given) != {"images", "text"}:
        raise InputError(f"The inputs have the keys {listed(map(repr, given))}. {_FORM}")
    images = given["images"]
    texts = given["text"]
    if isinstance(images, str | os.PathLike) or not isinstance(images, Iterable):
        raise InputError("Give a list of images or of their files, not one: [image].")
    images = list(images)
    texts = check_texts([texts] * len(images) if isinstance(texts, str) else texts)
    if len(images) != len(texts):
        raise InputError(f"There are {len(images)} images and {len(texts)} texts. {_FORM}")
    known: dict[int, Picture] = {}  # An image that is asked about again is not hashed again.
    conversations = []
    for number, (own, text) in enumerate(zip(images, texts, strict=True)):
        own = own if isinstance(own, list | tuple) else [own]
        for image in (image for image in own if id(image) not in known):
            known[id(image)] = as_picture(number, image, folder)
        conversations.append(_with_pictures(number, text, tuple(known[id(image)] for image in own)))
    return conversations


def _with_pictures(number: int, text: str | Messages, pictures: tuple[Picture, ...]) -> Messages:
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
    if not pictures or first is None:
        lacking = "message of the user's to hold its image" if pictures else "image"
        raise InputError(f"Prompt {number} has no {lacking}. {_FORM}")
    bare = [{name: part for name, part in message.items() if name != "images"} for message in messages]
    return [{**message, "images": pictures} if at == first else message for at, message in enumerate(bare)]


@dataclass(frozen=True, eq=False)
class Opening:
    """The start of a prompt, to the token after its last picture. Prompts that have the same one can share its work."""

    pictures: tuple[Picture, ...]
    text: str  # A whole prompt that starts so, with a placeholder for each picture.
    characters: int  # Of that text, to the end of the last placeholder.
    expanded: str  # Those characters, with the pictures' tokens in place of the placeholders.
    is_picture: Tensor  # (tokens,), True at the pictures' own tokens.
    by_token: Mapping[str, Tensor]  # The processor's other inputs for each token of `text`, such as its type: (1, n).
    sizes: Mapping[str, Any]  # Its inputs that describe the pictures, such as their grids.

    def __len__(self) -> int:
        return len(self.is_picture)

    @property
    def key(self) -> tuple[str, ...]:
        """The keys of its pictures."""
        return tuple(picture.key for picture in self.pictures)

    def model_inputs(self, tokens: Sequence[int]) -> dict[str, Any]:
        """Returns the model's inputs, apart from the pixels, for a prompt that starts with this opening."""
        inputs = {"input_ids": torch.tensor([tokens]), "attention_mask": torch.ones(1, len(tokens), dtype=torch.long)}
        for name, values in self.by_token.items():
            # All that follows the opening is text, as the last token is.
            inputs[name] = torch.cat([values[:, : len(self)], values[:, -1:].expand(1, len(tokens) - len(self))], dim=1)
        return inputs | dict(self.sizes)


class Processing:
    """Runs the processor once for each opening, and leaves the rest of a prompt to the tokenizer."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm
        self.processor = lm.processor
        self._openings: dict[tuple, Opening] = {}
        self._pixels = Recent[dict[str, Any]](torch.device("cpu"))

    def questions(self, inputs: Sequence[Any], answers: Sequence[str] | None, room: int) -> list[Query]:
        openings, rendered = zip(*map(self._rendered, inputs), strict=True)
        parts: list[tuple[Encoded, Tokens]]
        if answers is None:
            parts = [(text, ()) for text in encode_rendered(self._lm, rendered, room, with_pictures=True)]
        else:
            parts = [split_answer(*one) for one in continue_rendered(self._lm, rendered, answers, with_pictures=True)]
        placeholders = placeholder_tokens(self._lm)
        for opening, (text, answer) in zip(openings, parts, strict=True):
            if stray := placeholders.intersection(text.tokens[len(opening) :] + answer):
                raise InputError(self._stray(text.text, min(stray)))
        return [Query(text, opening, answer) for opening, (text, answer) in zip(openings, parts, strict=True)]

    def _stray(self, text: str, token: int) -> str:
        return (
            f"The prompt {quoted(text)} or its answer has {self._lm.tokenizer.decode([token])} in it. Leave that out: "
            "the chat template puts the images before the text."
        )

    def _rendered(self, messages: Any) -> tuple[Opening, Rendered]:
        placeholder = self.processor.image_token
        for message in (message for message in messages if placeholder in message["content"]):
            raise InputError(self._stray(message["content"], self._lm.tokenizer.convert_tokens_to_ids(placeholder)))
        whole, text, start, _ = render_chat(self._lm, messages)
        pictures = pictures_of(messages)
        if whole.count(placeholder) != len(pictures) or whole.rfind(placeholder) > start:
            raise InputError(
                f"The chat template of {self._lm.name} does not put {placeholder} before the text for each of "
                f"{len(pictures)} images. Set the processor's chat_template to one that does."
            )
        key = tuple(picture.key for picture in pictures), whole[: whole.rfind(placeholder) + len(placeholder)]
        if key not in self._openings:
            self._openings[key] = self._opening(pictures, whole)
        opening = self._openings[key]
        expanded = opening.expanded + whole[opening.characters :]
        # Unlike a tokenizer's template, a processor's may leave the start token to the tokenizer.
        return opening, Rendered(expanded, text, start + len(expanded) - len(whole), False)

    def _processed(self, pictures: Sequence[Picture], text: str) -> dict[str, Any]:
        start = self._lm.tokenizer.bos_token
        return dict(
            self.processor(
                images=[[as_shown(picture) for picture in pictures]],
                text=[text],
                add_special_tokens=not (start and text.startswith(start)),
                return_text_replacement_offsets=True,
                return_tensors="pt",
            )
        )

    def _opening(self, pictures: tuple[Picture, ...], text: str) -> Opening:
        inputs = self._processed(pictures, text)
        expanded = ""
        characters = 0
        for one in inputs.pop("text_replacement_offsets", [[]])[0]:
            expanded += text[characters : one["span"][0]] + one["replacement"]
            characters = one["span"][1]
        tokens = inputs.pop("input_ids")
        whole = expanded + text[characters:]
        (ours,) = encode_rendered(self._lm, [Rendered(whole, text, 0, False)], with_pictures=True)
        is_picture = tokens[0] == getattr(self._lm._blocks.base.config, "image_token_id", -1)
        length = int(is_picture.nonzero().max()) + 2 if is_picture.any() else len(is_picture)
        if list(ours.tokens) != tokens[0].tolist() or length >= len(is_picture):
            raise InputError(
                f"The processor of {self._lm.name} does not put each image's tokens in place of "
                f"{self.processor.image_token} and before the text. Give the model's own processor, or give the "
                "model itself to `examine`, with tensors."
            )
        inputs.pop("attention_mask", None)
        by_token = {name: one for name, one in inputs.items() if name.endswith("token_type_ids")}
        pixels = _pixels_among(inputs)
        sizes = {name: one for name, one in inputs.items() if name not in by_token and name not in pixels}
        opening = Opening(pictures, text, characters, expanded, is_picture[:length], by_token, sizes)
        self._pixels.keep(opening.key, pixels, pixels.values())
        return opening

    def pixels(self, opening: Opening) -> dict[str, Any]:
        """Returns all inputs that the vision tower may take."""
        if (pixels := self._pixels.get(opening.key)) is None:
            pixels = _pixels_among(self._processed(opening.pictures, opening.text))
            self._pixels.keep(opening.key, pixels, pixels.values())
        return pixels | dict(opening.sizes)


def _pixels_among(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: one for name, one in inputs.items() if name.startswith("pixel_")}
