"""What the causal test needs of this study: edits of a question's tokens, and the answers about both objects."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.seeds import generator_for
from worldprobe.core.causal.random_directions import unread_directions
from worldprobe.core.causal.search import Edit, EditSearch, EditTrial
from worldprobe.core.sites import Intervention
from worldprobe.papers.spatial.experiments.answers import Answers, ask
from worldprobe.papers.spatial.experiments.conditions import SpatialContext

_OPENING_SHARE = 0.4


@dataclass(frozen=True, eq=False)
class Move:
    """Moves states by what it takes to give them the coordinates `goal` (r,) in `read` (r, d), along `write`."""

    read: Tensor
    write: Tensor
    goal: Tensor

    def __call__(self, states: Tensor) -> Tensor:
        return states + (self.goal.to(states) - states @ self.read.to(states).T) @ self.write.to(states)


@dataclass(frozen=True)
class MoveDirections:
    """An edit measures states in `read` (r, d), and moves them along the orthonormal `basis` (r, d).

    Each of its `controls` (count, r, d) moves each state exactly as far, in a way that leaves that measurement alone.
    """

    read: Tensor
    basis: Tensor
    controls: Tensor

    @classmethod
    def among(cls, states: Tensor, labels: Tensor, read: Tensor, basis: Tensor, seed: int) -> "MoveDirections":
        """The controls are ways in which the training `states` (m, d) vary while their `labels` (m,) do not."""
        generator = generator_for(seed, "random edits")
        return cls(read, basis, unread_directions(states, states @ read.T, labels, len(basis), generator))

    def write(self, control: int | None) -> Tensor:
        return self.basis if control is None else self.controls[control]

    def move_to(self, goal: Tensor, control: int | None) -> Move:
        return Move(self.read, self.write(control), goal)


@dataclass(frozen=True)
class Questioning(Generic[Edit]):
    """A case is two rows of a table of questions, one about each object.

    `interventions(trial, rows)` makes a trial in those rows, and `effect(answers, rows)` scores each case, from 0 to 1.
    """

    context: SpatialContext
    interventions: Callable[[EditTrial[Edit], pd.DataFrame], list[Intervention]]
    effect: Callable[[Answers, pd.DataFrame], Tensor]

    def answers(
        self, rows: pd.DataFrame, trials: Iterable[EditTrial[Edit] | None]
    ) -> dict[EditTrial[Edit] | None, Answers]:
        """Asks the questions in `rows` under each of the `trials`, where None stands for no edit."""
        return ask(self.context, rows, {trial: self.interventions(trial, rows) if trial else [] for trial in trials})

    def search(self, rows: pd.DataFrame, preference: Callable[[Edit], Any] = lambda _: 0) -> EditSearch[Edit]:
        """Returns a search among edits, which is scored on these validation `rows`."""

        def measure(trials: Sequence[EditTrial[Edit]], cases: Tensor) -> dict[EditTrial[Edit], Tensor]:
            some = rows[cases.repeat_interleave(2).numpy()]
            answers = self.answers(some, trials)
            return {trial: self.effect(answers[trial], some) for trial in trials}

        count = len(rows) // 2
        return EditSearch(measure, torch.arange(count) < max(2, _OPENING_SHARE * count), preference)

    def tested(
        self, rows: pd.DataFrame, search: EditSearch[Edit], edits: Sequence[Edit]
    ) -> dict[EditTrial[Edit] | None, Answers]:
        """On these test `rows`: with no edit, and with each of the `edits` and one control of each.

        The first edit is the chosen one, and its control is its strongest.
        """
        control = search.strongest_control(edits[0])
        return self.answers(rows, [None, *(EditTrial(edit, number) for edit in edits for number in (None, control))])


def condition_of(trial: EditTrial[Any]) -> str:
    return "model" if trial.control is None else "random"
