"""The calls that a user makes inside a `with` block, each with hooks that are put on as it begins."""

import copy
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from worldprobe.core.layouts import Place, map_tensors, tensors_in
from worldprobe.subjects.borrowing import borrowed, plain_attention, repeatable
from worldprobe.subjects.hooks import around_calls, unhooked


class _CopyingTensors(TorchFunctionMode):
    """A deep copy refuses a tensor that has a gradient, as a cache may hold."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if function is Tensor.__deepcopy__ else function(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Call:
    """The outermost call of a `module`, which is the `network` or a part of it."""

    network: nn.Module
    module: nn.Module
    args: tuple
    kwargs: dict[str, Any]

    @cached_property
    def tensors(self) -> dict[Place, Tensor]:
        """The dense tensors among its arguments."""
        every = tensors_in((self.args, self.kwargs))
        return {at: one.detach() for at, one in every.items() if one.layout == torch.strided and not one.is_nested}

    @contextmanager
    def in_private(self) -> Iterator[None]:
        """Wraps trial passes, so that no hook sees them and they leave no mark."""
        has_gradients = torch.is_grad_enabled()
        with unhooked(self.network), borrowed(self.network), torch.set_grad_enabled(has_gradients):
            yield

    def arguments(self, changes: Mapping[Place, Tensor]) -> tuple[tuple, dict[str, Any]]:
        """Returns the arguments with other tensors at some places. All are copies, which a network may change."""
        kept = {id(part): part for part in self.network.modules()}
        with _CopyingTensors():
            copied = copy.deepcopy((self.args, self.kwargs), kept)

        def given(place: Place, tensor: Tensor) -> Tensor:
            return changes[place].clone() if place in changes else tensor

        return map_tensors(given, copied)

    def on(self, arguments: tuple[tuple, dict[str, Any]]) -> Any:
        with repeatable(self.network, 0):
            return self.module(*arguments[0], **arguments[1])

    def again(self, changes: Mapping[Place, Tensor] | None = None) -> Any:
        """Repeats the call with these `changes`. Use it `in_private`."""
        return self.on(self.arguments(changes or {}))


Follow = Callable[[Call], Generator[None, Any, None]]
"""A generator that yields once, while the call runs, and is then sent its output. It is closed if the call fails."""


@contextmanager
def following_calls(network: nn.Module, follow: Follow) -> Iterator[None]:
    """Hooks that `follow` adds must come `first`, so that they have run by the time that it hears of the output."""
    under_way: list[Generator[None, Any, None]] = []

    def begin(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        under_way.append(follow(Call(network, module, args, kwargs)))
        next(under_way[0], None)

    def end(_: nn.Module, output: Any) -> None:
        follower = under_way.pop()
        if output is not None or sys.exception() is None:
            with suppress(StopIteration):
                follower.send(output)
        follower.close()

    parts = [part for part in network.modules() if not isinstance(part, torch.jit.ScriptModule)]
    try:
        with plain_attention(), around_calls(parts, begin, end):
            yield
    finally:
        for follower in under_way:
            follower.close()
