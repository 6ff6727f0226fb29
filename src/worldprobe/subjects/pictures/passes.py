"""The text model's passes. A prompt's opening runs alone, and the rest of many prompts goes on from their caches."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from worldprobe.errors import InputError
from worldprobe.machine.devices import is_out_of_memory
from worldprobe.store.activations import SiteName
from worldprobe.subjects.conditioned.contract import Query
from worldprobe.subjects.hooks import around_calls
from worldprobe.subjects.language.exactness import error_beyond_rounding
from worldprobe.subjects.language.model import LanguageModel
from worldprobe.subjects.language.parts import locate
from worldprobe.subjects.language.plain import rescaling_length
from worldprobe.subjects.language.precision import arithmetic
from worldprobe.subjects.pictures.prompts import Opening
from worldprobe.subjects.pictures.tower import placed


class Looking(NamedTuple):
    """What a pass does on its way: `see` gets the states of each of the `sites`, up to the layer `depth`."""

    depth: int
    sites: Collection[SiteName] = ()
    see: Callable[[SiteName, Tensor], Tensor] = lambda _, states: states
    tracks_gradient: bool = False


class Past(NamedTuple):
    """Some rows' keys and values, for `length` tokens.

    `positions` (..., rows, 1) are those of the last token, where the model numbers a picture's tokens in its own way.
    """

    cache: Any
    length: int
    positions: Tensor | None

    def tensors(self) -> list[Tensor]:
        return [tensor for layer in self.cache.layers for tensor in (layer.keys, layer.values)]


def joined(pasts: Sequence[Past]) -> Past:
    """Joins `pasts` of one length into one batch. Going on from that batch leaves them as they are."""
    cache = copy.copy(pasts[0].cache)
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    for number, layer in enumerate(cache.layers):
        layer.keys = torch.cat([past.cache.layers[number].keys for past in pasts])
        layer.values = torch.cat([past.cache.layers[number].values for past in pasts])
    positions = [past.positions for past in pasts if past.positions is not None]
    return Past(cache, pasts[0].length, torch.cat(positions, dim=-2) if positions else None)


def _last_layer(lm: LanguageModel, inputs: dict[str, Any], looking: Looking) -> Tensor:
    """Returns the states (rows, tokens, d) at the layer `looking.depth`."""

    def see(site: SiteName, states: Tensor) -> Tensor:
        return looking.see(site, states) if site in looking.sites else states

    inputs = {name: placed(lm, value) for name, value in inputs.items()}
    with lm._blocks.with_gradient(looking.tracks_gradient):
        return lm._blocks.run(inputs, see, 0, looking.depth, locate(lm, looking.sites))


def whole_pass(lm: LanguageModel, opening: Opening, tokens: Sequence[int], features: Any, looking: Looking) -> Tensor:
    """Returns the states (1, len(tokens), d) of a pass with no cache."""
    given = {"mm_encoder_outputs": {"image": features}, "use_cache": False}
    return _last_layer(lm, opening.model_inputs(tokens) | given, looking)


def opening_pass(lm: LanguageModel, question: Query, features: Any, looking: Looking) -> Past:
    opening = question.context
    cache = DynamicCache(config=lm._blocks.base.config)
    given = dict[str, Any]()
    inputs = opening.model_inputs(question.text.tokens[: len(opening)])
    inputs |= {"mm_encoder_outputs": {"image": features}, "use_cache": True, lm._blocks.cache_argument: cache}
    with around_calls([lm._blocks.base.get_decoder()], lambda _, __, kwargs: given.update(kwargs), lambda *_: None):
        _last_layer(lm, inputs, looking._replace(depth=lm.depth))
    positions = given.get("position_ids")
    return Past(cache, len(opening), None if positions is None else positions[..., -1:])


def go_on(lm: LanguageModel, past: Past, tokens: Tensor, looking: Looking) -> tuple[Tensor, Past]:
    """The states (rows, n, d) of these further `tokens` (rows, n), and the past with them. The one given is used up."""
    count = len(tokens)
    length = past.length + tokens.shape[1]
    inputs = {"input_ids": tokens, "attention_mask": torch.ones(count, length, dtype=torch.long), "use_cache": True}
    inputs[lm._blocks.cache_argument] = past.cache
    positions = past.positions
    if positions is not None:
        inputs["position_ids"] = positions + torch.arange(1, tokens.shape[1] + 1, device=positions.device)
        positions = positions + tokens.shape[1]
    return _last_layer(lm, inputs, looking), Past(past.cache, length, positions)


def shares_openings(lm: LanguageModel, question: Query, features: Any) -> bool:
    """Whether going on from an opening's cache gives what a whole pass gives. One question is tried, once."""
    if (setting := ("pictures", *arithmetic(lm))) not in lm._cache_checks:
        opening = question.context
        tokens = question.text.tokens
        plain = Looking(lm.depth)
        whole = whole_pass(lm, opening, tokens, features, plain)[0].float()
        # Features that an edit has spoiled say nothing about the model.
        if not whole.isfinite().all():
            return False
        is_exact = not rescaling_length(lm) and _goes_on_exactly(lm, question, features, whole[len(opening) :])
        if not is_exact:
            shorter = whole_pass(lm, opening, tokens[:-1], features, plain)[0].float()
            if error_beyond_rounding(lm, shorter, whole[:-1]):
                raise InputError(
                    f"With a picture, the tokens of {lm.name} see the ones that follow, so an answer cannot be scored "
                    "in one pass. Give the model itself to `examine`, with tensors."
                )
        lm._cache_checks[setting] = is_exact
    return lm._cache_checks[setting]


def _goes_on_exactly(lm: LanguageModel, question: Query, features: Any, wanted: Tensor) -> bool:
    """Two rows go on together, first by all tokens but one, and then by that one, as in generating."""
    rest = torch.tensor([question.text.tokens[len(question.context) :]] * 2)
    plain = Looking(lm.depth)
    parts = []
    try:
        past = joined([opening_pass(lm, question, features, plain)] * 2)
        for tokens in filter(Tensor.numel, rest.tensor_split([-1], dim=1)):
            states, past = go_on(lm, past, tokens, plain)
            parts.append(states[1].float())
    except Exception as error:  # An architecture can reject such a cache in any way that it likes.
        if is_out_of_memory(error):
            raise
        return False
    got = torch.cat(parts)
    return bool(got.isfinite().all()) and error_beyond_rounding(lm, got, wanted) is None
