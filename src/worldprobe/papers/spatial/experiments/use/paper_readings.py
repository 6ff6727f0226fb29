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
    loss_increase,
    steering,
    steering_cases,
)
from worldprobe.papers.spatial.inputs.questions import is_named_anywhere, named_relation, worked_examples

# The first of each is the reading of the experiment `steer`.
PROMPTS = ("examples", "question", "open")
TOKENS = ("onward", "last", "every")
MATCHES = ("answer", "anywhere")
_NEW_TOKENS = 10
_MOST_CASES = (2, 10)  # For each target: validation, test.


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
    context: SpatialContext, cases: pd.DataFrame, log: MeasurementLog
) -> dict[tuple[str, str, str], SteeringMethod]:
    """For each source, tokens and match rule, the layer and strength that do best on these validation `cases`."""
    settings = product(
        ("paper", *CONTROLS), context.shared.layers, TOKENS, context.shared.corpus.preset.reading_strengths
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


def run(context: SpatialContext, log: MeasurementLog) -> None:
    counts = list(map(min, _MOST_CASES, context.shared.corpus.preset.steering_cases))
    for prompt in PROMPTS:
        here = log.under(prompt=prompt)
        chosen = _choices(context, _cases(context, prompt, "validation", counts[0]), here.under(split="validation"))
        cases = _cases(context, prompt, "test", counts[1])
        methods = list(dict.fromkeys(chosen.values()))
        outcomes = _outcomes(context, cases, [None, *methods])
        jackknife = over_objects(cases)
        # Unrelated text is steered at every word, whichever tokens a reading steers.
        damage = loss_increase(context, list({replace(method, tokens="every"): None for method in methods}))
        for (source, tokens, match), method in chosen.items():
            tested = here.under(split="test", match=match, **method.labels)
            tested.add("success", jackknife.rate(outcomes[method].hits[match]))
            tested.add("damage", damage[replace(method, tokens="every")])
            if source == "paper":
                unsteered = jackknife.rate(outcomes[None].hits[match])
                here.add("success", unsteered, split="test", match=match, tokens=tokens, condition="unsteered")
                question = cases["text"][0].splitlines()[-1]
                target = cases["target"][0]
                tested.plot_data("readings", question=question, target=target, steered=outcomes[method].texts[0])
