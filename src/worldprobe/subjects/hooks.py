"""The one layer of hooks. It reads or changes a tensor wherever a network computes it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from worldprobe.core.layouts import Place, map_tensors, tensors_in
from worldprobe.machine.default_device import ours_on_the_cpu
from worldprobe.subjects.operations import Operation, function_name, is_running
from worldprobe.subjects.passes import setting, uncompiled
from worldprobe.subjects.recurrent import TOP, FusedCall

Touch = Callable[[Tensor, int], Tensor]
"""Sees a tensor and how many calls came before this one at its point. Returns the tensor to go on with."""


@dataclass(frozen=True)
class Point:
    """A tensor's `place` in the output of a `module`. With no place it is the first tensor there.

    With `before` it is in the module's `(args, kwargs)`, and with an `operation` in the result of that, inside the
    module's own code. A `state` is one of a fused recurrent operation, and is seen as (examples, steps, d).
    It may be known that a touch changes it only in some `changed_steps`.
    """

    module: nn.Module
    place: Place | None = None
    before: bool = False
    operation: Operation | None = None
    state: str | None = None
    changed_steps: range | None = None


@dataclass(eq=False)
class _Hook:
    point: Point
    touch: Touch
    reads_only: bool
    calls: int = 0

    def is_due(self, function: str) -> bool:
        operation = self.point.operation
        return operation is not None and operation.function == function and is_running(operation, self.point.module)

    def touched(self, value: Any, is_in_place: bool = False) -> Any:
        """Whoever calls something that works in place may ignore its result, so there the tensor itself changes."""
        call = self.calls
        self.calls += 1
        tensors = tensors_in(value)
        place = next(iter(tensors), None) if self.point.place is None else self.point.place
        if place not in tensors:
            return value
        given = tensors[place]
        if (changed := self._touched_as_real(given, call)) is given:
            return value
        changed = given.copy_(changed) if is_in_place else changed
        # A cell may return one tensor twice, as its output and as its state.
        return map_tensors(lambda at, one: changed if at == place or one is given else one, value)

    def _touched_as_real(self, tensor: Tensor, call: int) -> Tensor:
        """A complex tensor is seen with a last axis for its real and imaginary parts."""
        if not tensor.is_complex():
            return self.touch(tensor, call)
        parts = torch.view_as_real(tensor.resolve_conj())
        changed = self.touch(parts, call)
        return tensor if changed is parts else torch.view_as_complex(changed.contiguous())

    def before_module(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
        return self.touched((args, kwargs))

    def after_module(self, module: nn.Module, args: tuple, output: Any) -> Any:
        is_in_place = getattr(module, "inplace", False) and "Dropout" not in type(module).__name__
        return self.touched(output, is_in_place and not output.requires_grad)


# All blocks share these, since a fused operation can be unrolled only once.
_on_operations: ContextVar[tuple[_Hook, ...]] = ContextVar("on_operations", default=())
_is_watching: ContextVar[bool] = ContextVar("is_watching", default=False)


class _OperationMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = function_name(function)
        due = [hook for hook in _on_operations.get() if hook.is_due(name)]
        if due and due[0].point.state is not None:
            return _fused(due, function, args)
        result = function(*args, **(kwargs or {}))
        for hook in due:
            result = hook.touched(result, is_in_place=_works_in_place(name, args, kwargs or {}, result))
        return result


def _works_in_place(name: str, args: tuple, kwargs: dict[str, Any], result: Any) -> bool:
    is_declared = name.endswith("_") or kwargs.get("inplace", False)
    return result is kwargs.get("out") or (is_declared and bool(args) and result is args[0])


def _fused(hooks: Sequence[_Hook], function: Any, args: tuple) -> Any:
    call = FusedCall.of(function.__name__, args)

    def visit(state: str, states: Tensor) -> Tensor:
        for hook in hooks:
            states = hook.touch(states, hook.calls) if hook.point.state == state else states
        return states

    are_on_top = all(hook.point.state == TOP for hook in hooks)
    changed = [hook.point.changed_steps for hook in hooks if not hook.reads_only]
    if are_on_top and all(steps == range(0) for steps in changed):
        result = function(*args)  # Its own kernel is faster.
        visit(TOP, call.top_states(result, args[1]))
    elif are_on_top and None not in changed and call.can_resume():
        known = list(filter(None, changed))
        steps = range(min(one.start for one in known), max(one.stop for one in known))
        result = call.unrolled_within(steps, lambda inputs, start: function(inputs, start, *args[2:-1], True), visit)
    else:
        result = call.unrolled(visit)
    for hook in hooks:
        hook.calls += 1
    return result


@contextmanager
def hooked(touches: Iterable[tuple[Point, Touch]], *, first: bool = False, reads_only: bool = False) -> Iterator[None]:
    """Each touch sees the tensor at its point, after the hooks that are there already, or with `first` before them.

    Tensor operations are watched only if a point names one, since that slows each of them down.
    """
    hooks = [_Hook(point, touch, reads_only) for point, touch in touches]
    with ours_on_the_cpu(), ExitStack() as stack, uncompiled():
        for hook in (hook for hook in hooks if hook.point.operation is None):
            module = hook.point.module
            stack.enter_context(
                module.register_forward_pre_hook(hook.before_module, prepend=first, with_kwargs=True)
                if hook.point.before
                else module.register_forward_hook(hook.after_module, prepend=first)
            )
        if ours := tuple(hook for hook in hooks if hook.point.operation is not None):
            others = _on_operations.get()
            stack.enter_context(setting(_on_operations, ours + others if first else others + ours))
            if not _is_watching.get():
                stack.enter_context(setting(_is_watching, True))
                stack.enter_context(_OperationMode())
        yield


@contextmanager
def around_calls(
    modules: Iterable[nn.Module],
    begin: Callable[[nn.Module, tuple, dict[str, Any]], None],
    end: Callable[[nn.Module, Any], None],
) -> Iterator[None]:
    """Tells of the outermost calls among these `modules`. `end` gets the output, which is None if the call failed."""
    running: list[nn.Module] = []

    def enter(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        running.append(module)
        if len(running) == 1:
            begin(module, args, kwargs)

    def leave(module: nn.Module, _: tuple, output: Any) -> None:
        # A hook before ours may have failed, and then this call was never entered.
        if running and running[-1] is module:
            running.pop()
            if not running:
                end(module, output)

    with ours_on_the_cpu(), ExitStack() as stack, uncompiled():
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def whole_outputs(module: nn.Module, see: Callable[[Any], None]) -> AbstractContextManager[Any]:
    """Shows what the module returns, as it returns it, before the hooks that are there already."""
    return module.register_forward_hook(lambda _, __, output: see(output), prepend=True)


@contextmanager
def unhooked(network: nn.Module) -> Iterator[None]:
    """For passes of our own in the midst of a user's, which no hook of theirs or ours should see."""
    # PyTorch has no public way to set a module's hooks aside.
    held = [(module, name) for module in network.modules() for name in ("_forward_hooks", "_forward_pre_hooks")]
    with ExitStack() as stack, setting(_on_operations, ()):
        for module, name in held:
            stack.callback(partial(setattr, module, name, getattr(module, name)))
            setattr(module, name, type(getattr(module, name))())
        yield
