"""Edit the statement's tokens, and ask about both objects. The scene has changed only if both answers follow."""

from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis import Add, principal_components
from worldprobe.analysis.changes import Change
from worldprobe.core.causal.search import EditSearch, EditTrial, why_control_hides
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import Intervention, Site
from worldprobe.core.subspace import RANDOM_CONTROLS
from worldprobe.papers.spatial.experiments.answers import Answers
from worldprobe.papers.spatial.experiments.conditions import (
    SpatialContext,
    codes,
    opposites,
    over_objects,
    remembered,
    world_of,
)
from worldprobe.papers.spatial.experiments.probes import relation_codes
from worldprobe.papers.spatial.experiments.use.trials import MoveDirections, Questioning, condition_of

_SMALLEST_GAIN = 0.05
_STRENGTHS = {"add": (1.0, 2.0), "swap": (1.0,)}
# The relation's word and the rest of the statement, or only the rest, where no token names the relation.
_PARTS = {"statement": ("word", "after"), "after": ("after",)}


@dataclass(frozen=True)
class _EditMethod:
    operation: str
    tokens: str
    layer: int
    strength: float


def _labels(trial: EditTrial[_EditMethod]) -> dict[str, Any]:
    method = trial.edit
    place = {"site": method.layer, "tokens": method.tokens, "strength": method.strength}
    return {"variant": method.operation, "condition": condition_of(trial)} | place


def span_of_means(by_relation: Tensor) -> Tensor:
    """An orthonormal basis (r, d) for the means of states (relations, pairs, d)."""
    return principal_components(by_relation.mean(dim=1), len(by_relation) - 1)[1].float()


@remembered
def _space(context: SpatialContext, part: str, layer: int) -> tuple[MoveDirections, Tensor]:
    """The span of the relations' means, and the training statements' coordinates (relations, pairs, r) in it."""
    data = context.model.read("told").where(read=part)
    states = data.states(layer)
    labels = relation_codes(context, data)
    by_relation = torch.stack([states[labels == label] for label in range(len(world_of(context).names))])
    basis = span_of_means(by_relation)
    return MoveDirections.among(states, labels, basis, basis, context.seed), by_relation @ basis.T


