"""Does adding a relation's direction make the model answer with that relation? The paper's Figure 4, and more."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle, islice, product

import pandas as pd

import worldprobe as wp
from worldprobe.analysis import Jackknife, wilson
from worldprobe.studies.spatial.answers import Answers, ask
from worldprobe.studies.spatial.conditions import SpatialContext, flags, remembered, world_of
from worldprobe.studies.spatial.steering_vectors import (
    CONTROLS,
    SOURCES,
    TOKENS,
    SteeringMethod,
    directions,
    steering,
    steering_cases,
    steering_vectors,
)

_DEPTHS = (0.7, 0.85, 0.93)
_FIRST_STRENGTH = 0.5
_STRENGTHS = (0.25, 0.5, 1.0)
_FEW_COEFFICIENTS = (0.125, 0.25, 0.5, 1.0)
_ALL_COEFFICIENTS = (0.0625, 0.125, 0.25, 0.375, 0.5, 0.75, 1.0, 2.0)
_FULL_CASES = (30, 100)


def _steer(
    context: SpatialContext, cases: pd.DataFrame, methods: Iterable[SteeringMethod | None]
) -> dict[SteeringMethod | None, Answers]:
    """None stands for no steering."""
    trials = {method: [steering(context, method, cases)] if method else [] for method in methods}
    return ask(context, cases, trials)


@remembered
def _search(context: SpatialContext, model: wp.Condition, count: int) -> dict[SteeringMethod, wp.Estimate]:
    """Success on validation objects: first by layer, then by tokens and strength at each source's best layer."""
    cases, tried = steering_cases(context, "validation", count), dict[SteeringMethod, wp.Estimate]()

    def attempt(methods: Sequence[SteeringMethod]) -> None:
        answers = _steer(context, cases, [method for method in methods if method not in tried])
        tried.update({m: a.jackknife.rate(a.give(cases["target"])) for m, a in answers.items() if m is not None})

    late = sorted({max(1, round(share * context.model.subject.sites[-1])) for share in _DEPTHS})
    layers = {"paper": context.shared.layers} | dict.fromkeys(SOURCES, late)
    attempt([SteeringMethod(source, layer, "onward", _FIRST_STRENGTH) for source in layers for layer in layers[source]])
    attempt(
        [
            replace(_best(tried, [source]), tokens=tokens, strength=strength)
            for source in layers
            for tokens, strength in product(TOKENS[:2] if source == "paper" else TOKENS, _STRENGTHS)
        ]
    )
    return tried


def _best(tried: dict[SteeringMethod, wp.Estimate], sources: Sequence[str]) -> SteeringMethod:
    """The most successful; among equals the weakest, and then the latest."""
    methods = [method for method in tried if method.source in sources]
    return max(methods, key=lambda method: (tried[method].value, -method.strength, method.layer))


def _loss_increase(context: SpatialContext, methods: Sequence[SteeringMethod]) -> dict[SteeringMethod, wp.Estimate]:
    """Extra nats for each token of unrelated text, with a relation's vector added at every word but the first."""
    texts = list(world_of(context).phrasing.unrelated)
    trials: list[list[wp.Intervention]] = [[]]
    for method in methods:
        vectors = list(islice(cycle(steering_vectors(context, method)[0]), len(texts)))
        trials.append([wp.Intervention(wp.Site(method.layer, "rest"), vectors)])
    spans = {"rest": [(max(text.find(" "), 1), -1) for text in texts]}
    losses = context.model.subject.loss(wp.Dataset(texts, spans=spans), trials)
    return {
        method: Jackknife.over(texts).mean(loss - losses[0]) for method, loss in zip(methods, losses[1:], strict=True)
    }


def _add_success(cases: pd.DataFrame, answers: Answers, log: wp.MeasurementLog) -> None:
    hits = answers.give(cases["target"])
    for target in ["all", *cases["target"].unique()]:
        rate = answers.jackknife.only(flags((cases["target"] == target) | (target == "all"))).rate(hits)
        if log.labels["variant"] == "paper":
            log.add_value("success", rate.value, rate.rows, target, wilson(rate.value, rate.rows))
        else:
            log.add("success", rate, target)


def _add_examples(cases: pd.DataFrame, plain: Answers, steered: Answers, log: wp.MeasurementLog) -> None:
    """The first case for each target, whatever came of it."""
    for case in cases.drop_duplicates("target").itertuples():
        answers = {"unsteered": plain.texts[case.Index], "steered": steered.texts[case.Index]}
        log.plot_data("answers", question=case.text.splitlines()[-1], target=case.target, **answers)


def _test(context: SpatialContext, counts: tuple[int, int], log: wp.MeasurementLog) -> SteeringMethod:
    tried, cases = _search(context, context.model, counts[0]), steering_cases(context, "test", counts[1])
    for method, success in tried.items():
        log.add("success", success, variant="search", split="validation", **method.labels)
    paper, chosen = _best(tried, ["paper"]), _best(tried, SOURCES)
    variants = {
        "paper": [paper, *(replace(paper, source=control) for control in CONTROLS)],
        "tuned": [chosen, *(replace(chosen, source=control) for control in CONTROLS)],
        "sources": [_best(tried, [source]) for source in SOURCES],
    }
    methods = list(dict.fromkeys(method for group in variants.values() for method in group))
    answers, increase = _steer(context, cases, [None, *methods]), _loss_increase(context, methods)
    plain = answers[None]
    for variant, group in variants.items():
        for method in group:
            here = log.under(variant=variant, split="test", **method.labels)
            _add_success(cases, answers[method], here)
            here.add("damage", increase[method])
            here.save(method.source, directions(context, context.model, method.source, method.layer)[0])
        if variant != "sources":
            _add_examples(cases, plain, answers[group[0]], log.under(variant=variant))
            here = log.under(variant=variant, split="test", condition="unsteered", site=group[0].layer)
            _add_success(cases, plain, here)
            here.add("accuracy", plain.jackknife.rate(plain.give(cases["side"])))
    return chosen


def _coefficient_curves(
    context: SpatialContext,
    methods: Sequence[SteeringMethod],
    coefficients: Sequence[float],
    count: int,
    log: wp.MeasurementLog,
) -> None:
    cases = steering_cases(context, "test", count)
    scaled = [replace(method, strength=strength) for method in methods for strength in coefficients]
    answers, increase = _steer(context, cases, scaled), _loss_increase(context, scaled)
    for method in scaled:
        here = log.under(variant="dose", split="test", **method.labels)
        here.add("success", answers[method].jackknife.rate(answers[method].give(cases["target"])))
        here.add("damage", increase[method])


def run(context: SpatialContext, log: wp.MeasurementLog) -> None:
    counts = context.shared.corpus.preset.steering_cases
    chosen = _test(context, counts, log)
    _coefficient_curves(
        context, [chosen, *(replace(chosen, source=name) for name in CONTROLS)], _FEW_COEFFICIENTS, counts[0], log
    )


def run_hundred_cases(context: SpatialContext, log: wp.MeasurementLog) -> None:
    _test(context, _FULL_CASES, log)


def run_coefficients(context: SpatialContext, log: wp.MeasurementLog) -> None:
    counts = context.shared.corpus.preset.steering_cases
    tried = _search(context, context.model, counts[0])
    methods = [_best(tried, [source]) for source in ("paper", *SOURCES)]
    methods += [replace(_best(tried, SOURCES), source=control) for control in CONTROLS]
    _coefficient_curves(context, methods, _ALL_COEFFICIENTS, counts[1], log)
