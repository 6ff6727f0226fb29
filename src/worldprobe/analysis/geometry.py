"""Angles among a few vectors. Vectors are (..., k, d), and opposite ones stand side by side: 0 and 1, 2 and 3, ..."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import product

import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn.functional import normalize, one_hot

# Differences this small, as a share of the vectors' own size, are float32 rounding.
_ROUNDING = 1e-5
# Eight vectors have 105 pairings, and sixteen have two million.
_MOST_FULLY_PAIRED = 8


def unit(vectors: Tensor) -> Tensor:
    """`vectors` (..., d) at length 1. A zero vector stays zero.

    Examples:
        >>> analysis.unit(torch.tensor([3.0, 4.0]))
        tensor([0.6000, 0.8000])
    """
    return normalize(vectors, dim=-1, eps=1e-30)


def cosine(one: Tensor, other: Tensor) -> Tensor:
    """The cosine between two arrays of vectors (..., d), along the last axis.

    A zero vector has cosine 0 with any other.

    Examples:
        >>> analysis.cosine(torch.tensor([2.0, 0.0]), torch.tensor([-1.0, 0.0]))
        tensor(-1.)
    """
    return (unit(one) * unit(other)).sum(dim=-1).clamp(-1, 1)


def degrees(cosines: Tensor) -> Tensor:
    """The angles of `cosines`, in the same shape.

    Examples:
        >>> analysis.degrees(torch.tensor([0.0, -1.0]))
        tensor([ 90., 180.])
    """
    return cosines.arccos().rad2deg()


def centred(vectors: Tensor) -> Tensor:
    """`vectors` (..., k, d) less their mean. Equal ones become exactly zero, so that rounding gives them no direction.

    Examples:
        >>> analysis.centred(torch.tensor([[1.0], [3.0]])).tolist()
        [[-1.0], [1.0]]
    """
    rest = vectors - vectors.mean(dim=-2, keepdim=True)
    return rest * (rest.norm(dim=-1, keepdim=True) > _ROUNDING * vectors.norm(dim=-1, keepdim=True))


def principal_components(vectors: Tensor, dimensions: int) -> tuple[Tensor, Tensor]:
    """A centred PCA: the vectors' coordinates (..., k, dimensions), and its orthonormal basis (..., dimensions, d).

    Examples:
        >>> coordinates, basis = analysis.principal_components(X, 3)
        >>> coordinates.shape, basis.shape
        (torch.Size([400, 3]), torch.Size([3, 16]))
    """
    rest = centred(vectors.double().nan_to_num())
    basis = torch.linalg.svd(rest, full_matrices=False).Vh[..., :dimensions, :]
    return rest @ basis.mT, basis


def variance_explained(vectors: Tensor, dimensions: int) -> Tensor:
    """The share (...) of the variance of `vectors` (..., k, d) that so many principal components keep.

    Examples:
        >>> round(float(analysis.variance_explained(Y, 2)), 2)
        1.0
    """
    coordinates, _ = principal_components(vectors, dimensions)
    return coordinates.square().sum(dim=(-1, -2)) / centred(vectors.double()).square().sum(dim=(-1, -2))


def _pairings(members: Sequence[int]) -> Iterator[list[int]]:
    """Every way to pair them off, the given order first."""
    if not members:
        yield []
    for partner in members[1:]:
        for rest in _pairings([member for member in members[1:] if member != partner]):
            yield [members[0], partner, *rest]


def _nearest_pairings(count: int) -> list[list[int]]:
    """The given order, and those in which two pairs trade a member."""
    pairings = [list(range(count))]
    for one, other in product(range(1, count, 2), range(count)):
        if one < other:
            pairings.append(list(range(count)))
            pairings[-1][one] = other
            pairings[-1][other] = one
    return pairings


def frame_scores(vectors: Tensor) -> Tensor:
    """How well each pairing makes a frame of axes: (..., pairings), the true one first.

    The score is the worst cos(a, -b) within a pair, less the largest |cos| between two pairs' axes. A frame gives 1.

    Examples:
        >>> axes = torch.tensor([[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0]])  # opposites are adjacent
        >>> int(analysis.frame_scores(axes).argmax())
        0
    """
    count = vectors.shape[-2]
    pairings = list(_pairings(range(count))) if count <= _MOST_FULLY_PAIRED else _nearest_pairings(count)
    paired = unit(vectors)[..., torch.tensor(pairings), :]
    one = paired[..., 0::2, :]
    other = paired[..., 1::2, :]
    axes = unit(one - other)
    return cosine(one, -other).amin(dim=-1) - (axes @ axes.mT).triu(1).abs().amax(dim=(-1, -2))


def frame_margin(vectors: Tensor) -> Tensor:
    """How nearly the vectors' directions are a frame in a PCA with one dimension for each pair: (...), from 0 to 1.

    It is the true pairing's score less the best wrong pairing's, times the share of the variance that the PCA keeps.
    Without that factor a PCA flatters unrelated vectors, by dropping whatever does not fit.

    Examples:
        >>> axes = torch.tensor([[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0]])  # opposites are adjacent
        >>> round(float(analysis.frame_margin(axes)), 2)
        1.0
    """
    directions = unit(vectors.double())
    dimensions = vectors.shape[-2] // 2
    scores = frame_scores(principal_components(directions, dimensions)[0])
    lead = scores[..., 0] - scores[..., 1:].amax(dim=-1).clamp(min=0)
    return lead.clamp(min=0) * variance_explained(directions, dimensions).nan_to_num()


def in_majority(points: Tensor, labels: Tensor, clusters: int, seed: int) -> Tensor:
    """Whether each of `points` (n, d) has the commonest label of its k-means cluster. The mean is the purity.

    Examples:
        >>> purity = analysis.in_majority(Y, (Y[:, 0] > 0).long(), clusters=2, seed=0).float().mean()
    """
    with warnings.catch_warnings():
        # A control's points may coincide, which leaves clusters empty.
        warnings.simplefilter("ignore", ConvergenceWarning)
        found = torch.from_numpy(KMeans(clusters, n_init=10, random_state=seed).fit_predict(points.numpy())).long()
    counts = one_hot(found, clusters).T @ one_hot(labels)
    return counts.argmax(dim=1)[found] == labels


def principal_cosines(one: Tensor, other: Tensor, again: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """The cosines (..., min(k, j)) between the spans of `one` (..., k, d) and `other` (..., j, d), greatest first.

    Two single vectors keep the sign of their cosine. Noise lengthens estimated vectors, and so draws every angle
    towards 90 degrees. Given both `again`, from independent rows, each inner product is taken across the two estimates,
    which has no such bias. A span that those two do not agree on then gives NaN.
    """
    if again is None and one.shape[-2] == other.shape[-2] == 1:
        return cosine(one, other)
    first, second = (torch.cat(pair, dim=-2).double() for pair in ((one, other), again or (one, other)))
    products = (first @ second.mT + second @ first.mT) / 2
    size = one.shape[-2]
    left, failed = torch.linalg.cholesky_ex(products[..., :size, :size])
    right, also_failed = torch.linalg.cholesky_ex(products[..., size:, size:])
    between = torch.linalg.solve_triangular(left, products[..., :size, size:], upper=False)
    between = torch.linalg.solve_triangular(right, between.mT, upper=False).nan_to_num(0, 0, 0)
    cosines = between[..., 0] if between.shape[-2:] == (1, 1) else torch.linalg.svdvals(between)
    return cosines.masked_fill(((failed > 0) | (also_failed > 0))[..., None], torch.nan)
