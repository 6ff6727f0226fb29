"""Edit the statement's tokens, and ask about both objects. The scene has changed only if both answers follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis import Add, principal_components
from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.claims import Contrast, Evidence
from worldprobe.core.context import Condition
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import Intervention, Site
from worldprobe.papers.spatial.experiments.answers import Answers, ask
from worldprobe.papers.spatial.experiments.conditions import (
    SpatialContext,
    codes,
    opposites,
    over_objects,
    remembered,
    world_of,
)
from worldprobe.papers.spatial.experiments.probes import relation_codes
from worldprobe.papers.spatial.experiments.use.searching import Race

_SMALLEST_GAIN = 0.05
_OPENING_SHARE = 0.4
_STRENGTHS = {"add": (1.0, 2.0), "swap": (1.0,)}
# The relation's word and the rest of the statement, or only the rest, where no token names the relation.
_PARTS = {"statement": ("word", "after"), "after": ("after",)}


@dataclass(frozen=True)
class _EditMethod:
    operation: str
    tokens: str
    layer: int
    strength: float
    random: bool = False

    @property
    def labels(self) -> dict[str, Any]:
        condition = "random" if self.random else "model"
        place = {"site": self.layer, "tokens": self.tokens, "strength": self.strength}
        return {"variant": self.operation, "condition": condition} | place


@dataclass(frozen=True, eq=False)
class SceneSwap:
    """Moves states by what it takes to give them the coordinates `goal` (r,) in `read` (r, d), along `write`."""

    read: Tensor
    write: Tensor
    goal: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return states + (self.goal.to(states) - states @ self.read.to(states).T) @ self.write.to(states)


@dataclass(frozen=True)
class _Space:
    """The span of the relations' means at one part of the statement."""

    basis: Tensor  # (r, d)
    random: Tensor  # (r, d), orthonormal and random.
    scenes: Tensor  # (relations, training pairs, r): the coordinates of each training statement.


