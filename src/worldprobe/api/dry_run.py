"""What a study would read and what it would cost, with no probe fitted."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch

from worldprobe.core.context import Context
from worldprobe.core.costs import Costs, estimate_words
from worldprobe.core.loop import estimated_costs, run_checks
from worldprobe.core.sites import position_words
from worldprobe.core.study import Study
from worldprobe.core.subject import Subject
from worldprobe.errors import listed
from worldprobe.store.activations import SiteName
from worldprobe.subjects.module.subject import ModuleSubject
from worldprobe.subjects.network import NetworkSubject


@dataclass(frozen=True)
class DryRun:
    """What `dry_run=True` prints and returns.

    `sites` has a row for each site that would be read, with its `width`, the `axes` of a module's tensor, the `steps`
    that it has, whether it is `carried` from step to step, and whether it `looks_ahead`. `other_sites` could be named
    with `sites`. `notes` say what else was found, and `estimate` gives the `costs` in words.

    Examples:
        >>> wp.examine(net, X, {"position": Y}, dry_run=True).sites["width"].tolist()  # doctest: +ELLIPSIS
        Sequential would be read at 1 site...
        [32]
    """

    name: str
    sites: pd.DataFrame
    other_sites: Sequence[SiteName]
    notes: Sequence[str]
    costs: Costs
    estimate: str

    def __str__(self) -> str:
        shown = self.sites.dropna(axis=1, how="all").astype(object).fillna("none")
        shown = shown.map(lambda value: {True: "yes", False: "no"}[value] if isinstance(value, bool) else value)
        count = len(self.sites)
        others = ", ".join(map(str, self.other_sites[:_MOST_LISTED])) + ", ..." * (len(self.other_sites) > _MOST_LISTED)
        lines = [
            f"{self.name} would be read at {count} site{'s' * (count != 1)}:",
            shown.to_string(index=False),
            *([f"Other sites: {others}"] if others else []),
            *self.notes,
            f"Estimate: {self.estimate}",
        ]
        return "\n".join(lines)

    __repr__ = __str__


_MOST_LISTED = 30


def planned(study: Study, subject: Subject, seed: int, experiments: Sequence[str]) -> DryRun:
    """It makes the checks that a run begins with, and writes nothing."""
    with tempfile.TemporaryDirectory() as store:
        context: Context = Context(study, subject, Path(store), seed)
        run_checks(study, context, experiments)
        costs = estimated_costs(study, context, experiments)
        datasets = [context.dataset(name) for name in study.datasets]
        sites = list(dict.fromkeys(site for dataset in datasets for site in subject.sites_of(dataset)))
        others: list[SiteName] = []
        notes = list(subject.record.get("notes", []))
        if isinstance(subject, NetworkSubject):
            table = pd.DataFrame([_row(subject, site) for site in sites])
            others = [site for site in subject.network.sites() if site not in sites]
        else:
            widths = {site: states.shape[1] for data in datasets for site, states in subject.sample(data).items()}
            table = pd.DataFrame({"site": sites, "width": [widths.get(str(site)) for site in sites]})
        if isinstance(subject, ModuleSubject):
            notes = [*subject.findings(), *notes]
        for positions in dict.fromkeys(tuple(data.positions) for data in datasets if len(data.positions) > 1):
            notes.append(f"Each site would be read at {listed(map(position_words, positions))}.")
        spots = dict.fromkeys(filter(None, map(subject.blind_spot, datasets)))
        notes += [f"It cannot be shown to lack a target: {spot}." for spot in spots]
    words = estimate_words(costs, torch.device(subject.device), subject.dtype)
    plan = DryRun(subject.name, table, others, notes, costs, words)
    print(plan)
    return plan


def _row(subject: NetworkSubject, site: SiteName) -> dict[str, object]:
    info = subject.info(site)
    axes = subject.network.survey.taps[site].axes if isinstance(subject, ModuleSubject) else None  # type: ignore[index]
    return {
        "site": site,
        "width": info.width,
        "axes": axes,
        "steps": info.stream,
        "carried": info.carried,
        "looks_ahead": info.looks_ahead,
    }
