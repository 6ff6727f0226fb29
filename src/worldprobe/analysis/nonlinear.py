"""Finding what a linear probe leaves, where it is a function of a few directions among many.

An MLP drowns in the unrelated units. So a few directions are found first, in three ways, and a kernel is fitted on each
set. Inverse regression (Li, 1991) finds a code that traces a curve, such as a ring. Principal Hessian directions
(Li, 1992) find one that is folded or multiplied. The leading principal components find one that fills the site.
A quadratic in the strongest components, which are not clipped, also finds a product that lies mostly in a few rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from worldprobe.machine.fitting import fitted_on_device, in_float32, in_float64

_MOST_COMPONENTS = 512
_FEW_COMPONENTS = 32
_LEADING = 8
_MOST_COLUMNS = 4
_HARMONICS = 4
_HESSIAN_DIRECTIONS = 4
_CENTRES = 192
_REFINING_STEPS = 40
_POWER_STEPS = 2
_QUADRATIC_SIZES = (4, 8, 16)
_BUMP_WIDTH = 2.5  # Times the spread of the rows.


@dataclass(frozen=True, eq=False)
class KernelFit:
    """A sum of Gaussian bumps, in a few directions."""

    directions: Tensor  # (d, r)
    centres: Tensor  # (c, r)
    weights: Tensor  # (c + 1, k)

    @fitted_on_device
    def predict(self, X: Tensor) -> Tensor:
        """Returns the fit's output (m, k) for centred `X` (m, d)."""
        points = in_float32(X) @ in_float32(self.directions)
        return (_bumps(points, in_float32(self.centres)) @ in_float64(self.weights)).float()


@dataclass(frozen=True, eq=False)
class QuadraticFit:
    """A polynomial of the second degree, in a few directions."""

    mean: Tensor  # (d,)
    directions: Tensor  # (d, r)
    weights: Tensor  # (t, k), for the t terms

    @fitted_on_device
    def predict(self, X: Tensor) -> Tensor:
        """Returns the fit's output (m, k) for `X` (m, d)."""
        points = (in_float32(X) - in_float32(self.mean)) @ in_float32(self.directions)
        return (_terms(points) @ in_float64(self.weights)).float()


Errors = Callable[[KernelFit | QuadraticFit], Tensor]


def _terms(points: Tensor) -> Tensor:
    """The terms (m, t) of a quadratic in float64: each product of two among a constant and the `points` (m, r)."""
    padded = torch.nn.functional.pad(in_float64(points), (0, 1), value=1)
    one, other = torch.triu_indices(padded.shape[1], padded.shape[1])
    return padded[:, one] * padded[:, other]


def _bumps(points: Tensor, centres: Tensor) -> Tensor:
    """The heights of Gaussian bumps around c `centres` at the `points`, and a constant: (m, c + 1) in float64."""
    bumps = torch.cdist(points, centres).square_().clamp_max_(50).neg_().exp_()
    return in_float64(torch.nn.functional.pad(bumps, (0, 1), value=1))


