"""Does adding a relation's direction make the model answer with that relation? The paper's Figure 4, and more."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product

import pandas as pd
from torch import Tensor

from worldprobe.analysis import wilson
from worldprobe.core.causal.search import EditSearch, EditTrial
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.spatial.experiments.answers import Answers, ask
from worldprobe.papers.spatial.experiments.conditions import (
    SpatialContext,
    flags,
    language_model,
    over_objects,
    remembered,
)
from worldprobe.papers.spatial.experiments.use.steering_vectors import (
    CONTROLS,
    SOURCES,
    TOKENS,
    SteeringMethod,
    directions,
    loss_increase,
    steering,
    steering_cases,
)

_DEPTHS = (0.7, 0.85, 0.93)
_FIRST_STRENGTH = 0.5
_STRENGTHS = (0.125, 0.25, 0.5, 1.0)
_OPENING_SHARE = 0.3
_ALL_COEFFICIENTS = (0.0625, 0.125, 0.25, 0.375, 0.5, 0.75, 1.0, 2.0)
_FULL_CASES = (30, 100)


def _steer(
    context: SpatialContext, cases: pd.DataFrame, methods: Iterable[SteeringMethod | None]
) -> dict[SteeringMethod | None, Answers]:
    """Asks the `cases` under each of the `methods`, where None stands for no steering."""
    trials = {method: [steering(context, method, cases)] if method else [] for method in methods}
    return ask(context, cases, trials)


class _SteeringSearch:
    """Each source and each control chooses a layer, then a strength, and then the tokens, on validation objects."""

    def __init__(self, context: SpatialContext, count: int) -> None:
        self.cases = cases = steering_cases(context, "validation", count)

        def succeeds(
            trials: Sequence[EditTrial[SteeringMethod]], chosen: Tensor
        ) -> dict[EditTrial[SteeringMethod], Tensor]:
            some = cases[chosen.numpy()]
            answers = _steer(context, some, [trial.edit for trial in trials])
            return {trial: answers[trial.edit].give(some["target"]) for trial in trials}

        late = sorted({max(1, round(share * language_model(context).depth)) for share in _DEPTHS})
        self._options = {"paper": (context.shared.layers, TOKENS[:2]), "tuned": (late, TOKENS)}
        opening = flags(cases.groupby("target").cumcount() < max(2, _OPENING_SHARE * count))
        self.race = EditSearch(succeeds, opening, lambda method: method.preference)
        entries = [*product(("paper", *CONTROLS), ["paper"]), *product((*SOURCES, *CONTROLS), ["tuned"])]
        self.race.enter(
            SteeringMethod(source, layer, "onward", _FIRST_STRENGTH)
            for source, protocol in entries
            for layer in self._options[protocol][0]
        )
        self.race.enter([replace(self.best(*entry), strength=one) for entry in entries for one in _STRENGTHS])
        self.race.enter(
            [replace(self.best(*entry), tokens=one) for entry in entries for one in self._options[entry[1]][1]]
        )
        self.race.finish([self._allowed([source], protocol) for source, protocol in entries])

    def _allowed(self, sources: Sequence[str], protocol: str) -> Callable[[SteeringMethod], bool]:
        layers, tokens = self._options[protocol]
        return lambda method: method.source in sources and method.layer in layers and method.tokens in tokens

    def best(self, source: str, protocol: str) -> SteeringMethod:
        return self.race.ranked(self._allowed([source], protocol))[0]

    @property
    def tuned(self) -> SteeringMethod:
        return self.race.ranked(self._allowed(SOURCES, "tuned"))[0]


@remembered
def _search(context: SpatialContext, count: int) -> _SteeringSearch:
    return _SteeringSearch(context, count)


def _add_success(cases: pd.DataFrame, answers: Answers, log: MeasurementLog) -> None:
    hits = answers.give(cases["target"])
    for target in ["all", *cases["target"].unique()]:
        rate = answers.jackknife.only(flags((cases["target"] == target) | (target == "all"))).rate(hits)
        if log.labels["variant"] == "paper":
            log.add_value("success", rate.value, rate.rows, target, wilson(rate.value, rate.rows))
        else:
            log.add("success", rate, target)


def _add_examples(cases: pd.DataFrame, plain: Answers, steered: Answers, log: MeasurementLog) -> None:
    """The first case for each target, whatever came of it."""
    for case in cases.drop_duplicates("target").itertuples():
        answers = {"unsteered": plain.texts[case.Index], "steered": steered.texts[case.Index]}
        log.plot_data("answers", question=case.text.splitlines()[-1], target=case.target, **answers)


def _test(context: SpatialContext, counts: tuple[int, int], log: MeasurementLog) -> None:
    search = _search(context, counts[0])
    cases = steering_cases(context, "test", counts[1])
    for method in search.race.ranked():
        met, successes = search.race.effects(EditTrial(method))
        success = over_objects(search.cases.iloc[met.numpy()]).rate(successes)
        log.add("success", success, variant="search", split="validation", **method.labels)
    variants = {
        "paper": [search.best(source, "paper") for source in ("paper", *CONTROLS)],
        "tuned": [search.tuned, *(search.best(control, "tuned") for control in CONTROLS)],
        "sources": [search.best(source, "tuned") for source in SOURCES],
    }
    methods = list(dict.fromkeys(method for group in variants.values() for method in group))
    answers = _steer(context, cases, [None, *methods])
    increase = loss_increase(context, methods)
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


def _coefficient_curves(
    context: SpatialContext,
    methods: Sequence[SteeringMethod],
    coefficients: Sequence[float],
    count: int,
    log: MeasurementLog,
) -> None:
    cases = steering_cases(context, "test", count)
    scaled = [replace(method, strength=strength) for method in methods for strength in coefficients]
    answers = _steer(context, cases, scaled)
    increase = loss_increase(context, scaled)
    for method in scaled:
        here = log.under(variant="dose", split="test", **method.labels)
        here.add("success", answers[method].jackknife.rate(answers[method].give(cases["target"])))
        here.add("damage", increase[method])


def run(context: SpatialContext, log: MeasurementLog) -> None:
    counts = context.shared.corpus.preset.steering_cases
    _test(context, counts, log)
    search = _search(context, counts[0])
    methods = [search.tuned, *(search.best(control, "tuned") for control in CONTROLS)]
    _coefficient_curves(context, methods, _STRENGTHS, counts[0], log)


def run_hundred_cases(context: SpatialContext, log: MeasurementLog) -> None:
    _test(context, _FULL_CASES, log)


def run_coefficients(context: SpatialContext, log: MeasurementLog) -> None:
    counts = context.shared.corpus.preset.steering_cases
    search = _search(context, counts[0])
    methods = [search.best("paper", "paper"), *(search.best(source, "tuned") for source in (*SOURCES, *CONTROLS))]
    _coefficient_curves(context, methods, _ALL_COEFFICIENTS, counts[1], log)
