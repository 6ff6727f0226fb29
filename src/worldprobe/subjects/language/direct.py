"""Where the prompt lies in a forward pass that the user runs, which a hook on a block cannot see."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from worldprobe.errors import InputError
from worldprobe.subjects.hooks import around_calls
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.wrappers import virtual_tokens
from worldprobe.subjects.passes import own_pass


class DirectCalls:
    """Notes the attention mask and the cache with which a transformers model around the blocks was last called."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm
        self._mask: Any = None
        self._has_past = False

    def watching(self) -> AbstractContextManager[None]:
        # A wrapper may call the outer model's `forward` itself, which passes its hooks by.
        first = self._lm._blocks.stack[0]
        models = [part for part in self._lm.model.modules() if isinstance(part, PreTrainedModel)]
        return around_calls([model for model in models if first in model.modules()], self._note, lambda *_: None)

    def _note(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if not own_pass.get():
            given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
            self._mask = given.get("attention_mask")
            self._has_past = any(_is_filled(value) for value in given.values() if isinstance(value, Cache))

    def goes_on(self) -> bool:
        """Whether the pass goes on from a cache."""
        if virtual_tokens(self._lm.model):
            raise InputError(
                'With virtual tokens, only at="all" holds for a direct call of the model. '
                "Use worldprobe's capture, generate or score."
            )
        return self._has_past

    def prompt_columns(self, batch: int, tokens: int) -> list[Tensor]:
        """Returns each row's columns that are not padding."""
        if self._mask is None:
            return [torch.arange(tokens)] * batch
        if getattr(self._mask, "shape", None) != (batch, tokens):
            raise InputError(
                "The prompt's tokens cannot be told from this direct call's attention mask. Give one of shape "
                '(batch, tokens), or intervene with at="all".'
            )
        return [row.nonzero()[:, 0] for row in self._mask.cpu()]


def _is_filled(cache: Any) -> bool:
    """A recurrent layer has a state in place of a length."""
    if cache.layers and all(cache.is_linear):
        return cache.has_previous_state()
    return bool(cache.get_seq_length() > 0)
