"""How a site holds a target's own part: the directions in which its states move with it, and how clearly."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from worldprobe.analysis.ridge import fit_ridge
from worldprobe.analysis.seeds import generator_for
from worldprobe.core.causal.own_part import OwnPart, in_groups, solved, state_slopes
from worldprobe.core.causal.random_directions import unread_directions
from worldprobe.core.causal.site_reader import SiteReader
from worldprobe.core.context import Condition
from worldprobe.store.activations import SiteName

_MOST_PROBED_ROWS = 4_000
_MOST_CELLS = 64
_ROWS_A_CELL = 10
_PENALTIES = torch.logspace(-4, 3, 8)  # For each row, of units with a variance of 1.
_ROUNDING = 1e-5  # As a share of a unit's size.


class _RowStates(NamedTuple):
    """The `states` (m, d) of the `rows` (m,) with these numbers."""

    rows: Tensor
    states: Tensor

    @classmethod
    def joined(cls, blocks: Iterable[tuple[Tensor, Tensor]]) -> "_RowStates":
        return cls(*(torch.cat(parts) for parts in zip(*blocks, strict=True)))

    def among(self, mask: Tensor) -> "_RowStates":
        """Returns the rows, with their states, that a `mask` over all rows marks."""
        places = mask[self.rows].nonzero()[:, 0]
        return _RowStates(self.rows[places], self.states[places])


class _GroupSums:
    """The `products` (r, d) of the own part with the states of one group of rows, starting from its `first` (b, d)."""

    def __init__(self, first: Tensor) -> None:
        # The own part has a mean of 0 in each group, so the centre changes nothing but the rounding.
        self._centre = first.mean(dim=0)
        self._reach = torch.zeros_like(self._centre)
        self.products = self._centre.new_zeros(())

    def add(self, own: Tensor, states: Tensor) -> None:
        centred = states - self._centre
        self.products = self.products + own.to(states).T @ centred
        self._reach = self._reach.maximum(centred.abs().amax(dim=0))

    @property
    def varies(self) -> bool:
        sizes = self._centre.abs()
        return bool((self._reach > _ROUNDING * (sizes + sizes.median())).any())


class Holder:
    """How one `site` of the `model` holds a target's own `part`. Making a holder may raise `EditMissed`.

    In each group of rows, a regression finds that states = own @ gains @ bases + what is uncorrelated with own. So a
    push along the orthonormal `bases` (groups, r, d), scaled by the `gains` (groups, r, r), moves the states as the
    target itself moves them while its rivals stay as they are.

    `clarities` has the R² with which a probe reads the own part on validation rows, for some of the groups. `controls`
    (count, r, d) are random directions in which the states vary while the target stays about the same, and in which a
    probe reads none of the targets. The `bases` and the `controls` lie on the network's device.
    """

    def __init__(self, model: Condition, part: OwnPart, site: SiteName, reader: SiteReader | None = None) -> None:
        self.site = site
        self.part = part
        reader = reader or SiteReader(model, part, [site])
        generator = generator_for(part.data.seed, "holder")
        slope, train = self._regression(reader.blocks(part.fitted, site), self._probed(part.fitted, generator))
        left, sizes, right = torch.linalg.svd(slope, full_matrices=False)
        # Unlike the singular vectors, their product keeps its signs from one step to the next.
        self.bases = (left @ right).to(train.states)
        self.gains = (left * sizes[:, None] @ left.mT).float()
        self.rank = min(self.bases.shape[1:])

        checked = _RowStates.joined(reader.blocks(self._probed(part.checked, generator), site))
        self.clarities: dict[int, float] = {}
        readings = {}
        for group in part.probed_groups:
            is_in_group = part.group == group
            self.clarities[group], readings[group] = self._probe(*train.among(is_in_group), *checked.among(is_in_group))
        self.clearest = max(self.clarities, key=self.clarities.__getitem__)
        self.clarity = self.clarities[self.clearest]

        rows, states = train.among(part.group == self.clearest)
        cell = _cells(part.values[rows], generator)
        self.controls = unread_directions(states, readings[self.clearest], cell, self.bases.shape[1], generator)

    def _probed(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        rows = rows[torch.isin(self.part.group[rows], torch.tensor(self.part.probed_groups))]
        return rows[torch.randperm(len(rows), generator=generator)[:_MOST_PROBED_ROWS].sort().values]

    def _regression(self, blocks: Iterable[tuple[Tensor, Tensor]], kept: Tensor) -> tuple[Tensor, _RowStates]:
        """The slopes (groups, r, d) of the states on the own part, and the `kept` rows with their states."""
        part = self.part
        parts = []
        squares = torch.zeros(part.group_count, part.own.shape[1], part.own.shape[1], dtype=torch.float64)
        sums: dict[int, _GroupSums] = {}
        for rows, states in blocks:
            for group, members in in_groups(torch.arange(len(rows)), part.group[rows]):
                own = part.own[rows[members]]
                squares[group] += own.T @ own
                if group not in sums:
                    sums[group] = _GroupSums(states[members])
                sums[group].add(own, states[members])
            places = torch.isin(rows, kept).nonzero()[:, 0]
            parts.append((rows[places], states[places]))
        products = squares.new_zeros(*squares.shape[:2], states.shape[1])
        # At a step that all examples share, as in a prompt's opening words, a slope would be mere rounding. A push of
        # exactly 0 lets the examples share that step's work too.
        varying = [group for group, one in sums.items() if one.varies] or list(sums)
        products[varying] = torch.stack([sums[group].products for group in varying]).cpu().double()
        return solved(squares, products, len(part.fitted) // part.group_count + 1), _RowStates.joined(parts)

    def _probe(self, train: Tensor, states: Tensor, checked: Tensor, checked_states: Tensor) -> tuple[float, Tensor]:
        """The R² in the `checked` rows, and what probes read (len(train), k) of all targets from the `states`.

        The probe of the own part is told the rivals, so that it finds a code whose units they share.
        """
        own = self.part.own
        rivals = self.part.rivals
        plain = self.part.plain_rivals
        scale = states.std(dim=0)
        mean = states.mean(dim=0)
        seen, unseen = (((one - mean) / scale).where(scale > 0, 0) for one in (states, checked_states))
        by_rivals = state_slopes(rivals[train], seen)
        penalties = _PENALTIES * len(train)
        probe = fit_ridge(seen - rivals[train].to(seen) @ by_rivals, own[train].to(seen), penalties)
        errors = probe.predict(unseen - rivals[checked].to(seen) @ by_rivals).cpu().double() - own[checked]
        clarity = 1 - errors.square().sum() / own[checked].double().square().sum()
        probes = [probe, *([fit_ridge(seen, plain[train].to(seen), penalties)] if plain.shape[1] else [])]
        return float(clarity.nan_to_num(0, 0, 0)), torch.cat([one.predict(seen) for one in probes], dim=1)


def _cells(values: Tensor, generator: torch.Generator) -> Tensor:
    """Returns a label (m,) that rows with like `values` (m, r) share."""
    count = max(1, min(_MOST_CELLS, len(values) // _ROWS_A_CELL))
    return torch.cdist(values, values[torch.randperm(len(values), generator=generator)[:count]]).argmin(dim=1)


def by_preference(holders: Sequence[Holder], held_at: int | str | None) -> list[list[Holder]]:
    """Sorts the `holders` into those at the position where the target is `held_at`, at any other, and at none."""
    at_the_place = [one for one in holders if one.part.position is not None and one.part.position == held_at]
    elsewhere = [one for one in holders if one.part.position not in (None, held_at)]
    without_a_position = [one for one in holders if one.part.position is None]
    return [some for some in (at_the_place, elsewhere, without_a_position) if some]


def holding(holders: Sequence[Holder], share: float, least: float) -> list[Holder]:
    """The clearest holder, and all whose clarity is at least that `share` of its own and no less than `least`."""
    best = max(holder.clarity for holder in holders)
    return [holder for holder in holders if holder.clarity >= min(best, max(share * best, least))]
