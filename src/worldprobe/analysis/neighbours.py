"""How rows lie among their nearest neighbours, whatever their order.

Independent inputs on a smooth surface have near neighbours, and so do the frames of a shuffled recording. But frames
lie along one line that winds through many dimensions, so that a linear probe can give each stretch of it any value.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from worldprobe.machine.fitting import fitted_on_device, in_own_precision

_NEIGHBOURS = 10
_SAMPLED_ROWS = 256
_LLOYD_STEPS = 10
# The tenth neighbour is so many times as far as the first: about 1 in noise, √5 on a random walk, 5 on a smooth line.
_IN_NOISE = 1.6
_ON_A_WALK = 2
_ON_A_LINE = 4.5
# As shares of the distance to the nearest neighbour: what the neighbours miss of a row, and of a region's centre.
_ROUGH = 0.35
_WINDING = 0.45
_LINKS_OF_A_CHAIN = 20
_IN_A_CHAIN = 0.8
_STRAY = 0.02
_FLAT_DIMENSIONS = 3
_FLAT_SHARE = 0.99
_SPANNED_SHARE = 0.95


def set_means(values: Tensor, sets: Tensor) -> Tensor:
    """The means (s, k) of the `values` (n, k) in each of the `sets` (n,), which are numbered from 0 with no gap."""
    sizes = sets.bincount()
    return values.new_zeros(len(sizes), values.shape[1]).index_add_(0, sets, values) / sizes[:, None]


@fitted_on_device
def _nearest(points: Tensor, same: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The numbers and distances, each (n, count), of the nearest `points` (n, d) that are not the `same` (n,)."""
    points = in_own_precision(points)
    same = same.to(points.device)
    between = torch.cdist(points, points).masked_fill_(same[:, None] == same, torch.inf)
    distances, numbers = between.topk(count, dim=1, largest=False)
    return numbers, distances


@dataclass(frozen=True, eq=False)
class Neighbours:
    """The `points` (n, d), with the `numbers` (n, k) of each one's nearest others and their `distances` (n, k)."""

    points: Tensor
    numbers: Tensor
    distances: Tensor

    @classmethod
    def among(cls, points: Tensor, count: int = _NEIGHBOURS) -> "Neighbours":
        """Equal points are each other's neighbours only where there are too few others."""
        points = points - points.mean(dim=0)
        same = points.unique(dim=0, return_inverse=True)[1]
        return cls(points, *_nearest(points, same, min(count, len(points))))

    @property
    def _sample(self) -> slice:
        return slice(None, None, max(1, len(self.points) // _SAMPLED_ROWS))

    @property
    def nearness(self) -> float:
        """The usual distance to the nearest neighbour, as a share of that between any two rows."""
        return float(self.distances[:, 0].median() / torch.pdist(self.points[self._sample]).median())

    @property
    def _spacing(self) -> float:
        return float(self.distances[:, -1].median() / self.distances[:, 0].median())

    @property
    def differ_by_noise(self) -> bool:
        """Whether all of a row's neighbours are about as far from it, as its noisy copies are."""
        return self._spacing < _IN_NOISE

    @property
    def lie_on_a_line(self) -> bool:
        """Whether, seen from near, the points follow each other along a smooth line."""
        return self._spacing > _ON_A_LINE

    def _share_within(self, dimensions: int) -> float:
        """The share of the points' variance that lies in so many leading principal components."""
        squares = torch.linalg.svdvals(self.points[self._sample]).square()
        return float(squares[:dimensions].sum() / squares.sum())

    @property
    def are_flat(self) -> bool:
        """Whether the points lie in two or three dimensions."""
        return self._share_within(_FLAT_DIMENSIONS) > _FLAT_SHARE

    @property
    def span_their_space(self) -> bool:
        """Whether they have so few dimensions that a point's neighbours span them all, on a trail as anywhere else."""
        return self._share_within(_NEIGHBOURS) > _SPANNED_SHARE and not self.is_rough(self.points)

    def regions(self, count: int) -> Tensor:
        """A number (n,) for each point, by k-means with at most `count` centres."""
        centres = self.points[torch.randperm(len(self.points), generator=torch.Generator().manual_seed(0))[:count]]
        for _ in range(_LLOYD_STEPS):
            member = torch.cdist(self.points, centres).argmin(dim=1).unique(return_inverse=True)[1]
            centres = set_means(self.points, member)
        return member

    def is_rough(self, values: Tensor, share: float = _ROUGH) -> bool:
        """Whether a row's `values` (n, k) cannot be had from its neighbours', as they can on a smooth surface.

        The neighbours get the weights, with a sum of 1, under which their points come closest to the row's own. The
        values are rough if the same weights miss them by more than that `share` of their change to the nearest.
        """
        numbers = self.numbers[self._sample]
        offsets = (self.points[numbers] - self.points[self._sample, None]).double()
        products = offsets @ offsets.mT
        damping = 1e-4 * products.diagonal(dim1=1, dim2=2).mean(dim=1).clamp_min(1e-30)
        products += damping[:, None, None] * torch.eye(numbers.shape[1])
        weights = torch.linalg.solve(products, torch.ones_like(products[:, 0]))
        changes = (values[numbers] - values[self._sample, None]).double()
        missed = torch.einsum("mn,mnk->mk", weights / weights.sum(dim=1, keepdim=True), changes).norm(dim=1)
        return bool(missed.median() > share * changes[:, 0].norm(dim=1).median() > 0)

    @cached_property
    def _links(self) -> Tensor:
        return self.regions(_LINKS_OF_A_CHAIN)

    @property
    def form_a_chain(self) -> bool:
        """Whether their regions hang together, and each borders mostly on two others."""
        count = int(self._links.max()) + 1
        pairs = self._links[:, None] * count + self._links[self.numbers]
        borders = pairs.flatten().bincount(minlength=count**2).view(count, count).fill_diagonal_(0)
        borders = borders + borders.T
        # A few stray neighbours do not join two clouds.
        are_joined = borders >= (_STRAY * borders.amax(dim=1)).clamp_min(self.numbers.shape[1])
        pieces = torch.from_numpy(connected_components((are_joined & are_joined.T).numpy(), directed=False)[1])
        is_whole = pieces.bincount().max() > _IN_A_CHAIN * count
        return bool(is_whole and borders.topk(min(2, count), dim=1).values.sum() > _IN_A_CHAIN * borders.sum())

    @property
    def form_a_trail(self) -> bool:
        """Whether they lie along a line, seen from near or from afar, that keeps turning into new dimensions."""
        is_line = self.lie_on_a_line or (self._spacing > _ON_A_WALK and self.is_rough(self.points))
        centres = Neighbours.among(set_means(self.points, self._links), _FLAT_DIMENSIONS)
        return (is_line or self.form_a_chain) and centres.is_rough(centres.points, _WINDING)
