"""Ways to steer an answer toward a relation: where the direction comes from, where it is added, and how strongly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis import Add, Jackknife, centred, unit
from worldprobe.analysis.jackknife import Estimate
from worldprobe.core.context import Condition
from worldprobe.core.dataset import Dataset
from worldprobe.core.sites import Intervention, Site
from worldprobe.papers.spatial.experiments.binding import side_codes, side_scan
from worldprobe.papers.spatial.experiments.conditions import (
    SpatialContext,
    codes,
    language_model,
    opposites,
    remembered,
    world_of,
)
from worldprobe.papers.spatial.experiments.probes import SpatialSubspace, paper_subspace
from worldprobe.papers.spatial.inputs.phrasing import is_unspaced
from worldprobe.subjects.abilities import GeneratesText

SOURCES = ("pca", "probe", "means", "contrast")
CONTROLS = ("random", "answer_word")
# The last token and all that are generated; the last token alone; the whole question and all that follows.
TOKENS = ("onward", "last", "question")
_RANDOM_DRAWS = 5
# Opposites have similar means, so a mean alone points toward its axis more than toward its own end of it.
_OPPOSITE_SHARE = 0.5


@dataclass(frozen=True)
class SteeringMethod:
    """`strength` is the vector's length, as a share of the median norm of the states that it is added to."""

    source: str  # "paper", or one of SOURCES or CONTROLS.
    layer: int
    tokens: str
    strength: float

    @property
    def labels(self) -> dict[str, Any]:
        control = self.source in CONTROLS
        kind = {"condition": self.source} if control else {"condition": "model", "source": self.source}
        return kind | {"site": self.layer, "tokens": self.tokens, "strength": self.strength}

    @property
    def preference(self) -> tuple[float, int]:
        """Among equally successful ones, the weakest is chosen, and then the latest."""
        return -self.strength, self.layer


@remembered
def directions(context: SpatialContext, model: Condition, source: str, layer: int) -> Tensor:
    """Returns steering vectors (draws, relations, d), each as long as the median state at that layer.

    All but the paper's are fitted at the last token of a question.
    """
    train = model.read("questions").where(split="train")
    names = world_of(context, model).names
    states = train.states(layer).double()
    if source == "paper":
        found = paper_subspace(context, model, layer, world_of(context, model).axes).directions
    elif source == "pca":
        found = SpatialSubspace.of(side_scan(model).probe(layer).weights.T, world_of(context, model).axes).directions
    elif source == "probe":
        found = side_scan(model).probe(layer).weights.T
    elif source in ("means", "contrast"):
        sides = side_codes(context, train)
        found = centred(torch.stack([states[sides == side].mean(dim=0) for side in range(len(names))]))
        if source == "contrast":
            found = found - _OPPOSITE_SHARE * found[opposites(world_of(context))]
    elif source == "answer_word":
        # A word's first token is another after a space than at the start of a text.
        words = [relation.word for relation in world_of(context).relations]
        openings = ["" if is_unspaced(word) else "is " for word in words]
        texts = [opening + word for opening, word in zip(openings, words, strict=True)]
        subject: GeneratesText = model.subject
        found = subject.logit_directions(texts, list(map(len, openings)))
    else:
        generator = torch.Generator().manual_seed(context.seed)
        found = torch.randn(_RANDOM_DRAWS, len(names), states.shape[1], generator=generator)
    return (unit(found.double()) * states.norm(dim=1).median()).float().reshape(-1, len(names), states.shape[1])


def steering_vectors(context: SpatialContext, method: SteeringMethod) -> list[list[Add]]:
    """Returns the change that steers towards each relation, for each draw of the directions."""
    vectors = method.strength * directions(context, context.model, method.source, method.layer)
    return [[Add(vector) for vector in draw] for draw in vectors]


def steering(context: SpatialContext, method: SteeringMethod, cases: pd.DataFrame) -> Intervention:
    draws = steering_vectors(context, method)
    targets = codes(cases["target"], world_of(context).names).tolist()
    vectors = [draws[number % len(draws)][target] for number, target in enumerate(targets)]
    return Intervention(Site(method.layer, method.tokens), vectors)


def loss_increase(context: SpatialContext, methods: Sequence[SteeringMethod]) -> dict[SteeringMethod, Estimate]:
    """Returns how much each method raises the loss on unrelated text, in nats for each token.

    A relation's vector is added at every word but the first.
    """
    texts = list(world_of(context).phrasing.unrelated)
    trials: list[list[Intervention]] = [[]]
    for method in methods:
        vectors = list(islice(cycle(steering_vectors(context, method)[0]), len(texts)))
        trials.append([Intervention(Site(method.layer, "rest"), vectors)])
    spans = {"rest": [(max(text.find(" "), 1), -1) for text in texts]}
    losses = language_model(context).loss(Dataset(texts, spans=spans), trials)
    return {
        method: Jackknife.over(texts).mean(loss - losses[0]) for method, loss in zip(methods, losses[1:], strict=True)
    }


def steering_cases(context: SpatialContext, split: str, count: int, distinct_pairs: bool = False) -> pd.DataFrame:
    """Questions about the first object: up to `count` for each `target`, which is never the stated relation.

    Two cases share a pair of objects, and so their work, unless they are to have `distinct_pairs` and first objects.
    """
    names = world_of(context).names
    rows = context.shared.corpus.questions.query("split == @split and asked == 'first'")
    rows = rows[rows["second"] == rows.groupby("first")["second"].transform("first")] if distinct_pairs else rows
    pairs = min(len(rows) // len(names), count if distinct_pairs else math.ceil(count / 2))
    others = len(names) - 1
    chosen = []
    targets = []
    for target, name in enumerate(names):
        for case in range(min(count, pairs * others)):
            lap, pair = divmod(case, pairs)
            chosen.append(pair * len(names) + (target + 1 + (pair + lap) % others) % len(names))
            targets.append(name)
    return rows.iloc[chosen].assign(target=targets).reset_index(drop=True)
