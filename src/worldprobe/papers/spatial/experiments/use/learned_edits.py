"""Would a subspace that is learned from the answers edit the scene better than that of the relations' means?"""

from collections import Counter
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from worldprobe.api.subspace import fit_subspace
from worldprobe.core.causal.search import EditTrial
from worldprobe.core.log import MeasurementLog
from worldprobe.core.sites import Intervention, Site
from worldprobe.core.targets import Target
from worldprobe.papers.spatial.experiments.conditions import (
    SpatialContext,
    codes,
    flags,
    language_model,
    opposites,
    world_of,
)
from worldprobe.papers.spatial.experiments.use import edits
from worldprobe.papers.spatial.experiments.use.trials import MoveDirections, Questioning, condition_of
from worldprobe.subjects.language.capture import capture

_BATCH_SIZE = 24
_MOST_PAIRS = {"train": 16, "validation": 4, "test": 2}
_NO_ANSWER = -100


def _next_tokens(context: SpatialContext) -> dict[str, list[int]]:
    """For each start of an answer, the token with which each relation goes on from there.

    "To the left" and "to the right" part only after "to the", so questions are also trained on with that added.
    """
    world = world_of(context)
    subject = language_model(context)
    starts = [(world.phrasing.gap + one.phrase[: one.word_start]).rstrip() for one in world.relations]
    answers = [f"is{world.phrasing.gap}{one.phrase}" for one in world.relations]
    tokens = {}
    for start in dict.fromkeys(["", *(start for start, count in Counter(starts).items() if count > 1)]):
        fitting = [answer for answer, own in zip(answers, starts, strict=True) if start in ("", own)]
        found = subject.tokens_at(fitting, [len(f"is{start}{world.phrasing.gap}")] * len(fitting))
        tokens[start] = [dict(zip(fitting, found, strict=True)).get(answer, _NO_ANSWER) for answer in answers]
    return tokens


def _learned_basis(context: SpatialContext, layer: int, rank: int) -> Tensor:
    """Returns a basis (d, rank), learned by distributed alignment search on questions about both objects."""
    world = world_of(context)
    corpus = context.shared.corpus
    tokens = _next_tokens(context)
    pairs = {pair for split, most in _MOST_PAIRS.items() for pair in corpus.question_pairs[split][:most]}
    rows = corpus.questions[
        [pair in pairs for pair in zip(corpus.questions["first"], corpus.questions["second"], strict=True)]
    ]
    rows = pd.concat([rows.assign(text=rows["text"] + start, start=number) for number, start in enumerate(tokens)])
    wanted = torch.tensor(list(tokens.values()))
    opposite = opposites(world)

    def loss(logits: Tensor, truth: dict[str, Tensor]) -> Tensor:
        start, asks_second = truth["question"].cpu().long().T
        relation = truth["relation"].cpu()
        side = opposite[relation].where(asks_second.bool(), relation)
        return cross_entropy(logits, wanted[start, side].to(logits.device), reduction="none", ignore_index=_NO_ANSWER)

    truth = {
        "relation": Target(codes(rows["relation"], world.names), kind="class"),
        "question": torch.stack([torch.tensor(rows["start"].to_numpy()), flags(rows["asked"] == "second")], dim=1),
    }
    search: dict[str, Any] = {
        "sites": layer,
        "ranks": rank,
        "steps": corpus.preset.alignment_steps,
        "batch_size": _BATCH_SIZE,
        "controls": False,
    }
    spans = rows[["word_start", "question_start"]].to_numpy()
    lm = language_model(context).lm
    texts = rows["text"].tolist()
    split = rows["split"].to_numpy()
    return fit_subspace(lm, texts, truth, loss, spans=spans, split=split, seed=context.seed, **search).basis


def run(context: SpatialContext, log: MeasurementLog) -> None:
    """Each subspace swaps the statement's tokens, from the relation's word on, for a training statement's mean."""
    world = world_of(context)
    layer = edits.chosen_edit(context).layer
    told = context.model.read("told").where(read="word").rows
    spans = told[["word_start", "question_start"]].to_numpy().tolist()
    states = capture(language_model(context).lm, told["text"].tolist(), layer, at=spans)[layer]
    by_relation = torch.stack([states[flags(told["relation"] == name)] for name in world.names])
    means = edits.span_of_means(by_relation)
    bases = {"learned": _learned_basis(context, layer, len(means)).T, "means": means}
    labels = codes(told["relation"], world.names)
    spaces = {
        source: MoveDirections.among(states, labels, basis, basis, context.seed) for source, basis in bases.items()
    }

    def swaps(trial: EditTrial[str], rows: pd.DataFrame) -> list[Intervention]:
        space = spaces[trial.edit]
        targets = codes(rows["target"][::2], world.names)
        donors = by_relation[targets, torch.arange(len(targets)) % by_relation.shape[1]]
        moves = [space.move_to(space.read @ donor, trial.control) for donor in donors]
        return [Intervention(Site(layer, "statement"), [move for move in moves for _ in range(2)])]

    questioning = Questioning(context, swaps, edits.both_follow)
    control = questioning.search(edits.edit_cases(context, "validation")).strongest_control("learned")
    trials = [EditTrial("learned"), EditTrial("means"), EditTrial("learned", control)]
    rows = edits.edit_cases(context, "test")
    answers = questioning.answers(rows, trials)
    for trial in trials:
        here = log.under(
            condition=condition_of(trial), source=trial.edit if trial.control is None else None, site=layer
        )
        edits.add_successes(answers[trial], rows, here.under(split="test"))
        here.save(trial.edit, bases[trial.edit])
