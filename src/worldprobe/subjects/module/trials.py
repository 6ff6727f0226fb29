"""Passes on inputs that differ in one known way. What changes, and what does not, shows a tensor's axes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from worldprobe.errors import InputError
from worldprobe.machine.devices import is_out_of_memory
from worldprobe.subjects.hooks import hooked
from worldprobe.subjects.module.graph import Source, is_dense

Recording = Mapping[Source, list[Tensor]]
"""The tensors of one pass, call by call."""


def record(network: nn.Module, sources: Iterable[Source], call: Callable[[], Any]) -> Recording:
    pieces: dict[Source, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))

    def keep(source: Source, tensor: Tensor, number: int) -> Tensor:
        if is_dense(tensor):
            pieces[source][number].append(tensor.detach().clone())
        return tensor

    with hooked([(source.point(network), partial(keep, source)) for source in set(sources)], reads_only=True):
        call()
    # A fused operation that is unrolled gives one call's steps in pieces.
    return {
        source: [parts[0] if len(parts) == 1 else torch.cat(parts, dim=1) for parts in calls.values()]
        for source, calls in pieces.items()
    }


def if_it_runs(attempt: Callable[[], Any]) -> Any:
    """Returns what the `attempt` gives, or None if the network refuses those inputs, which is a measurement too."""
    try:
        return attempt()
    except Exception as error:  # The user's code can fail in any way.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        return None


def with_other_values(tensor: Tensor, chosen: Tensor, among: Tensor | None = None) -> Tensor:
    """Where the mask `chosen` is True, each entry gives way to a distant one of those `among` the tensor's own.

    So an index stays within its range, and a flag stays a flag.
    """
    given = tensor.cpu()  # Not every GPU has float64.
    values = (given if among is None else given[among.cpu().expand_as(given)]).unique()
    if len(values) == 1:  # Then 0 or 1 is the likeliest to be allowed.
        values = torch.cat([values, (values == 0).to(values)]).unique()
    ranks = torch.searchsorted(values.double(), given.double().contiguous())
    return values[(ranks + len(values) // 2) % len(values)].where(chosen.cpu(), given).to(tensor.device)


def along(tensor: Tensor, axes: tuple[int, ...], mask: Tensor) -> Tensor:
    """Reshapes a `mask` that has those `axes` of the tensor, so that it broadcasts to the tensor."""
    mask = mask[(..., *[None] * (tensor.ndim - len(axes)))]
    return mask.movedim(tuple(range(len(axes))), axes).to(tensor.device)


def difference(one: Tensor, other: Tensor) -> Tensor:
    """The size of the change in each entry, and 0 where rounding could explain it."""
    # In half precision a real change may be as small as the rounding, so none is passed over.
    rounding = 100 * torch.finfo(one.dtype).eps if one.is_floating_point() and one.itemsize > 2 else 0
    one, other = (values.float().nan_to_num(0, 0, 0) for values in (one, other))
    change = (one - other).abs()
    return change.where(change > rounding * one.abs().clamp_min(one.abs().median()), 0) if one.numel() else change


def is_confined(change: Tensor, allowed: Tensor) -> bool:
    """Whether all but a trace of the `change` lies where the mask `allowed` is True."""
    return bool(change.where(~allowed.to(change.device), 0).norm() <= 1e-3 * change.norm())


@dataclass(frozen=True)
class StepTrials:
    """Passes in which the inputs of one stream of steps were changed. Each is None where the network refused it."""

    name: str
    real: Tensor  # (examples, steps), False at padding.
    later: Recording | None = None  # With other values from the `middle` step on.
    earlier: Recording | None = None  # With other values before it.
    shorter: Recording | None = None  # Without the last step.
    is_declared: bool = False  # Whether the user's truth or mask has these steps.
    may_be_rows: bool = False  # Whether the inputs could as well be pictures, with their rows along this axis.

    @property
    def lengths(self) -> set[int]:
        """A network may cut off the padding that all of a batch have."""
        return {self.real.shape[1], self._last + 1}

    @property
    def _last(self) -> int:
        return int(self.real.any(dim=0).nonzero().max())

    @property
    def middle(self) -> int:
        return int(self.real[self.real.sum(dim=1).argmax()].nonzero().float().mean().ceil())


@dataclass(frozen=True)
class TrialPasses:
    """A `base` pass of `count` examples, and one in which the example numbered `changed` is an `other`."""

    count: int
    base: Recording
    other: Recording
    changed: int
    streams: list[StepTrials] = field(default_factory=list)
    orders: Sequence[Source] = ()  # The operations that give an order of the examples.
    larger: Recording | None = None  # Of a batch of `larger_count` examples.
    larger_count: int = 0
    larger_rows: Tensor | None = None  # Where the base's examples are in it. None if noise makes them differ there.
