"""What is asked of a model: tokens, the positions to read, and edits to make on the way."""

import sys
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change
from worldprobe.errors import InputError

ONWARD = sys.maxsize


class NotFinite(InputError):
    """A layer holds inf or NaN."""


class Edit(NamedTuple):
    layer: int
    positions: range
    change: Change


class Request(NamedTuple):
    """Each of `reads` yields one row: the mean state over those positions, after the `edits`."""

    tokens: tuple[int, ...]
    reads: tuple[range, ...]
    edits: tuple[Edit, ...] = ()


class Runner(Protocol):
    """Computes requests, as a prefix tree or as plain batches."""

    def read(self, requests: Sequence[Request]) -> dict[int, Tensor]:
        """For each layer, float32 (reads, d) on the CPU, in the order of the requests and their reads."""

    def keep_only(self, request: Request | None) -> None:
        """Free whatever was remembered, except the work for `request`."""

    def logits(self, states: Tensor) -> Tensor:
        """Last-layer states (n, d) to logits (n, vocabulary)."""


def changed(states: Tensor, rows: Sequence[int], change: Change) -> Tensor:
    """A copy of `states` (n, d) with `change` made to `rows`."""
    index = torch.tensor(rows, device=states.device)
    return states.index_copy(0, index, change(states[index].float()).to(states))


def mean_rows(states: Tensor, groups: Sequence[Sequence[int]], layer: int) -> Tensor:
    """The mean of `states` (n, d) over each group of rows, as float32 (groups, d) on the CPU."""
    index = torch.tensor([row for group in groups for row in group], dtype=torch.long, device=states.device)
    means = states[index].float()
    if len(index) > len(groups):
        means = means if means.is_cuda else means.cpu()  # Only those two have this reduction.
        lengths = torch.tensor([len(group) for group in groups], device=means.device)
        means = torch.segment_reduce(means, "mean", lengths=lengths)
    if not means.isfinite().all():
        raise NotFinite(
            f"Layer {layer} holds inf or NaN in {str(states.dtype).removeprefix('torch.')}. "
            "Load the model in float32, lower any steering strength, and check its weights."
        )
    return means.cpu()


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
