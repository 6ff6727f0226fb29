"""Telling a table that follows a rule, such as a mask or a sinusoid, from one that may have been learned."""

import torch
from torch import Tensor

_FEW_VALUES = 4
_MOST_LINES = 256
_LONGEST_LINE = 4_096
_SHORTEST_LINE = 5
_LARGEST_DEGREE = 150


def is_constant(tensor: Tensor) -> bool:
    values = entries(tensor)
    return bool((values == values[:1]).all())


def entries(tensor: Tensor) -> Tensor:
    """Returns the tensor's numbers in one row. For a sparse tensor they are the ones that it stores."""
    if tensor.layout == torch.sparse_coo:
        return tensor.detach()._values().flatten()
    return (tensor if tensor.layout == torch.strided else tensor.values()).detach().flatten()


def is_structure(tensor: Tensor) -> bool:
    """Whether a rule accounts for all of its numbers, so that they cannot hold what a network has learned."""
    if tensor.is_complex():
        return is_structure(tensor.real) and is_structure(tensor.imag)
    values = entries(tensor).cpu()
    if values.dtype == torch.bool or _has_few_values(values):
        return True
    if tensor.ndim >= 2 and tensor.shape[-1] == tensor.shape[-2] and _are_weights_of_degrees(values):
        return True
    if tensor.layout != torch.strided:
        return False
    if not tensor.is_floating_point():
        return _is_index(tensor.detach().cpu().long())
    return is_formula(tensor)


def is_formula(tensor: Tensor) -> bool:
    """Whether it is a table of sinusoids or series. Unlike one of few values, trained weights are never that."""
    if tensor.layout != torch.strided or not tensor.is_floating_point() or _has_few_values(entries(tensor).cpu()):
        return False
    return any(_follows_recurrence(tensor.detach(), axis) for axis in range(tensor.ndim))


def _has_few_values(values: Tensor) -> bool:
    """The first entries rule out most tensors at little cost."""
    return all(len(part.double().nan_to_num().unique()) <= _FEW_VALUES for part in (values[:_LONGEST_LINE], values))


def _are_weights_of_degrees(values: Tensor) -> bool:
    """An adjacency or a Laplacian has whole numbers, or once normalised 1 / degree or 1 / sqrt(degree * degree)."""
    sizes = values[values != 0].double().abs()
    squares = torch.where(sizes >= 1, sizes, sizes**-2)
    is_whole = (squares - squares.round()).abs() <= 1e-6 * squares + 1e-4
    return bool((is_whole & (squares <= _LARGEST_DEGREE**2)).all())


def _is_index(numbers: Tensor) -> bool:
    """Positions and their differences, an order of places, or a graph's list of edges."""
    if numbers.ndim == 2 and len(numbers) == 2:
        return True
    steps = numbers.diff(dim=-1).flatten()
    return len(steps.unique()) <= _FEW_VALUES or len(numbers.unique()) == numbers.numel() == int(numbers.max()) + 1


def _follows_recurrence(tensor: Tensor, axis: int) -> bool:
    """Whether along `axis` each entry is one fixed combination of the three before it, in every line.

    That holds for arithmetic and geometric series, sinusoids and cosine windows. The line's windows of four entries
    then span only three dimensions. A short line has too few windows for that, and gets windows of three.
    """
    if tensor.shape[axis] < _SHORTEST_LINE:
        return False
    lines = tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])[:, :_LONGEST_LINE]
    lines = lines[lines.ne(0).any(dim=1)]
    lines = lines[:: max(1, len(lines) // _MOST_LINES)].cpu().double()
    if not len(lines) or not lines.isfinite().all():
        return False
    sizes = torch.linalg.svdvals(lines.unfold(1, 4 if lines.shape[1] >= 8 else 3, 1))
    # A sinusoid's angle is rounded in float32, with an error that grows along the line.
    rounding = max(torch.finfo(tensor.dtype).eps, torch.finfo(torch.float32).eps * max(lines.shape[1], 64))
    return bool((sizes[:, -1] <= rounding * sizes[:, 0]).all())
