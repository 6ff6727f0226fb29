"""Finding a model's blocks by structure, and running a range of them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

from worldprobe.errors import InputError

Visit = Callable[[int, Tensor], Tensor]
"""Sees a layer's number and its states (batch, tokens, d), and returns the states to go on with."""

own_pass: ContextVar[bool] = ContextVar("own_pass", default=False)
"""True while worldprobe runs the model, as opposed to a user calling it directly."""


class _Reached(Exception):
    """Ends a forward pass at the deepest layer wanted."""


class Blocks:
    """The text blocks of a model. Layer k is the output of the k-th, and layer 0 is the input of the first."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._outputs: dict[nn.Module, Any] = {}
        stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)]
        tokens = torch.arange(3, device=self.device)[None]
        # Only the text blocks run on text alone, which tells them from a vision tower of any depth.
        with ExitStack() as hooks, self._inference():
            for block in {block for stack in stacks for block in stack}:
                hooks.enter_context(block.register_forward_hook(self._note_output))
            model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        residual = [stack for stack in stacks if all(self._yields_states(block) for block in stack)]
        if not residual:
            raise InputError(
                f"{type(model).__name__} has no list of blocks that pass on one state for each token, "
                "so it has no layers to read. Choose another model."
            )
        self.stack = max(residual, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))
        self.width = int(_states_of(self._outputs[self.stack[0]]).shape[-1])

    def _note_output(self, block: nn.Module, _: Any, output: Any) -> None:
        self._outputs[block] = output

    def _yields_states(self, block: nn.Module) -> bool:
        states = _states_of(self._outputs.get(block))
        return isinstance(states, Tensor) and states.ndim == 3 and states.shape[:2] == (1, 3)

    def __len__(self) -> int:
        return len(self.stack)

    @property
    def device(self) -> torch.device:
        embeddings = self.model.get_input_embeddings()
        offloaded = has_offloaded_params(embeddings)
        return torch.device(embeddings._hf_hook.execution_device) if offloaded else embeddings.weight.device

    @contextmanager
    def _inference(self) -> Iterator[None]:
        training = [module for module in self.model.modules() if module.training]
        token = own_pass.set(True)
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            own_pass.reset(token)
            for module in training:
                module.training = True

    @contextmanager
    def visiting(self, visit: Visit, layers: range) -> Iterator[None]:
        def before_first(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            if args:
                return (visit(0, args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": visit(0, kwargs["hidden_states"])}

        def after(layer: int, _: nn.Module, __: Any, output: Any) -> Any:
            return _with_states(output, visit(layer, _states_of(output)))

        with ExitStack() as hooks:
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

        def visit_then_stop(layer: int, states: Tensor) -> Tensor:
            states = visit(layer, states)
            if layer == last:
                raise _Reached
            return states

        layers = range(first, last + 1)
        with self._inference(), self._skipping(first), self.visiting(visit_then_stop, layers), suppress(_Reached):
            self.model(**inputs)

    def logits(self, states: Tensor, skip_blocks: bool) -> Tensor:
        """Last-layer states (n, d) to logits (n, vocabulary), with whatever norm, scale and cap the model applies."""
        tokens = torch.zeros(len(states), 1, dtype=torch.long, device=self.device)
        last = range(len(self), len(self) + 1)
        with (
            self._inference(),
            self._skipping(len(self) if skip_blocks else 0),
            self.visiting(lambda _, old: states[:, None].to(old), last),
        ):
            return self.model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits[:, 0]


def _states_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def _with_states(output: Any, states: Tensor) -> Any:
    return (states, *output[1:]) if isinstance(output, tuple | list) else states
