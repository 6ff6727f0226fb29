"""The user's loss, on any examples, against their own truth or another's."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from worldprobe.core.answer_loss import AnswerLoss, BoundAnswerLoss
from worldprobe.core.context import Context
from worldprobe.core.dataset import Dataset
from worldprobe.core.layouts import Layout, Place, map_tensors, nearly_equal, tensors_in
from worldprobe.core.steps import last_steps
from worldprobe.core.subject import Subject, spread_rows
from worldprobe.errors import InputError

Loss = Callable[[Any, dict[str, Tensor]], Tensor] | AnswerLoss
"""From a network's outputs and the truth, to how wrong they are: (n,) or (n, steps)."""


class TaskLoss:
    """`function` is checked on a few of the `examples`, as `subject` answers them."""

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
        self._needs_all_examples = False
        self.has_steps = self._checked(outputs, rows).ndim == 2
        self._read = self._outputs_read(outputs, rows)
        subject.cover_outputs(self._read)
        self._require_nothing_else_read(outputs, rows)
        if not self.has_steps:  # Then an output (n, k) holds classes, even if there are as many steps.
            flat = [at for at, tensor in tensors_in(outputs).items() if tensor.ndim == 2 and at in self._layouts]
            flat = [at for at in flat if self._layouts[at].merged is None]
            self._layouts |= {at: Layout(self._layouts[at].examples) for at in flat}

    def _outputs_read(self, outputs: Any, rows: Tensor) -> dict[Place, bool]:
        """Those whose values matter to the loss, each with whether any step before an example's last does."""
        before = self.true_loss(outputs, rows)

        def matters(wanted: Place, among: Tensor | None) -> bool:
            def exchanged(place: Place, view: Tensor) -> Tensor:
                if place != wanted:
                    return view
                chosen = (
                    None if among is None else among[(slice(None), slice(view.shape[1]), *[None] * (view.ndim - 2))]
                )
                return (
                    view.roll(1, dims=0) if chosen is None else view.roll(1, dims=0).where(chosen.to(view.device), view)
                )

            after = self.true_loss(self._mapped(outputs, len(rows), exchanged), rows)
            return not torch.allclose(before, after, rtol=1e-4, atol=0)

        read = [place for place in self._layouts if matters(place, None)]
        if self.mask is None:
            return dict.fromkeys(read, False)
        earlier = torch.arange(self.mask.shape[1]) < last_steps(self.mask[rows])[:, None]
        return {place: self._layouts[place].steps is not None and matters(place, earlier) for place in read}

    def _require_nothing_else_read(self, outputs: Any, rows: Tensor) -> None:
        """With the outputs and the truth of another example, a row must have that example's loss."""
        own = self.true_loss(outputs, rows)
        if self._needs_all_examples or not own.equal(self.true_loss(outputs, rows)):  # The loss may draw numbers.
            return
        moved = self._mapped(outputs, len(rows), lambda _, view: view.roll(1, dims=0))
        if not nearly_equal(own.roll(1), self.true_loss(moved, rows.roll(1))):
            raise InputError(
                "The loss reads something of the network that is not among its outputs' tensors, or mixes up the "
                "examples. Have the network return that as a tensor, and compute each example's loss from its own row."
            )

    def _checked(self, outputs: Any, rows: Tensor) -> Tensor:
        try:
            found = self._call(outputs, rows, self.truth_of(rows))
            # One that looks up labels of its own has a row for every example, and so must be given them all.
            self._needs_all_examples = self._count > len(rows) and getattr(found, "shape", ())[:1] == (self._count,)
        except Exception as error:  # The user's code can fail in any way.
            self._needs_all_examples = True
            try:
                found = self(outputs, rows, self.truth_of(rows))
            except Exception:
                shapes = ", ".join(f"{name} {tuple(values.shape)}" for name, values in self.truth_of(rows).items())
                given = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_in(outputs).values())
                raise InputError(
                    f"loss(outputs, truth) fails on {len(rows)} examples ({type(error).__name__}: {error}). "
                    f"It was given outputs of shape {given}, and the truth {shapes}."
                ) from error
        else:
            found = self(outputs, rows, self.truth_of(rows)) if self._needs_all_examples else found
        wanted = [(len(rows),), *([] if self.mask is None else [(len(rows), self.mask.shape[1])])]
        if not isinstance(found, Tensor) or found.shape not in wanted:
            what = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise InputError(
                f"For {len(rows)} examples the loss gives {what}. Return a tensor of shape "
                f"{' or '.join(map(str, wanted))}: use reduction='none', and average over any further axis."
            )
        if not self.for_each_example(found.cpu(), rows).isfinite().all():
            raise InputError("The loss gives inf or NaN on the network's own outputs. Mend it, or mask those steps.")
        return found

    def truth_of(self, examples: Tensor) -> dict[str, Tensor]:
        """Copies, for these example numbers (b,)."""
        return {name: values[examples] for name, values in self._truth.items()}

    def values_of(self, target: str) -> Tensor:
        """Of all examples, as the loss is given them. It is no copy."""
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
        """(b,) or (b, steps) on the CPU, for the `outputs` of these `examples` (b,), if the `truth` were theirs."""
        if not self._needs_all_examples:
            return self._call(outputs, examples, truth).float().cpu()
        place = torch.zeros(self._count, dtype=torch.long).index_copy(0, examples, torch.arange(len(examples)))
        whole = self._mapped(outputs, len(examples), lambda _, view: view[place.to(view.device)])
        every = {name: self._truth[name].index_copy(0, examples, truth[name]) for name in truth}
        found = self._call(whole, torch.arange(self._count), every)
        return found.float().cpu()[examples] if found.ndim else found

    def for_each_example(self, losses: Tensor, examples: Tensor) -> Tensor:
        """(b,): the mean over real steps."""
        if losses.ndim == 1 or self.mask is None:
            return losses
        return losses.where(self.mask[examples], 0).sum(dim=1) / self.mask[examples].sum(dim=1)

    def true_loss(self, outputs: Any, examples: Tensor) -> Tensor:
        """(b,)."""
        return self.for_each_example(self(outputs, examples, self.truth_of(examples)), examples)

    def exchanged_loss(self, outputs: Any, examples: Tensor, target: str) -> Tensor:
        """(b,), if each example had the `target` of the one before it. No step gets that example's padding."""
        truth = self.truth_of(examples)
        theirs = truth[target].roll(1, dims=0)
        if target in self._per_step and self.mask is not None:
            is_padding = ~self.mask[examples].roll(1, dims=0)
            theirs[is_padding] = truth[target][is_padding]
        return self.for_each_example(self(outputs, examples, truth | {target: theirs}), examples)

    def _mapped(self, outputs: Any, count: int, change: Callable[[Place, Tensor], Tensor]) -> Any:
        """With a `change` to each tensor that has examples, which it sees as (examples, steps, ...)."""

        def changed(place: Place, tensor: Tensor) -> Tensor:
            layout = self._layouts.get(place)
            return tensor if layout is None else layout.restore(change(place, layout.view(tensor, count)))

        return map_tensors(changed, outputs)

    def best_constant(self, outputs: Any, examples: Tensor) -> Callable[[Any, int], Any]:
        """Of the averages of these `outputs`, the one with the least loss. It takes the place of any others.

        A search by gradient would leave the range of outputs that the loss is meant for, such as probabilities.
        """
        averages: dict[Place, list[Tensor]] = {}

        def average(place: Place, view: Tensor) -> Tensor:
            has_steps = self.mask is not None and self._layouts[place].steps is not None
            rows = view[self.mask[examples, : view.shape[1]].to(view.device)] if has_steps else view[:, 0]  # type: ignore[index]
            averages[place] = list(_averages(rows.float()))
            return view

        def constant(kinds: Mapping[Place, int]) -> Callable[[Any, int], Any]:
            return lambda given, count: self._mapped(
                given, count, lambda place, view: averages[place][kinds[place]].to(view).expand_as(view)
            )

        def loss_of(kinds: Mapping[Place, int]) -> float:
            try:
                losses = self.true_loss(constant(kinds)(outputs, len(examples)), examples)
            except (RuntimeError, ValueError):  # A loss on probabilities refuses an average that is made for logits.
                return torch.inf
            return float(losses.mean().nan_to_num(torch.inf))

        self._mapped(outputs, len(examples), average)
        every_kind = range(len(next(iter(averages.values()))))
        best = min((dict.fromkeys(averages, kind) for kind in every_kind), key=loss_of)
        for place in self._read if len(self._read) > 1 else ():  # One output may be amounts, and another logits.
            best = min((best | {place: kind} for kind in every_kind), key=loss_of)
        return constant(best)


def task_loss(context: Context, function: Loss) -> TaskLoss:
    examples = context._study._examples or context.dataset(context.first_dataset)
    with torch.no_grad():
        return context.once(lambda: TaskLoss(function, context.model.subject, examples), (TaskLoss, id(function)))


def _averages(rows: Tensor) -> Iterator[Tensor]:
    """Of outputs (m, ...): as amounts, as logits of separate events, and as logits of one choice."""
    yield rows.mean(dim=0)
    yield rows.median(dim=0).values
    yield rows.sigmoid().mean(dim=0).logit(1e-7)
    yield rows.softmax(dim=-1).mean(dim=0).clamp_min(1e-30).log() if rows.ndim > 1 else rows.mean(dim=0)


def _trial_rows(subject: Subject, examples: Dataset) -> Tensor:
    """A few row numbers. They are not as many as the steps, so that a loss with the steps first cannot pass."""
    rows = spread_rows(len(examples))
    rows = rows[subject.batches(examples.take(rows))[0]]
    return rows[1:] if examples.mask is not None and len(rows) == examples.mask.shape[1] > 2 else rows
