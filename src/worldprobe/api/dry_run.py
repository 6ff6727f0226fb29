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

_MOST_LISTED = 30


@dataclass(frozen=True)
class DryRun:
    """What a call with `dry_run=True` prints and returns: where the network would be probed, and at what cost.

    Attributes:
        name: The network's name.
        sites: A row for each site, which is a place in the network that would be probed. `width` is its number of
            units, `axes` names the axes of its tensor, and `steps` names its sequence of steps, if it has one.
            `carried` says whether its state passes from one step to the next, and `looks_ahead` whether it depends on
            later steps.
        other_sites: The further sites that you could name in the argument `sites`.
        notes: What else was found out about the network.
        costs: The estimated costs of the run, as numbers.
        estimate: Those costs in words.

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
        others = ", ".join(map(str, self.other_sites[:_MOST_LISTED]))
        if len(self.other_sites) > _MOST_LISTED:
            others += ", ..."
        lines = [
            f"{self.name} would be read at {count} {'site' if count == 1 else 'sites'}:",
            shown.to_string(index=False),
            *([f"Other sites: {others}"] if others else []),
            *self.notes,
            f"Estimate: {self.estimate}",
        ]
        return "\n".join(lines)

    __repr__ = __str__


def planned(study: Study, subject: Subject, seed: int, experiments: Sequence[str]) -> DryRun:
    """Makes the checks that a run begins with, and prints and returns its plan. It leaves no file behind."""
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
