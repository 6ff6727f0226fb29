"""The sound protocol: whole episodes with the state carried, split by episode. And what each of those changes does."""

from itertools import product

import torch

from worldprobe.core.log import MeasurementLog
from worldprobe.core.scan import Scan
from worldprobe.papers.agent.experiments.conditions import (
    MAIN,
    RIDGE,
    AgentContext,
    baseline_scans,
    by_rows,
    episode_numbers,
    null_scan,
    truth,
)
from worldprobe.papers.agent.experiments.pictures import png
from worldprobe.papers.agent.targets import LAGS, displacement_name

_DRAWN_PATHS = 4
_VIEWS = {"lone": "lone_frames", "history": "with_history"}


def run(context: AgentContext, log: MeasurementLog) -> None:
    log = log.under(experiment="decode", variant="history", split="episodes")
    for condition in context.conditions:
        _log_all({target: condition.scan(target) for target in condition.dataset().truth}, log)
        for target in MAIN:
            if condition in context.models:
                log.add_scan(null_scan(condition, target))
            if condition.role != "twin":
                log.add_scan(condition.scan(target, probe="mlp"))
        for target, site in product((*MAIN, "time_of_day", "facing"), condition.subject.sites):
            log.under(**condition.labels, site=site).save(target, condition.scan(target).probe(site).weights.T)
    for scans in baseline_scans(context).values():
        _log_all(scans, log)
    _coverage(context, log.under(experiment="coverage", condition="recording", site="all", split=None))
    _paths(context, log)


def _log_all(scans: dict[str, Scan], log: MeasurementLog) -> None:
    lags = {displacement_name(lag): lag for lag in LAGS}
    for target, scan in scans.items():
        if target in MAIN:
            log.add_scan(scan)
        for site in scan.sites:
            here = log.under(**scan.labels, site=site)
            if target in lags:
                here.add("r2", scan.score(site), "displacement", steps=lags[target])
            elif target in ("facing", "time_of_day"):
                for (_, metric), estimate in scan.scores(site).items():
                    here.add(metric, estimate, target)


def _coverage(context: AgentContext, log: MeasurementLog) -> None:
    dataset = context.model.dataset()
    rows = dataset.rows
    height, width, _ = dataset.inputs.terrain(0).shape
    visited = rows.drop_duplicates(["episode", "x", "y"])
    visits = torch.tensor((visited["y"] * width + visited["x"]).to_numpy()).bincount(minlength=height * width)
    log.plot_data("coverage", episodes=visits.view(height, width).tolist())
    log.add_value("share_visited", float((visits > 0).float().mean()), len(rows), "position")
    for name, item in (("x", "x"), ("y", "y"), ("episode_step", "time")):
        log.add_value("deviation", rows[name].std(), len(rows), item)


def _paths(context: AgentContext, log: MeasurementLog) -> None:
    """Stores the true and the decoded paths of the first few test episodes, whatever their scores."""
    dataset = context.model.dataset()
    episodes = episode_numbers(dataset)
    drawn = episodes[dataset.test].unique()[:_DRAWN_PATHS].tolist()
    for episode in drawn:
        path = truth(context, "position")[episodes == episode]
        log.plot_data("maps", episode=episode, terrain=png(dataset.inputs.terrain(episode)), path=path)
    for scan in [baseline_scans(context)["actions"]["position"], *(one.scan("position") for one in context.conditions)]:
        here = log.under(**scan.labels, site=scan.site)
        decoded = scan.predict()
        for episode in drawn:
            here.plot_data("paths", episode=episode, path=decoded[episodes == episode])


def run_protocols(context: AgentContext, log: MeasurementLog) -> None:
    """The same frames and probe under all four protocols."""
    dataset = context.model.dataset()
    targets = {name: dataset.truth[name] for name in MAIN}
    splits = {"rows": by_rows(len(dataset), context.seed), "episodes": dataset.split}
    for condition, view, split in product([*context.models, context.controls["pixels"]], _VIEWS, splits):
        if (view, split) == ("history", "episodes"):
            scans = {target: condition.scan(target) for target in MAIN}
        else:
            scans = condition.read(view).replace(truth=targets, split=splits[split]).scan(RIDGE)
        for site, (target, scan) in product(condition.subject.sites, scans.items()):
            log.add("r2", scan.score(site), target, site=site, variant=_VIEWS[view], split=split, **scan.labels)
