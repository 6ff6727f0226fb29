"""Edit the statement's tokens, and ask about both objects. The scene has changed only if both answers follow."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.geometry import principal_components
from worldprobe.analysis.jackknife import Estimate
from worldprobe.language.requests import Add, Change
from worldprobe.studies.notes import Notes
from worldprobe.studies.spatial.answers import Answers, sweep, unedited
from worldprobe.studies.spatial.probes import relation_codes
from worldprobe.studies.spatial.study import Condition, Study, flags, over_objects, read, remembered
from worldprobe.studies.spatial.subjects import Edits, TextEdit
from worldprobe.studies.verdicts import TAIL, Comparison, Evidence

_SMALLEST_GAIN = 0.05
_STRENGTHS = {"add": (1.0, 2.0), "swap": (1.0,)}
# The relation's word and the rest of the statement, or only the rest, where no token names the relation.
_PARTS = {"statement": ("word", "after"), "after": ("after",)}


@dataclass(frozen=True)
class _Method:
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
class _Swap:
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
    decoy: Tensor  # (r, d), orthonormal and random.
    scenes: Tensor  # (relations, training pairs, r): the coordinates of each training statement.


@remembered
def _space(study: Study, model: Condition, part: str, layer: int) -> _Space:
    reading, count = read(study, model, "told").where(read=part), len(model.world.names)
    states, labels = reading.states(layer), relation_codes(reading, model)
    by_relation = torch.stack([states[labels == label] for label in range(count)])
    basis = principal_components(by_relation.mean(dim=1), count - 1)[1].float()
    noise = torch.randn(basis.T.shape, generator=torch.Generator().manual_seed(study.seed + layer))
    return _Space(basis, torch.linalg.qr(noise).Q.T, by_relation @ basis.T)


def _cases(study: Study, split: str, count: int) -> pd.DataFrame:
    """Two rows for each case, one for each question, with the `target` relation and the `wanted` answer."""
    names, rows = study.model.world.names, study.corpus.questions.query("split == @split")
    size, chosen, targets, wanted = len(names), list[int](), list[str](), list[str]()
    pairs = len(rows) // (2 * size)
    for case in range(min(count, pairs * size)):
        lap, pair = divmod(case, pairs)
        stated = (pair + lap) % size
        target = (stated + 1 + case // size % (size - 1)) % size
        chosen += [2 * (pair * size + stated) + asked for asked in (0, 1)]
        targets += [names[target]] * 2
        wanted += [names[target], names[target ^ 1]]
    return rows.iloc[chosen].assign(target=targets, wanted=wanted).reset_index(drop=True)


def _change(space: _Space, method: _Method, stated: int, target: int, case: int) -> Change:
    # A random edit moves each state exactly as far as the real one, in other directions.
    write = space.decoy if method.random else space.basis
    if method.operation == "swap":
        return _Swap(space.basis, write, space.scenes[target, case % space.scenes.shape[1]])
    return Add(method.strength * (space.scenes[target] - space.scenes[stated]).mean(dim=0) @ write)


def _edits(study: Study, method: _Method, cases: pd.DataFrame) -> list[Edits]:
    names, edits = study.model.world.names, list[Edits]()
    spaces = {part: _space(study, study.model, part, method.layer) for part in _PARTS[method.tokens]}
    columns = [cases[name].tolist()[::2] for name in ("relation", "target", "word_start", "word_end", "question_start")]
    for case, (stated, target, start, middle, end) in enumerate(zip(*columns, strict=True)):
        spans, ends = {"word": (start, middle), "after": (middle, end)}, (names.index(stated), names.index(target))
        made = tuple(
            TextEdit(method.layer, *spans[p], _change(space, method, *ends, case)) for p, space in spaces.items()
        )
        edits += [made, made]
    return edits


@dataclass(frozen=True)
class _Trials:
    cases: pd.DataFrame
    answers: dict[_Method | None, Answers]  # None stands for no edit.

    def hits(self, method: _Method | None, column: str = "wanted") -> Tensor:
        """(cases, 2): whether each question got the answer in that column."""
        return self.answers[method].give(self.cases[column].tolist()).view(-1, 2)

    def both(self, method: _Method | None, column: str = "wanted") -> Estimate:
        return over_objects(self.cases[::2]).rate(self.hits(method, column).all(dim=1))


def _try(study: Study, split: str, count: int, methods: list[_Method | None]) -> _Trials:
    cases = _cases(study, split, count)
    trials = {method: _edits(study, method, cases) if method else unedited(cases) for method in methods}
    return _Trials(cases, sweep(study, cases, trials))


@remembered
def _search(study: Study, model: Condition) -> dict[_Method, Estimate]:
    """Success on validation objects, best first. Among equals the weakest leads, and then the latest."""
    methods = [
        _Method(operation, tokens, layer, strength)
        for operation, tokens, layer in product(_STRENGTHS, _PARTS, study.layers)
        for strength in _STRENGTHS[operation]
    ]
    trials = _try(study, "validation", study.corpus.preset.edit_cases[0], [*methods])
    success = {method: trials.both(method) for method in methods}
    return {m: success[m] for m in sorted(methods, key=lambda m: (-success[m].value, m.strength, -m.layer))}


@remembered
def _test(study: Study, model: Condition) -> _Trials:
    """The best layer and strength for each operation and choice of tokens, each beside its random twin."""
    best = {(method.operation, method.tokens): method for method in reversed(_search(study, model))}
    twins = [replace(method, random=random) for method in best.values() for random in (False, True)]
    return _try(study, "test", study.corpus.preset.edit_cases[1], [None, *twins])


def run(study: Study, notes: Notes) -> None:
    for method, success in _search(study, study.model).items():
        notes.add("success", success, "both", split="validation", **method.labels)
    trials, chosen, world = _test(study, study.model), next(iter(_search(study, study.model))), study.model.world
    cases = trials.cases[::2]
    jackknife = over_objects(cases)
    reverses = flags(
        [world.names.index(a) ^ 1 == world.names.index(b) for a, b in cases[["relation", "target"]].values]
    )
    for tried in trials.answers:
        labels = tried.labels if tried else {"variant": "none", "condition": "unedited", "site": chosen.layer}
        here, hits = notes.under(split="test", **labels), trials.hits(tried)
        here.add("success", trials.both(tried), "both")
        here.add("success", jackknife.rate(hits[:, 0]), "first")
        here.add("success", jackknife.rate(hits[:, 1]), "second")
        here.add("success", jackknife.only(reverses).rate(hits.all(dim=1)), "both, same axis")
        here.add("success", jackknife.only(~reverses).rate(hits.all(dim=1)), "both, other axis")
        here.add("accuracy", trials.both(tried, "side"), "both")
    for case in trials.cases[: 2 * len(world.names)].itertuples():
        answers = {name: trials.answers[m].texts[case.Index] for name, m in [("unedited", None), ("edited", chosen)]}
        question = case.text.splitlines()[-1]
        notes.exhibit("edits", **chosen.labels, question=question, target=case.target, wanted=case.wanted, **answers)


def causal(study: Study) -> Evidence:
    method, trials = next(iter(_search(study, study.model))), _test(study, study.model)
    flipped, by_chance = trials.both(method), trials.both(replace(method, random=True))
    able = trials.both(None, "side")
    finding = (
        f"Editing the statement at layer {method.layer} moves both answers to the new scene in {flipped.value:.0%} "
        f"of cases, against {by_chance.value:.0%} for random edits"
    )
    can_answer = able.bounds(TAIL)[0] > 1 / len(study.model.world.names)
    obstacle = f"unedited, the model gets both answers right in only {able.value:.0%}, which guessing could match"
    comparisons = [Comparison("random edits", flipped - by_chance, _SMALLEST_GAIN)]
    return Evidence(comparisons, finding, method.layer, None if can_answer else obstacle)
