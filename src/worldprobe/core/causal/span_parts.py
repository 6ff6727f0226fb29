"""A target's own part at each position of a text that has spans, and in all of its tokens together.

Texts differ in length, and so do their spans. So tokens are matched by their place in a span or after one, and not by
their number. Each such group of tokens gets its own regression, and an edit needs no donor of the same length.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.dataset import Dataset
from worldprobe.core.steps import last_steps
from worldprobe.core.subject import Subject
from worldprobe.store.activations import SiteName

# A place that fewer training examples have would get a regression of noise, and so joins the nearest that has more.
_FEWEST_IN_A_GROUP = 20
_MOST_OFFSETS = 64


class TokenPart(OwnPart):
    """The `whole` part of examples, with a row for each token that has a label in `groups` (n, steps), and not -1."""

    def __init__(self, whole: OwnPart, real: Tensor, groups: Tensor, position: str | None, ends: Tensor) -> None:
        """`real` (n, steps) marks all tokens. A probe looks at the groups of those that `ends` (n, steps) marks."""
        chosen = groups >= 0
        tokens = token_rows(whole.data, real, chosen, whole.name)
        group = groups[chosen].unique(return_inverse=True)[1]
        super().__init__(tokens, whole.name, whole.truth, by_step=True, group=group, position=position)
        self._ends = group[ends[chosen]]

    @cached_property
    def probed_groups(self) -> list[int]:
        groups, counts = self._ends.unique(return_counts=True)
        return sorted({*groups[2 * counts >= len(self.example.unique())].tolist(), *super().probed_groups})


def token_rows(examples: Dataset, real: Tensor, chosen: Tensor, target: str) -> Dataset:
    """A row for each `chosen` (n, steps) token, among those that are `real` (n, steps)."""
    return examples.replace(split=examples.split, mask=real).by_step(chosen, [target])


def places_in_spans(subject: Subject, whole: OwnPart) -> list[tuple[OwnPart, SiteName]]:
    """Pairs each site with each part that may be edited there. A site that has no words keeps the `whole` part."""
    with_words = subject.sites_of(whole.data.at_position(whole.data.positions[-1]))
    parts = _parts_at_positions(subject, whole)
    others = [(whole, site) for site in subject.sites_of(whole.data) if site not in with_words]
    return [*others, *product(parts, with_words)]


def _parts_at_positions(subject: Subject, whole: OwnPart) -> list[OwnPart]:
    """Returns an own part for each of the dataset's positions, and one for all tokens together."""
    data = whole.data
    real = subject.steps_at(data, None)
    parts = list[OwnPart]()
    spans = []
    for position in data.positions:
        span = subject.steps_at(data, position) if position in data.scanned_spans else None
        spans += [] if span is None else [span]
        if real is None or span is None or span.sum(dim=1).max() == 1:
            parts.append(OwnPart(data.at_position(position), whole.name, whole.truth, position=position))
        else:
            groups = _pooled(offsets_from_end(span), span, data.train).where(span, -1)
            parts.append(TokenPart(whole, real, groups, position, _ends([span])))
    if real is not None:
        parts.append(TokenPart(whole, real, aligned_groups(real, spans, data.train), None, _ends([real, *spans])))
    return parts


def offsets_from_end(span: Tensor) -> Tensor:
    """How far each step lies before the last one of the `span` (n, steps), in that shape. Later steps are negative."""
    return last_steps(span)[:, None] - torch.arange(span.shape[1])


def _ends(spans: Sequence[Tensor]) -> Tensor:
    return torch.stack([offsets_from_end(span) == 0 for span in spans]).any(dim=0)


def _pooled(offsets: Tensor, among: Tensor, train: Tensor) -> Tensor:
    """The `offsets` (n, steps), up to the greatest that enough `train` (n,) examples have `among` (n, steps) theirs."""
    common = (offsets[among & train[:, None]].bincount() >= _FEWEST_IN_A_GROUP).nonzero()
    return offsets.clamp_max(min(int(common.max()) if len(common) else 0, _MOST_OFFSETS - 1))


def aligned_groups(real: Tensor, spans: Sequence[Tensor], train: Tensor) -> Tensor:
    """Labels (n, steps) that matching tokens share, with -1 at padding. `real` and the `spans` are masks (n, steps).

    A token in a span counts from the span's end. A text's last token is a group of its own. Any other counts from the
    end of the nearest span before it, or from the start of the text.
    """
    steps = torch.arange(real.shape[1]).expand_as(real)
    stretch = torch.zeros_like(steps)
    offset = steps
    for number, span in enumerate(spans, start=1):
        after = -offsets_from_end(span) - 1
        is_nearest = (after >= 0) & (after < offset)
        stretch = stretch.masked_fill(is_nearest, number)
        offset = after.where(is_nearest, offset)
    last = real & (offsets_from_end(real) == 0)
    # Where spans overlap, the narrower one has the token.
    for number, span in enumerate([last, *sorted(spans, key=lambda one: -int(one.sum()))], start=len(spans) + 1):
        stretch = stretch.masked_fill(span, number)
        offset = offsets_from_end(span).where(span, offset)
    groups = torch.full_like(stretch, -1)
    for number in stretch[real].unique().tolist():
        among = real & (stretch == number)
        groups[among] = number * _MOST_OFFSETS + _pooled(offset, among, train)[among]
    return groups
