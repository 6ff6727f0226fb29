"""Interchange interventions at a named position of a text."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from worldprobe.analysis.changes import ByRow, Replace
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.causal.span_parts import offsets_from_end, token_rows
from worldprobe.core.context import Condition, data_of, observations_of
from worldprobe.core.dataset import Dataset
from worldprobe.core.interchange import Interchange, SwapLosses
from worldprobe.core.sites import Intervention, Site
from worldprobe.core.subject import read_or_miss
from worldprobe.core.task_loss import TaskLoss
from worldprobe.store.activations import SiteName


class SpanInterchange(Interchange):
    """A subspace is swapped where the `position` is read. A site's whole state is swapped in every token of the span.

    Tokens are matched from the span's end. Where the donor's span is shorter, its first token fills the rest.
    """

    def __init__(self, model: Condition, target: str, loss: TaskLoss, part: OwnPart, position: str) -> None:
        super().__init__(model, target, loss, part)
        self.position = position
        self.scan = model.scan(target, step=position)
        self._examples = data_of(model, target)
        self.data = observations_of(model, target, position)

    @cached_property
    def _span(self) -> Tensor | None:
        """A mask (n, steps) of the span's tokens, or None unless some example has several there."""
        is_span = self.position in self._examples.scanned_spans
        span = self.subject.steps_at(self._examples, self.position) if is_span else None
        return None if span is None or span.sum(dim=1).max() == 1 else span

    @cached_property
    def _tokens(self) -> Dataset:
        real = self.subject.steps_at(self._examples, None)
        assert real is not None and self._span is not None
        return token_rows(self._examples, real, self._span, self._target)

    def whole_site_losses(self, split: str, site: SiteName) -> SwapLosses:
        if self._span is None or site not in self.subject.sites_of(self._tokens):
            return super().whole_site_losses(split, site)
        recipients, donors = self.pairs[split]
        example = self._tokens.inputs.example
        offset = offsets_from_end(self._span)[self._span]
        lengths = self._span.sum(dim=1)
        last_token = lengths.cumsum(0) - 1  # The row, among the tokens, at which each example's span ends.
        rows = torch.isin(example, recipients).nonzero()[:, 0]
        found = []
        order = []
        for batch in self.subject.batches(self._tokens.take(rows)):
            own = rows[batch]
            pair = torch.searchsorted(recipients, example[own])
            donor = donors[pair, 0]
            matching = last_token[donor] - offset[own].minimum(lengths[donor] - 1)
            sources, place = matching.unique(return_inverse=True)
            states = read_or_miss(self.subject, self._tokens.take(sources), [site])[site][place]
            outputs = self.subject.run(
                self._tokens.take(own), [Intervention(Site(site, "read"), ByRow(Replace, states))]
            )
            found.append(torch.stack(self.losses_of(outputs, split, pair.unique())))
            order.append(pair.unique())
        return SwapLosses(*torch.cat(found, dim=1)[:, torch.cat(order).argsort()])


def swaps_at_positions(
    model: Condition, target: str, loss: TaskLoss, part: OwnPart, first: int | str | None
) -> Iterator[tuple[str | None, Interchange]]:
    """Yields the swaps at each position, starting with `first`. A dataset without spans has one, which is None."""
    data = data_of(model, target)
    if not data.scanned_spans:
        yield None, Interchange(model, target, loss, part)
        return
    for position in sorted(data.positions, key=lambda name: name != first):
        yield position, SpanInterchange(model, target, loss, part, position)
