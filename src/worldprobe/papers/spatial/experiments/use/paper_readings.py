"""The paper's steering, under every reading that its text allows. It names no prompt, layer, strength or match rule."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from worldprobe.core.log import MeasurementLog
from worldprobe.papers.spatial.experiments.answers import continue_freely
from worldprobe.papers.spatial.experiments.conditions import SpatialContext, flags, over_objects, world_of
from worldprobe.papers.spatial.experiments.use.steering_vectors import (
    CONTROLS,
    SteeringMethod,
    directions,
    loss_increase,
    steering,
    steering_cases,
)
from worldprobe.papers.spatial.inputs.questions import is_named_anywhere, named_relation, worked_examples

# The experiment `steer` has the first prompt and match rule, and chooses between the first two kinds of tokens.
PROMPTS = ("examples", "question", "open")
TOKENS = ("onward", "last", "every")
MATCHES = ("answer", "anywhere")
_MATCHED = "random_matched"
_NEW_TOKENS = 10
# For each target.
_MOST_VALIDATION_CASES = 2
_MOST_TEST_CASES = 10


class _Continuations(NamedTuple):
    texts: list[str]
    hits: dict[str, Tensor]  # (cases,) for each match rule.


def _cases(context: SpatialContext, prompt: str, split: str, count: int) -> pd.DataFrame:
    """`examples` is the study's usual question. `question` lacks the worked examples, and `open` the statement too."""
    world = world_of(context)
    cases = steering_cases(context, split, count, distinct_pairs=True)
    if prompt == "question":
        cases["text"] = cases["text"].str.removeprefix(worked_examples(world))
    elif prompt == "open":
        cases["text"] = [
            world.phrasing.until("phrase", pair).rstrip() for pair in cases[["first", "second"]].to_numpy()
        ]
    ends = cases["text"].str.len()
    return cases[["text", "first", "second", "target"]].assign(start=ends - 1, end=ends)


def _outcomes(
    context: SpatialContext, cases: pd.DataFrame, methods: Sequence[SteeringMethod | None]
) -> dict[SteeringMethod | None, _Continuations]:
    relations = world_of(context).relations
    outcomes = {}
    trials = [[steering(context, method, cases)] if method else [] for method in methods]
    for method, texts in zip(methods, continue_freely(context, cases, trials, _NEW_TOKENS), strict=True):
        pairs = list(zip(texts, cases["target"], strict=True))
        hits = {
            "answer": flags([named_relation(text, relations) == target for text, target in pairs]),
            "anywhere": flags([is_named_anywhere(text, relations, target) for text, target in pairs]),
        }
        outcomes[method] = _Continuations(texts, hits)
    return outcomes


def _choices(
    context: SpatialContext, cases: pd.DataFrame, tokens: Sequence[str], log: MeasurementLog
) -> dict[tuple[str, str, str], SteeringMethod]:
    """For each source, tokens and match rule, the layer and strength that do best on these validation `cases`."""
    settings = product(
        ("paper", *CONTROLS), context.shared.layers, tokens, context.shared.corpus.preset.reading_strengths
    )
    methods = [SteeringMethod(*setting) for setting in settings]
    outcomes = _outcomes(context, cases, methods)
    best = dict[tuple[str, str, str], SteeringMethod]()
    for match in MATCHES:
        success = {method: over_objects(cases).rate(outcomes[method].hits[match]) for method in methods}
        for method in sorted(methods, key=lambda one: (success[one].value, *one.preference)):
            best[method.source, method.tokens, match] = method
        for method in methods:
            log.add("success", success[method], match=match, **method.labels)
    return best


def _add_success(cases: pd.DataFrame, hits: Tensor, log: MeasurementLog) -> None:
    """Over all the cases, and for each target. `hits` has shape (cases,)."""
    jackknife = over_objects(cases)
    log.add("success", jackknife.rate(hits))
    for target in cases["target"].unique():
        log.add("success", jackknife.only(flags(cases["target"] == target)).rate(hits), target)


def _test(context: SpatialContext, prompt: str, tokens: Sequence[str], test_cases: int, log: MeasurementLog) -> None:
    """Each reading with this prompt and these `tokens` chooses its setting, and meets `test_cases` for each target."""
    log = log.under(prompt=prompt)
    validation_cases = min(_MOST_VALIDATION_CASES, context.shared.corpus.preset.steering_cases[0])
    validation = _cases(context, prompt, "validation", validation_cases)
    chosen = _choices(context, validation, tokens, log.under(split="validation"))
    cases = _cases(context, prompt, "test", test_cases)
    # Where no random setting succeeds, the weakest is chosen. So random vectors also meet the paper's own setting.
    for (source, steered, match), method in list(chosen.items()):
        if source == "paper":
            chosen[_MATCHED, steered, match] = replace(method, source="random")
    methods = list(dict.fromkeys(chosen.values()))
    outcomes = _outcomes(context, cases, [None, *methods])
    # Unrelated text is steered at every word, whichever tokens a reading steers.
    damage = loss_increase(context, list({replace(method, tokens="every"): None for method in methods}))
    for (source, steered, match), method in chosen.items():
        here = log.under(split="test", match=match)
        tested = here.under(**method.labels | ({"condition": _MATCHED} if source == _MATCHED else {}))
        _add_success(cases, outcomes[method].hits[match], tested)
        tested.add("damage", damage[replace(method, tokens="every")])
        if source == "paper":
            tested.save(source, directions(context, context.model, source, method.layer)[0])
            _add_success(cases, outcomes[None].hits[match], here.under(tokens=steered, condition="unsteered"))
            question = cases["text"][0].splitlines()[-1]
            target = cases["target"][0]
            tested.plot_data("readings", question=question, target=target, steered=outcomes[method].texts[0])


def run(context: SpatialContext, log: MeasurementLog) -> None:
    test_cases = min(_MOST_TEST_CASES, context.shared.corpus.preset.steering_cases[1])
    for prompt in PROMPTS:
        _test(context, prompt, TOKENS, test_cases, log)


def run_every_token(context: SpatialContext, log: MeasurementLog) -> None:
    """Only the reading that does best on a small model, so that a large one can afford more cases."""
    _test(context, "examples", ["every"], context.shared.corpus.preset.steering_cases[1], log)