@remembered
def edit_cases(context: SpatialContext, split: str) -> pd.DataFrame:
    """Two rows for each case, one for each question, with the `target` relation and the `wanted` answer."""
    world = world_of(context)
    rows = context.shared.corpus.questions.query("split == @split")
    names = world.names
    count = context.shared.corpus.preset.edit_cases[split == "test"]
    size = len(names)
    chosen = list[int]()
    targets = list[str]()
    wanted = list[str]()
    pairs = len(rows) // (2 * size)
    for case in range(min(count, pairs * size)):
        lap, pair = divmod(case, pairs)
        stated = (pair + lap) % size
        target = (stated + 1 + case // size % (size - 1)) % size
        chosen += [2 * (pair * size + stated) + asked for asked in (0, 1)]
        targets += [names[target]] * 2
        wanted += [names[target], world.opposite(world.relations[target]).name]
    return rows.iloc[chosen].assign(target=targets, wanted=wanted).reset_index(drop=True)


def both_follow(answers: Answers, rows: pd.DataFrame, column: str = "wanted") -> Tensor:
    """(cases,): whether both questions got the answers in that column."""
    return answers.give(rows[column]).view(-1, 2).all(dim=1)


def add_successes(answers: Answers, rows: pd.DataFrame, log: MeasurementLog) -> None:
    jackknife = over_objects(rows[::2])
    hits = answers.give(rows["wanted"]).view(-1, 2)
    log.add("success", jackknife.rate(hits[:, 0]), "first")
    log.add("success", jackknife.rate(hits[:, 1]), "second")
    log.add("success", jackknife.rate(hits.all(dim=1)), "both")


def _change(
    context: SpatialContext, trial: EditTrial[_EditMethod], part: str, stated: int, target: int, case: int
) -> Change:
    directions, scenes = _space(context, part, trial.edit.layer)
    if trial.edit.operation == "swap":
        return directions.move_to(scenes[target, case % scenes.shape[1]], trial.control)
    return Add(trial.edit.strength * (scenes[target] - scenes[stated]).mean(dim=0) @ directions.write(trial.control))


def _edits(context: SpatialContext, trial: EditTrial[_EditMethod], rows: pd.DataFrame) -> list[Intervention]:
    stated, targets = (codes(rows[name][::2], world_of(context).names).tolist() for name in ("relation", "target"))
    edits = []
    for part in _PARTS[trial.edit.tokens]:
        ends = enumerate(zip(stated, targets, strict=True))
        changes = [_change(context, trial, part, *relations, case) for case, relations in ends]
        # Both questions of a case get the same change, and so share its work.
        edits.append(Intervention(Site(trial.edit.layer, part), [change for change in changes for _ in range(2)]))
    return edits


def _questioning(context: SpatialContext) -> Questioning[_EditMethod]:
    return Questioning(context, partial(_edits, context), both_follow)


def _is_of_kind(operation: str, tokens: str, method: _EditMethod) -> bool:
    return (method.operation, method.tokens) == (operation, tokens)


_KINDS = [partial(_is_of_kind, *kind) for kind in product(_STRENGTHS, _PARTS)]


@remembered
def _search(context: SpatialContext) -> EditSearch[_EditMethod]:
    """On validation objects. Among equals the weakest leads, and then the latest."""
    cases = edit_cases(context, "validation")
    search = _questioning(context).search(cases, lambda method: (-method.strength, method.layer))
    search.enter(
        _EditMethod(operation, tokens, layer, strength)
        for operation, tokens, layer in product(_STRENGTHS, _PARTS, context.shared.layers)
        for strength in _STRENGTHS[operation]
    )
    search.finish(_KINDS)
    return search


def chosen_edit(context: SpatialContext) -> _EditMethod:
    return _search(context).ranked()[0]


@remembered
def _test(context: SpatialContext) -> dict[EditTrial[_EditMethod] | None, Answers]:
    """The best layer and strength for each operation and choice of tokens."""
    best = dict.fromkeys([chosen_edit(context), *(_search(context).ranked(kind)[0] for kind in _KINDS)])
    return _questioning(context).tested(edit_cases(context, "test"), _search(context), list(best))


def run(context: SpatialContext, log: MeasurementLog) -> None:
    for trial in map(EditTrial, _search(context).ranked()):
        met, successes = _search(context).effects(trial)
        success = over_objects(edit_cases(context, "validation").iloc[2 * met.numpy()]).rate(successes)
        log.add("success", success, "both", split="validation", **_labels(trial))
    rows = edit_cases(context, "test")
    chosen = EditTrial(chosen_edit(context))
    world = world_of(context)
    cases = rows[::2]
    jackknife = over_objects(cases)
    reverses = opposites(world)[codes(cases["relation"], world.names)] == codes(cases["target"], world.names)
    for tried, answers in _test(context).items():
        labels = _labels(tried) if tried else {"variant": "none", "condition": "unedited", "site": chosen.edit.layer}
        here = log.under(split="test", **labels)
        add_successes(answers, rows, here)
        here.add("success", jackknife.only(reverses).rate(both_follow(answers, rows)), "both, same axis")
        here.add("success", jackknife.only(~reverses).rate(both_follow(answers, rows)), "both, other axis")
        here.add("accuracy", jackknife.rate(both_follow(answers, rows, "side")), "both")
    for case in rows[: 2 * len(world.names)].itertuples():
        texts = {name: _test(context)[one].texts[case.Index] for name, one in [("unedited", None), ("edited", chosen)]}
        question = case.text.splitlines()[-1]
        log.plot_data("edits", **_labels(chosen), question=question, target=case.target, wanted=case.wanted, **texts)


def causal(context: SpatialContext) -> Evidence:
    method = chosen_edit(context)
    answers = _test(context)
    rows = edit_cases(context, "test")
    jackknife = over_objects(rows[::2])
    labels = {"split": "test", "item": "both"}
    flipped, by_chance = (
        jackknife.rate(both_follow(answers[trial], rows)).labelled(metric="success", **labels, **_labels(trial))
        for trial in (EditTrial(method), EditTrial(method, _search(context).strongest_control(method)))
    )
    able = jackknife.rate(both_follow(answers[None], rows, "side"))
    finding = (
        f"Editing the statement at layer {method.layer} moves both answers to the new scene in {flipped.value:.0%} "
        f"of cases, against {by_chance.value:.0%} for the best of {RANDOM_CONTROLS} random edits of that size"
    )
    contrast = Contrast("the best random edit", flipped, by_chance, _SMALLEST_GAIN)
    obstacle = why_control_hides(contrast)
    if not able.bounds(Contrast.tail)[0] > 1 / len(world_of(context).names):
        obstacle = "the unedited model is not shown to get both answers right more often than by guessing"
    gave = f"the unedited model gets both answers right in {able.value:.0%} of cases"
    quoted = {"both answers right, with no edit": able.labelled(condition="unedited", metric="accuracy", **labels)}
    return Evidence(
        [contrast],
        finding,
        method.layer,
        obstacle,
        positive_control=gave,
        quoted=quoted,
        random_controls=RANDOM_CONTROLS,
    )
