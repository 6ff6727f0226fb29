"""All that a network holds, however it holds it, and a copy that shares none of that."""

import copy
import sysconfig
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from logging import Logger
from pathlib import Path
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[2]))
_PLAIN = (str, bytes, int, float, complex, type(None), type, np.generic)
# A copy shares these, since they hold no weights.
_SHARED = (ModuleType, Logger, type(threading.Lock()), type(threading.RLock()))
# A copy goes without these, since only training uses them.
_DROPPED = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
# A module's own methods list the first three, and its copy drops the last.
_NOT_ATTRIBUTES = ("_parameters", "_buffers", "_modules", "_compiled_call_impl")


class Holdings:
    """The `modules` and `tensors` of a network, by name. A NumPy array counts as a tensor that shares its memory.

    They include those that it only reaches through an attribute, a container, a hook or a closure.
    """

    def __init__(self, network: nn.Module) -> None:
        registered = chain(network.named_modules(), network.named_parameters(), network.named_buffers())
        self.objects = dict(_reached(list(registered)))
        # A function's globals are the world around the network, except for those that lead back into it.
        inside = {id(one) for one in self.objects.values() if isinstance(one, nn.Module | Tensor)}
        leading_back = [
            (f"{name}.{word}", value)
            for name, function in self.objects.items()
            for word, value in _named_globals(function).items()
            if any(id(one) in inside for _, one in _reached([(word, value)], through_globals=True))
        ]
        self.objects = dict(_reached([*self.objects.items(), *leading_back]))
        self.modules = {name: one for name, one in self.objects.items() if isinstance(one, nn.Module)}
        self.tensors = {name: one for name, one in self.objects.items() if isinstance(one, Tensor)}
        for name, one in self.objects.items():
            if isinstance(one, np.ndarray):
                # PyTorch has no tensor of text. It warns of a read-only array, but only a copy is ever written to.
                with suppress(TypeError, ValueError), warnings.catch_warnings(action="ignore"):
                    self.tensors[name] = torch.from_numpy(one)

    @property
    def memory(self) -> set[int]:
        return {memory_of(tensor) for tensor in self.tensors.values()}


def memory_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return (tensor.untyped_storage().data_ptr() if is_dense else 0) or id(tensor)


def independent_copy(network: nn.Module) -> nn.Module:
    """A deep copy whose functions refer to the copy. `copy.deepcopy` alone leaves them with the original."""
    objects = list(Holdings(network).objects.values())
    memo: dict[int, Any] = {}
    functions = []
    for one in objects:
        if isinstance(one, _SHARED):
            memo[id(one)] = one
        elif isinstance(one, _DROPPED):
            memo[id(one)] = None
        elif isinstance(one, Tensor) and not isinstance(one, nn.Parameter):
            if not one.is_leaf or one.layout != torch.strided:  # PyTorch refuses to copy most of these.
                memo[id(one)] = one.detach().clone()
        elif isinstance(one, FunctionType) and _holds_numbers(one):
            cells = tuple(CellType() for _ in one.__closure__ or ())
            memo[id(one)] = FunctionType(one.__code__, dict(one.__globals__), one.__name__, None, cells)
            functions.append(one)
    inside = set(map(id, objects))
    # The functions are filled in last, since they and the modules refer to each other.
    copied = copy.deepcopy(network, memo)
    for function in functions:
        _fill(memo[id(function)], function, inside, memo)
    return copied


def _fill(copied: FunctionType, function: FunctionType, inside: set[int], memo: dict[int, Any]) -> None:
    def own(value: Any) -> Any:
        if isinstance(value, MethodType):  # A deep copy of a method keeps its function.
            return MethodType(own(value.__func__), own(value.__self__))
        return copy.deepcopy(value, memo) if id(value) in inside and _holds_numbers(value) else value

    for cell, original in zip(copied.__closure__ or (), function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable was never set.
            cell.cell_contents = own(original.cell_contents)
    copied.__defaults__ = tuple(map(own, function.__defaults__ or ()))
    copied.__kwdefaults__ = {name: own(value) for name, value in (function.__kwdefaults__ or {}).items()}
    copied.__globals__.update({name: own(value) for name, value in _named_globals(function).items()})
    vars(copied).update({name: own(value) for name, value in vars(function).items()})


def _holds_numbers(value: Any) -> bool:
    reached = _reached([("", value)], through_globals=True)
    return any(isinstance(one, nn.Module | Tensor | np.ndarray) for _, one in reached)


def _reached(starts: list[tuple[str, Any]], through_globals: bool = False) -> Iterator[tuple[str, Any]]:
    """Yields each object that the `starts` lead to, once and under its shortest name."""
    waiting = deque(starts)
    seen: dict[int, Any] = {}  # It keeps each object alive, so that no other takes its id.
    while waiting:
        name, value = waiting.popleft()
        if isinstance(value, _PLAIN) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield name, value
        parts = chain(_parts(value), _named_globals(value).items() if through_globals else ())
        waiting.extend((f"{name}.{word}" if name else str(word), part) for word, part in parts)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, (Tensor, np.ndarray, *_SHARED, *_DROPPED)):
        return
    if isinstance(value, nn.Module):
        yield from chain(value.named_parameters(recurse=False), value.named_buffers(recurse=False))
        yield from value.named_children()
    elif isinstance(value, dict):
        # A hook's key is a number that differs from one network to the next.
        yield from ((key if isinstance(key, str) else place, part) for place, (key, part) in enumerate(value.items()))
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from enumerate(value)
    elif isinstance(value, partial):
        yield from {"func": value.func, "args": value.args, "keywords": value.keywords}.items()
    elif isinstance(value, MethodType | BuiltinMethodType):
        yield "self", value.__self__
        yield "function", getattr(value, "__func__", None)
        return
    elif isinstance(value, weakref.ref):
        yield "referent", value()
    elif isinstance(value, FunctionType):
        if "_dynamo" in Path(value.__code__.co_filename).parts:  # A compiled module's copy compiles itself again.
            return
        for word, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable was never set.
                yield word, cell.cell_contents
        yield from chain(enumerate(value.__defaults__ or ()), (value.__kwdefaults__ or {}).items())
    attributes = getattr(value, "__dict__", None)
    if isinstance(attributes, Mapping):
        yield from ((word, part) for word, part in attributes.items() if word not in _NOT_ATTRIBUTES)


def _named_globals(value: Any) -> dict[str, Any]:
    """Returns the global variables that the `value` names, if it is a function of the user's own."""
    if not isinstance(value, FunctionType) or value.__code__.co_filename.startswith(_LIBRARIES):
        return {}
    return {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
