"""A probe at every site. Sites are chosen here alone, and neither a probe nor the choice sees a test row."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import pandas as pd
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.searches import Fitted, MLPSearch, NonlinearSearch, RidgeSearch
from worldprobe.analysis.streaming import Stream, in_order, only
from worldprobe.core.dataset import Dataset
from worldprobe.core.targets import Scores
from worldprobe.errors import InputError, require_known
from worldprobe.machine.progress import progress
from worldprobe.store.activations import Activations, SiteName


class Search(Protocol):
    """Fits one kind of probe, as `RidgeSearch` and `MLPSearch` do."""

    name: str
    shares_work: bool

    def fit(
        self, states: Stream, train: Tensor, validation: Tensor, targets: Mapping[Any, Tensor]
    ) -> dict[Any, Fitted]: ...


def search_for(probe: str | Search, seed: int) -> Search:
    if not isinstance(probe, str):
        return probe
    searches: dict[str, Any] = {"ridge": RidgeSearch(), "mlp": MLPSearch(seed=seed), "nonlinear": NonlinearSearch(seed)}
    require_known("probe", probe, searches)
    return searches[probe]


@dataclass(frozen=True, eq=False)
class Task:
    """One target of a dataset. Its masks (n,) leave out the rows that lack that target."""

    dataset: Dataset
    name: str

    def __post_init__(self) -> None:
        if self.dataset.truth[self.name].per_step:
            raise InputError(f"{self.name} is given for each step. Scan dataset.by_step(), with a row for each step.")
        self.masks  # noqa: B018  (It refuses an empty split before any work.)

    @cached_property
    def masks(self) -> dict[str, Tensor]:
        known = self.dataset.truth[self.name].known
        masks = {split: getattr(self.dataset, split) & known for split in ("train", "validation", "test")}
        if empty := [split for split, mask in masks.items() if not mask.any()]:
            raise InputError(f"No {empty[0]} row has the target {self.name}. Give it rows in all three splits.")
        return masks

    @cached_property
    def jackknife(self) -> Jackknife:
        is_whole = self.dataset.truth[self.name].known.all()
        return self.dataset.jackknife if is_whole else self.dataset.jackknife_over(self.masks["test"])


class _SiteResult(NamedTuple):
    probe: Any
    merit: Any
    scores: Scores


class Fits:
    """The probes of several tasks on the same activations. Each is fitted when it is first needed."""

    def __init__(self, activations: Activations, tasks: Mapping[Hashable, Task], search: Search) -> None:
        self.activations, self.tasks, self.search = activations, tasks, search
        self._results: dict[tuple[SiteName, Hashable], _SiteResult] = {}

    def result(self, site: SiteName, key: Hashable) -> _SiteResult:
        require_known("site", site, self.activations.sites)
        site = site if self.activations.layered else self.activations.sites[0]
        if (site, key) not in self._results:
            states = self.activations.stream(site)
            for group in self._alike(list(self.tasks) if self.search.shares_work else [key]):
                self._fit(site, states, group)
        return self._results[site, key]

    def _alike(self, keys: Sequence[Hashable]) -> Iterator[list[Hashable]]:
        """Tasks that have the same rows share one decomposition."""
        by_rows = defaultdict(list)
        for key in keys:
            by_rows[tuple(mask.numpy().tobytes() for mask in self.tasks[key].masks.values())].append(key)
        return iter(by_rows.values())

    def _fit(self, site: SiteName, states: Stream, keys: list[Hashable]) -> None:
        train, validation, test = self.tasks[keys[0]].masks.values()
        targets = {key: self.tasks[key].dataset.truth[self.tasks[key].name] for key in keys}
        encoded = {key: target.encoded for key, target in targets.items()}
        fitted = self.search.fit(only(states, train | validation), train, validation, encoded)
        tuned = in_order(only(states, validation), len(train), [one.tuned.predict for one in fitted.values()])
        final = in_order(only(states, test), len(train), [one.probe.predict for one in fitted.values()])
        for (key, one), held_out, output in zip(fitted.items(), tuned, final, strict=True):
            scores = targets[key].scores(output, test, self.tasks[key].jackknife)
            self._results[site, key] = _SiteResult(one.probe, targets[key].merit(held_out, validation), scores)


class Scan:
    """One target, probed at each of the `sites`. Where a method takes a site, the default is the chosen one."""

    def __init__(self, fits: Fits, key: Hashable, labels: Mapping[str, Any]) -> None:
        self._fits, self._key, self._task = fits, key, fits.tasks[key]
        self.name = self._task.name
        self.target: Any = self._task.dataset.truth[self.name]  # Of whichever class the dataset was given.
        self.sites = fits.activations.sites
        self.labels = {**labels, "probe": fits.search.name}

    def _at(self, site: SiteName | None) -> _SiteResult:
        return self._fits.result(self.site if site is None else site, self._key)

    @cached_property
    def site(self) -> SiteName:
        """The one whose probe does best on the validation rows."""
        merits = {}
        with progress(f"Probing {self.labels.get('condition', self.name)}", len(self.sites)) as advance:
            for site in self.sites:
                merits[site] = self.merit(site)
                advance(1)
        return max(merits, key=merits.__getitem__)

    def choose(self, merit: Callable[[SiteName, Any], float], among: Sequence[SiteName] | None = None) -> SiteName:
        """The site that is best by another `merit`, which is given each site with its probe, and no test score."""
        return max(among or self.sites, key=lambda site: merit(site, self.probe(site)))

    def merit(self, site: SiteName | None = None) -> Any:
        """On the validation rows. More is better."""
        return self._at(site).merit

    def probe(self, site: SiteName | None = None) -> Any:
        return self._at(site).probe

    def scores(self, site: SiteName | None = None) -> Scores:
        """On the test rows, by column and metric."""
        return self._at(site).scores

    def score(self, site: SiteName | None = None) -> Estimate:
        """On the test rows, by the target's own `metric`."""
        site, metric = self.site if site is None else site, self.target.metric
        return self.scores(site)[None, metric].labelled(**self.labels, site=site, item=self.name, metric=metric)

    def constant_score(self) -> Estimate:
        """Of always predicting the training mean, which for classes names the commonest."""
        masks, encoded, metric = self._task.masks, self.target.encoded, self.target.metric
        constant = encoded[masks["train"]].mean(dim=0).expand_as(encoded)
        return self.target.scores(constant, masks["test"], self._task.jackknife)[None, metric]

    def _readable_sites(self) -> list[SiteName]:
        """Those that explain at least half as much of the validation rows as the best does."""
        encoded, masks = self.target.encoded, self._task.masks
        floor = self.target.merit(encoded[masks["train"]].mean(dim=0).expand_as(encoded), masks["validation"])
        half = floor + (self.merit() - floor) / 2
        return [site for site in self.sites if site == self.site or self.merit(site) >= half]

    def predict(self, site: SiteName | None = None) -> Tensor:
        """The probe's output for every row: (n, k), as the target is `encoded`."""
        site, activations = self.site if site is None else site, self._fits.activations
        return in_order(lambda: activations.blocks(site), len(activations), [self.probe(site).predict])[0]

    @property
    def table(self) -> pd.DataFrame:
        """The test `score` at each site, with its 95% interval."""
        rows = [(site, self.score(site).value, *self.score(site).bounds(), site == self.site) for site in self.sites]
        return pd.DataFrame(rows, columns=["site", self.target.metric, "low", "high", "chosen"])

    def __repr__(self) -> str:
        return f"Scan of {self.name}\n{self.table.to_string(index=False, float_format='{:.3f}'.format)}"


def scan_targets(
    activations: Activations, dataset: Dataset, probe: str | Search, labels: Mapping[str, Any]
) -> dict[str, Scan]:
    if not dataset.truth:
        raise InputError("The dataset has no truth to probe for. Give it truth={name: values}.")
    tasks: dict[Hashable, Task] = {name: Task(dataset, name) for name in dataset.truth}
    fits = Fits(activations, tasks, search_for(probe, dataset.seed))
    return {name: Scan(fits, name, labels) for name in dataset.truth}
