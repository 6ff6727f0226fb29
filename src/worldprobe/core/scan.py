"""A probe at every site. Sites are chosen here alone, and neither a probe nor the choice sees a test row."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.analysis.outliers import outlying_states, outlying_values
from worldprobe.analysis.searches import Fitted, MLPSearch, NonlinearSearch, RidgeSearch
from worldprobe.analysis.streaming import Stream, in_order, only
from worldprobe.core.dataset import Dataset
from worldprobe.core.targets import Scores
from worldprobe.errors import InputError, require_known
from worldprobe.machine.progress import progress
from worldprobe.store.activations import Activations, SiteName

_LARGE_TARGET = 3  # In standard deviations.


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

    @property
    def target(self) -> Any:
        return self.dataset.truth[self.name]

    @cached_property
    def used(self) -> Tensor:
        return self.masks["train"] | self.masks["validation"] | self.masks["test"]

    def if_few(self, rows: Tensor) -> Tensor:
        """The mask `rows` (n,), or none if they are most of a split, as a block that is held out can be."""
        are_few = all(2 * (rows & mask).sum() < mask.sum() for mask in self.masks.values())
        return rows if are_few else torch.zeros_like(rows)

    @cached_property
    def outliers(self) -> Tensor:
        """A mask (n,) of the rows whose target is extreme, as -999 for a missing one is."""
        if self.target.classes:
            return torch.zeros_like(self.used)
        return self.if_few(outlying_values(self.target.encoded, self.used))

    def explains(self, far: Tensor) -> Tensor:
        """A mask (n,) of the rows whose states may be `far` (n,) because of their target: it is rare or large."""
        encoded = self.target.encoded
        if self.target.classes:
            is_mostly_far = 2 * encoded[far].sum(dim=0) > encoded[self.used].sum(dim=0)
            return encoded[:, is_mostly_far].any(dim=1)
        usual = self.used & ~self.outliers
        distances = (encoded - encoded[usual].mean(dim=0)).square().sum(dim=1)
        is_large = distances > _LARGE_TARGET**2 * distances[usual].mean()
        # Among many far rows, one may have a large target by chance.
        return is_large if 3 * (is_large & far).sum() >= far.sum() else torch.zeros_like(far)

    def scored(self, split: str, left_out: Tensor) -> Tensor:
        """A mask (n,). No row can ruin an accuracy, so for classes all of them are scored."""
        return self.masks[split] if self.target.classes else self.masks[split] & ~left_out

    def scores(self, output: Tensor, left_out: Tensor) -> Scores:
        """Of a probe's `output` (n, k) on the test rows. The replicates stay the same, so that differences pair."""
        test, scored = self.masks["test"], self.scored("test", left_out)
        if torch.equal(test, scored):
            return self.target.scores(output, test, self.jackknife)
        return self.target.scores(output, scored, Jackknife(self.jackknife.kept[:, scored[test]]))


class _SiteResult(NamedTuple):
    """The masks (n,) mark the outlying rows, which the probe was not fitted on."""

    probe: Any
    merit: Any
    scores: Scores
    states_left_out: Tensor
    targets_left_out: Tensor

    @property
    def left_out(self) -> Tensor:
        return self.states_left_out | self.targets_left_out