@fitted_on_device
def leading_axes(values: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The leading principal axes (k, r) of centred `values` (m, k), and the spread (r,) along each."""
    values = in_float32(values)
    if min(values.shape) > 2 * most + 256:
        axes, sizes = _wide_axes(_sketched(values, most))
    elif len(values) < values.shape[1]:
        axes, sizes = _wide_axes(values)
    else:
        squares, axes = torch.linalg.eigh(in_float64(values.T @ values))
        sizes = in_float32(squares.flip(0).clamp_min(0).sqrt())
        axes = in_float32(axes.flip(1))
    kept = (sizes > 1e-3 * sizes[0]).nonzero()[:most, 0]
    return axes[:, kept], sizes[kept] / len(values) ** 0.5


def _wide_axes(values: Tensor) -> tuple[Tensor, Tensor]:
    """The right singular vectors (k, m) and the singular values (m,) of `values` (m, k), which have fewer rows."""
    exact = in_float64(values)
    squares, left = torch.linalg.eigh(exact @ exact.T)
    sizes = squares.flip(0).clamp_min(0).sqrt()
    return in_float32(exact.T @ left.flip(1) / sizes.clamp_min(1e-300)), in_float32(sizes)


def _sketched(values: Tensor, rank: int) -> Tensor:
    """Rows (rank, k) with about the leading axes and sizes of `values` (m, k), by randomised subspace iteration."""

    def orthonormal(columns: Tensor) -> Tensor:
        return in_float32(torch.linalg.qr(in_float64(columns)).Q)

    start = torch.randn(values.shape[1], rank, generator=torch.Generator().manual_seed(0))
    basis = orthonormal(values @ in_float32(start))
    for _ in range(_POWER_STEPS):
        basis = orthonormal(values @ orthonormal(values.T @ basis))
    return basis.T @ values


def _whitened(values: Tensor, most: int) -> Tensor:
    centred = values - values.mean(dim=0)
    axes, spreads = leading_axes(centred, most)
    return centred @ axes / spreads


def _inverse_regression(white: Tensor, spreads: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Directions (r, h) that read waves of the target, and each row's reading (m, h) by a fit that leaves it out."""
    columns = _whitened(target, _MOST_COLUMNS)
    ranks = torch.searchsorted(columns.T.sort().values.contiguous(), columns.T.contiguous()).T / len(columns)
    waves = torch.cat([(torch.pi * ranks * (1 + number)).cos() for number in range(_HARMONICS)], dim=1)
    waves = waves - waves.mean(dim=0)
    fits = []
    for penalty in spreads.square().mean() * torch.logspace(-3, 1, 5).to(spreads):
        gains = spreads.square() / (spreads.square() + penalty) / len(white)
        directions = gains[:, None] * (white.T @ waves)
        leverage = (white.square() @ gains)[:, None].clamp_max(0.99)
        fits.append((directions, (white @ directions - leverage * waves) / (1 - leverage)))
    directions, readings = min(fits, key=lambda fit: float((fit[1] - waves).square().sum()))
    # A wave that is not read would add only noise.
    merit = (1 - (readings - waves).square().sum(dim=0) / waves.square().sum(dim=0)).nan_to_num().clamp_min(1e-3)
    return directions * merit.sqrt(), readings * merit.sqrt()


def _hessian_directions(white: Tensor, left: Tensor) -> Tensor:
    """The directions (r, h) of the whitened rows (m, r) along which what is `left` (m, k) curves most."""
    # Bounded weights keep a few large residuals from choosing the directions.
    curvatures = torch.cat([white.T @ (white * (one - one.mean())[:, None]) for one in left.tanh().T])
    axes, sizes = leading_axes(curvatures, _HESSIAN_DIRECTIONS)
    return axes * sizes / sizes[:1]


def _refined(white: Tensor, left: Tensor, start: Tensor) -> Tensor:
    """The directions (r, h), moved so that a quadratic in them fits what is `left` (m, k) better.

    The solver and its small systems stay on the CPU, since a GPU would wait for each of its looks at them.
    """
    one, other = torch.triu_indices(start.shape[1], start.shape[1])
    directions = start.to("cpu", copy=True)
    optimiser = torch.optim.LBFGS([directions], 1, _REFINING_STEPS, history_size=8, line_search_fn="strong_wolfe")
    forms = torch.zeros(start.shape[1], start.shape[1], left.shape[1])
    # With the rows along the last axis, each of the few terms is one run of memory.
    wanted = left.T.contiguous()

    def loss() -> Tensor:
        points = in_float32(directions).T @ white.T
        terms = (points[:, None] * points)[one, other]
        terms -= terms.mean(dim=1, keepdim=True)
        product = (terms @ terms.T).cpu().double()
        product.diagonal().mul_(1 + 1e-4).add_(1e-6)
        forms[one, other] = weights = torch.linalg.solve(product, (terms @ left).cpu().double()).float()
        errors = in_float32(weights).T @ terms - wanted
        slopes = ((in_float32(forms + forms.transpose(0, 1)) @ errors) * points).sum(dim=1)
        directions.grad = (slopes @ white).cpu().T.contiguous() / len(white)
        return errors.square().sum().cpu() / 2 / len(white)

    optimiser.step(loss)
    return in_float32(directions.nan_to_num())


def _direction_sets(X: Tensor, target: Tensor, left: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each set of directions (d, h) that is worth a kernel, with the training rows' places (m, h) along them."""
    axes, spreads = leading_axes(X, min(_MOST_COMPONENTS, len(X) // 2))
    left = _whitened(left, _MOST_COLUMNS)
    if not len(spreads) or not left.shape[1] or not target.std(dim=0).any():
        return
    whitening = axes / spreads
    white = X @ whitening
    yield axes[:, :_LEADING], X @ axes[:, :_LEADING]
    directions, readings = _inverse_regression(white, spreads, target)
    yield whitening @ directions, readings
    for count in sorted({min(_FEW_COMPONENTS, len(spreads)), len(spreads)}):
        part = white[:, :count].contiguous()
        curved = _hessian_directions(part, left)
        # One product has two directions, and any others would only fit noise.
        for directions in (curved, _refined(part, left, curved[:, :2])):
            yield whitening[:, :count] @ directions, part @ directions


@fitted_on_device
def kernel_fits(X: Tensor, target: Tensor, left: Tensor, error: Errors) -> list[KernelFit]:
    """Several fits of what is `left` (m, k) of the `target` (m, k), from centred `X` (m, d) in a random order.

    `error` chooses each one's penalty. It is given fits of several side by side, and returns their errors by column.
    """
    X, target, left = map(in_float32, (X, target, left))
    fits = (bump_fit(directions, points, left, error) for directions, points in _direction_sets(X, target, left))
    return [fit for fit in fits if fit]


@fitted_on_device
def bump_fit(
    directions: Tensor, points: Tensor, left: Tensor, error: Errors, spreads: float = _BUMP_WIDTH
) -> KernelFit | None:
    """Fits bumps so many `spreads` wide to the rows' `points` (m, r) along the `directions` (d, r), if those vary."""
    points = in_float32(points)
    if not (width := spreads * float(points.var(dim=0).sum().sqrt())) > 0:
        return None
    centres = points[:_CENTRES] / width
    path = _ridge_path(_bumps(points / width, centres), left, 10.0 ** torch.arange(-6, 3))
    errors = error(KernelFit(directions / width, centres, torch.cat(path, dim=1))).view(len(path), -1).sum(dim=1)
    return KernelFit(directions / width, centres, path[int(errors.argmin())])


def _strong_directions(X: Tensor, left: Tensor) -> Iterator[Tensor]:
    """Sets (d, r) of leading components of centred `X` (m, d), and the pair among those that best fits as a product."""
    axes, spreads = leading_axes(X, _FEW_COMPONENTS)
    left = _whitened(left, _MOST_COLUMNS)
    if not len(spreads) or not left.shape[1]:
        return
    whitening = axes / spreads
    for count in sorted({min(size, len(spreads)) for size in _QUADRATIC_SIZES}):
        yield whitening[:, :count]
    white = X @ whitening
    # A few remote rows would otherwise decide where the search starts.
    yield whitening @ _refined(white, left, _hessian_directions(white.clamp(-3, 3), left)[:, :2])


@fitted_on_device
def quadratic_fits(X: Tensor, left: Tensor, error: Errors) -> list[QuadraticFit]:
    """Fits of what is `left` (m, k), in the leading principal components of `X` (m, d). `error` is as for kernels."""
    X, left = map(in_float32, (X, left))
    mean = X.mean(dim=0)
    fits = []
    for directions in _strong_directions(X - mean, left):
        terms = _terms((X - mean) @ directions)
        # A product of two heavy-tailed components would otherwise escape the penalty.
        sizes = terms.square().mean(dim=0).sqrt().clamp_min(1e-6)
        path = [
            one / sizes[:, None] for one in _ridge_path(terms / sizes, left, len(X) * 10 ** torch.arange(-4, 2, 0.5))
        ]
        errors = error(QuadraticFit(mean, directions, torch.cat(path, dim=1))).view(len(path), -1).sum(dim=1)
        fits.append(QuadraticFit(mean, directions, path[int(errors.argmin())]))
    return fits


def _ridge_path(features: Tensor, left: Tensor, penalties: Tensor) -> list[Tensor]:
    """For each of the `penalties`, the weights (f, k) by which float64 `features` (m, f) fit what is `left` (m, k)."""
    squares, axes = torch.linalg.eigh(features.T @ features)
    sides = axes.T @ (features.T @ in_float64(left))
    return [axes @ (sides / (squares[:, None].clamp_min(0) + penalty)) for penalty in penalties]
