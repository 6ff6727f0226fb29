"""The user's loss, on any examples, against their own truth or another's."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from worldprobe.core.answer_loss import AnswerLoss, BoundAnswerLoss
from worldprobe.core.context import Context, study_examples
from worldprobe.core.dataset import Dataset
from worldprobe.core.layouts import Layout, Place, map_tensors, nearly_equal, tensors_in
from worldprobe.core.steps import last_steps
from worldprobe.core.subject import Subject, spread_rows
from worldprobe.errors import InputError
from worldprobe.machine.memory import free_memory

Loss = Callable[[Any, dict[str, Tensor]], Tensor] | AnswerLoss
"""From a network's outputs and the truth, to how wrong they are: (n,) or (n, steps)."""


class TaskLoss:
    """The user's loss `function`. Making one checks it on a few of the `examples`, as the `subject` answers them."""

    def __init__(self, function: Loss, subject: Subject, examples: Dataset) -> None:
        if not (callable(function) or isinstance(function, AnswerLoss)):
            raise InputError(f"The loss is a {type(function).__name__}. Give a function of (outputs, truth).")
        self._function = BoundAnswerLoss(function, subject, examples) if isinstance(function, AnswerLoss) else function
        self.mask = examples.mask
        self._truth = {name: target.values for name, target in examples.truth.items()}
        self._per_step = {name for name, target in examples.truth.items() if target.per_step}
        self._count = len(examples)
        self._layouts = subject.output_layouts(examples)
        if not self._layouts:
            raise InputError("The outputs hold no tensor with a row for each example. Return one, such as the logits.")
        rows = _trial_rows(subject, examples)
        outputs = subject.run(examples.take(rows))
        first = tensors_in(outputs)[next(iter(self._layouts))]
        # A language model hands some of its logits to the CPU. The loss gets them all where the model is.
        self._device = torch.device(subject.device) if first.is_cpu else first.device
        self._moves_outputs = first.device != self._device
        self._needs_all_examples, losses = self._first_losses(outputs, rows)
        self._require_sound(losses, rows)
        self.has_steps = losses.ndim == 2
        self.read_outputs = self._find_read_outputs(outputs, rows)
        subject.cover_outputs(self.read_outputs)
        self._require_nothing_else_read(outputs, rows)
        if not self.has_steps:  # Then an output (n, k) holds classes, even if there are as many steps.
            for place, tensor in tensors_in(outputs).items():
                if tensor.ndim == 2 and (layout := self._layouts.get(place)) and layout.merged is None:
                    self._layouts[place] = Layout(layout.examples)

    def _find_read_outputs(self, outputs: Any, rows: Tensor) -> dict[Place, bool]:
        """Finds the outputs that matter to the loss, each with whether any step before an example's last does."""
        before = self.true_loss(outputs, rows)

        def matters(wanted: Place, among: Tensor | None) -> bool:
            """Whether the loss changes with the output `wanted`, at the steps `among` (b, steps) or else at all."""

            def exchanged(place: Place, view: Tensor) -> Tensor:
                if place != wanted:
                    return view
                theirs = view.roll(1, dims=0)
                if among is None:
                    return theirs
                chosen = among[:, : view.shape[1]].to(view.device)
                return theirs.where(chosen.view(*chosen.shape, *[1] * (view.ndim - 2)), view)

            after = self.true_loss(self._mapped(outputs, len(rows), exchanged), rows)
            return not torch.allclose(before, after, rtol=1e-4, atol=0)

        read = [place for place in self._layouts if matters(place, None)]
        if self.mask is None:
            return dict.fromkeys(read, False)
        earlier = torch.arange(self.mask.shape[1]) < last_steps(self.mask[rows])[:, None]
        return {place: self._layouts[place].steps is not None and matters(place, earlier) for place in read}

    def _require_nothing_else_read(self, outputs: Any, rows: Tensor) -> None:
        """Refuses the loss unless a row that has another example's outputs and truth also has that example's loss."""
        own = self.true_loss(outputs, rows)
        if self._needs_all_examples or not own.equal(self.true_loss(outputs, rows)):  # The loss may draw numbers.
            return
        moved = self._mapped(outputs, len(rows), lambda _, view: view.roll(1, dims=0))
        if not nearly_equal(own.roll(1), self.true_loss(moved, rows.roll(1))):
            raise InputError(
                "The loss reads something of the network that is not among its outputs' tensors, or mixes up the "
                "examples. Have the network return that as a tensor, and compute each example's loss from its own row."
            )

    def _first_losses(self, outputs: Any, rows: Tensor) -> tuple[bool, Any]:
        """Whether the loss must be given all examples at once, and what it returns for the `outputs` of these `rows`.

        A loss may look up labels of its own for all examples. On a few rows, such a loss fails or returns too many.
        """
        truth = self.truth_of(rows)
        try:
            found = self._call(outputs, rows, truth)
        except Exception as error:  # The user's code can fail in any way.
            return True, self._on_all_examples_or_refuse(outputs, rows, error)
        if self._count > len(rows) and isinstance(found, Tensor) and found.shape[:1] == (self._count,):
            return True, self._on_all_examples(outputs, rows, truth)
        return False, found

    def _on_all_examples_or_refuse(self, outputs: Any, rows: Tensor, error: Exception) -> Tensor:
        """Tries again a loss that has raised an `error` on a few `rows`. If that fails too, the `error` is reported."""
        truth = self.truth_of(rows)
        tensors = tensors_in(outputs).values()
        # The logits of all examples can be too large to hold, and a mere slip in the loss must not end the process.
        if (
            sum(tensor.numel() * tensor.element_size() for tensor in tensors) * self._count / len(rows)
            < free_memory(self._device).size
        ):
            with suppress(Exception):
                return self._on_all_examples(outputs, rows, truth)
        shapes = ", ".join(f"{name} {tuple(values.shape)}" for name, values in truth.items())
        given = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise InputError(
            f"loss(outputs, truth) fails on {len(rows)} examples ({type(error).__name__}: {error}). "
            f"It was given outputs of shape {given}, and the truth {shapes}."
        ) from error

    def _require_sound(self, losses: object, rows: Tensor) -> None:
        """Refuses what the loss has returned for these `rows`, unless that is finite, for each row or for each step."""
        wanted = [(len(rows),), *([] if self.mask is None else [(len(rows), self.mask.shape[1])])]
        if not isinstance(losses, Tensor) or losses.shape not in wanted:
            what = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise InputError(
                f"For {len(rows)} examples the loss gives {what}. Return a tensor of shape "
                f"{' or '.join(map(str, wanted))}: use reduction='none', and average over any further axis."
            )
        if not self.for_each_example(losses.cpu(), rows).isfinite().all():
            raise InputError("The loss gives inf or NaN on the network's own outputs. Mend it, or mask those steps.")

    def truth_of(self, examples: Tensor) -> dict[str, Tensor]:
        """Returns copies of each target's values for the `examples` (b,) with these numbers."""
        return {name: values[examples] for name, values in self._truth.items()}

    def values_of(self, target: str) -> Tensor:
        """Returns the `target`'s values in all examples, as the loss is given them. They are no copy."""
        return self._truth[target]

    def _call(self, outputs: Any, examples: Tensor, truth: Mapping[str, Tensor]) -> Tensor:
        if isinstance(self._function, BoundAnswerLoss):
            return self._function(outputs, truth, examples)
        # NumPy's numbers are float64, which PyTorch's losses will not mix with a network's float32.
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors_in(outputs).values())
        given = {name: one if is_double or one.dtype != torch.float64 else one.float() for name, one in truth.items()}
        if self._moves_outputs:
            outputs = map_tensors(lambda _, tensor: tensor.to(self._device), outputs)
        return self._function(outputs, {name: values.to(self._device, copy=True) for name, values in given.items()})

    def __call__(self, outputs: Any, examples: Tensor, truth: Mapping[str, Tensor]) -> Tensor:
        """The loss (b,) or (b, steps) on the CPU, of the `examples`' (b,) `outputs`, if the `truth` were theirs."""
        if self._needs_all_examples:
            return self._on_all_examples(outputs, examples, truth)
        return self._call(outputs, examples, truth).float().cpu()

    def _on_all_examples(self, outputs: Any, examples: Tensor, truth: Mapping[str, Tensor]) -> Tensor:
        """Calls the loss with a row for every example, and keeps those of the `examples`. The others are fillers."""
        place = torch.zeros(self._count, dtype=torch.long).index_copy(0, examples, torch.arange(len(examples)))
        whole = self._mapped(outputs, len(examples), lambda _, view: view[place.to(view.device)])
        every = {name: self._truth[name].index_copy(0, examples, truth[name]) for name in truth}
        found = self._call(whole, torch.arange(self._count), every)
        return found.float().cpu()[examples] if found.ndim else found

    def for_each_example(self, losses: Tensor, examples: Tensor) -> Tensor:
        """Returns one loss (b,) for each example. `losses` (b, steps) are averaged over its real steps."""
        if losses.ndim == 1 or self.mask is None:
            return losses
        return losses.where(self.mask[examples], 0).sum(dim=1) / self.mask[examples].sum(dim=1)

    def true_loss(self, outputs: Any, examples: Tensor) -> Tensor:
        """Returns the loss (b,) of each of the `examples` (b,) against its own truth."""
        return self.for_each_example(self(outputs, examples, self.truth_of(examples)), examples)

    def exchanged_loss(self, outputs: Any, examples: Tensor, target: str) -> Tensor:
        """Returns the loss (b,) if each example had the `target` of the one before it.

        No step gets that one's padding.
        """
        truth = self.truth_of(examples)
        theirs = truth[target].roll(1, dims=0)
        if target in self._per_step and self.mask is not None:
            is_padding = ~self.mask[examples].roll(1, dims=0)
            theirs[is_padding] = truth[target][is_padding]
        return self.for_each_example(self(outputs, examples, truth | {target: theirs}), examples)

    def _mapped(self, outputs: Any, count: int, change: Callable[[Place, Tensor], Tensor]) -> Any:
        """Returns the `outputs` with a `change` to each tensor that has examples, seen as (examples, steps, ...)."""

        def changed(place: Place, tensor: Tensor) -> Tensor:
            layout = self._layouts.get(place)
            return tensor if layout is None else layout.restore(change(place, layout.view(tensor, count)))

        return map_tensors(changed, outputs)

    def best_constant(self, outputs: Any, examples: Tensor) -> Callable[[Any, int], Any]:
        """Finds the average of these `outputs` with the least loss.

        The function that it returns puts that average in place of the outputs of any number of examples.

        A search by gradient would leave the range of outputs that the loss is meant for, such as probabilities.
        """
        averages: dict[Place, list[Tensor]] = {}

        def average(place: Place, view: Tensor) -> Tensor:
            if self.mask is not None and self._layouts[place].steps is not None:
                rows = view[self.mask[examples, : view.shape[1]].to(view.device)]
            else:
                rows = view[:, 0]
            averages[place] = _averages(rows.float())
            return view

        def constant(kinds: Mapping[Place, int]) -> Callable[[Any, int], Any]:
            return lambda given, count: self._mapped(
                given, count, lambda place, view: averages[place][kinds[place]].to(view).expand_as(view)
            )

        def loss_of(kinds: Mapping[Place, int]) -> float:
            try:
                losses = self.true_loss(constant(kinds)(outputs, len(examples)), examples)
            except (RuntimeError, ValueError):  # A loss on a variance, say, refuses an average that is made for logits.
                return torch.inf
            return float(losses.mean().nan_to_num(torch.inf))

        self._mapped(outputs, len(examples), average)
        every_kind = range(len(next(iter(averages.values()))))
        best = min((dict.fromkeys(averages, kind) for kind in every_kind), key=loss_of)
        if len(self.read_outputs) > 1:  # One output may be amounts, and another logits.
            for place in self.read_outputs:
                best = min((best | {place: kind} for kind in every_kind), key=loss_of)
        return constant(best)


