"""The histories of a network that takes a sequence of inputs: two sequences are cut at one step and joined."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from worldprobe.core.context import Context
from worldprobe.core.dataset import Dataset
from worldprobe.core.dynamics.histories import DrivableHistories, SplicedRows, Unsuited
from worldprobe.core.dynamics.output_forms import OutputForms
from worldprobe.core.dynamics.step_inputs import StepInputs, Tensors
from worldprobe.core.dynamics.values import hashes
from worldprobe.core.sites import Intervention
from worldprobe.core.steps import Steps
from worldprobe.core.subject import read_or_miss
from worldprobe.core.task_loss import Loss, task_loss
from worldprobe.store.activations import SiteName

_HASHED_NUMBERS = 2**22


class SplicedHistories(DrivableHistories):
    """The histories in the study's dataset of steps. Making them may raise `Unsuited`."""

    def __init__(self, context: Context, loss: Loss | None) -> None:
        data = context.model.dataset("steps")
        steps: Steps = data.inputs
        self.examples: Dataset = steps.examples
        self._subject = context.model.subject
        given: StepInputs | None = self._subject.step_inputs(self.examples)
        if given is None:
            raise Unsuited(
                "inputs that can be cut at a step and joined to another example's, such as a module's tensors or "
                "token ids"
            )
        if given.looks_ahead:
            raise Unsuited("a network that does not look ahead. In this one, a step depends on the inputs after it")
        self.inputs = given
        self._loss = None if loss is None else task_loss(context, loss)
        whole = {
            name: target.take(steps.example) for name, target in self.examples.truth.items() if not target.per_step
        }
        super().__init__(context.model, data, data.truth | whole, steps.example, steps.step)

    @cached_property
    def forms(self) -> OutputForms:
        return OutputForms(self._subject, self.examples, self.inputs, self._loss)

    def inputs_into(self, rows: Tensor) -> list[Tensor]:
        return list(self.inputs.at(self.example[rows], self.step[rows]).values())

    def pasts(self, rows: Tensor) -> Tensor:
        def with_one_future(some: Tensor) -> Tensors:
            return self.inputs.spliced(self.example[some], torch.zeros_like(some), self.step[some])

        parts = rows.split(1 + _HASHED_NUMBERS // sum(part[0].numel() for part in self.inputs.tensors.values()))
        return torch.cat([hashes(with_one_future(some).values(), len(some)) for some in parts])

    def batches(self, count: int) -> Sequence[Tensor]:
        return self._subject.batches(Dataset(torch.empty(count)))

    def steps_of(
        self, inputs: Tensors, like: Tensor, example: Tensor, step: Tensor, mask: Tensor | None = None
    ) -> Dataset:
        """A row for each `step` (r,) of an `example` (r,), among m new examples with these `inputs`.

        They have the noise, and by default the mask, of the recorded examples that are numbered `like` (m,).
        """
        assert self.examples.mask is not None
        mask = self.examples.mask[like] if mask is None else mask
        # With groups and a split, nothing has to search the new examples for equal inputs.
        examples = Dataset(inputs, mask=mask, groups=like, split=["unused"] * len(like)).replace(seed=self.data.seed)
        examples.numbers = self.examples.numbers[like]
        return Dataset(Steps(examples, example, step))

    def joined(self, splices: SplicedRows, count: int = 1) -> Dataset:
        """Returns a dataset with a row for each of `count` steps of each splice, from the step of the splice on."""
        assert self.examples.mask is not None
        earlier, later = (self.example[rows] for rows in splices)
        cuts = self.step[splices.later]
        is_later = torch.arange(self.examples.mask.shape[1]) > cuts[:, None]
        mask = self.examples.mask[later].where(is_later, self.examples.mask[earlier])
        example = torch.arange(len(cuts)).repeat_interleave(count)
        steps = cuts[:, None] + torch.arange(count)
        return self.steps_of(self.inputs.spliced(earlier, later, cuts), later, example, steps.flatten(), mask)

    def _steps_from(self, rows: Tensor) -> Tensor:
        """The numbers (m, 1 + horizon) of each row's own step and of those after it."""
        return self.step[rows, None] + torch.arange(1 + self.horizon)

    def held_at(self, rows: Tensor, sites: Sequence[SiteName]) -> dict[SiteName, Tensor]:
        batches = (SplicedRows(rows[batch], rows[batch]) for batch in self.batches(len(rows)))
        parts = [read_or_miss(self._subject, self.joined(batch), sites) for batch in batches]
        return {site: torch.cat([part[site] for part in parts]) for site in sites}

    def run(self, splices: SplicedRows, edits: Sequence[Intervention] = ()) -> Any:
        return self._subject.run(self.joined(splices), edits)

    def read(self, splices: SplicedRows, site: SiteName) -> Tensor:
        states = read_or_miss(self._subject, self.joined(splices, 1 + self.horizon), [site])[site]
        return states.unflatten(0, (-1, 1 + self.horizon))

    def read_routes(self, starts: Tensor, inputs: Tensors, is_real: Tensor, site: SiteName) -> Tensor:
        route, place = is_real.nonzero().T
        rows = self.steps_of(inputs, self.example[starts], route, self.step[starts][route] + place)
        return read_or_miss(self._subject, rows, [site])[site]

    def outputs(self, splices: SplicedRows) -> list[Tensor]:
        return list(self.forms.at(self.run(splices), self._steps_from(splices.later)).values())

    def output_words(self) -> str:
        return self.forms.words

    def preferences(self, outputs: Any, later: Tensor, unrelated: Tensor, target: str) -> Tensor:
        loss = self._loss
        examples = self.example[later]
        steps = self._steps_from(later)
        assert loss is not None
        case = torch.arange(len(later))[:, None]
        values = self.examples.truth[target].values

        def losses(sources: Tensor, at: Tensor) -> Tensor:
            """The loss if the target were that of the `sources` (m,) `at` some steps (m, h)."""
            truth = loss.truth_of(examples)
            truth[target][case, at] = values[self.example[sources, None], at]
            return loss(outputs, examples, truth)

        def by_step(sources: Tensor) -> Tensor:
            if loss.has_steps:
                return losses(sources, steps)[case, steps].T
            # Such a loss shows one step's part only if the truth changes at that step alone.
            return torch.stack([losses(sources, at) for at in steps.split(1, dim=1)])

        # Subtracting first gives exactly 0 for a loss that ignores the target. The mean of equal floats may round.
        return (torch.stack([by_step(sources) for sources in unrelated.T]) - by_step(later)).mean(dim=0)
