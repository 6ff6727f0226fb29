"""Working after `torch.set_default_device`. The user's code keeps that default, and ours keeps the CPU.

Row numbers, masks, truth and scores lie on the CPU throughout this package, which makes them with no `device`.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, wraps
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

Public = TypeVar("Public", bound=Callable[..., Any])

# These make tensors on behalf of whoever calls them.
_LIBRARIES = ("torch", "transformers", "safetensors")


def _is_for_us(frame: FrameType | None) -> bool:
    while frame:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _LIBRARIES and frame.f_code.co_name != "__torch_function__":
            return package == "worldprobe"
        frame = frame.f_back
    return False


class _OursOnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function in _device_constructors() and options.get("device") is None and _is_for_us(sys._getframe()):
            # `as_tensor` leaves a tensor where it is.
            is_converted = bool(arguments) and isinstance(arguments[0], Tensor)
            options = options | {"device": arguments[0].device if is_converted else "cpu"}
        return function(*arguments, **options)


def ours_on_the_cpu() -> AbstractContextManager[Any]:
    """Returns a context in which our code makes its tensors on the CPU, even as a hook. A user's code is left alone."""
    modes = torch.overrides._get_current_function_mode_stack()
    if not modes or any(type(mode) is _OursOnTheCpu for mode in modes) or torch.get_default_device().type == "cpu":
        return nullcontext()
    return _OursOnTheCpu()


def cpu_by_default(public: Public) -> Public:
    """Runs a public function, or all methods of a public class, within `ours_on_the_cpu`."""
    if isinstance(public, type):
        for name, member in list(vars(public).items()):
            # These two may open and close modes of their own, which must not cross this one.
            if inspect.isfunction(member) and name not in ("__enter__", "__exit__"):
                setattr(public, name, cpu_by_default(member))
            elif isinstance(member, cached_property):
                member.func = cpu_by_default(member.func)
            elif isinstance(member, property) and member.fget:
                setattr(public, name, member.getter(cpu_by_default(member.fget)))
        return public

    @wraps(public)
    def guarded(*arguments: Any, **options: Any) -> Any:
        with ours_on_the_cpu():
            return public(*arguments, **options)

    return guarded  # type: ignore[return-value]