def task_loss(context: Context, function: Loss) -> TaskLoss:
    examples = study_examples(context)
    with torch.no_grad():
        return context.once(lambda: TaskLoss(function, context.model.subject, examples), (TaskLoss, id(function)))


def are_probabilities(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _averages(rows: Tensor) -> list[Tensor]:
    """The averages of outputs (m, ...): as amounts, as logits of separate events, and as logits of one choice."""
    mean = rows.mean(dim=0)
    of_events = rows.sigmoid().mean(dim=0).logit(1e-7)
    of_a_choice = rows.softmax(dim=-1).mean(dim=0).clamp_min(1e-30).log() if rows.ndim > 1 else mean
    if are_probabilities(rows):
        # On CUDA, binary cross-entropy meets a number outside 0 to 1 with an assertion that the process cannot survive.
        of_events = of_events.clamp(0, 1)
        of_a_choice = mean
    return [mean, rows.median(dim=0).values, of_events, of_a_choice]


def _trial_rows(subject: Subject, examples: Dataset) -> Tensor:
    """A few row numbers. They are not as many as the steps, so that a loss with the steps first cannot pass."""
    rows = spread_rows(len(examples))
    rows = rows[subject.batches(examples.take(rows))[0]]
    return rows[1:] if examples.mask is not None and len(rows) == examples.mask.shape[1] > 2 else rows
