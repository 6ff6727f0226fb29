"""From which tokens and layers does the answer come? Activation patching between questions that differ in one thing."""

from typing import NamedTuple

import pandas as pd

from worldprobe.api.patch import patch
from worldprobe.core.log import MeasurementLog
from worldprobe.papers.spatial.experiments.conditions import (
    SpatialContext,
    flags,
    language_model,
    over_objects,
    world_of,
)
from worldprobe.papers.spatial.inputs.questions import questions
from worldprobe.papers.spatial.inputs.relations import Pair, Relation, World

_MOST_PAIRS = 12


class _Question(NamedTuple):
    text: str
    spans: dict[str, tuple[int, int]]


def _question(world: World, pair: Pair, relation: Relation, about: str) -> _Question:
    """The statement about the `pair`, and then the question about one of its objects."""
    phrasing = world.phrasing
    row = questions(world, {"test": [pair]}, [relation]).iloc[pair.index(about)]
    opening = row["question_start"] - len(phrasing.state(pair, relation.phrase))
    first, second = (opening + len(phrasing.until(slot, pair, relation.phrase)) for slot in ("first", "second"))
    asked = row["question_start"] + len(
        phrasing.gap + phrasing.until("first", (about, about), template=phrasing.question)
    )
    spans = {
        "first object": (first, first + len(pair[0])),
        "relation": (row["word_start"], row["word_end"]),
        "second object": (second, second + len(pair[1])),
        "end of the statement": (row["question_start"] - 1, row["question_start"]),
        "named object": (asked, asked + len(about)),
        "last token": (row["start"], row["end"]),
    }
    return _Question(row["text"], {name: (int(start), int(end)) for name, (start, end) in spans.items()})


def _pairs(context: SpatialContext) -> list[Pair]:
    """Test pairs with few objects in common. Names of as many tokens come first, since they can be patched whole."""
    subject = language_model(context)
    pairs = context.shared.corpus.question_pairs["test"]
    in_turn = [*pairs[::2], *pairs[1::2]]
    return sorted(in_turn, key=lambda pair: len({subject.longest_phrase([f" {name}"]) for name in pair}))[:_MOST_PAIRS]


def run(context: SpatialContext, log: MeasurementLog) -> None:
    """Either corruption turns the answer into its opposite: the other relation, or the objects in the other order."""
    world = world_of(context)
    pairs = _pairs(context)
    clean = []
    corrupt = {"relation": list[_Question](), "roles": list[_Question]()}
    answers = []
    asks_first = []
    for number, pair in enumerate(pairs):
        lap, stated = divmod(number, len(world.relations))
        relation = world.relations[stated]
        about = pair[(lap + stated) % 2]
        side = relation if about == pair[0] else world.opposite(relation)
        asks_first.append(about == pair[0])
        clean.append(_question(world, pair, relation, about))
        corrupt["relation"].append(_question(world, pair, world.opposite(relation), about))
        corrupt["roles"].append(_question(world, (pair[1], pair[0]), relation, about))
        answers.append(world.phrasing.gap + side.stem)
    jackknife = over_objects(pd.DataFrame(pairs, columns=["first", "second"]))
    # Apart, since in a model that only repeats the stated relation the two kinds of question would cancel.
    roles = {"first": jackknife.only(flags(asks_first)), "second": jackknife.only(~flags(asks_first))}
    for variant, others in corrupt.items():
        spans = {
            name: ([one.spans[name] for one in clean], [one.spans[name] for one in others]) for name in clean[0].spans
        }
        texts, changed = ([one.text for one in side] for side in (clean, others))
        found = patch(language_model(context).lm, texts, changed, answers, spans=spans)
        here = log.under(condition="model", variant=variant)
        for role, own in roles.items():
            here.add("gap", own.mean(found.clean - found.corrupt), role)
            for cell, values in zip(found.table.itertuples(), found.values.T, strict=True):
                here.add("effect", own.mean(values - found.corrupt), role, site=cell.site, tokens=cell.position)
