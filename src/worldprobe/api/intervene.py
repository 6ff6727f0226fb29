"""Changing a network's states for as long as a `with` block lasts."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.linalg import orth
from torch import Tensor, nn

from worldprobe.analysis.changes import Add, ByRow, Change, Multiply, Replace, RowChanges, Swap
from worldprobe.analysis.erasure import Eraser
from worldprobe.analysis.inputs import as_floats
from worldprobe.api.probe.setting import SetOutputs
from worldprobe.core.sites import Site, checked_positions
from worldprobe.core.subspace import Subspace
from worldprobe.errors import InputError
from worldprobe.subjects.module.axes import checked_axes
from worldprobe.subjects.module.intervening import GivenChange, intervening_in

if TYPE_CHECKING:
    from worldprobe.subjects.language.model import LanguageModel
    from worldprobe.subjects.seq2seq.model import EncoderDecoder

Changes = Change | Sequence[Change]

# Directions that add less than this share to the others' span are float32 rounding.
_NEGLIGIBLE = 1e-5


def intervene(
    model: "LanguageModel | EncoderDecoder | nn.Module",
    site: int | str | Site,
    change: Changes | None = None,
    *,
    add: Any = None,
    replace: Any = None,
    scale: Any = None,
    erase: Any = None,
    within: Any = None,
    at: str | int | Sequence[int] = "all",
    spans: Sequence[tuple[int, int]] | None = None,
    axes: str | None = None,
) -> AbstractContextManager[None]:
    """Change a network's activations at one site, for as long as a `with` block lasts.

    The change applies to every forward pass inside the block, and so to `capture`, `generate`, `score` and `patch`.
    Give exactly one of `change`, `add`, `replace`, `scale` and `erase`. Blocks may be nested, and the outer change is
    made first. If the block ends and the change was never made, that is an error.

    Below, the *states* are the site's activations: a row of d units for each token. n is the number of prompts. For a
    plain module, read "example" for "prompt", and "step" for "token".

    Args:
        model: A model from `load_model`, or any `torch.nn.Module`.
        site: A language model's layer, or a block's part: "3.attention", "3.mlp" or "3.head.0". With pictures it may be
            "vision.3" or "image.3", and an encoder-decoder's is "encoder.3" or "decoder.3". In a plain module it is a
            submodule or a variable, named as in `examine`.
        change: A function from states (m, d) to states (m, d), or a list with one for each prompt.
        add: A vector (d,) to add, or (n, d) with one for each prompt.
        replace: A vector (d,) or (n, d) that takes the states' place.
        scale: A number, or (n,), by which the states are multiplied.
        erase: An eraser from `fit_eraser`, or directions (d,) or (d, r) to project out.
        within: Directions (d, r), or a `Subspace`. `replace` then swaps only what lies in their span.
        at: "all" tokens, "last" for the prompt's last token and every one after it, or positions, which count from the
            prompt's end if negative.
        spans: In place of `at`, characters as (start, end): one span for each prompt, or one for all.
        axes: The axes of a plain module's tensor are found at its first call. If that fails, name them here in order,
            each as "examples", "steps", "units" or "places", as in "steps examples units".

    Examples:
        >>> with wp.intervene(lm, "2.mlp", scale=0):
        ...     without_it = wp.score(lm, texts, [" above", " below"])
    """
    given = {"change": change, "add": add, "replace": replace, "scale": scale, "erase": erase}
    kinds = [kind for kind, value in given.items() if value is not None]
    if len(kinds) != 1:
        raise InputError("Give exactly one of change, add, replace, scale and erase. To combine them, nest the blocks.")
    if within is not None and replace is None:
        raise InputError("`within` is the subspace in which `replace` swaps. Give replace too, or leave it out.")
    if isinstance(site, Site):
        at = _position_of(site, at)
        site = site.layer

    (kind,) = kinds

    def change_for(width: int) -> Changes:
        return _change(kind, given[kind], within, width)

    if isinstance(model, nn.Module):
        if spans is not None:
            raise InputError("A module's inputs have no characters. Give steps as `at`, in place of spans.")
        edit = GivenChange(cache(change_for), _width_of(kind, given[kind]), uniform=scale is not None)
        return intervening_in(model, str(site), edit, checked_positions(at), () if axes is None else checked_axes(axes))
    if axes is not None:
        raise InputError("`axes` is for a module. Those of a language model are known, so leave it out.")
    return _on_language_model(model, site, change_for, at, spans)


def _on_language_model(
    lm: Any, site: Any, change_for: Callable[[int], Changes], at: Any, spans: Any
) -> AbstractContextManager[None]:
    # Imported here, so that a plain module needs no transformers.
    from worldprobe.subjects.conditioned import interventions as conditioned
    from worldprobe.subjects.conditioned.choosing import conditioned_network
    from worldprobe.subjects.language.interventions import intervening
    from worldprobe.subjects.language.model import checked_language_model
    from worldprobe.subjects.language.parts import checked_sites, widths

    if np.ndim(site):
        raise InputError(f"{site!r} is not one site. To intervene at several, nest a block for each.")
    if not isinstance(at, str) and np.iterable(at) and any(map(np.iterable, at)):
        raise InputError(
            "`at` takes one flat list of token positions for all prompts. Where they differ from prompt to prompt, or "
            "for characters, give spans=[(start, end), ...]."
        )
    if (network := conditioned_network(lm, site=site)) is not None:
        (site,) = network.checked_sites(site)
        return conditioned.intervening(network, site, change_for(network.info(site).width), at, spans)
    lm = checked_language_model(lm)
    ((site, width),) = widths(lm, checked_sites(lm, site)).items()
    return intervening(lm, site, change_for(width), at, spans)


def _position_of(site: Site, at: Any) -> Any:
    if site.position is None:
        return at
    if isinstance(site.position, str):
        raise InputError(f"Only a dataset knows the span {site.position!r}. Give its characters as `spans` instead.")
    if not (isinstance(at, str) and at == "all"):
        raise InputError("The site has a position already. Leave `at` out.")
    return site.position


def _width_of(kind: str, value: Any) -> int | None:
    """Returns the number of units that the change is made for, or None if it fits any number."""
    if isinstance(value, ByRow):
        value = value.kind(value.values[0])
    if isinstance(value, SetOutputs):
        return len(value.weights)
    if isinstance(value, Eraser):
        return len(value.mean)
    if isinstance(value, Subspace | Swap):
        return len(value.basis)
    shape = () if kind in ("change", "scale") else _finite(kind, value).shape
    return None if not shape else shape[0 if kind == "erase" else -1]


def _change(kind: str, value: Any, within: Any, width: int) -> Changes:
    if kind == "change":
        return _checked_functions(value)
    if kind == "erase":
        if isinstance(value, Eraser):
            _require_width(kind, value.mean.shape, value.mean.shape[0], width, "an eraser of width {}")
            return value
        basis = _basis(kind, value, width)
        return Eraser(torch.zeros(len(basis)), basis, basis.T)
    values = _finite(kind, value)
    if kind == "scale":
        if values.ndim > 1:
            raise InputError(f"`scale` has shape {tuple(values.shape)}. Give a number, or one for each prompt.")
        return _for_rows(Multiply, values.reshape(-1, 1))
    _require_width(kind, values.shape, values.shape[-1] if values.ndim in (1, 2) else 0, width, "({0},) or (n, {0})")
    rows = torch.atleast_2d(values)
    if within is None:
        return _for_rows(Add if kind == "add" else Replace, rows)
    swap = Swap(_basis("within", within, rows.shape[1]), rows)
    return swap if len(rows) > 1 else swap[0]


def _for_rows(kind: Callable[[Tensor], Change], values: Tensor) -> Changes:
    """Returns one change for all prompts if `values` has one row, and otherwise a change for each prompt."""
    return kind(values[0]) if len(values) == 1 else ByRow(kind, values)


def _finite(name: str, value: Any) -> Tensor:
    """Returns the `value` as finite floats. A tensor keeps its gradient, so that it can be trained."""
    if isinstance(value, list | tuple) and value and all(isinstance(row, Tensor) for row in value):
        if len({row.shape for row in value}) > 1:
            raise InputError(f"The rows of `{name}` differ in shape. Give rows of one width.")
        value = torch.stack(list(value))
    checked = as_floats(value, f"`{name}`")
    return value if isinstance(value, Tensor) and value.requires_grad else checked


def _require_width(name: str, shape: Sequence[int], found: int, width: int, needed: str) -> None:
    if found != width:
        raise InputError(f"`{name}` has shape {tuple(shape)}. This site needs {needed.format(width)}.")


def _basis(name: str, directions: Any, width: int) -> Tensor:
    """Returns orthonormal columns (d, r) that span the `directions`."""
    given = as_floats(directions.basis if isinstance(directions, Subspace) else directions, f"`{name}`").cpu()
    found = len(given) if given.ndim in (1, 2) and given.numel() else 0
    _require_width(name, given.shape, found, width, "({0},), or ({0}, r) with a direction in each column")
    if not given.any():
        raise InputError(f"`{name}` is all zeros, and so has no direction. Give one.")
    columns = torch.nn.functional.normalize(given.double().reshape(len(given), -1), dim=0)
    return torch.from_numpy(orth(columns.numpy(), _NEGLIGIBLE)).to(given.dtype)


@dataclass(frozen=True, eq=False)
class _OwnChange:
    """A user's function. Prompts share their work by its identity, and the function itself may be unhashable."""

    function: Change

    def __call__(self, states: Tensor) -> Tensor:
        return self.function(states)


def _checked_functions(change: Any) -> Changes:
    if isinstance(change, RowChanges):
        return change
    if callable(change):
        return _OwnChange(change)
    if not isinstance(change, Sequence) or not change or not all(map(callable, change)):
        raise InputError("`change` is a function of the states, or a list of them. Give a vector as add= or replace=.")
    checked = {id(function): _OwnChange(function) for function in change}
    return [checked[id(function)] for function in change]
