"""Working after `torch.set_default_device`. The user's code keeps that default, and ours keeps the CPU.

Row numbers, masks, truth and scores lie on the CPU throughout this package, which makes them with no `device`.
"""

import inspect
import sys
from collections.abc import Callable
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


def cpu_by_default(public: Public) -> Public:
    """For a public function, or all methods of a public class. It does nothing while the default device is the CPU."""
    if isinstance(public, type):
        for name, member in list(vars(public).items()):
            if inspect.isfunction(member):
                setattr(public, name, cpu_by_default(member))
            elif isinstance(member, cached_property):
                member.func = cpu_by_default(member.func)
            elif isinstance(member, property) and member.fget:
                setattr(public, name, member.getter(cpu_by_default(member.fget)))
        return public

    @wraps(public)
    def guarded(*arguments: Any, **options: Any) -> Any:
        modes = torch.overrides._get_current_function_mode_stack()
        if not modes or any(type(mode) is _OursOnTheCpu for mode in modes) or torch.get_default_device().type == "cpu":
            return public(*arguments, **options)
        with _OursOnTheCpu():
            return public(*arguments, **options)

    return guarded  # type: ignore[return-value]
