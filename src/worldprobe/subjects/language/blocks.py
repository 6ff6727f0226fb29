"""Running a range of a model's blocks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

from worldprobe.errors import InputError
from worldprobe.machine.devices import is_out_of_memory
from worldprobe.subjects.language.structure import cache_slot, find_blocks, states_of
from worldprobe.subjects.language.wrappers import base_model, without_replicas
from worldprobe.subjects.passes import own_pass, uncompiled

Visit = Callable[[int, Tensor], Tensor]
"""Sees a layer's number and its states (batch, tokens, d), and returns the states to go on with."""

_SAMPLE_TOKENS = 3


class _Reached(Exception):
    """Ends a forward pass at the deepest layer wanted."""


class Blocks:
    """The text blocks of a model. Layer k is the output of the k-th, and layer 0 is the input of the first."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.base = without_replicas(model), base_model(model)
        self._outputs = find_blocks(self.base, self._run_sample, _SAMPLE_TOKENS)
        self.stack = list(self._outputs)
        self.cache_slots = [cache_slot(block, place) for place, block in enumerate(self.stack)]
        _, positions, self.width = states_of(self._outputs[self.stack[0]]).shape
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
    def inference(self) -> Iterator[None]:
        training = [module for module in self.model.modules() if module.training]
        token = own_pass.set(True)
        try:
            for module in training:
                module.training = False
            with torch.no_grad(), uncompiled():
                yield
        finally:
            own_pass.reset(token)
            for module in training:
                module.training = True

    @contextmanager
    def visiting(self, visit: Visit, layers: range) -> Iterator[None]:
        def visit_text(layer: int, states: Tensor) -> Tensor:
            # With a key-value cache, the steps after the first have no prepended states.
            if not 0 < self._prepended < states.shape[1]:
                return visit(layer, states)
            return torch.cat([states[:, : self._prepended], visit(layer, states[:, self._prepended :])], dim=1)

        def before_first(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            if args:
                return (visit_text(0, args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": visit_text(0, kwargs["hidden_states"])}

        def after(layer: int, _: nn.Module, __: Any, output: Any) -> Any:
            return _with_states(output, visit_text(layer, states_of(output)))

        with ExitStack() as hooks, uncompiled():
            for layer in layers:
                hooks.enter_context(
                    self.stack[layer - 1].register_forward_hook(partial(after, layer))
                    if layer
                    else self.stack[0].register_forward_pre_hook(before_first, with_kwargs=True)
                )
            yield

    @contextmanager
    def _skipping(self, count: int) -> Iterator[None]:
        def hand_on(block: nn.Module, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
            sample = self._outputs[block]
            return hidden_states if isinstance(sample, Tensor) else (hidden_states, *[None] * (len(sample) - 1))

        # A sharded model already has a `forward` of its own on each block, which must come back.
        own = {block: block.__dict__.get("forward") for block in self.stack[:count]}
        try:
            for block in own:
                block.__dict__["forward"] = partial(hand_on, block)
            yield
        finally:
            for block, forward in own.items():
                del block.__dict__["forward"]
                if forward is not None:
                    block.__dict__["forward"] = forward

    def run(self, inputs: Mapping[str, Any], visit: Visit, first: int, last: int) -> None:
        """Visit layers `first` to `last` and compute nothing else. If `first` > 0, `visit` must supply its states."""
        layers, visited = range(first, last + 1), []

        def visit_then_stop(layer: int, states: Tensor) -> Tensor:
            visited.append(layer)
            states = visit(layer, states)
            if layer == last:
                raise _Reached
            return states

        with self.inference(), self._skipping(first), self.visiting(visit_then_stop, layers), suppress(_Reached):
            self.model(**inputs)
        if visited != list(layers):
            raise InputError(
                f"{type(self.base).__name__} now runs other blocks than when it was loaded. If you changed them, pass "
                "it to load_model again. A model that chooses its blocks by the input cannot be read."
            )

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


def plain_inputs(tokens: Tensor) -> dict[str, Any]:
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}


def _with_states(output: Any, states: Tensor) -> Any:
    return (states, *output[1:]) if isinstance(output, tuple | list) else states
