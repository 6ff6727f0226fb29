"""Telling one tensor operation of a network from another, by where its code stands."""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from itertools import starmap, zip_longest
from operator import eq
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

_TORCH = str(Path(torch.__file__).parent)
_TORCH_MODULES = str(Path(nn.modules.__file__).parent)
_OURS = str(Path(__file__).parent)
_MODULE_CALL = nn.Module._call_impl.__code__


class Operation(NamedTuple):
    """A tensor `function`, and the `lines` that lead to it from the start of the module's call that it is in.

    A helper that is called from two places thus gives two operations, and a loop gives one that runs many times.
    """

    function: str
    lines: tuple[tuple[str, Any], ...]


def function_name(function: Callable[..., Any]) -> str:
    """A property, such as `Tensor.T`, comes as its getter."""
    name = getattr(function, "__name__", "")
    return getattr(getattr(function, "__self__", None), "__name__", name) if name == "__get__" else name


@cache
def _is_plumbing(code: CodeType) -> bool:
    file = code.co_filename
    if file.startswith(_TORCH_MODULES):
        return file == _MODULE_CALL.co_filename
    return file.startswith((_TORCH, _OURS))


@cache
def _source_positions(code: CodeType) -> list[Any]:
    """Python moves a call to another instruction as it warms up, but not to other columns of the source."""
    return list(code.co_positions())


def calling_frames(module: nn.Module | None = None) -> Iterator[FrameType]:
    """Yields the frames of the network's own code, from the innermost out to the call of any `module` given."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if module is not None and frame.f_code is _MODULE_CALL and frame.f_locals["self"] is module:
            return
        if not _is_plumbing(frame.f_code):
            yield frame
        frame = frame.f_back


def owner_of(frame: FrameType) -> Any:
    """Returns the frame's first argument, which in a method is `self`."""
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _running_lines(module: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((one.f_code.co_name, _source_positions(one.f_code)[one.f_lasti // 2]) for one in calling_frames(module))


def running_operation(function: str, module: nn.Module) -> Operation:
    """Names the `function` that a `TorchFunctionMode` is handling, inside a call of the `module`."""
    return Operation(function, tuple(_running_lines(module)))


def is_running(operation: Operation, module: nn.Module) -> bool:
    """Outside a call of the `module`, the lines go on to the program's start, and so are never the operation's."""
    return all(starmap(eq, zip_longest(operation.lines, _running_lines(module))))
