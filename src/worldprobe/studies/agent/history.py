"""The sound protocol: whole episodes with the state carried, split by episode. And what each of those changes does."""

from collections.abc import Mapping

import torch

from worldprobe.analysis.geometry import cosine, degrees
from worldprobe.studies.agent.pictures import png
from worldprobe.studies.agent.splits import Reading, Split
from worldprobe.studies.agent.study import MAIN, Condition, Study, View, read_by_ridge
from worldprobe.studies.agent.targets import LAGS, STEPS, displacement_name
from worldprobe.studies.notes import Notes

_DRAWN_PATHS = 4
_VIEWS: dict[View, str] = {"lone": "lone_frames", "history": "with_history"}


def best_site(study: Study, condition: Condition, target: str) -> str:
    return min(condition.sites, key=lambda site: study.ridge(condition, site)[target].validation_error)


def run(study: Study, notes: Notes) -> None:
    notes = notes.under(experiment="decode", variant="history", split="episodes")
    for condition, site, here in study.each_site(notes, study.conditions):
        readings = study.ridge(condition, site)
        _note_all(readings, here.under(probe="ridge"))
        for target in MAIN:
            if condition in study.models:
                readings[f"shuffled {target}"].note(here.under(condition="shuffled", probe="ridge"), target)
            if condition is not study.untrained:
                study.mlp(condition, site, target).note(here.under(probe="mlp"), target)
        for target in (*MAIN, "time_of_day", "facing"):
            here.keep(target, readings[target].direction())
    for name, readings in study.baselines.items():
        _note_all(readings, notes.under(condition=name, site=name, probe="ridge"))
    _coverage(study, notes.under(experiment="coverage", condition="recording", site="all", split=None))
    _paths(study, notes)


def _note_all(readings: Mapping[str, Reading], notes: Notes) -> None:
    for target in MAIN:
        if target in readings:
            readings[target].note(notes, target)
    for lag in LAGS:
        if reading := readings.get(displacement_name(lag)):
            notes.add("r2", reading.r2(), "displacement", steps=lag)
    if facing := readings.get("facing"):
        right = (STEPS[(facing.output @ STEPS.T).argmax(1)] == facing.truth).all(1)
        notes.add("r2", facing.r2(), "facing")
        notes.add("accuracy", facing.jackknife.rate(right), "facing")
    if hour := readings.get("time_of_day"):
        notes.add("r2", hour.r2(), "time_of_day")
        notes.add("angle", hour.jackknife.mean(degrees(cosine(hour.output, hour.truth))), "time_of_day")


def _coverage(study: Study, notes: Notes) -> None:
    rows, (height, width, _) = study.rows, study.terrain(0).shape
    visited = rows.drop_duplicates(["episode", "x", "y"])
    visits = torch.tensor((visited["y"] * width + visited["x"]).to_numpy()).bincount(minlength=height * width)
    notes.exhibit("coverage", episodes=visits.view(height, width).tolist())
    notes.add_value("share_visited", float((visits > 0).float().mean()), len(rows), "position")
    for name, item in (("x", "x"), ("y", "y"), ("episode_step", "time")):
        notes.add_value("deviation", rows[name].std(), len(rows), item)


def _paths(study: Study, notes: Notes) -> None:
    """The first few test episodes, whatever their scores."""
    episodes = study.split.episodes[study.split.test]
    for episode in episodes.unique()[:_DRAWN_PATHS].tolist():
        own, actions = episodes == episode, study.baselines["actions"]["position"]
        notes.exhibit("maps", episode=episode, terrain=png(study.terrain(episode)), path=actions.truth[own])
        notes.exhibit("paths", episode=episode, condition="actions", site="actions", path=actions.output[own])
        for condition in study.conditions:
            site = best_site(study, condition, "position")
            path = study.ridge(condition, site)["position"].output[own]
            condition.label(notes, site=site).exhibit("paths", episode=episode, path=path)


def run_protocols(study: Study, notes: Notes) -> None:
    """The same frames and probe under all four protocols."""
    targets, splits = {name: study.targets[name] for name in MAIN}, (Split(study.rows, "rows", study.seed), study.split)
    for condition, site, here in study.each_site(notes.under(probe="ridge"), [*study.models, study.pixels]):
        for view, variant in _VIEWS.items():
            for split in splits:
                known = view == "history" and split is study.split
                readings = (
                    study.ridge(condition, site)
                    if known
                    else read_by_ridge(condition.states(site, view), targets, split)
                )
                for target in MAIN:
                    here.add("r2", readings[target].r2(), target, variant=variant, split=split.by)
