"""Ridge and an MLP at every site, for the model and its controls."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from worldprobe.analysis.streamed_mlp import fit_streamed_mlp
from worldprobe.analysis.streaming import Stream, fit_streamed_ridge, in_order, only, refit_ridge, tamed
from worldprobe.runs.activations import Activations, Site
from worldprobe.runs.progress import progress
from worldprobe.studies.table.questions import Question, Reading

# A first token can be a thousand times as large as the rest, and then the penalty that suits them is a tiny share.
_PENALTY_SHARES = tuple(10.0 ** (half_power / 2) for half_power in range(-16, 7))
_HELD_NUMBERS = 2**26
_BLOCK_ROWS = 4_096
_FEWEST_EPOCH_ROWS = 2_048


def stream_of(activations: Activations, site: Site) -> Stream:
    """Held in memory if it is small, and otherwise read again on each pass."""
    width = next(activations.blocks(site))[1].shape[1]
    if len(activations) * width > _HELD_NUMBERS:
        return lambda: activations.blocks(site)
    numbers, states = torch.arange(len(activations)), activations[site]
    return lambda: zip(numbers.split(_BLOCK_ROWS), states.split(_BLOCK_ROWS), strict=True)


def _alike(questions: Sequence[Question]) -> Iterator[list[Question]]:
    """Targets that have the same rows share one decomposition."""
    by_rows = defaultdict(list)
    for question in questions:
        by_rows[(question.train | question.validation).numpy().tobytes()].append(question)
    return iter(by_rows.values())


def _read_by_ridge(states: Stream, site: Site, questions: list[Question], condition: str, shuffle: bool) -> None:
    """The penalty is chosen on the validation rows, and they then join the fit."""
    asked = {(one, condition): one.goal for one in questions}
    asked |= {(one, "shuffled"): one.shuffled_goal for one in questions if shuffle}
    train, validation, rows = questions[0].train, questions[0].validation, len(questions[0].goal)
    tuned = fit_streamed_ridge(only(states, train), only(states, validation), asked, _PENALTY_SHARES)
    final = refit_ridge(only(states, train | validation), asked, tuned)
    for (question, name), goal in asked.items():
        error = question.validation_error(in_order(only(states, validation), rows, tuned[question, name].predict), goal)
        probe = final[question, name]
        scores = question.scores(in_order(only(states, question.test), rows, probe.predict))
        question.add(name, "ridge", Reading(site, scores, error, probe))


def _mlp(states: Stream, site: Site, question: Question, decays: Sequence[float], seed: int) -> Reading:
    inputs = tamed(states, question.train)
    train, laps = only(inputs, question.train), -(-_FEWEST_EPOCH_ROWS // int(question.train.sum()))

    def epoch() -> Iterator[tuple[Tensor, Tensor]]:
        """A small table is gone through several times, or training would end after a few steps."""
        for _ in range(laps):
            yield from train()

    network = fit_streamed_mlp(epoch, only(inputs, question.validation), question.goal, decays, seed)
    output = in_order(only(inputs, question.validation | question.test), len(question.goal), network.predict)
    return Reading(site, question.scores(output), question.validation_error(output, question.goal))


def read_sites(
    condition: str,
    activations: Activations,
    questions: Sequence[Question],
    decays: Sequence[float],
    seed: int,
    shuffle: bool,
) -> None:
    """Add to each question's readings. With no `decays` there is no MLP, and `shuffle` adds shuffled labels."""
    with progress(f"Probing {condition}", len(activations.sites)) as advance:
        for site in activations.sites:
            states = stream_of(activations, site)
            for group in _alike(questions):
                _read_by_ridge(states, site, group, condition, shuffle)
            for question in questions if decays else ():
                question.add(condition, "mlp", _mlp(states, site, question, decays, seed))
            advance(1)
