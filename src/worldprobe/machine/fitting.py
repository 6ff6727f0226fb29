"""Where probes and erasers are fitted: on the network's device, whichever device holds their data.

    with fitting_on(subject.device):        # The run loop says where, once.
        probe = fit_ridge(states, truth)    # The caller gives CPU tensors, and gets CPU tensors.

A function that fits is marked `@fitted_on_device`, and takes its data through `in_float32` or `in_float64`. Apple's
GPU has no float64, so there the second gives a CPU tensor. Tensors of the two precisions must therefore never meet in
one operation. Masks and row numbers stay on the CPU, where looking at them does not make a GPU wait.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from worldprobe.machine.default_device import cpu_by_default
from worldprobe.machine.devices import is_out_of_memory

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CPU = torch.device("cpu")


class _Devices(NamedTuple):
    float32: torch.device
    float64: torch.device


_chosen: ContextVar[_Devices | None] = ContextVar("fitting devices", default=None)


def float64_device(device: torch.device) -> torch.device:
    """The `device` itself, or the CPU if it has no float64."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return _CPU
    return device


@contextmanager
def fitting_on(device: torch.device | str) -> Iterator[None]:
    device = torch.device(device)
    token = _chosen.set(_Devices(device, float64_device(device)))
    try:
        yield
    finally:
        _chosen.reset(token)


def fitting_device() -> torch.device:
    devices = _chosen.get()
    return devices.float32 if devices else _CPU


def in_float32(tensor: Tensor) -> Tensor:
    """The `tensor` in float32, on the device that fits. It may be the same tensor."""
    devices = _chosen.get()
    return tensor.float().to(devices.float32 if devices else tensor.device)


def in_float64(tensor: Tensor, copy: bool = False) -> Tensor:
    """The `tensor` in float64, on the device that fits or else the CPU. Without `copy` it may be the same tensor."""
    devices = _chosen.get()
    placed = tensor.to(devices.float64 if devices else float64_device(tensor.device))
    return placed.to(torch.float64, copy=copy and placed is tensor)


def in_own_precision(tensor: Tensor) -> Tensor:
    return in_float64(tensor) if tensor.dtype == torch.float64 else in_float32(tensor)


def fitted_on_device(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs a `function` on the device that fits, and brings its result back to the device of its first tensor.

    If that tensor is on an accelerator, the function computes there.

    A fit that does not find room beside the network is made on the CPU, so the function must change no argument.
    """

    @wraps(function)
    def placed(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        home = next((one.device for one in (*arguments, *options.values()) if isinstance(one, Tensor)), _CPU)
        device = fitting_device() if home == _CPU else home
        if device == _CPU:
            return function(*arguments, **options)
        try:
            with fitting_on(device), torch.autocast(device.type, enabled=False):
                return moved(function(*arguments, **options), home)
        except RuntimeError as error:
            if home != _CPU or not is_out_of_memory(error):
                raise
        logging.getLogger("worldprobe").info("A probe has no room on %s, so it is fitted on the CPU.", device)
        with fitting_on(_CPU):
            return function(*arguments, **options)

    return cpu_by_default(placed)


@fitted_on_device
def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows` (m, d) @ `matrix` (d, r), in the precision of the rows. It repays the copying if r is more than a few."""
    return in_own_precision(rows) @ in_own_precision(matrix.to(rows.dtype))


def moved(value: Any, device: torch.device) -> Any:
    """Returns the `value` with each tensor on `device`, also within dataclasses, tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return value.to(float64_device(device) if value.dtype == torch.float64 else device)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: moved(getattr(value, field.name), device) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **parts)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(moved(part, device) for part in value)
    return {name: moved(part, device) for name, part in value.items()} if isinstance(value, dict) else value