class Fits:
    """The probes of several tasks on the same activations. Each is fitted when it is first needed."""

    def __init__(self, activations: Activations, tasks: Mapping[Hashable, Task], search: Search) -> None:
        self.activations, self.tasks, self.search = activations, tasks, search
        self._results: dict[tuple[SiteName, Hashable], _SiteResult] = {}
        self._far: dict[tuple[SiteName, bytes], Tensor] = {}

    def result(self, site: SiteName, key: Hashable) -> _SiteResult:
        require_known("site", site, self.activations.sites)
        site = site if self.activations.layered else self.activations.sites[0]
        if (site, key) not in self._results:
            states = self.activations.stream(site)
            alike = defaultdict(list)
            # Tasks that have the same rows and the same kind of probe share one decomposition.
            for each in list(self.tasks) if self.search.shares_work else [key]:
                task = self.tasks[each]
                rows = [*task.masks.values(), task.outliers]
                alike[len(task.target.classes), *(mask.numpy().tobytes() for mask in rows)].append(each)
            for keys in alike.values():
                self._fit(site, states, keys)
        return self._results[site, key]

    def _far_rows(self, site: SiteName, states: Stream, tasks: Sequence[Task]) -> Tensor:
        """A mask (n,) of the rows whose states are outlying, where no target accounts for that."""
        used = tasks[0].used
        if (place := (site, used.numpy().tobytes())) not in self._far:
            self._far[place] = outlying_states(only(states, used), used)
        far = self._far[place]
        for task in tasks if far.any() else ():
            far = far & ~task.explains(self._far[place])
        return tasks[0].if_few(far)

    def _fit(self, site: SiteName, states: Stream, keys: list[Hashable]) -> None:
        tasks, search = {key: self.tasks[key] for key in keys}, self.search
        first = tasks[keys[0]]
        if first.target.classes and hasattr(search, "_for_classes"):
            search = search._for_classes(len(first.target.classes))
        far = self._far_rows(site, states, list(tasks.values()))
        left_out = far | first.outliers
        train, validation = (first.masks[split] & ~left_out for split in ("train", "validation"))
        encoded = {key: task.target.encoded for key, task in tasks.items()}
        fitted = search.fit(only(states, train | validation), train, validation, encoded)
        validation, test = (first.scored(split, left_out) for split in ("validation", "test"))
        tuned = in_order(only(states, validation), len(train), [one.tuned.predict for one in fitted.values()])
        final = in_order(only(states, test), len(train), [one.probe.predict for one in fitted.values()])
        for (key, one), held_out, output in zip(fitted.items(), tuned, final, strict=True):
            merit, scores = tasks[key].target.merit(held_out, validation), tasks[key].scores(output, left_out)
            self._results[site, key] = _SiteResult(one.probe, merit, scores, far, first.outliers)


class Scan:
    """One target, probed at each of the `sites`. Where a method takes a site, the default is the chosen one.

    Examples:
        >>> scan = wp.scan({"noise": torch.randn(400, 16), "code": X}, data)["position"]
        >>> scan.site, scan.predict().shape
        ('code', torch.Size([400, 2]))
    """

    def __init__(self, fits: Fits, key: Hashable, labels: Mapping[str, Any]) -> None:
        self._fits, self._key, self._task = fits, key, fits.tasks[key]
        self.name = self._task.name
        self.target: Any = self._task.dataset.truth[self.name]  # Of whichever class the dataset was given.
        self.sites = fits.activations.sites
        self.labels = {**labels, "probe": fits.search.name}
        self._cache: dict[Hashable, Any] = {}

    def _once(self, compute: Callable[[], Any], key: Hashable) -> Any:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def _masks(self, site: SiteName) -> dict[str, Tensor]:
        """Each split's rows (n,), without the outlying ones."""
        return {split: mask & ~self._at(site).left_out for split, mask in self._task.masks.items()}

    def _test_output(self, site: SiteName) -> Tensor:
        """(n, k), with zeros outside the test rows."""
        test = self._task.masks["test"]
        return in_order(only(lambda: self._fits.activations.blocks(site), test), len(test), [self.probe(site).predict])[
            0
        ]

    def _score_without(self, left_out: Tensor) -> Estimate:
        """At the chosen site, without these rows (n,) as well as its own outlying ones."""
        own = self._at(None).left_out
        if torch.equal(*(self._task.scored("test", rows) for rows in (own, own | left_out))):
            return self.score()
        scores = self._task.scores(self._test_output(self.site), own | left_out)
        return scores[None, self.target.metric].labelled(**self.score().labels, source="without outlying rows")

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
        """The probe that was fitted there."""
        return self._at(site).probe

    def scores(self, site: SiteName | None = None) -> Scores:
        """On the test rows, by column and metric."""
        return self._at(site).scores

    def score(self, site: SiteName | None = None) -> Estimate:
        """On the test rows, by the target's own `metric`."""
        site, metric = self.site if site is None else site, self.target.metric
        return self.scores(site)[None, metric].labelled(**self.labels, site=site, item=self.name, metric=metric)

    def _constant_output(self) -> Tensor:
        return self.target.encoded[self._masks(self.site)["train"]].mean(dim=0).expand_as(self.target.encoded)

    def constant_score(self) -> Estimate:
        """Of always predicting the training mean, which for classes names one of them."""
        return self._task.scores(self._constant_output(), self._at(None).left_out)[None, self.target.metric]

    def _share_explained(self) -> float:
        """Of the validation rows' error under a constant, the share that the probe at the chosen site removes."""
        floor = self.target.merit(self._constant_output(), self._task.scored("validation", self._at(None).left_out))
        return (self.merit() - floor) / abs(floor) if floor else 0.0

    def _readable_sites(self) -> list[SiteName]:
        """Those that explain at least half as much of the validation rows as the best does."""
        floor = self.target.merit(self._constant_output(), self._masks(self.site)["validation"])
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
