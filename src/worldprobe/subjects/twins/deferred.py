"""Building a network without drawing its large weights, which can then be drawn on any device, and as often as needed.

    with DeferredDraws(seed) as deferred:
        network = build()
    draws = deferred.of_parameters(network)    # by name; draws[name].on(device) gives the weight

A constructor fills most weights twice, and some that it then drops. Only the last draw of each is ever made here.
Until then the weight's memory is untouched, so the system has not yet given it any.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from worldprobe.analysis.seeds import derive_seed
from worldprobe.core.layouts import tensors_in

_FEWEST_ENTRIES = 2**18
_aten = torch.ops.aten
_DISTRIBUTIONS = {_aten.normal_.default: "normal_", _aten.uniform_.default: "uniform_"}


class _Filled(NamedTuple):
    """A view of a weight that is set to one `value`, as the row of an embedding's padding token is."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    value: float


@dataclass(frozen=True)
class Draw:
    """`distribution` names a method of a tensor, and `parameters` are its arguments."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    distribution: str
    parameters: tuple[float, ...]
    seed: int
    filled: tuple[_Filled, ...] = ()

    def on(self, device: torch.device) -> Tensor:
        """Draws the weight. The numbers are the same each time, but differ on another kind of device."""
        return self.into(torch.empty(self.shape, dtype=self.dtype, device=device))

    def into(self, weight: Tensor) -> Tensor:
        generator = torch.Generator(weight.device).manual_seed(self.seed)
        getattr(weight, self.distribution)(*self.parameters, generator=generator)
        for shape, stride, offset, value in self.filled:
            weight.as_strided(shape, stride, offset).fill_(value)
        return weight


class DeferredDraws(TorchDispatchMode):
    """Puts off each large draw. Any other use of a waiting weight draws it first, so every initialiser works."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._count = 0
        self._waiting: dict[int, tuple[Tensor, Draw]] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if operation in _DISTRIBUTIONS and _is_large_and_whole(arguments[0]) and not options.get("generator"):
            weight, *parameters = arguments
            self._count += 1
            seed = derive_seed(self._seed, "weight", self._count)
            draw = Draw(tuple(weight.shape), weight.dtype, _DISTRIBUTIONS[operation], tuple(parameters), seed)
            self._waiting[_address(weight)] = weight, draw
            return weight
        if operation in (_aten.fill_.Scalar, _aten.zero_.default) and _address(arguments[0]) in self._waiting:
            part, value = arguments if len(arguments) > 1 else (arguments[0], 0)
            weight, draw = self._waiting[_address(part)]
            filled = _Filled(tuple(part.shape), part.stride(), part.storage_offset(), value)
            self._waiting[_address(part)] = weight, replace(draw, filled=(*draw.filled, filled))
            return part
        if not operation.is_view:
            self._draw_now([arguments, options])
        return operation(*arguments, **options)

    def _draw_now(self, held: Any) -> None:
        for tensor in tensors_in(held).values():
            if waiting := self._waiting.pop(_address(tensor), None):
                weight, draw = waiting
                draw.into(weight.detach())

    def of_parameters(self, network: nn.Module) -> dict[str, Draw]:
        """Returns the waiting draws, a tied one under each of its names. All other tensors then have their values."""
        parameters = dict(network.named_parameters(remove_duplicate=False))
        attributes = [value for one in network.modules() for value in vars(one).values() if isinstance(value, Tensor)]
        self._draw_now([attributes, list(network.buffers())])
        self._draw_now([weight for weight in parameters.values() if not self._waits_as_it_is(weight)])
        draws = {name: self._waiting[_address(one)][1] for name, one in parameters.items() if self._waits_as_it_is(one)}
        # An undrawn weight must be freed as soon as it is replaced, since it may lie in memory that is in use.
        self._waiting.clear()
        return draws

    def _waits_as_it_is(self, weight: Tensor) -> bool:
        waiting = self._waiting.get(_address(weight))
        return waiting is not None and _is_large_and_whole(weight) and waiting[1].shape == weight.shape


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _is_large_and_whole(tensor: Tensor) -> bool:
    is_large = tensor.is_cpu and tensor.numel() >= _FEWEST_ENTRIES
    return is_large and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
