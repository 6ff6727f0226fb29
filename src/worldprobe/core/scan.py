"""A probe at every site. Sites are chosen here alone, and neither a probe nor the choice sees a test row."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife, at_rows
from worldprobe.analysis.outliers import corrupt_rows, readable_remoteness, state_remoteness, value_remoteness
from worldprobe.analysis.searches import Fitted, MLPSearch, NonlinearSearch, RidgeSearch, for_classes
from worldprobe.analysis.streaming import Stream, in_order, only
from worldprobe.core.dataset import Dataset
from worldprobe.core.fingerprints import content_key
from worldprobe.core.splits import SPLITS
from worldprobe.core.targets import Scores, Target
from worldprobe.errors import InputError, require_known
from worldprobe.machine.default_device import cpu_by_default
from worldprobe.machine.fitting import fitting_device, fitting_on
from worldprobe.machine.progress import progress
from worldprobe.store.activations import Activations, SiteName

_TIE_BREAK = 1e-6

Further = ParamSpec("Further")
Result = TypeVar("Result")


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


def suited_to(search: Search, target: Target) -> Search:
    """The `search`, or the one that takes its place where the `target` has classes."""
    return for_classes(search, len(target.classes)) if target.classes else search


def fit_and_read(
    search: Search, states: Stream, targets: Iterable[Tensor], train: Tensor, validation: Tensor, read: Tensor
) -> list[Tensor]:
    """Fits a probe to each of the `targets` (n, k), and returns its output (n, k) in the rows `read`, with 0 elsewhere.

    `train`, `validation` and `read` are masks (n,).
    """
    fitted = search.fit(only(states, train | validation), train, validation, dict(enumerate(targets)))
    return in_order(only(states, read), len(read), [one.probe.predict for one in fitted.values()])


@dataclass(frozen=True, eq=False)
class Task:
    """One target of a dataset. Its masks (n,) leave out the rows that lack that target."""

    dataset: Dataset
    name: str

    def __post_init__(self) -> None:
        if self.dataset.truth[self.name].per_step:
            raise InputError(f"{self.name} is given for each step. Scan dataset.by_step(), with a row for each step.")
        if empty := [split for split, mask in self.masks.items() if not mask.any()]:
            raise InputError(f"No {empty[0]} row has the target {self.name}. Give it rows in all three splits.")

    @cached_property
    def masks(self) -> dict[str, Tensor]:
        return {split: getattr(self.dataset, split) & self.target.known for split in SPLITS}

    @cached_property
    def jackknife(self) -> Jackknife:
        is_whole = self.dataset.truth[self.name].known.all()
        return self.dataset.jackknife if is_whole else self.dataset.jackknife_over(self.masks["test"])

    def jackknife_within(self, tested: Tensor) -> Jackknife:
        """The same replicates, over those test rows that the mask `tested` (n,) marks."""
        return Jackknife(self.jackknife.kept[:, tested[self.masks["test"]]])

    def jackknife_at(self, rows: Tensor) -> Jackknife:
        """The same replicates, over the test rows with these numbers (m,)."""
        return at_rows(self.jackknife, self.masks["test"], rows)

    @property
    def target(self) -> Target:
        return self.dataset.truth[self.name]

    @cached_property
    def used(self) -> Tensor:
        return self.masks["train"] | self.masks["validation"] | self.masks["test"]

    def are_few(self, rows: Tensor) -> bool:
        """Whether the `rows` (n,) are some, but not most of a split, as a block that is held out can be."""
        return bool(rows.any()) and all(2 * (rows & mask).sum() < mask.sum() for mask in self.masks.values())

    @cached_property
    def remoteness(self) -> Tensor:
        """The remoteness (n, k) of the target's values, which is beyond 1 or -1 where one is extreme.

        No class ever is.
        """
        if self.target.classes:
            return torch.zeros(len(self.used), 1)
        return value_remoteness(self.target.encoded, self.used)

    def scored(self, split: str, left_out: Tensor) -> Tensor:
        """A mask (n,) of the `split`'s rows that are scored.

        No row can ruin an accuracy, so for classes all of them are.
        """
        return self.masks[split] if self.target.classes else self.masks[split] & ~left_out

    def scores(self, output: Tensor, left_out: Tensor) -> Scores:
        """Scores a probe's `output` (n, k) on the test rows. The replicates stay the same, so that differences pair."""
        test = self.masks["test"]
        scored = self.scored("test", left_out)
        if torch.equal(test, scored):
            return self.target.scores(output, test, self.jackknife)
        return self.target.scores(output, scored, self.jackknife_within(scored))


