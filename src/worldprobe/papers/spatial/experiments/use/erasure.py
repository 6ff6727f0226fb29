"""Remove the relations' subspace (LEACE). Do the answers suffer more than from random edits of that rank and size?"""

from functools import partial
from itertools import product
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from worldprobe.analysis.erasure import fit_eraser
from worldprobe.core.causal.search import EditTrial
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import Intervention, Site
from worldprobe.papers.spatial.experiments.answers import Answers
from worldprobe.papers.spatial.experiments.conditions import SpatialContext, codes, remembered, world_of
from worldprobe.papers.spatial.experiments.use.trials import MoveDirections, Questioning, condition_of

# Where each kind of erasure works: the table that it is fitted on, its label, and each span with its rows there.
_PLACES = {
    "answer": ("questions", "side", {"onward": "answer"}),
    "statement": ("told", "relation", {"word": "word", "after": "after"}),
}
_VALIDATION_PAIRS = 2


class _Erasure(NamedTuple):
    tokens: str
    layer: int


@remembered
def _eraser(context: SpatialContext, erasure: _Erasure, part: str) -> tuple[MoveDirections, Tensor]:
    """LEACE, as the directions of a move and the coordinates (r,) that it gives every state."""
    table, label, _ = _PLACES[erasure.tokens]
    train = context.model.read(table).where(split="train", read=part)
    states = train.states(erasure.layer)
    labels = codes(train.rows[label], world_of(context).names)
    eraser = fit_eraser(states, one_hot(labels).float())
    basis, scales = torch.linalg.qr(eraser.write.T)
    read = scales @ eraser.read.T
    return MoveDirections.among(states, labels, read, basis.T, context.seed), read @ eraser.mean


def _erasures(context: SpatialContext, trial: EditTrial[_Erasure], rows: pd.DataFrame) -> list[Intervention]:
    erasures = []
    for span, part in _PLACES[trial.edit.tokens][2].items():
        directions, mean = _eraser(context, trial.edit, part)
        erasures.append(Intervention(Site(trial.edit.layer, span), directions.move_to(mean, trial.control)))
    return erasures


def _share_wrong(answers: Answers, rows: pd.DataFrame) -> Tensor:
    return (~answers.give(rows["side"])).view(-1, 2).float().mean(dim=1)


def run(context: SpatialContext, log: MeasurementLog) -> None:
    corpus = context.shared.corpus
    validation, test = (
        corpus.questions[corpus.questions["split"] == split][: pairs * 2 * len(corpus.world.names)]
        for split, pairs in (("validation", _VALIDATION_PAIRS), ("test", corpus.preset.transfer_pairs))
    )
    questioning = Questioning(context, partial(_erasures, context), _share_wrong)
    search = questioning.search(validation)
    search.enter(_Erasure(*place) for place in product(_PLACES, context.shared.layers))
    search.finish([lambda _: True])
    erasures = search.ranked()
    log.plot_data("erasure", site=erasures[0].layer, tokens=erasures[0].tokens)
    answers = questioning.tested(test, search, erasures)
    accuracy = {trial: found.jackknife.rate(found.give(test["side"])) for trial, found in answers.items()}
    for trial in filter(None, accuracy):
        here = log.under(variant="leace", site=trial.edit.layer, tokens=trial.edit.tokens)
        here.add("accuracy", accuracy[trial], condition=condition_of(trial))
        here.add("accuracy_lost", accuracy[None] - accuracy[trial], condition=condition_of(trial))
        if trial.control is not None:
            here.add("accuracy", accuracy[None], condition="unedited")
            here.add("lost_beyond_random", accuracy[trial] - accuracy[EditTrial(trial.edit)], condition="model")
