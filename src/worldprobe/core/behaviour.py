"""Keys for what a network, a control and a loss do. Code and weights do not show an attribute, a hook or a global."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.context import Context, applied, study_examples, study_of
from worldprobe.core.controls import Control
from worldprobe.core.dataset import Dataset
from worldprobe.core.fingerprints import content_key, is_packaged
from worldprobe.core.layouts import tensors_in
from worldprobe.core.subject import Subject, has_run
from worldprobe.core.task_loss import Loss, task_loss
from worldprobe.errors import InputError
from worldprobe.keys import digest

_RUN_EXAMPLES, _SCORED_EXAMPLES = 16, 128
_MOST_NUMBERS = 2**18
_PROJECTIONS = 3


def outputs_key(context: Context) -> str | None:
    """A key for the model's outputs on some examples, or None if it gives no outputs."""
    subject = context.model.subject
    examples = study_examples(context)
    if not has_run(subject):
        return None
    try:
        with torch.no_grad():
            outputs = [subject.run(examples.take(rows)) for rows in _batches(subject, examples, _RUN_EXAMPLES)]
    except InputError:  # Then no experiment can have used them.
        return None
    return digest([_rounded(tensor) for tensor in tensors_in(outputs).values()])


def controls_key(context: Context, datasets: Sequence[str]) -> str:
    """A key for the data and the states that a user's controls, or the controls of a user's subject, give."""
    # A user's object that is no `Subject` is wrapped in one of ours, but its `read` stays its own.
    is_ours = is_packaged(context.model.subject) and is_packaged(context.model.subject.read)
    parts: list[Any] = []
    for control in context.controls.values():
        given = study_of(context).controls[control.name]
        function = given.function if isinstance(given, Control) else given
        if is_ours and is_packaged(function):
            continue
        for name in datasets:
            if (controlled := applied(control, name)) is not None:
                subject, data = controlled
                states = [_rounded(rows) for rows in subject.sample(data).values()]
                parts.append([control.name, name, data.key, content_key(data.permutation), states])
    return digest(parts)


def loss_key(context: Context, function: Loss) -> str:
    """A key for the loss on some examples, with their own truth and with each target taken from another example."""
    return context.once(lambda: _loss_key(context, function), (loss_key, id(function)))


def _loss_key(context: Context, function: Loss) -> str:
    loss = task_loss(context, function)
    subject = context.model.subject
    examples = study_examples(context)
    parts = []
    with torch.no_grad():
        for rows in _batches(subject, examples, _SCORED_EXAMPLES):
            outputs = subject.run(examples.take(rows))
            exchanged = [loss.exchanged_loss(outputs, rows, target) for target in examples.truth]
            parts.append(torch.stack([loss.true_loss(outputs, rows), *exchanged]))
    return digest([_rounded(losses) for losses in torch.cat(parts, dim=1)])


def _batches(subject: Subject, examples: Dataset, count: int) -> list[Tensor]:
    """Row numbers, about `count` in all, from the first to the last."""
    rows = torch.linspace(0, len(examples) - 1, count, dtype=torch.float64).long().unique()
    return [rows[batch] for batch in subject.batches(examples.take(rows))]


def _rounded(tensor: Tensor) -> list[str]:
    """A tensor's norm and a few random projections, to four digits, which another processor seldom changes."""
    numbers = tensor.detach().to_dense().flatten()
    numbers = numbers[:: 1 + len(numbers) // _MOST_NUMBERS].cpu().double().nan_to_num(0, 0, 0)
    directions = torch.randn(_PROJECTIONS, len(numbers), generator=generator_for(0, "key"), device="cpu").double()
    projections = directions @ numbers / numbers.norm().clamp_min(1e-300)
    return [f"{numbers.norm():.3e}", *(f"{one:z.3f}" for one in projections.tolist())]
