"""Turning what users pass into checked tensors, and results back into what they passed."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldprobe.errors import InputError
from worldprobe.machine.fitting import float64_device, in_float64

_LARGEST_FLOAT32_INTEGER = 2**24


def as_floats(values: Any, name: str) -> Tensor:
    """A finite tensor of the same shape: float32 where that loses nothing, otherwise float64. It may share memory."""
    tensor = values.detach() if isinstance(values, Tensor) else _from_array(values, name)
    if tensor.is_complex():
        raise InputError(f"{name} holds complex numbers. Give real ones.")
    if tensor.layout != torch.strided:
        raise InputError(f"{name} is sparse. Make it dense with .to_dense().")
    if not tensor.is_floating_point():
        exact = tensor.to(float64_device(tensor.device)).double()
        return exact if (exact.abs() > _LARGEST_FLOAT32_INTEGER).any() else tensor.float()
    if tensor.dtype != torch.float64:
        tensor = tensor.float()
    # A sum is far cheaper than a mask, and is finite unless an entry is not or it overflows.
    if not tensor.sum().isfinite() and len(bad := (~tensor.isfinite()).nonzero()):
        place = bad[0].tolist()
        where = ", ".join(f"{axis} {index}" for axis, index in zip(("row", "column"), place, strict=False))
        raise InputError(
            f"{name} holds {tensor[tuple(place)].item()} at {where or 'its only entry'} ({len(bad)} not finite in all)."
            " Drop those rows or fill them in."
        )
    return tensor


def _from_array(values: Any, name: str) -> Tensor:
    if hasattr(values, "toarray"):
        raise InputError(f"{name} is sparse. Make it dense with .toarray().")
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return torch.stack(list(values)).detach()
        array = np.asarray(values)
        if array.dtype.kind in "USMm":
            raise TypeError(f"it holds {'text' if array.dtype.kind in 'US' else 'dates or durations'}")
        if array.dtype.kind == "O" and hasattr(values, "to_numpy"):  # pandas, with mixed or nullable columns
            array = np.where(values.isna(), np.nan, array)
        if array.dtype.kind not in "biufc" or array.dtype == np.longdouble:
            array = array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read {name} as numbers: {error}. Give rows of numbers, all of one length.") from None
    # PyTorch takes no reversed, read-only or byte-swapped arrays.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def as_matrix(values: Any, name: str = "X") -> Tensor:
    """Returns the `values` as a finite matrix (n, d), with at least one row and one column."""
    matrix = as_floats(values, name)
    if not matrix.numel():
        raise InputError(f"{name} is empty: its shape is {tuple(matrix.shape)}. Give at least one row and column.")
    if matrix.ndim != 2:
        raise InputError(f"{name} has shape {tuple(matrix.shape)}. Reshape it to (rows, features).")
    return matrix


def as_targets(values: Any, X: Tensor, name: str = "Y") -> Tensor:
    """Returns the `values` as finite targets (n,) or (n, k), for the rows of `X` (n, d)."""
    targets = as_floats(values, name)
    if targets.ndim not in (1, 2) or 0 in targets.shape[1:]:
        raise InputError(f"{name} has shape {tuple(targets.shape)}. Give (rows,) or (rows, targets).")
    _check_length(len(targets), len(X), name)
    return targets


def as_labels(values: Any, rows: int, name: str) -> list[Hashable]:
    """Returns the `values` as a list with one plain Python value for each of so many `rows`."""
    if getattr(values, "ndim", 1) != 1 or isinstance(values, str) or not hasattr(values, "__len__"):
        raise InputError(f"{name} is not a flat sequence. Give one label for each row.")
    labels = values.tolist() if hasattr(values, "tolist") else list(values)
    # Tensors hash by identity, which would make each row a label of its own.
    labels = [label.tolist() if isinstance(label, Tensor | np.generic) else label for label in labels]
    _check_length(len(labels), rows, name)
    try:
        distinct = dict.fromkeys(labels)
    except TypeError as error:
        raise InputError(f"{name} holds an {error}. Give one number, string or tuple for each row.") from None
    for label in distinct:
        if _is_missing(label):
            row = next(row for row, other in enumerate(labels) if other is label)
            raise InputError(f"{name} has no value at row {row}: it holds {label}. Drop such rows or label them.")
    return labels


def _is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas' NA is neither true nor false
        return True


def _check_length(length: int, rows: int, name: str) -> None:
    if length != rows:
        raise InputError(f"X has {rows} rows but {name} has {length}. Give one for each row of X.")


def as_queries(values: Any, weights: Tensor, name: str = "X") -> Tensor:
    """Returns the `values` as rows (..., d) for a fit with `weights` (d, ...).

    A tensor stays on its device if it can.
    """
    queries = as_floats(values, name)
    if queries.shape[-1:] != weights.shape[:1]:
        raise InputError(
            f"{name} has shape {tuple(queries.shape)}, but the fit was on {len(weights)} features."
            f" Give (rows, {len(weights)})."
        )
    device = queries.device if isinstance(values, Tensor) else weights.device
    dtype = torch.promote_types(queries.dtype, weights.dtype)
    return queries.to(float64_device(device) if dtype == torch.float64 else device).to(dtype)


def like(result: Tensor, given: Any) -> Any:
    """A tensor if `given` is one, and otherwise a NumPy array."""
    return result if isinstance(given, Tensor) else result.cpu().numpy()


def centre(X: Tensor) -> tuple[Tensor, Tensor]:
    """A float64 copy of `X` (n, d) with columns of mean zero, and the means (d,), on the device that fits."""
    centred = in_float64(X, copy=True).contiguous()
    # Taking off a row first leaves constant columns exactly zero, which a rounded mean does not.
    first = centred[0].clone()
    rest = centred.sub_(first).mean(0)
    return centred.sub_(rest), first + rest
