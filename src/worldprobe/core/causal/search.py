"""The choices of every causal test. Validation cases choose an edit, and the strongest of its matched random controls.

Erasing, swapping and steering differ only in the edits that they enter, and in how they measure an effect.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from worldprobe.core.claims import Contrast
from worldprobe.core.subspace import RANDOM_CONTROLS

Edit = TypeVar("Edit", bound=Hashable)

_FINALISTS = 2


@dataclass(frozen=True)
class EditTrial(Generic[Edit]):
    """An `edit`, or the `control` of it with that number, which makes the same pushes in random directions."""

    edit: Edit
    control: int | None = None


class EditSearch(Generic[Edit]):
    """`measure(trials, cases)` gives each trial's effects (m,) in the validation cases that a mask (n,) marks.

    Every trial meets the cases that `opening` (n,) marks, and only the best of each group meet the rest. That takes
    effects which are never negative, such as successes. Among equal edits the one with the greater `preference` leads.
    """

    def __init__(
        self,
        measure: Callable[[Sequence[EditTrial[Edit]], Tensor], Mapping[EditTrial[Edit], Tensor]],
        opening: Tensor,
        preference: Callable[[Edit], Any] = lambda _: 0,
    ) -> None:
        self._measure = measure
        self._opening = opening
        self._preference = preference
        self._effects: dict[EditTrial[Edit], Tensor] = {}

    def enter(self, edits: Iterable[Edit], controls: Iterable[int] = ()) -> None:
        """Measure these `edits`, and these `controls` of each, unless that has been done."""
        numbers = [None, *controls]
        trials = [EditTrial(edit, number) for edit in dict.fromkeys(edits) for number in numbers]
        if new := [trial for trial in trials if trial not in self._effects]:
            self._effects |= self._measure(new, self._opening)

    def effects(self, trial: EditTrial[Edit]) -> tuple[Tensor, Tensor]:
        """The numbers (m,) of the cases that an entered trial has met, and its effect (m,) in each."""
        in_order_met = (~self._opening).int().argsort(stable=True)
        return in_order_met[: len(self._effects[trial])], self._effects[trial]

    def mean_effect(self, trial: EditTrial[Edit]) -> float:
        """The mean effect of an entered `trial`, over the cases in which it is finite."""
        effects = self._effects[trial].float()
        return float(effects.where(effects.isfinite(), torch.nan).nanmean().nan_to_num(0))

    def ranked(self, belongs: Callable[[Edit], bool] = lambda _: True) -> list[Edit]:
        """The entered edits of a group, best first."""
        trials = [trial for trial in self._effects if trial.control is None and belongs(trial.edit)]
        return [trial.edit for trial in self._best_first(trials)]

    def finish(self, groups: Iterable[Callable[[Edit], bool]]) -> None:
        """The best edits of each group meet the remaining cases."""
        self._finish([[EditTrial(edit) for edit in self.ranked(belongs)] for belongs in groups])

    def strongest_control(self, edit: Edit) -> int:
        """The number of the control that the `edit` must beat on the test cases."""
        numbers = range(RANDOM_CONTROLS)
        self.enter([edit], numbers)
        controls = [EditTrial(edit, number) for number in numbers]
        self._finish([self._best_first(controls)])
        return controls.index(self._best_first(controls)[0])

    def _best_first(self, trials: Iterable[EditTrial[Edit]]) -> list[EditTrial[Edit]]:
        """Sorts `trials` by total effect.

        A finalist has met more cases, so it stays ahead of those that it left behind.
        """

        def standing(trial: EditTrial[Edit]) -> tuple[float, Any]:
            return float(self._effects[trial].double().nan_to_num(0, 0, 0).sum()), self._preference(trial.edit)

        return sorted(trials, key=standing, reverse=True)

    def _finish(self, groups: Iterable[Sequence[EditTrial[Edit]]]) -> None:
        """Measures the first trials of each group on the remaining cases, unless even its best has had no effect."""
        leaders = [trial for group in groups if self._effects[group[0]].any() for trial in group[:_FINALISTS]]
        if finalists := [trial for trial in dict.fromkeys(leaders) if len(self._effects[trial]) < len(self._opening)]:
            for trial, effects in self._measure(finalists, ~self._opening).items():
                self._effects[trial] = torch.cat([self._effects[trial], effects])


def why_control_hides(contrast: Contrast) -> str | None:
    """An obstacle, if an edit has its effect on the test cases and fails only because its control has one too."""
    if contrast.verdict == "not supported" and contrast.score.bounds(Contrast.tail)[0] > contrast.smallest:
        return "random edits of that rank and size do about as much or more, so this one shows nothing"
    return None
