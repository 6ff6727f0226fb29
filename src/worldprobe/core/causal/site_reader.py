"""The states in the rows of a target's own part, from the store or from passes that serve several sites at once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.context import Condition, observations_of
from worldprobe.core.subject import EditMissed, states_or_miss
from worldprobe.store.activations import SiteName

_NUMBERS_READ_AHEAD = 2**26

Block = tuple[Tensor, Tensor]
"""Row numbers (b,), and their states (b, d) on the network's device."""


class SiteReader:
    """Reads `sites` that will be asked for in this order, each in the same rows.

    A pass keeps as many later ones as fit.
    """

    def __init__(self, model: Condition, part: OwnPart, sites: Sequence[SiteName]) -> None:
        self._model = model
        self._part = part
        self._stored = None
        if not part.by_step:
            self._stored = observations_of(model, part.name, part.position).activations
        # A carried state need not have been scanned.
        self._unstored = [site for site in sites if self._stored is None or site not in self._stored.sites]
        self._ahead: dict[tuple[bytes, SiteName], list[Block]] = {}

    def blocks(self, rows: Tensor, site: SiteName) -> Iterator[Block]:
        """Yields the states of some of the `rows` (m,) at a time. It may raise `EditMissed`."""
        if self._stored is not None and site in self._stored.sites:
            blocks = iter([(rows, self._stored.take(rows)[site])])
        else:
            blocks = iter(self._ahead.pop((rows.numpy().tobytes(), site), None) or self._read(rows, site))
        device = torch.device(self._model.subject.device)
        return ((some, states.to(device, torch.float32).nan_to_num(0, 0, 0)) for some, states in blocks)

    def _read(self, rows: Tensor, site: SiteName) -> Iterator[Block]:
        subject = self._model.subject
        data = self._part.data.take(rows)
        later = self._unstored[self._unstored.index(site) + 1 :]
        kept = defaultdict(list)
        for batch in subject.batches(data):
            try:
                found = states_or_miss(subject, data.take(batch), [site, *later])
            except EditMissed:  # The fault may be another site's.
                later = []
                found = states_or_miss(subject, data.take(batch), [site])
            sizes = accumulate(len(rows) * found[other].shape[1] for other in later)
            later = [other for other, size in zip(later, sizes, strict=True) if size <= _NUMBERS_READ_AHEAD]
            for other in later:
                kept[other].append((rows[batch], found[other]))
            yield rows[batch], found[site]
        self._ahead |= {(rows.numpy().tobytes(), other): kept[other] for other in later}
