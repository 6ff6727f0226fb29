"""The form in which two outputs are compared. Logits that differ can mean the same, so they become probabilities."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.histories import Unsuited
from worldprobe.core.dynamics.step_inputs import StepInputs
from worldprobe.core.layouts import Place, map_tensors, nearly_equal, tensors_in
from worldprobe.core.subject import Subject
from worldprobe.core.task_loss import TaskLoss, are_probabilities

Form = Callable[[Tensor], Tensor]

_TRIAL_EXAMPLES = 128
# In standard errors: how much likelier the next tokens must be under an output than under their own frequencies.
_CLEARLY = 3


def _softmax(logits: Tensor) -> Tensor:
    return logits.softmax(dim=-1)


def _unchanged(values: Tensor) -> Tensor:
    return values


class OutputForms:
    """The form of each output with steps that the `loss` reads, or with no loss of each that is no hidden state.

    `next_token` is the place of the one that predicts the network's next input, if that is a token.
    """

    def __init__(self, subject: Subject, examples: Dataset, inputs: StepInputs, loss: TaskLoss | None) -> None:
        self._loss = loss
        self._layouts = subject.output_layouts(examples)
        places = [
            at for at in (inputs.outputs if loss is None else loss.read_outputs) if self._layouts[at].steps is not None
        ]
        if not places:
            read = "" if loss is None else " that the loss reads, and that differs from one example to another"
            raise Unsuited(f"a network that gives an output at each step{read}")
        rows = examples.train.nonzero()[:_TRIAL_EXAMPLES, 0]
        self._rows = rows[subject.batches(examples.take(rows))[0]]
        self._trial = subject.run(examples.take(self._rows))
        assert examples.mask is not None
        self._real = examples.mask[self._rows]
        unknown = [] if inputs.probabilities else places
        self.next_token = next((at for at in unknown if self._predicts_tokens(at, inputs)), None)
        self._forms = {at: inputs.probabilities or self._form_of(at) for at in places}
        del self._trial

    @property
    def words(self) -> str:
        return "outputs" if _unchanged in self._forms.values() else "output probabilities"

    def _view(self, outputs: Any, place: Place, count: int) -> Tensor:
        """Returns the output at this `place` for `count` examples, as (count, steps, ..., k)."""
        view = self._layouts[place].view(tensors_in(outputs)[place], count)
        return view if view.ndim > 2 else view[:, :, None]

    def at(self, outputs: Any, steps: Tensor) -> dict[Place, Tensor]:
        """Returns each of the `outputs` of m examples at their own `steps` (m, h), as (m, h, k) on the CPU."""
        case = torch.arange(len(steps))[:, None]
        return {
            place: form(self._view(outputs, place, len(steps))[case, steps].float().cpu()).flatten(2)
            for place, form in self._forms.items()
        }

    def _real_values(self, place: Place, among: Tensor) -> Tensor:
        """Returns the trial's output (m, ..., k) at the steps that the mask `among` marks."""
        return self._view(self._trial, place, len(self._rows))[among.nonzero(as_tuple=True)].float().cpu()

    def _predicts_tokens(self, place: Place, inputs: StepInputs) -> bool:
        if len(inputs.axes) != 1 or (tokens := inputs.tensors[next(iter(inputs.axes))]).is_floating_point():
            return False
        has_next = self._real & self._real.roll(-1, dims=1)
        has_next[:, -1] = False
        values = self._real_values(place, has_next)
        if tokens.ndim != 2 or values.ndim != 2 or not 0 <= int(tokens.min()) <= int(tokens.max()) < values.shape[1]:
            return False
        following = tokens[self._rows].roll(-1, dims=1)[has_next].long()
        probabilities = values if are_probabilities(values) else _softmax(values)
        given = probabilities.gather(1, following[:, None])[:, 0]
        # Probabilities, unlike their logarithms, let no few bad misses hide that it predicts the others.
        gains = given - probabilities.mean(dim=0)[following]
        return bool(gains.mean() > _CLEARLY * gains.std() / math.sqrt(max(len(gains), 1)))

    def _form_of(self, place: Place) -> Form:
        values = self._real_values(place, self._real)
        if are_probabilities(values):
            return _unchanged
        are_logarithms = values.shape[-1] > 1 and bool(values.logsumexp(dim=-1).abs().max() < 1e-3)
        if place == self.next_token or are_logarithms:
            return _softmax
        if self._loss is None:
            return _unchanged
        try:
            if values.shape[-1] > 1 and self._ignores_a_shift(place):
                return _softmax
            return torch.sigmoid if self._bends_as_a_logistic_loss(place) else _unchanged
        except (RuntimeError, ValueError):  # A loss that refuses some numbers is no loss on logits.
            return _unchanged

    def _loss_after(self, place: Place, change: Form) -> Tensor:
        """Returns the loss (b,) of the trial's examples, after a `change` to the output at one `place`."""
        assert self._loss is not None
        changed = map_tensors(lambda at, tensor: change(tensor) if at == place else tensor, self._trial)
        return self._loss.true_loss(changed, self._rows)

    def _ignores_a_shift(self, place: Place) -> bool:
        """Whether the loss ignores a number that is added to all of the last axis, as one that takes a softmax does."""
        layout = self._layouts[place]
        count = len(self._rows)

        def shifted(tensor: Tensor) -> Tensor:
            view = layout.view(tensor, count)
            shifts = torch.arange(math.prod(view.shape[:-1])).remainder(3).add(1).view(*view.shape[:-1], 1)
            return layout.restore(view + shifts.to(view))

        return nearly_equal(self._loss_after(place, _unchanged), self._loss_after(place, shifted))

    def _bends_as_a_logistic_loss(self, place: Place) -> bool:
        """Whether loss(x) + loss(-x) - 2 loss(0) goes as log cosh(x / 2), as it does under binary cross-entropy."""

        def loss_at(value: float) -> Tensor:
            return self._loss_after(place, lambda tensor: torch.full_like(tensor, value)).mean()

        def bend(size: float) -> float:
            return float(loss_at(size) + loss_at(-size) - 2 * loss_at(0.0)) / math.log(math.cosh(size / 2))

        return bend(1) > 0 and math.isclose(bend(1), bend(4), rel_tol=0.02)
