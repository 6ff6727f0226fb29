"""Choosing among settings on validation cases, without spending all the cases on the hopeless ones."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import pandas as pd
import torch
from torch import Tensor

from worldprobe.analysis.jackknife import Estimate
from worldprobe.papers.spatial.experiments.conditions import over_objects

Setting = TypeVar("Setting", bound=Hashable)

_FINALISTS = 2


class Race(Generic[Setting]):
    """Every setting meets the `opening` (n,) cases, and only the best of each group meet the rest.

    `succeeds(chosen, settings)` gives each setting's successes (m,) on the cases that the mask `chosen` (n,) marks.
    Among settings that do equally well, the one with the greater `preference` leads.
    """

    def __init__(
        self,
        cases: pd.DataFrame,
        opening: Tensor,
        succeeds: Callable[[Tensor, Sequence[Setting]], Mapping[Setting, Tensor]],
        preference: Callable[[Setting], Any],
    ) -> None:
        self._cases, self._opening, self._succeeds, self._preference = cases, opening, succeeds, preference
        self._hits: dict[Setting, Tensor] = {}

    def enter(self, settings: Iterable[Setting]) -> None:
        if new := [one for one in dict.fromkeys(settings) if one not in self._hits]:
            self._hits |= self._succeeds(self._opening, new)

    def ranked(self, belongs: Callable[[Setting], bool] = lambda _: True) -> list[Setting]:
        """Best first. A finalist has met more cases, so it stays ahead of those that it left behind."""
        entered = filter(belongs, self._hits)
        return sorted(entered, key=lambda one: (int(self._hits[one].sum()), self._preference(one)), reverse=True)

    def finish(self, groups: Iterable[Callable[[Setting], bool]]) -> None:
        """A group that has had no success at all is dropped."""
        leaders = [self.ranked(belongs)[:_FINALISTS] for belongs in groups]
        finalists = [one for group in leaders if self._hits[group[0]].any() for one in group]
        if finalists and not self._opening.all():
            for one, hits in self._succeeds(~self._opening, list(dict.fromkeys(finalists))).items():
                self._hits[one] = torch.cat([self._hits[one], hits])

    def success(self, setting: Setting) -> Estimate:
        """On the cases that it has met."""
        in_order_met = self._cases.iloc[(~self._opening).int().argsort(stable=True).numpy()]
        return over_objects(in_order_met[: len(self._hits[setting])]).rate(self._hits[setting])
