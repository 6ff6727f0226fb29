"""What a frozen probe reads along routes, and how much of the world's movement that follows.

share of the rule followed = 1 - the error of the reading's changes / the error of a reading that never moves.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate, Jackknife
from worldprobe.core.dynamics.values import TargetValues

_COMPARED_AT_ONCE = 1_000


@dataclass(frozen=True)
class RouteReadings:
    """One target's `truth` along n routes and what was `read`, each (n, 1 + h, k), at the steps that are `real`.

    With `by_codes`, a reading counts as the nearest of the target's `values`. The `jackknife` is over the routes.
    """

    values: TargetValues
    truth: Tensor
    read: Tensor
    real: Tensor  # (n, 1 + h)
    jackknife: Jackknife
    by_codes: bool

    @cached_property
    def compared(self) -> tuple[Tensor, Tensor]:
        """The truth and the reading: as codes (n, 1 + h, cells), or else as scaled numbers."""
        convert = self.values.codes if self.by_codes else self.values.scaled
        return convert(self.truth), convert(self.read.nan_to_num(0, 0, 0))

    def _is_on_track(self, steps: slice) -> Tensor:
        """Marks the right readings (n, steps, cells). Only a step from one of those counts, so one slip counts once."""
        truth, read = self.compared
        return truth[:, steps] == read[:, steps]

    def _errors(self, before: slice) -> tuple[Tensor, Tensor]:
        """The errors (n, h) of the reading and of one that never moves, in the change since the steps `before`."""
        truth, read = self.compared
        if self.by_codes:
            is_on_track = self._is_on_track(before)
            own, still = ((guess != truth[:, 1:]) & is_on_track for guess in (read[:, 1:], truth[:, before]))
        else:
            change = truth[:, 1:] - truth[:, before]
            own = (read[:, 1:] - read[:, before] - change).square()
            still = change.square()
        return own.sum(dim=2) * self.real[:, 1:], still.sum(dim=2) * self.real[:, 1:]

    def share_followed(self, from_the_start: bool) -> Estimate:
        """The share that the reading follows of each step's change, or of the change since the start.

        It is at least 0.
        """
        before = slice(1) if from_the_start else slice(-1)
        own, still = (errors.sum(dim=1) for errors in self._errors(before))
        own_mean, still_mean = (self.jackknife.mean(errors).replicates for errors in (own, still))
        share = 1 - own_mean / still_mean.where(still_mean > 0, torch.nan)
        resolution = 1 / (1 + float(still.sum())) if self.by_codes else 0
        counted = self.real[:, 1:] & self._is_on_track(before).any(dim=2) if self.by_codes else self.real[:, 1:]
        return Estimate(share.clamp_min(0), int(counted.sum()), resolution=resolution)

    def _moves(self) -> tuple[Tensor, Tensor]:
        """Returns the end (m, k) and the two errors (m, 2) of each of the m steps that count and change the truth."""
        errors = torch.stack(self._errors(slice(-1)), dim=2).double()
        moves = errors[..., 1] > 0
        return self.values.scaled(self.truth[:, 1:][moves]), errors[moves]

    def share_where(self, others: "RouteReadings") -> float:
        """The share followed by those steps of these routes that end nearest to where each step of the `others` does.

        A probe may misread some places by whatever route they are reached, and the `others` may go there more often.
        """
        ends, errors = self._moves()
        places, place = ends.unique(dim=0, return_inverse=True)
        means = errors.new_zeros(len(places), 2).index_add(0, place, errors) / place.bincount()[:, None]
        wanted = others._moves()[0].split(_COMPARED_AT_ONCE)
        own, still = means[torch.cat([torch.cdist(some, places).argmin(dim=1) for some in wanted])].sum(dim=0)
        return float(1 - own / still)

    def scores_by_step(self, is_frozen: bool = False) -> dict[int, Estimate]:
        """The accuracy, or for numbers the R², of the reading. One that `is_frozen` stays as it was at the start."""
        truth, read = self.compared
        scores = {}
        for step in range(truth.shape[1]):
            if 4 * self.real[:, step].sum() >= len(truth):
                jackknife = self.jackknife.only(self.real[:, step])
                guess = read[:, 0 if is_frozen else step]
                if self.by_codes:
                    scores[step] = jackknife.mean((guess == truth[:, step]).to(torch.float64).mean(dim=1))
                else:
                    scores[step] = jackknife.r2(guess, truth[:, step])
        return scores
