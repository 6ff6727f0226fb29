"""Does adding a relation's direction make the model answer with that relation? The paper's Figure 4, and more."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product

import pandas as pd

from worldprobe.analysis.jackknife import Estimate, Jackknife, wilson
from worldprobe.studies.notes import Notes
from worldprobe.studies.spatial.answers import Answers, sweep, unedited
from worldprobe.studies.spatial.steering_vectors import (
    CONTROLS,
    SOURCES,
    TOKENS,
    Method,
    directions,
    pushes,
    steering_cases,
    steering_edits,
)
from worldprobe.studies.spatial.study import Condition, Study, flags, remembered
from worldprobe.studies.spatial.subjects import Edits, TextEdit

_DEPTHS = (0.7, 0.85, 0.93)
_FIRST_STRENGTH = 0.5
_STRENGTHS = (0.25, 0.5, 1.0)
_SHORT_DOSES = (0.125, 0.25, 0.5, 1.0)
_FULL_DOSES = (0.0625, 0.125, 0.25, 0.375, 0.5, 0.75, 1.0, 2.0)
_FULL_CASES = (30, 100)


def _steer(study: Study, cases: pd.DataFrame, methods: Iterable[Method | None]) -> dict[Method | None, Answers]:
    """None stands for no steering."""
    trials = {method: steering_edits(study, method, cases) if method else unedited(cases) for method in methods}
    return sweep(study, cases, trials)


@remembered
def _search(study: Study, model: Condition, count: int) -> dict[Method, Estimate]:
    """Success on validation objects: first by layer, then by tokens and strength at each source's best layer."""
    cases, tried = steering_cases(study, "validation", count), dict[Method, Estimate]()

    def attempt(methods: Sequence[Method]) -> None:
        answers = _steer(study, cases, [method for method in methods if method not in tried])
        tried.update({m: a.jackknife.rate(a.give(cases["target"])) for m, a in answers.items() if m is not None})

    late = sorted({max(1, round(share * study.subject.depth)) for share in _DEPTHS})
    layers = {"paper": study.layers} | dict.fromkeys(SOURCES, late)
    attempt([Method(source, layer, "onward", _FIRST_STRENGTH) for source in layers for layer in layers[source]])
    attempt(
        [
            replace(_best(tried, [source]), tokens=tokens, strength=strength)
            for source in layers
            for tokens, strength in product(TOKENS[:2] if source == "paper" else TOKENS, _STRENGTHS)
        ]
    )
    return tried


def _best(tried: dict[Method, Estimate], sources: Sequence[str]) -> Method:
    """The most successful; among equals the weakest, and then the latest."""
    methods = [method for method in tried if method.source in sources]
    return max(methods, key=lambda method: (tried[method].value, -method.strength, method.layer))


def _damage(study: Study, methods: Sequence[Method]) -> dict[Method, Estimate]:
    """Extra nats for each token of unrelated text, with a relation's vector added at every word but the first."""
    texts = list(study.model.world.phrasing.unrelated)
    edits = list[Edits]([()] * len(texts))
    for method in methods:
        vectors = pushes(study, method)[0]
        for number, text in enumerate(texts):
            edits.append((TextEdit(method.layer, max(text.find(" "), 1), None, vectors[number % len(vectors)]),))
    losses = study.subject.loss(texts * (1 + len(methods)), edits).view(-1, len(texts))
    return {
        method: Jackknife.over(texts).mean(loss - losses[0]) for method, loss in zip(methods, losses[1:], strict=True)
    }


def _add_success(cases: pd.DataFrame, answers: Answers, notes: Notes) -> None:
    hits = answers.give(cases["target"])
    for target in ["all", *cases["target"].unique()]:
        rate = answers.jackknife.only(flags((cases["target"] == target) | (target == "all"))).rate(hits)
        if notes.labels["variant"] == "paper":
            notes.add_value("success", rate.value, rate.rows, target, wilson(rate.value, rate.rows))
        else:
            notes.add("success", rate, target)


def _add_examples(cases: pd.DataFrame, plain: Answers, steered: Answers, notes: Notes) -> None:
    """The first case for each target, whatever came of it."""
    for case in cases.drop_duplicates("target").itertuples():
        answers = {"unsteered": plain.texts[case.Index], "steered": steered.texts[case.Index]}
        notes.exhibit("answers", question=case.text.splitlines()[-1], target=case.target, **answers)


def _test(study: Study, counts: tuple[int, int], notes: Notes) -> Method:
    tried, cases = _search(study, study.model, counts[0]), steering_cases(study, "test", counts[1])
    for method, success in tried.items():
        notes.add("success", success, variant="search", split="validation", **method.labels)
    paper, chosen = _best(tried, ["paper"]), _best(tried, SOURCES)
    variants = {
        "paper": [paper, *(replace(paper, source=control) for control in CONTROLS)],
        "tuned": [chosen, *(replace(chosen, source=control) for control in CONTROLS)],
        "sources": [_best(tried, [source]) for source in SOURCES],
    }
    methods = list(dict.fromkeys(method for group in variants.values() for method in group))
    answers, damage = _steer(study, cases, [None, *methods]), _damage(study, methods)
    plain = answers[None]
    for variant, group in variants.items():
        for method in group:
            here = notes.under(variant=variant, split="test", **method.labels)
            _add_success(cases, answers[method], here)
            here.add("damage", damage[method])
            here.keep(method.source, directions(study, study.model, method.source, method.layer)[0])
        if variant != "sources":
            _add_examples(cases, plain, answers[group[0]], notes.under(variant=variant))
            here = notes.under(variant=variant, split="test", condition="unsteered", site=group[0].layer)
            _add_success(cases, plain, here)
            here.add("accuracy", plain.jackknife.rate(plain.give(cases["side"])))
    return chosen


def _dose_curves(study: Study, methods: Sequence[Method], doses: Sequence[float], count: int, notes: Notes) -> None:
    cases = steering_cases(study, "test", count)
    dosed = [replace(method, strength=strength) for method in methods for strength in doses]
    answers, damage = _steer(study, cases, dosed), _damage(study, dosed)
    for method in dosed:
        here = notes.under(variant="dose", split="test", **method.labels)
        here.add("success", answers[method].jackknife.rate(answers[method].give(cases["target"])))
        here.add("damage", damage[method])


def run(study: Study, notes: Notes) -> None:
    counts = study.corpus.preset.steering_cases
    chosen = _test(study, counts, notes)
    _dose_curves(study, [chosen, *(replace(chosen, source=name) for name in CONTROLS)], _SHORT_DOSES, counts[0], notes)


def run_hundred_cases(study: Study, notes: Notes) -> None:
    _test(study, _FULL_CASES, notes)


def run_dose(study: Study, notes: Notes) -> None:
    counts = study.corpus.preset.steering_cases
    tried = _search(study, study.model, counts[0])
    methods = [_best(tried, [source]) for source in ("paper", *SOURCES)]
    methods += [replace(_best(tried, SOURCES), source=control) for control in CONTROLS]
    _dose_curves(study, methods, _FULL_DOSES, counts[1], notes)
