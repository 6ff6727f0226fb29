"""Ways to steer an answer toward a relation: where the direction comes from, where it is added, and how strongly."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.geometry import centred, unit
from worldprobe.language.requests import Add
from worldprobe.studies.spatial.binding import side_codes, side_probe
from worldprobe.studies.spatial.probes import Subspace, paper_subspace
from worldprobe.studies.spatial.study import Condition, Study, read, remembered
from worldprobe.studies.spatial.subjects import Edits, TextEdit

SOURCES = ("pca", "probe", "means", "contrast")
CONTROLS = ("random", "answer_word")
# The last token and all that are generated; the last token alone; the whole question and all that follows.
TOKENS = ("onward", "last", "question")
_RANDOM_DRAWS = 5
# Opposites have similar means, so a mean alone pushes toward its axis more than toward its own end of it.
_OPPOSITE_SHARE = 0.5


@dataclass(frozen=True)
class Method:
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


@remembered
def directions(study: Study, model: Condition, source: str, layer: int) -> Tensor:
    """(draws, relations, d), of the median norm. All but the paper's are fitted where the answer is about to come."""
    train, names = read(study, model, "questions").where(split="train"), model.world.names
    states = train.states(layer).double()
    if source == "paper":
        found = paper_subspace(study, model, layer, model.world.axes).directions
    elif source == "pca":
        found = Subspace.of(side_probe(study, model, layer).probe.weights.T, model.world.axes).directions
    elif source == "probe":
        found = side_probe(study, model, layer).probe.weights.T
    elif source in ("means", "contrast"):
        sides = side_codes(train, model)
        found = centred(torch.stack([states[sides == side].mean(dim=0) for side in range(len(names))]))
        if source == "contrast":
            found = found - _OPPOSITE_SHARE * found[torch.arange(len(names)) ^ 1]
    elif source == "answer_word":
        found = study.subject.output_directions([relation.word for relation in model.world.relations])
    else:
        generator = torch.Generator().manual_seed(study.seed)
        found = torch.randn(_RANDOM_DRAWS, len(names), states.shape[1], generator=generator)
    return (unit(found.double()) * states.norm(dim=1).median()).float().reshape(-1, len(names), states.shape[1])


def pushes(study: Study, method: Method) -> list[list[Add]]:
    """For each draw, for each relation."""
    vectors = method.strength * directions(study, study.model, method.source, method.layer)
    return [[Add(vector) for vector in draw] for draw in vectors]


def steering_edits(study: Study, method: Method, cases: pd.DataFrame) -> list[Edits]:
    draws, names, edits = pushes(study, method), study.model.world.names, list[Edits]()
    for number, case in enumerate(cases.itertuples()):
        start = case.question_start if method.tokens == "question" else case.start
        push = draws[number % len(draws)][names.index(case.target)]
        edits.append((TextEdit(method.layer, start, case.end if method.tokens == "last" else None, push),))
    return edits


def steering_cases(study: Study, split: str, count: int) -> pd.DataFrame:
    """Questions about the first object: up to `count` for each `target`, which is never the stated relation."""
    names = study.model.world.names
    rows = study.corpus.questions.query("split == @split and asked == 'first'")
    pairs, others = min(len(rows) // len(names), -(-count // 2)), len(names) - 1
    chosen, targets = [], []
    for target, name in enumerate(names):
        for case in range(min(count, pairs * others)):
            lap, pair = divmod(case, pairs)
            chosen.append(pair * len(names) + (target + 1 + (pair + lap) % others) % len(names))
            targets.append(name)
    return rows.iloc[chosen].assign(target=targets).reset_index(drop=True)