@dataclass(frozen=True, eq=False)
class SiteFit:
    """The `probe` of a `task` at one site, with its `merit` on the validation rows and its `scores` on the test rows.

    The masks (n,) mark the rows that it was not fitted on, since their states or their targets are outlying.
    """

    task: Task
    probe: Any
    merit: Any
    scores: Scores
    states_left_out: Tensor
    targets_left_out: Tensor

    @property
    def left_out(self) -> Tensor:
        return self.states_left_out | self.targets_left_out

    @property
    def kept(self) -> Tensor:
        """A mask (n,) of the task's rows in all three splits, without the outlying ones."""
        return self.task.used & ~self.left_out

    @property
    def masks(self) -> dict[str, Tensor]:
        """A mask (n,) of each split's rows, without the outlying ones."""
        return {split: mask & ~self.left_out for split, mask in self.task.masks.items()}

    @property
    def scored(self) -> Tensor:
        """A mask (n,) of the test rows that the `scores` rest on."""
        return self.task.scored("test", self.left_out)


class Fits:
    """The probes of several tasks on the same activations. Each is fitted when it is first needed.

    A control must be judged on the model's rows. So `leader` may give, for a target's name, the scan whose states
    decide which extreme targets count.
    """

    def __init__(
        self,
        activations: Activations,
        tasks: Mapping[Hashable, Task],
        search: Search,
        leader: "Callable[[str], Scan] | None" = None,
    ) -> None:
        self.activations = activations
        self.tasks = tasks
        self.search = search
        self._leader = leader
        self._device = fitting_device()  # A scan may be asked for its probes after the call that made it has ended.
        self._results: dict[tuple[SiteName, Hashable], SiteFit] = {}
        self._remoteness: dict[tuple[SiteName, bytes], Tensor] = {}
        self._reaches: dict[Hashable, float] = {}

    def result(self, site: SiteName, key: Hashable) -> SiteFit:
        require_known("site", site, self.activations.sites)
        site = site if self.activations.layered else self.activations.sites[0]
        if (site, key) not in self._results:
            with fitting_on(self._device):
                self._fit_site(site, list(self.tasks) if self.search.shares_work else [key])
        return self._results[site, key]

    def _fit_site(self, site: SiteName, wanted: list[Hashable]) -> None:
        states = self.activations.stream(site)
        alike = defaultdict(list)
        # Tasks that have the same rows and the same kind of probe share one decomposition.
        for key in wanted:
            task = self.tasks[key]
            rows = [*task.masks.values(), self._corrupt_targets(key)]
            alike[len(task.target.classes), *(mask.numpy().tobytes() for mask in rows)].append(key)
        for keys in alike.values():
            for corrupt, sharing in self._by_corrupt_states(site, states, keys):
                self._fit(site, states, sharing, corrupt)

    def reach(self, key: Hashable) -> float:
        """How remote the task's target may be in a row that counts."""
        if key not in self._reaches:
            task = self.tasks[key]
            self._reaches[key] = math.inf
            if task.are_few((task.remoteness.abs() > 1).any(dim=1)):
                sites = [self.activations.stream(site) for site in self.activations.sites]
                clusters = torch.from_numpy(pd.factorize(task.dataset.clusters[:, 0], use_na_sentinel=False)[0])
                self._reaches[key] = readable_remoteness(sites, task.remoteness, task.used, clusters)
        return self._reaches[key]

    def _corrupt_targets(self, key: Hashable) -> Tensor:
        """A mask (n,) of the rows whose target is extreme for no reason that the states show, as -999 is."""
        task = self.tasks[key]
        remoteness = task.remoteness.abs().amax(dim=1)
        if not task.are_few(remoteness > 1):
            return torch.zeros_like(task.used)
        leader = self._leader(task.name) if self._leader else None
        return remoteness > (leader._fits.reach(leader._key) if leader else self.reach(key))

    def _by_corrupt_states(
        self, site: SiteName, states: Stream, keys: list[Hashable]
    ) -> list[tuple[Tensor, list[Hashable]]]:
        """Masks (n,) of the rows whose states break a probe, each with those of the `keys` that it holds for."""
        first = self.tasks[keys[0]]
        if (place := (site, first.used.numpy().tobytes())) not in self._remoteness:
            self._remoteness[place] = state_remoteness(states, first.used)
        remoteness = self._remoteness[place]
        if not first.are_few(remoteness > 1):
            return [(torch.zeros_like(first.used), keys)]
        masks = {split: mask & ~self._corrupt_targets(keys[0]) for split, mask in first.masks.items()}
        found = corrupt_rows(states, remoteness, masks, [self.tasks[key].target.encoded for key in keys])
        sharing: dict[bytes, tuple[Tensor, list[Hashable]]] = {}
        for key, corrupt in zip(keys, found, strict=True):
            sharing.setdefault(corrupt.numpy().tobytes(), (corrupt, []))[1].append(key)
        return list(sharing.values())

    def _fit(self, site: SiteName, states: Stream, keys: list[Hashable], corrupt_states: Tensor) -> None:
        tasks = {key: self.tasks[key] for key in keys}
        first = tasks[keys[0]]
        search = suited_to(self.search, first.target)
        corrupt_targets = self._corrupt_targets(keys[0])
        left_out = corrupt_states | corrupt_targets
        train, validation = (first.masks[split] & ~left_out for split in ("train", "validation"))
        encoded = {key: task.target.encoded for key, task in tasks.items()}
        fitted = search.fit(only(states, train | validation), train, validation, encoded)
        validation, test = (first.scored(split, left_out) for split in ("validation", "test"))
        tuned = in_order(only(states, validation), len(train), [one.tuned.predict for one in fitted.values()])
        final = in_order(only(states, test), len(train), [one.probe.predict for one in fitted.values()])
        compared = first.scored("validation", corrupt_targets)
        for (key, one), held_out, output in zip(fitted.items(), tuned, final, strict=True):
            # Sites are compared on the same rows, so that none is chosen for leaving out the hard ones.
            held_out[compared & ~validation] = encoded[key][train].mean(dim=0).to(held_out.dtype)
            merit = tasks[key].target.merit(held_out, compared)
            scores = tasks[key].scores(output, left_out)
            self._results[site, key] = SiteFit(tasks[key], one.probe, merit, scores, corrupt_states, corrupt_targets)


