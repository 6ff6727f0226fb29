"""Running a range of a model's blocks."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

from worldprobe.errors import InputError
from worldprobe.machine.devices import is_out_of_memory
from worldprobe.subjects.hooks import Point, Touch, hooked
from worldprobe.subjects.language.structure import cache_slot, find_blocks, states_of
from worldprobe.subjects.language.wrappers import base_model, without_replicas
from worldprobe.subjects.layers import Reached
from worldprobe.subjects.passes import faster_linear_layers, own_pass, setting, standing_in, uncompiled

Visit = Callable[[Any, Tensor], Tensor]
"""Sees a layer's number or a part's name, and its states (batch, tokens, d), and returns the states to go on with."""

_SAMPLE_TOKENS = 3


class Part(NamedTuple):
    """A site inside a `block`: the output of a `module`, or these `columns` of its input."""

    block: nn.Module
    module: nn.Module
    columns: slice | None = None


class Blocks:
    """The text blocks of a model. Layer k is the output of the k-th, and layer 0 is the input of the first."""

    def __init__(self, model: nn.Module) -> None:
        self.model = without_replicas(model)
        self.base = base_model(model)
        self._tracks_gradient = False
        self._calls = find_blocks(self.base, self._run_sample, _SAMPLE_TOKENS)
        self.stack = list(self._calls)
        self.cache_slots = [cache_slot(block, place) for place, block in enumerate(self.stack)]
        self.arguments = set(inspect.signature(self.base.forward).parameters)
        # transformers is renaming this argument.
        self.cache_argument = next(filter(self.arguments.__contains__, ("cache", "cache_params")), "past_key_values")
        _, positions, self.width = states_of(self._calls[self.stack[0]].output).shape
        # Prompt tuning puts states of its own before the text's. They are neither read nor edited.
        self._prepended = positions - _SAMPLE_TOKENS

    def _run_sample(self) -> None:
        try:
            self.own_logits(torch.arange(_SAMPLE_TOKENS)[None])
        except Exception as error:  # A wrapper or a model's own code can fail in any way.
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{type(self.model).__name__} fails on text alone ({type(error).__name__}: {error}). It must take "
                "input_ids, attention_mask and use_cache, and return an output that has `logits`."
            ) from error

    def __len__(self) -> int:
        return len(self.stack)

    @property
    def device(self) -> torch.device:
        embeddings = self.base.get_input_embeddings()
        for part in embeddings.modules():
            if has_offloaded_params(part):
                return torch.device(part._hf_hook.execution_device)
        return embeddings.weight.device

    @contextmanager
    def with_gradient(self, is_wanted: bool = True) -> Iterator[None]:
        """If a gradient `is_wanted`, passes inside the block can be differentiated."""
        self._tracks_gradient = is_wanted
        try:
            with torch.set_grad_enabled(is_wanted):
                yield
        finally:
            self._tracks_gradient = False

    @contextmanager
    def inference(self) -> Iterator[None]:
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with (
                setting(own_pass, True),
                torch.set_grad_enabled(self._tracks_gradient),
                uncompiled(),
                faster_linear_layers(self.model),
            ):
                yield
        finally:
            for module in training:
                module.training = True

    @contextmanager
    def visiting(self, visit: Visit, layers: Iterable[int], parts: Mapping[str, Part] | None = None) -> Iterator[None]:
        def visit_text(site: int | str, states: Tensor) -> Tensor:
            # With a key-value cache, the steps after the first have no prepended states.
            if not 0 < self._prepended < states.shape[1]:
                return visit(site, states)
            return torch.cat([states[:, : self._prepended], visit(site, states[:, self._prepended :])], dim=1)

        touches = [(self.point_of(layer), _touch(partial(visit_text, layer))) for layer in layers]
        for name, part in (parts or {}).items():
            touches += self._touches_of(part, partial(visit_text, name))
        with hooked(touches):
            yield

    def point_of(self, layer: int) -> Point:
        return Point(self.stack[layer - 1]) if layer else self._input_of(self.stack[0])

    def _input_of(self, block: nn.Module) -> Point:
        return Point(block, self._calls[block].states_at, before=True)

    def _touches_of(self, part: Part, visit: Callable[[Tensor], Tensor]) -> list[tuple[Point, Touch]]:
        batch_shape: tuple[int, ...] = ()

        def note_shape(states: Tensor) -> Tensor:
            # Some blocks, such as OPT's, flatten the batch for their MLP.
            nonlocal batch_shape
            batch_shape = states.shape[:2]
            return states

        def visit_output(states: Tensor) -> Tensor:
            return visit(states.reshape(*batch_shape, -1)).reshape(states.shape)

        def visit_columns(whole: Tensor) -> Tensor:
            states = whole[..., part.columns]
            if (changed := visit(states)) is not states:
                whole = whole.clone()
                whole[..., part.columns] = changed
            return whole

        if part.columns:
            return [(Point(part.module, before=True), _touch(visit_columns))]
        return [(self._input_of(part.block), _touch(note_shape)), (Point(part.module), _touch(visit_output))]

    @contextmanager
    def _skipping(self, count: int) -> Iterator[None]:
        def hand_on(block: nn.Module, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
            sample = self._calls[block].output
            return hidden_states if isinstance(sample, Tensor) else (hidden_states, *[None] * (len(sample) - 1))

        with standing_in({block: partial(hand_on, block) for block in self.stack[:count]}):
            yield

    def run(
        self, inputs: Mapping[str, Any], visit: Visit, first: int, last: int, parts: Mapping[str, Part] | None = None
    ) -> Tensor:
        """Visits layers `first` to `last`, and any `parts` of the blocks between them, and computes nothing else.

        If `first` > 0, `visit` must supply that layer's states. Returns the states (batch, tokens, d) of layer `last`.
        """
        layers = range(first, last + 1)
        visited = []
        last_states = torch.empty(0)

        def visit_then_stop(site: int | str, states: Tensor) -> Tensor:
            nonlocal last_states
            if not isinstance(site, str):
                visited.append(site)
            states = visit(site, states)
            if site == last:
                last_states = states
                raise Reached
            return states

        with self.inference(), self._skipping(first), self.visiting(visit_then_stop, layers, parts), suppress(Reached):
            self.model(**inputs)
        if visited != list(layers):
            raise InputError(
                f"{type(self.base).__name__} now runs other blocks than when it was loaded. If you changed them, pass "
                "it to load_model again. A model that chooses its blocks by the input cannot be read."
            )
        return last_states

    def own_logits(self, tokens: Tensor) -> Tensor:
        """What the model itself gives for `tokens` (batch, n): (batch, n, vocabulary)."""
        with self.inference():
            return self.model(**plain_inputs(tokens.to(self.device))).logits[:, -tokens.shape[1] :]

    def logits(self, states: Tensor, skip_blocks: bool) -> Tensor:
        """Last-layer states (n, d) to logits (n, vocabulary), with whatever norm, scale and cap the model applies."""
        last = range(len(self), len(self) + 1)
        with (
            self._skipping(len(self) if skip_blocks else 0),
            self.visiting(lambda _, old: states[:, None].to(old), last),
        ):
            return self.own_logits(torch.zeros(len(states), 1, dtype=torch.long))[:, 0]


def _touch(visit: Callable[[Tensor], Tensor]) -> Touch:
    return lambda states, _: visit(states)


def plain_inputs(tokens: Tensor) -> dict[str, Any]:
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
