"""What `capture` and a study share: the sites of such a model, and where a dataset's rows are read."""

from typing import Any

from worldprobe.core.dataset import Dataset
from worldprobe.errors import require_known
from worldprobe.store.activations import SiteName
from worldprobe.subjects.conditioned.contract import Conditioned
from worldprobe.subjects.contract import STEPS, Batch, SiteInfo
from worldprobe.subjects.features import places_in
from worldprobe.subjects.network import NetworkSubject
from worldprobe.subjects.positions import READ


class ConditionedReader(NetworkSubject[Conditioned]):
    """A site is looked for only if it is named, since finding a tower's width or a block's parts takes a pass."""

    def __init__(self, network: Conditioned) -> None:
        super().__init__(network, network.default_sites)
        self.places_to_read = network.places_to_read

    def info(self, site: SiteName, batch: Batch | None = None) -> SiteInfo:
        return self.network.info(*self.checked_sites([site]))

    def checked_sites(self, sites: Any) -> list[SiteName]:
        return self.network.checked_sites(sites)

    def sites_of(self, dataset: Dataset) -> list[SiteName]:
        """Rows that are tokens, or that are read in a span, have only the sites that have those tokens."""
        sites = self.checked_sites(dataset.sites or self.sites)
        if places_in(dataset)[0] is dataset and READ not in dataset.spans:
            return sites
        return [site for site in sites if self.info(site).stream == STEPS]

    def encode(self, dataset: Dataset) -> Batch:
        require_known("token to read", dataset.at, self.places_to_read)
        return super().encode(dataset)