@cpu_by_default
class Scan:
    """One target, probed at each of the `sites`. Where a method takes a site, the default is the chosen one.

    Examples:
        >>> scan = wp.scan({"noise": torch.randn(400, 16), "code": X}, data)["position"]
        >>> scan.site, scan.predict().shape
        ('code', torch.Size([400, 2]))
    """

    def __init__(self, fits: Fits, key: Hashable, labels: Mapping[str, Any]) -> None:
        self._fits = fits
        self._key = key
        self.name = fits.tasks[key].name
        self.target: Any = fits.tasks[key].target  # It may be of a subclass, with members of its own.
        self.sites = fits.activations.sites
        self.labels = {**labels, "probe": fits.search.name}
        self._cache: dict[Hashable, Any] = {}

    @cached_property
    def site(self) -> SiteName:
        """The chosen site, whose probe does best on the validation rows."""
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
        """Returns how well the probe at `site` does on the validation rows. More is better."""
        return fit_at(self, site).merit

    def probe(self, site: SiteName | None = None) -> Any:
        """Returns the probe that was fitted at `site`."""
        return fit_at(self, site).probe

    def scores(self, site: SiteName | None = None) -> Scores:
        """Returns all scores of the probe at `site` on the test rows, by column and metric."""
        return fit_at(self, site).scores

    def score(self, site: SiteName | None = None) -> Estimate:
        """Returns the score of the probe at `site` on the test rows, by the target's own `metric`."""
        site = self.site if site is None else site
        metric = self.target.metric
        return self.scores(site)[None, metric].labelled(**self.labels, site=site, item=self.name, metric=metric)

    def constant_score(self) -> Estimate:
        """Returns the test score of always predicting the training mean, which for classes names one of them."""
        output = _constant_output(self)
        if self.target.classes:  # Classes of equal size tie, and each row would then draw a class of its own.
            is_first_class = torch.arange(output.shape[1]) % len(self.target.classes) == 0
            output = output + torch.where(is_first_class, _TIE_BREAK, 0)
        return task_of(self).scores(output, fit_at(self).left_out)[None, self.target.metric]

    def predict(self, site: SiteName | None = None) -> Tensor:
        """The probe's output for every row: (n, k), as the target is `encoded`."""
        site = self.site if site is None else site
        activations = self._fits.activations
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


