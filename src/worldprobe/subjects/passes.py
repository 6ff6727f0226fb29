"""Forward passes that hooks are to watch."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from worldprobe.machine.matmul import linear, prefers_onednn

own_pass: ContextVar[bool] = ContextVar("own_pass", default=False)
"""True while worldprobe runs a model, as opposed to a user calling it directly."""


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """The `variable` has this `value` inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def uncompiled() -> AbstractContextManager[None]:
    """Compiled code skips the hooks that were added after it was compiled, so it is set aside while they are on."""
    # Nothing is compiled unless the compiler has been imported, which takes seconds.
    return nullcontext() if "torch._dynamo" not in sys.modules else torch.compiler.set_stance("force_eager")


@contextmanager
def standing_in(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Each module computes its function in place of its `forward`. Its hooks still run."""
    # A sharded model already has a `forward` of its own on each block, which must come back.
    own = {module: module.__dict__.get("forward") for module in forwards}
    try:
        for module, stand_in in forwards.items():
            module.__dict__["forward"] = stand_in
        yield
    finally:
        for module, forward in own.items():
            del module.__dict__["forward"]
            if forward is not None:
                module.__dict__["forward"] = forward


def faster_linear_layers(model: nn.Module) -> AbstractContextManager[None]:
    """Gives a faster product to the linear layers of a Hugging Face model that nothing has wrapped or replaced."""
    from transformers.pytorch_utils import Conv1D  # Slow to import, and other networks do without it.

    def forward(layer: Any, inputs: Tensor) -> Tensor:
        return linear(inputs, layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias)

    modules = model.modules() if prefers_onednn() else ()
    plain = (one for one in modules if type(one) in (nn.Linear, Conv1D) and "forward" not in vars(one))
    return standing_in({layer: partial(forward, layer) for layer in plain})
