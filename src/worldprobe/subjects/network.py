"""Any `Network` as the subject of a study. Reading and editing are written here, once."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from worldprobe.analysis.seeds import derive_seed
from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import Intervention, Site, require_change_for_each
from worldprobe.core.steps import Steps, even_parts
from worldprobe.core.subject import Subject
from worldprobe.errors import require_known
from worldprobe.machine.devices import rounds_products
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import STEPS, Batch, Network, SiteInfo
from worldprobe.subjects.features import places_in
from worldprobe.subjects.positions import READ, select, steps_of_span
from worldprobe.subjects.visits import Chosen, Edits, Reading, Visits

Adapter = TypeVar("Adapter", bound=Network)


class NetworkSubject(Subject, Generic[Adapter]):
    """A `network` that is read at the `sites` given, by default all, and can be edited at any of its sites.

    A subclass adds the controls that have no layers, and may put a faster path in the place of these plain passes.
    """

    _redraw: Callable[[], Any] | None = None  # For a twin, it draws the same network again.

    def __init__(self, network: Adapter, sites: Sequence[SiteName] | None = None) -> None:
        self.network = network
        self.name = network.name
        self.sites = list(network.sites()) if sites is None else sites
        self.device = network.device
        self.dtype = network.dtype
        self._twins: dict[int, Self | None] = {}

    @cached_property
    def network(self) -> Adapter:
        """Draws a twin again after it has been released. Any other subject holds its network as an attribute."""
        assert self._redraw is not None
        return self._redraw()

    def _release(self) -> None:
        if self._redraw:
            vars(self).pop("network", None)

    @property
    def key(self) -> Any:
        return self.network.key

    @cached_property
    def tolerance(self) -> float:  # type: ignore[override]
        return 1e-3 if self.dtype.itemsize >= 4 and not rounds_products(self.device) else 5e-2

    def encode(self, dataset: Dataset) -> Batch:
        """The examples that the dataset's rows belong to."""
        return self.network.encode(places_in(dataset)[0])

    def info(self, site: SiteName, batch: Batch | None = None) -> SiteInfo:
        sites = self.network.sites() if batch is None or batch.sites is None else batch.sites
        require_known("site", site, sites, f" in {self.name}")
        return sites[site]

    def sites_of(self, dataset: Dataset) -> list[SiteName]:
        """A dataset of steps has only the sites that have those steps."""
        is_per_step = isinstance(dataset.inputs, Steps)
        return [site for site in super().sites_of(dataset) if not is_per_step or self.info(site).stream == STEPS]

    def carried_sites(self) -> list[SiteName]:
        return [site for site, info in self.network.sites().items() if info.carried and info.stream == STEPS]

    def looks_ahead(self, site: SiteName) -> bool:
        return self.info(site).looks_ahead

    def steps_at(self, dataset: Dataset, span: str | None) -> Tensor:
        batches = self.batches(dataset)
        masks = [steps_of_span(self.encode(part), span, part) for part in map(dataset.take, batches)]
        rows = torch.nn.utils.rnn.pad_sequence([row for mask in masks for row in mask], batch_first=True)
        return rows[torch.cat(list(batches)).argsort()]

    def batches(self, dataset: Dataset) -> Sequence[Tensor]:
        if isinstance(dataset.inputs, Steps):
            return dataset.inputs.batches(self.network.batch_size)
        return even_parts(torch.arange(len(dataset)), self.network.batch_size)

    def _widths(self, dataset: Dataset) -> list[int]:
        return [self.info(site).width for site in self.sites_of(dataset)] or [1]

    def _edited_pass(self, examples: Dataset, sites: Sequence[SiteName], in_all_steps: bool) -> Costs:
        return Costs(self.costs(examples).model_operations)

    def read(self, dataset: Dataset) -> dict[SiteName, Tensor]:
        return self.read_edited(dataset, self.sites_of(dataset), ())

    def read_edited(
        self, dataset: Dataset, sites: Sequence[SiteName], interventions: Sequence[Intervention]
    ) -> dict[SiteName, Tensor]:
        with torch.no_grad():
            return self._pass(dataset, sites, interventions, reads_only=not interventions)[1]

    def run(self, dataset: Dataset, interventions: Sequence[Intervention] = ()) -> Any:
        """What the network itself returns. At the position "read", an intervention changes the states that are read."""
        return self._pass(dataset, (), interventions, reads_only=False)[0]

    def _pass(
        self, dataset: Dataset, sites: Sequence[SiteName], interventions: Sequence[Intervention], reads_only: bool
    ) -> tuple[Any, dict[SiteName, Tensor]]:
        """The outputs, and the rows of each of the `sites`."""
        for one in interventions:
            require_change_for_each(one.change, len(dataset))
        batch = self.encode(dataset)
        chosen = partial(self._chosen, batch, dataset)
        readings = {site: Reading(chosen(Site(site, READ)), len(dataset), self.device) for site in sites}
        edits = [*self._standing_edits(batch, dataset), *((chosen(site), change) for site, change in interventions)]
        visits = Visits(edits, readings.values())
        outputs = self.network.forward(visits.announced(batch), visits.sites, visits, reads_only=reads_only)
        visits.require_complete()
        return outputs, {site: reading.means() for site, reading in readings.items()}

    def _chosen(self, batch: Batch, dataset: Dataset, site: Site) -> Chosen:
        info = self.info(site.layer, batch)
        # Characters count in the main stream alone, and not among a picture's patches or a decoder's tokens.
        own = batch if info.stream == STEPS else replace(batch, texts=())
        return Chosen(site.layer, info, select(own, info, site.position, dataset))

    def _standing_edits(self, batch: Batch, dataset: Dataset) -> Edits:
        """Returns the edits that every pass makes before the ones that it is given."""
        return ()

    def untrained(self, seed: int) -> Self | None:
        if seed not in self._twins:
            redraw = partial(self.network.redrawn, self._twin_seed(seed))
            network = redraw()
            self._twins[seed] = twin = None if network is None else self._of(network)
            if twin is not None:
                twin._redraw = redraw
        return self._twins[seed]

    def _twin_seed(self, seed: int) -> int:
        """A twin's seed is derived, since the user's own network is likely to have been drawn from a small seed."""
        return derive_seed(seed, "untrained")

    def _of(self, network: Adapter) -> Self:
        """Returns a subject that reads a twin's `network` as this one reads its own."""
        twin = copy.copy(self)
        twin.network = network
        twin.name = f"{self.name} (untrained)"
        twin.checkpoint = None
        twin._twins = {}
        return twin