def span_of_means(by_relation: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """A basis (r, d) for the means of states (relations, pairs, d), and a random one of the same rank."""
    basis = principal_components(by_relation.mean(dim=1), len(by_relation) - 1)[1].float()
    noise = torch.randn(basis.T.shape, generator=torch.Generator().manual_seed(seed))
    return basis, torch.linalg.qr(noise).Q.T


@remembered
def _space(context: SpatialContext, model: Condition, part: str, layer: int) -> _Space:
    data, count = model.read("told").where(read=part), len(world_of(context, model).names)
    states, labels = data.states(layer), relation_codes(context, data)
    by_relation = torch.stack([states[labels == label] for label in range(count)])
    basis, random = span_of_means(by_relation, context.seed + layer)
    return _Space(basis, random, by_relation @ basis.T)


def edit_cases(context: SpatialContext, split: str, count: int) -> pd.DataFrame:
    """Two rows for each case, one for each question, with the `target` relation and the `wanted` answer."""
    world, rows = world_of(context), context.shared.corpus.questions.query("split == @split")
    names = world.names
    size, chosen, targets, wanted = len(names), list[int](), list[str](), list[str]()
    pairs = len(rows) // (2 * size)
    for case in range(min(count, pairs * size)):
        lap, pair = divmod(case, pairs)
        stated = (pair + lap) % size
        target = (stated + 1 + case // size % (size - 1)) % size
        chosen += [2 * (pair * size + stated) + asked for asked in (0, 1)]
        targets += [names[target]] * 2
        wanted += [names[target], world.opposite(world.relations[target]).name]
    return rows.iloc[chosen].assign(target=targets, wanted=wanted).reset_index(drop=True)


def _change(space: _Space, method: _EditMethod, stated: int, target: int, case: int) -> Callable[[Tensor], Tensor]:
    # A random edit moves each state exactly as far as the real one, in other directions.
    write = space.random if method.random else space.basis
    if method.operation == "swap":
        return SceneSwap(space.basis, write, space.scenes[target, case % space.scenes.shape[1]])
    return Add(method.strength * (space.scenes[target] - space.scenes[stated]).mean(dim=0) @ write)


def _edits(context: SpatialContext, method: _EditMethod, cases: pd.DataFrame) -> list[Intervention]:
    stated, targets = (codes(cases[name][::2], world_of(context).names).tolist() for name in ("relation", "target"))
    edits = []
    for part in _PARTS[method.tokens]:
        space = _space(context, context.model, part, method.layer)
        changes = [_change(space, method, *ends, case) for case, ends in enumerate(zip(stated, targets, strict=True))]
        # Both questions of a case get the same change, and so share its work.
        edits.append(Intervention(Site(method.layer, part), [change for change in changes for _ in range(2)]))
    return edits


@dataclass(frozen=True)
class _Trials:
    cases: pd.DataFrame
    answers: dict[_EditMethod | None, Answers]  # None stands for no edit.

    def hits(self, method: _EditMethod | None, column: str = "wanted") -> Tensor:
        """(cases, 2): whether each question got the answer in that column."""
        return self.answers[method].give(self.cases[column].tolist()).view(-1, 2)

    def both(self, method: _EditMethod | None, column: str = "wanted") -> Estimate:
        return over_objects(self.cases[::2]).rate(self.hits(method, column).all(dim=1))


def _try(context: SpatialContext, cases: pd.DataFrame, methods: Sequence[_EditMethod | None]) -> _Trials:
    trials = {method: _edits(context, method, cases) if method else [] for method in methods}
    return _Trials(cases, ask(context, cases, trials))


def _is_of_kind(operation: str, tokens: str, method: _EditMethod) -> bool:
    return (method.operation, method.tokens) == (operation, tokens)


@remembered
def _search(context: SpatialContext) -> Race[_EditMethod]:
    """On validation objects. Among equals the weakest leads, and then the latest."""
    cases = edit_cases(context, "validation", context.shared.corpus.preset.edit_cases[0])

    def succeeds(chosen: Tensor, methods: Sequence[_EditMethod]) -> dict[_EditMethod, Tensor]:
        trials = _try(context, cases[chosen.repeat_interleave(2).numpy()], methods)
        return {method: trials.hits(method).all(dim=1) for method in methods}

    opening = torch.arange(len(cases) // 2) < max(2, _OPENING_SHARE * len(cases) / 2)
    race = Race(cases[::2], opening, succeeds, lambda method: (-method.strength, method.layer))
    race.enter(
        _EditMethod(operation, tokens, layer, strength)
        for operation, tokens, layer in product(_STRENGTHS, _PARTS, context.shared.layers)
        for strength in _STRENGTHS[operation]
    )
    race.finish([partial(_is_of_kind, *kind) for kind in product(_STRENGTHS, _PARTS)])
    return race


def chosen_edit(context: SpatialContext) -> _EditMethod:
    return _search(context).ranked()[0]


@remembered
def _test(context: SpatialContext) -> _Trials:
    """The best layer and strength for each operation and choice of tokens, each beside its random twin."""
    best = {(method.operation, method.tokens): method for method in reversed(_search(context).ranked())}
    twins = [replace(method, random=random) for method in best.values() for random in (False, True)]
    return _try(context, edit_cases(context, "test", context.shared.corpus.preset.edit_cases[1]), [None, *twins])


def run(context: SpatialContext, log: MeasurementLog) -> None:
    for method in _search(context).ranked():
        log.add("success", _search(context).success(method), "both", split="validation", **method.labels)
    trials, chosen, world = _test(context), chosen_edit(context), world_of(context)
    cases = trials.cases[::2]
    jackknife = over_objects(cases)
    reverses = opposites(world)[codes(cases["relation"], world.names)] == codes(cases["target"], world.names)
    for tried in trials.answers:
        labels = tried.labels if tried else {"variant": "none", "condition": "unedited", "site": chosen.layer}
        here, hits = log.under(split="test", **labels), trials.hits(tried)
        here.add("success", trials.both(tried), "both")
        here.add("success", jackknife.rate(hits[:, 0]), "first")
        here.add("success", jackknife.rate(hits[:, 1]), "second")
        here.add("success", jackknife.only(reverses).rate(hits.all(dim=1)), "both, same axis")
        here.add("success", jackknife.only(~reverses).rate(hits.all(dim=1)), "both, other axis")
        here.add("accuracy", trials.both(tried, "side"), "both")
    for case in trials.cases[: 2 * len(world.names)].itertuples():
        answers = {name: trials.answers[m].texts[case.Index] for name, m in [("unedited", None), ("edited", chosen)]}
        question = case.text.splitlines()[-1]
        log.plot_data("edits", **chosen.labels, question=question, target=case.target, wanted=case.wanted, **answers)


def causal(context: SpatialContext) -> Evidence:
    method, trials = chosen_edit(context), _test(context)
    flipped, by_chance = (
        trials.both(one).labelled(split="test", item="both", metric="success", **one.labels)
        for one in (method, replace(method, random=True))
    )
    able = trials.both(None, "side")
    finding = (
        f"Editing the statement at layer {method.layer} moves both answers to the new scene in {flipped.value:.0%} "
        f"of cases, against {by_chance.value:.0%} for random edits"
    )
    can_answer = able.bounds(Contrast.tail)[0] > 1 / len(world_of(context).names)
    obstacle = None if can_answer else "the unedited model is not shown to answer better than by guessing"
    gave = f"the unedited model gets both answers right in {able.value:.0%} of cases"
    labels = {"condition": "unedited", "split": "test", "item": "both", "metric": "accuracy"}
    quoted = {"both answers right, with no edit": able.labelled(**labels)}
    contrasts = [Contrast("random edits", flipped, by_chance, _SMALLEST_GAIN)]
    return Evidence(contrasts, finding, method.layer, obstacle, positive_control=gave, quoted=quoted)
