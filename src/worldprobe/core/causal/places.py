"""The places at which a target may be edited. They are found once, for erasing it and for swapping it."""

from functools import cached_property

from worldprobe.core.causal.holders import Holder
from worldprobe.core.causal.own_part import OwnPart
from worldprobe.core.causal.site_reader import SiteReader
from worldprobe.core.causal.span_parts import places_in_spans
from worldprobe.core.context import Context, targets_of
from worldprobe.core.standard.step_choice import corrupt_rows
from worldprobe.core.subject import EditMissed
from worldprobe.store.activations import SiteName

# Each target has all others as its rivals, so what is kept of them all grows with the square of their number.
_MOST_KEPT_NUMBERS = 2**25


class Places:
    """Where a target's own `part` may be edited.

    Once the `holders` are made, `miss` says why one of them could not be.
    """

    def __init__(self, context: Context, part: OwnPart) -> None:
        self._context = context
        self.part = part
        self.scanned = list(context.model.scan(part.name).sites)
        self.miss: str | None = None

    @classmethod
    def of(cls, context: Context, name: str) -> "Places":
        """Returns the places of a study's target, without its corrupt rows. They are kept if they are small enough."""
        kept: dict[str, Places] = context.once(dict, (Places, context.model))
        places = kept.get(name) or cls(context, OwnPart.of(context, name, corrupt_rows(context, name)))
        part = places.part
        steps = 1 if part.data.mask is None else part.data.mask.shape[1]
        if (part.rivals.numel() + part.own.numel()) * steps * len(targets_of(context)) <= _MOST_KEPT_NUMBERS:
            kept[name] = places
        return places

    def _candidates(self) -> list[tuple[OwnPart, SiteName]]:
        """The scanned sites and those that carry a state. For truth about a whole example, also all their steps."""
        subject = self._context.model.subject
        if self.part.data.scanned_spans:
            return places_in_spans(subject, self.part)
        carried = list(subject.carried_sites())
        sites = [*(site for site in carried if site not in self.scanned), *self.scanned]
        candidates = [(self.part, site) for site in sites]
        if steps := self.part.at_all_steps(self._context):
            stepped = [*carried, *subject.sites_of(steps.data)]
            candidates += [(steps, site) for site in sites if site in stepped]
        return candidates

    @cached_property
    def holders(self) -> list[Holder]:
        model = self._context.model
        candidates = self._candidates()
        found = []
        for part in dict.fromkeys(part for part, _ in candidates):
            sites = [site for own, site in candidates if own is part]
            reader = SiteReader(model, part, sites)
            for site in sites:
                try:
                    found.append(Holder(model, part, site, reader))
                except EditMissed as miss:
                    self.miss = str(miss)
        return found
