"""Any `Network` as the subject of a study. Reading and editing are written here, once."""

import copy
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from worldprobe.analysis.seeds import derive_seed
from worldprobe.core.costs import Costs
from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import Intervention, Site, changed_rows, require_change_for_each
from worldprobe.core.steps import Steps, even_parts
from worldprobe.core.subject import Subject
from worldprobe.errors import InputError, require_known
from worldprobe.store.activations import SiteName
from worldprobe.subjects.contract import STEPS, Batch, Network, SiteInfo
from worldprobe.subjects.features import places_in
from worldprobe.subjects.positions import NOBODY, READ, select, steps_of_span

Adapter = TypeVar("Adapter", bound=Network)


class _Chosen:
    """The states of one site that one pass reads or changes. It checks that the pass came to each of them."""

    def __init__(self, site: Site, info: SiteInfo, batch: Batch, dataset: Dataset) -> None:
        self.site, self.pooling = site.layer, info.pooling
        self._rows = select(batch, info, site.position, dataset)
        self._visits = torch.zeros(self._rows.shape[1], dtype=torch.long)

    def among(self, states: Tensor, first: int) -> tuple[Tensor, Tensor]:
        """Which of these `states` (examples, steps, ...) are chosen, as a mask, and the row (m,) of each that is."""
        steps = slice(first, first + states.shape[1])
        rows = self._rows[:, steps]
        if rows.shape != states.shape[:2] or (tuple(states.shape[2:]) or (1,)) != self.pooling.shape:
            raise InputError(
                f"The site {self.site} changes its shape from batch to batch: {len(rows)} examples give "
                f"{tuple(states.shape)}, where each step had {self.pooling.shape}. Give a mask, or name other `sites`."
            )
        self._visits[steps] += 1
        is_chosen = rows != NOBODY
        return is_chosen.to(states.device), rows[is_chosen].to(states.device)

    def require_visited(self) -> None:
        if (self._visits[(self._rows != NOBODY).any(dim=0)] != 1).any():
            raise InputError(
                f"The site {self.site} does not run once for every example and real step. Name other `sites`."
            )


class _Reading(_Chosen):
    def __init__(self, site: Site, info: SiteInfo, batch: Batch, dataset: Dataset, device: torch.device) -> None:
        super().__init__(site, info, batch, dataset)
        self._sums = torch.zeros(len(dataset), info.width, device=device)

    def keep(self, states: Tensor, first: int) -> None:
        is_chosen, rows = self.among(states, first)
        maps = states.flatten(0, 1) if len(rows) == is_chosen.numel() else states[is_chosen]
        self._sums.index_add_(0, rows.to(self._sums.device), self.pooling.rows(maps).to(self._sums.device))

    def means(self) -> Tensor:
        """(len(dataset), width)."""
        counts = self._rows[self._rows != NOBODY].bincount(minlength=len(self._sums)).to(self._sums.device)
        return self._sums.div_(counts[:, None]) if counts.max() > 1 else self._sums


class NetworkSubject(Subject, Generic[Adapter]):
    """It is read at the `sites` given, by default all, and can be edited at any that the `network` has.

    A subclass adds the controls that have no layers, and may put a faster path in the place of these plain passes.
    """

    def __init__(self, network: Adapter, sites: Sequence[SiteName] | None = None) -> None:
        self.network, self.name = network, network.name
        self.sites = list(network.sites()) if sites is None else sites
        self.device, self.dtype = network.device, network.dtype
        self._twins: dict[int, Self | None] = {}

    @property
    def key(self) -> Any:
        return self.network.key

    @cached_property
    def tolerance(self) -> float:  # type: ignore[override]
        return 1e-3 if self.dtype.itemsize >= 4 and self.device.type == "cpu" else 5e-2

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

    def costs(self, dataset: Dataset) -> Costs:
        """Of probing alone. A subclass that knows the cost of its passes adds that."""
        return Costs.of_probing(len(dataset), [self.info(site).width for site in self.sites_of(dataset)] or [1])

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
        info = partial(self.info, batch=batch)
        edits = [(_Chosen(site, info(site.layer), batch, dataset), change) for site, change in interventions]
        readings = {site: _Reading(Site(site, READ), info(site), batch, dataset, self.device) for site in sites}

        def visit(site: SiteName, states: Tensor, first: int) -> Tensor:
            for chosen, change in edits:
                if chosen.site == site:
                    is_chosen, rows = chosen.among(states, first)
                    if len(rows):
                        changed = chosen.pooling.changed(states[is_chosen], partial(changed_rows, change, rows=rows))
                        states = states.index_put((is_chosen,), changed)
            if site in readings:
                readings[site].keep(states, first)
            return states

        everything = [*(chosen for chosen, _ in edits), *readings.values()]
        visited = list(dict.fromkeys(chosen.site for chosen in everything))
        outputs = self.network.forward(batch, visited, visit, reads_only=reads_only)
        for chosen in everything:
            chosen.require_visited()
        return outputs, {site: reading.means() for site, reading in readings.items()}

    def untrained(self, seed: int) -> Self | None:
        if seed not in self._twins:
            network = self.network.redrawn(self._twin_seed(seed))
            self._twins[seed] = None if network is None else self._of(network)
        return self._twins[seed]

    def _twin_seed(self, seed: int) -> int:
        """It is derived, since the user's own network is likely to have been drawn from a small seed."""
        return derive_seed(seed, "untrained")

    def _of(self, network: Adapter) -> Self:
        """The same reading of a twin."""
        twin = copy.copy(self)
        twin.network, twin.name, twin.checkpoint, twin._twins = network, f"{self.name} (untrained)", None, {}
        return twin