# What follows is what the package's own experiments need of a scan. A site of None is always the chosen one.


def task_of(scan: Scan) -> Task:
    return scan._fits.tasks[scan._key]


def search_of(scan: Scan) -> Search:
    return scan._fits.search


def fit_at(scan: Scan, site: SiteName | None = None) -> SiteFit:
    return scan._fits.result(scan.site if site is None else site, scan._key)


def states_at(scan: Scan, site: SiteName | None = None) -> Stream:
    """The states of all rows, for several passes. They are held in memory if they are few."""
    return scan._fits.activations.stream(scan.site if site is None else site)


def blocks_at(scan: Scan, site: SiteName | None = None) -> Stream:
    """The states of all rows, for one pass. Each block is read when it is needed."""
    return partial(scan._fits.activations.blocks, scan.site if site is None else site)


def output_on_test_rows(scan: Scan, site: SiteName | None = None) -> Tensor:
    """The probe's output (n, k), with zeros outside the test rows."""
    test = task_of(scan).masks["test"]
    return in_order(only(blocks_at(scan, site), test), len(test), [scan.probe(site).predict])[0]


def score_without(scan: Scan, rows: Tensor) -> Estimate:
    """The test score at the chosen site, without the rows that the mask `rows` (n,) marks or its own outlying ones."""
    task = task_of(scan)
    fit = fit_at(scan)
    left_out = fit.left_out | rows
    if torch.equal(fit.scored, task.scored("test", left_out)):
        return scan.score()
    scores = task.scores(output_on_test_rows(scan), left_out)
    # Each control may leave out other rows, and two measurements cannot share their labels.
    untested = left_out & task.masks["test"]
    source = f"without {int(untested.sum())} outlying rows ({content_key(untested)[:6]})"
    return scores[None, scan.target.metric].labelled(**scan.score().labels, source=source)


def _constant_output(scan: Scan) -> Tensor:
    """The mean of the target in the training rows, repeated for every row: (n, k)."""
    encoded = scan.target.encoded
    return encoded[fit_at(scan).masks["train"]].mean(dim=0).expand_as(encoded)


def constant_merit(scan: Scan) -> Any:
    """The merit on the validation rows of always predicting the training mean."""
    compared = task_of(scan).scored("validation", fit_at(scan).targets_left_out)
    return scan.target.merit(_constant_output(scan), compared)


def share_explained(scan: Scan) -> float:
    """The share of a constant's error on the validation rows that the probe at the chosen site removes."""
    floor = constant_merit(scan)
    return (scan.merit() - floor) / abs(floor) if floor else 0.0


def readable_sites(scan: Scan) -> list[SiteName]:
    """The sites whose probes explain at least half as much of the validation rows as the best one does."""
    floor = constant_merit(scan)
    half = floor + (scan.merit() - floor) / 2
    return [site for site in scan.sites if site == scan.site or scan.merit(site) >= half]


def once_for_a_scan(
    function: Callable[Concatenate[Scan, Further], Result],
) -> Callable[Concatenate[Scan, Further], Result]:
    """Keeps each result of the `function` with the scan that is its first argument, for as long as that scan lives."""

    @wraps(function)
    def kept(scan: Scan, /, *arguments: Further.args, **options: Further.kwargs) -> Result:
        key = (function, arguments, *options.items())
        if key not in scan._cache:
            scan._cache[key] = function(scan, *arguments, **options)
        return scan._cache[key]

    return kept
