"""What is asked of a model: tokens, the positions to read, and edits to make on the way."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from worldprobe.analysis.changes import Change, RowChange, RowChanges
from worldprobe.core.sites import changed_rows
from worldprobe.errors import InputError
from worldprobe.store.activations import SiteName


class NotFinite(InputError):
    """A layer holds inf or NaN."""


class Edit(NamedTuple):
    layer: SiteName  # Or the name of a block's part.
    positions: range
    change: Change


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    edits: tuple[Edit, ...] = ()

    @property
    def unedited_start(self) -> tuple[int, ...]:
        """The tokens before the first edit."""
        return self.tokens[: min([len(self.tokens), *(edit.positions.start for edit in self.edits)])]


class Request(NamedTuple):
    """Each of `reads` yields one row: the mean state over those positions, after the `edits`."""

    tokens: tuple[int, ...]
    reads: tuple[range, ...]
    edits: tuple[Edit, ...] = ()


class Runner(Protocol):
    """Computes requests, as a prefix tree or as plain batches."""

    def read(self, requests: Sequence[Request], sites: Sequence[SiteName] | None = None) -> dict[SiteName, Tensor]:
        """Returns float32 (reads, d) on the CPU, in the requests' order, for each of its sites or only these."""

    def keep_only(self, request: Request | None) -> None:
        """Free whatever was remembered, except the work for `request`."""

    def logits(self, states: Tensor) -> Tensor:
        """Maps last-layer states (n, d) to logits (n, vocabulary)."""


TokenEdits = tuple[tuple[SiteName, Change], ...]
"""What is done to one token, in order."""


def edits_at(edits: Iterable[Edit], position: int) -> TokenEdits:
    return tuple((edit.layer, edit.change) for edit in edits if position in edit.positions)


class BatchEdits:
    """The edits of each token in a batch, gathered so that a change is made to all of its tokens at once."""

    def __init__(self, tokens: Iterable[TokenEdits]) -> None:
        # Keyed by its place among a token's edits too, so that edits apply in order and a repeated one counts twice.
        self._tokens: dict[SiteName, dict[tuple[int, Change | RowChanges], list[tuple[int, int]]]] = {}
        for token, edits in enumerate(tokens):
            for order, (site, change) in enumerate(edits):
                shared, row = change if isinstance(change, RowChange) else (change, 0)
                self._tokens.setdefault(site, {}).setdefault((order, shared), []).append((token, row))

    def apply(self, site: SiteName, states: Tensor) -> Tensor:
        """`states` (batch, tokens, d) hold the tokens in order. They are copied if any changes."""
        if site not in self._tokens:
            return states
        flat = states.flatten(0, 1).clone()
        for (_, change), places in sorted(self._tokens[site].items(), key=lambda entry: entry[0][0]):
            tokens, rows = torch.tensor(places).T
            index = tokens.to(flat.device)
            flat[index] = changed_rows(change, flat[index].float(), rows).to(flat)
        return flat.view(states.shape)


def mean_rows(states: Tensor, groups: Sequence[Sequence[int]], layer: SiteName) -> Tensor:
    """The mean of `states` (n, d) over each group of rows, as float32 (groups, d) on the CPU."""
    index = torch.tensor([row for group in groups for row in group], dtype=torch.long, device=states.device)
    means = states[index].float()
    if len(index) > len(groups):
        means = means if means.is_cuda else means.cpu()  # Only those two have this reduction.
        lengths = torch.tensor([len(group) for group in groups], device=means.device)
        means = torch.segment_reduce(means, "mean", lengths=lengths)
    require_finite(means, layer, states.dtype)
    return means.cpu()


def require_finite(states: Tensor, layer: SiteName, dtype: torch.dtype) -> None:
    if not states.isfinite().all():
        raise NotFinite(
            f"Layer {layer} holds inf or NaN in {str(dtype).removeprefix('torch.')}. "
            "Load the model in float32, lower any steering strength, and check its weights."
        )


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
