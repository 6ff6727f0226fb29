"""Generating in plain batches, with the model's own cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from worldprobe.machine.devices import is_out_of_memory
from worldprobe.machine.progress import progress
from worldprobe.store.activations import SiteName
from worldprobe.subjects.language.exactness import logit_error
from worldprobe.subjects.language.model import LanguageModel, warn_once
from worldprobe.subjects.language.parts import locate
from worldprobe.subjects.language.plain import like_lengths, rescaling_length
from worldprobe.subjects.language.precision import arithmetic
from worldprobe.subjects.language.requests import BatchEdits, Prompt, edits_at, require_finite
from worldprobe.subjects.language.sizes import batch_tokens, shrink_after, shrunk
from worldprobe.subjects.language.wrappers import virtual_tokens
from worldprobe.subjects.positions import ONWARD

# A step reads all the weights however few rows it has, so batches are larger here than for reading.
_BATCHES_IN_ONE = 8
_MOST_ROWS = 256
# A further batch reads the weights again at each step, which costs about as much as this many tokens.
_STEP_TOKENS = 32
_CHECKED_PROMPTS = ((1, 2, 3, 4, 5, 6, 7), (7, 5, 3, 1), (2, 4))
_CHECKED_TOKENS = (8, 9)


class PaddingSide(Enum):
    """How prompts can share a batch that has a cache."""

    LEFT = "padded on the left"
    NONE = "of one length"


class _CachedBatch:
    """While it is `running`, `logits` (rows, vocabulary) are for each row's next token."""

    def __init__(self, lm: LanguageModel, prompts: Sequence[Prompt]) -> None:
        self.lm = lm
        self._edits = [prompt.edits for prompt in prompts]
        self._virtual = virtual_tokens(lm.model)
        self._cache: Any = None
        length = max(len(prompt.tokens) for prompt in prompts)
        self._padded = [tokens[:1] * (length - len(tokens)) + tokens for tokens, _ in prompts]
        # (rows, columns). Padding has negative positions, which no edit names.
        self._positions = torch.stack([torch.arange(len(tokens) - length, len(tokens)) for tokens, _ in prompts])

    @contextmanager
    def running(self) -> Iterator["_CachedBatch"]:
        """The hooks stay on from step to step, since a step of one token is short enough for their cost to show."""
        sites = {self.lm.depth, *(edit.layer for edits in self._edits for edit in edits)}
        layers = [site for site in sites if not isinstance(site, str)]
        parts = locate(self.lm, sites)
        with self.lm._blocks.inference(), self.lm._blocks.visiting(self._visit, layers, parts):
            self.logits = self._run(self._padded)
            yield self

    def _visit(self, site: SiteName, states: Tensor) -> Tensor:
        states = self._step_edits.apply(site, states)
        if site == self.lm.depth:
            require_finite(states[:, -1], site, states.dtype)
        return states

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> None:
        """Only these `rows` go on, each with its one of the `tokens`."""
        if len(rows) < len(self._edits):
            self._cache.reorder_cache(torch.tensor(rows))
            self._positions = self._positions[list(rows)]
            self._edits = [self._edits[row] for row in rows]
        self._positions = torch.cat([self._positions, self._positions[:, -1:] + 1], dim=1)
        self.logits = self._run([(token,) for token in tokens])

    def _run(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        blocks = self.lm._blocks
        positions = self._positions[:, -len(tokens[0]) :]
        by_row = zip(self._edits, positions.tolist(), strict=True)
        self._step_edits = BatchEdits(edits_at(own, position) for own, row in by_row for position in row)
        # An adapter would put its virtual tokens first again, and they are in the cache already.
        virtual = 0 if self._cache is None else self._virtual
        mask = torch.nn.functional.pad(self._positions >= 0, (virtual, 0), value=True)
        inputs = {"input_ids": torch.tensor(tokens)}
        # A model without attention needs the mask only to pass over the padding.
        if self._cache is None or not all(self._cache.is_linear):
            inputs["attention_mask"] = mask.long()
        if "position_ids" in blocks.arguments and not self._virtual:
            inputs["position_ids"] = positions.clamp_min(0)
        options: dict[str, Any] = {name: value.to(self.lm.device) for name, value in inputs.items()}
        if "logits_to_keep" in blocks.arguments:
            options["logits_to_keep"] = 1
        if self._cache is not None:
            options[blocks.cache_argument] = self._cache
        output = (blocks.base if virtual else blocks.model)(**options, use_cache=True)
        self._cache = getattr(output, blocks.cache_argument)
        return output.logits[:, -1]


def cache_padding(lm: LanguageModel) -> PaddingSide | None:
    """The best way in which the model's cache gives what whole passes give, or None if there is none."""
    if (setting := arithmetic(lm)) not in lm._cache_checks:
        # A cache lays itself out by the config, which no longer describes a model whose blocks were moved.
        is_in_order = lm._blocks.cache_slots == list(range(lm.depth))
        ways = [PaddingSide.NONE] if virtual_tokens(lm.model) else list(PaddingSide)
        lm._cache_checks[setting] = next((way for way in ways if is_in_order and _is_exact(lm, way)), None)
    if lm._cache_checks[setting] is None:
        warn_once(lm, f"{lm.name} runs each prompt again for every new token, because its cache cannot be relied on.")
    return lm._cache_checks[setting]


def _is_exact(lm: LanguageModel, padding: PaddingSide) -> bool:
    """The first prompt drops out after one step, and the others are given two more tokens."""
    prompts = [tokens if padding is PaddingSide.LEFT else tokens[:2] for tokens in _CHECKED_PROMPTS]
    try:
        with _CachedBatch(lm, [Prompt(tokens) for tokens in prompts]).running() as batch:
            steps = [batch.logits[1:]]
            for token, rows in zip(_CHECKED_TOKENS, ([1, 2], [0, 1]), strict=True):
                batch.advance(rows, [token] * len(rows))
                steps.append(batch.logits)
    except Exception as error:  # A wrapper or an architecture can reject the cache in any way that it likes.
        if is_out_of_memory(error):
            raise
        return False
    got = torch.stack(steps, dim=1).flatten(0, 1)
    whole = [
        lm._blocks.own_logits(torch.tensor([tokens + _CHECKED_TOKENS]))[0, -len(steps) :] for tokens in prompts[1:]
    ]
    return bool(got.isfinite().all()) and logit_error(lm, got, torch.cat(whole)) is None


def continue_with_cache(
    lm: LanguageModel,
    prompts: Sequence[Prompt],
    room: int,
    padding: PaddingSide,
    goes_on: Callable[[int, int], bool],
    label: str,
) -> None:
    """`goes_on` gets a prompt's number and its greedy next token, and says whether it needs another, up to `room`."""
    waiting = dict(enumerate(prompts))
    rescaled_past = rescaling_length(lm) or ONWARD

    def run(batch: _CachedBatch, numbers: list[int], advance: Callable[[int], None]) -> None:
        while True:
            for number, token in zip(numbers, batch.logits.argmax(dim=1).tolist(), strict=True):
                tokens, edits = waiting.pop(number)
                if goes_on(number, token):
                    waiting[number] = Prompt((*tokens, token), edits)
                else:
                    advance(1)
            rows = [row for row, number in enumerate(numbers) if number in waiting]
            numbers = [numbers[row] for row in rows]
            # Once positions rescale, the cache is stale, and those that still wait start a new batch.
            if not numbers or any(len(waiting[number].tokens) - 1 == rescaled_past for number in numbers):
                return
            batch.advance(rows, [waiting[number].tokens[-1] for number in numbers])

    with progress(label, len(prompts)) as advance:
        while waiting:
            lengths = {number: len(prompt.tokens) for number, prompt in waiting.items()}
            try:
                for numbers in _batches(lm, lengths, room, padding):
                    with _CachedBatch(lm, [waiting[number] for number in numbers]).running() as batch:
                        run(batch, numbers, advance)
            except (RuntimeError, MemoryError) as error:
                shrink_after(lm, error)


def _batches(lm: LanguageModel, lengths: dict[int, int], room: int, padding: PaddingSide) -> Iterator[list[int]]:
    most_padding = _STEP_TOKENS * room if padding is PaddingSide.LEFT else 0
    # After running out of memory, batches are no larger than those for reading.
    budget = shrunk(lm, batch_tokens(lm)) if lm._halvings else _BATCHES_IN_ONE * batch_tokens(lm)
    return like_lengths(lm, lengths, lambda length: min(_MOST_ROWS, budget // (length + room)), most_padding)
